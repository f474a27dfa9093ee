"""Whether the JAX plugin's C extension is there. It is outside the plugin, which cannot load without JAX."""

import sys
from importlib.machinery import PathFinder
from pathlib import Path

_PACKAGE = Path(__file__).parent
_COMPILER = {
    "darwin": "Install a C compiler (`xcode-select --install`)",
    "win32": "Install a C compiler (Microsoft's C++ Build Tools)",
}.get(sys.platform, "Install a C compiler and Python's headers (Debian: `apt install gcc python3-dev`)")


def why_missing() -> str | None:
    """The cause and its cure, or None if the extension was built. pip leaves it out without a word."""
    if PathFinder.find_spec("native", [str(_PACKAGE / "jax_plugin" / "_pjrt")]):
        return None
    # Python prefers the current folder, so a clone also hides a whole installation of itself.
    if (_PACKAGE.parent / "kernels" / "maths").is_dir():
        return (
            f"Python imported vktrace from the clone in {_PACKAGE.parent}, where the C extension that the "
            f"JAX plugin needs is not built. To use an installed vktrace, start Python in another folder. "
            f"To use the clone, run `pip install -e .` in it. {_COMPILER} first, if you have none."
        )
    return (
        f"vktrace was installed without its C extension, which the JAX plugin needs. {_COMPILER}, "
        "and then install vktrace again, with pip's `--force-reinstall --no-deps --no-cache-dir`."
    )
