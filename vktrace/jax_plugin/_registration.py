"""Tells JAX of the platform "vulkan"."""

import threading
from typing import NoReturn

import jax
import jax.extend.backend

from vktrace import _plugin_extension
from vktrace.core.errors import DeviceError
from vktrace.jax_plugin import _jax_internals

PLATFORM = "vulkan"


def initialize() -> None:
    """Register the platform. JAX calls this as it starts, if `JAX_PLATFORMS` names "vulkan"."""
    try:
        _register()
    except Exception as error:
        # JAX would only log this, and then complain that it knows no such platform.
        def fail(cause: Exception = error) -> NoReturn:
            raise cause

        jax.extend.backend.register_backend_factory(PLATFORM, fail, fail_quietly=False)


def _register() -> None:
    _jax_internals.require_supported_release()
    if problem := _plugin_extension.why_missing():
        raise DeviceError(problem)
    # Not at the top, because this module must load where these cannot, in order to say why.
    from vktrace.jax_plugin import _callbacks, _dlpack, _linalg, _lowerings, _on_host
    from vktrace.jax_plugin._pjrt import native, records
    from vktrace.jax_plugin._pjrt.server import Server

    if getattr(native, "REVISION", None) != records.REVISION:
        raise DeviceError(
            "The JAX plugin's C extension was built from another version of its source. In the clone, run "
            "`pip install -e .` or `python setup.py build_ext --inplace`."
        )
    server = Server()
    _jax_internals.register_plugin(PLATFORM, native.start(server, threading.main_thread().ident or 0))
    _jax_internals.allow_donation(PLATFORM)
    _jax_internals.allow_persistent_cache(PLATFORM)
    _jax_internals.hash_devices_quietly(PLATFORM)
    _jax_internals.provide_text(PLATFORM, server.program_text)
    _callbacks.register(PLATFORM)
    _lowerings.register(PLATFORM)
    _linalg.register(PLATFORM)
    _on_host.register(PLATFORM)
    _dlpack.register(PLATFORM)

    # JAX hands callbacks their arguments on its CPU, and many libraries ask for that device too.
    platforms = jax.config.values["jax_platforms"]
    if platforms and "cpu" not in platforms.split(","):
        jax.config.update("jax_platforms", f"{platforms},cpu")
