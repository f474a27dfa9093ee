"""The only failures that are left out of the count. A crash never is."""

import re

_BY_REFUSAL = (
    "floats of 8 bits or fewer",
    "integers of fewer than 8 bits",
    "several devices in one program",
)
# These test XLA itself. Each has a pattern for the name `file:Class.case`.
_BY_NAME = {
    "XLA's optimised HLO, whose text they search": (
        r"api:.*\.test_inline_optimized_hlo"
        r"|lax:.*\.test_dce_sink_prevents_xla_dce"
        r"|scheduling_groups:.*\.test_xla_metadata_call_inlineable"
    ),
    "XLA's flags, which it must obey": r"compilation_cache:.*\.test_dump_on_cache_hit",
    "XLA's passes, which they add to or log": r"xla_transform:.*|absl_cpp_logging:.*\.test_vlogging",
    "XLA's custom calls to LAPACK and BLAS, which they name": (
        r"export_back_compat:.*\.test_cpu_\w+_(lapack|blas)_.*"
        r"|ffi:FfiTest\.test_(ffi_call(_batching)?\d+|shard_map|effects_hlo)"
    ),
}


def reason_to_exclude(record):
    """None for a case that counts."""
    if record.outcome in ("passed", "crashed"):
        return None
    refused = (what for what in _BY_REFUSAL if f"needs {what}, which the Vulkan back end" in record.message)
    named = (reason for reason, pattern in _BY_NAME.items() if re.fullmatch(pattern, record.name))
    return next(refused, None) or next(named, None)
