"""Where shared libraries lie that the system's linker does not find by name."""

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

# Homebrew on Apple's chips and on Intel's, and MacPorts.
MAC_PREFIXES = ("/opt/homebrew", "/usr/local", "/opt/local")


def installed_files(names: Sequence[str]) -> Iterator[str]:
    """The files with one of these names, best first."""
    prefixes = [sys.prefix, os.environ.get("CONDA_PREFIX"), os.environ.get("VULKAN_SDK")]
    if sys.platform == "darwin":
        prefixes += [os.environ.get("HOMEBREW_PREFIX"), *MAC_PREFIXES]
    folders = [
        Path(prefix, folder) for prefix in prefixes if prefix for folder in ("lib", "bin", "Library/bin")
    ]
    if sys.platform == "win32":
        # Python does not search PATH for libraries. A relative entry would load one from the working folder.
        folders += filter(Path.is_absolute, map(Path, os.get_exec_path()))
    paths = (str(folder / name) for folder in folders for name in names)
    return filter(os.path.isfile, paths)
