"""Mesa and SPIRV-Cross from a suite of Debian, unpacked into a folder with their own C library."""

import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

PACKAGES = ("mesa-vulkan-drivers", "mesa-drm-shim", "libdrm-dev", "spirv-cross")
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")


class SetupError(Exception):
    """Something that the command needs is missing, or does not start."""


def run(*command: object) -> None:
    if not shutil.which(str(command[0])):
        raise SetupError(f"{command[0]} is needed, and is not on PATH.")
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise SetupError(f"{command[0]} failed:\n{done.stderr.strip()}")


class Suite:
    """Nothing is installed. A folder that already holds the unpacked packages is used as it is."""

    def __init__(self, drivers: Path, name: str, mirror: str | None = None) -> None:
        self.name, self.usr = name, drivers.absolute() / name / "usr"
        self.libraries = self.usr / "lib/x86_64-linux-gnu"
        if not self.usr.is_dir():
            _unpack(name, mirror or _system_mirror(), self.usr.parent)

    def command(self, program: Path | str, preloads: Sequence[Path] = ()) -> list[str]:
        """Starts a program with this suite's libraries, which are newer than the system's."""
        loader = [self.libraries / "ld-linux-x86-64.so.2", "--library-path", self.libraries]
        return list(map(str, [*loader, "--preload", ":".join(map(str, preloads)), program]))

    def manifest(self, driver: str) -> Path | None:
        """The file by which Vulkan's loader finds a driver, if this suite has that."""
        return next((self.usr / "share/vulkan/icd.d").glob(f"{driver}_icd*.json"), None)


def _system_mirror() -> str:
    lists = [Path("/etc/apt/sources.list"), *sorted(Path("/etc/apt/sources.list.d").glob("debian.*"))]
    for text in (path.read_text() for path in lists if path.is_file()):
        if found := re.search(r"^[^#\n]*?(\w+://\S+/debian)/?\s", text, re.MULTILINE):
            return found[1]
    raise SetupError("This system's apt names no mirror of Debian. Pass one as --mirror.")


def _unpack(suite: str, mirror: str, folder: Path) -> None:
    """An apt of our own believes that nothing is installed, and so brings every dependency."""
    if not KEYRING.exists():
        raise SetupError(f"{KEYRING} is needed to verify the packages. Install debian-archive-keyring.")
    print(f"Fetching Mesa from Debian's {suite} into {folder}", flush=True)
    work = folder.with_name(f"{suite}.partial")
    shutil.rmtree(work, ignore_errors=True)
    for name in ("lists/partial", "archives/partial", "none"):
        (work / name).mkdir(parents=True)
    (work / "status").touch()
    (work / "sources.list").write_text(f"deb [arch=amd64 signed-by={KEYRING}] {mirror} {suite} main\n")
    settings = {
        "Dir::Etc::SourceList": work / "sources.list",
        "Dir::Etc::SourceParts": work / "none",
        "Dir::State::Lists": work / "lists",
        "Dir::State::status": work / "status",
        "Dir::Cache": work,
        "Acquire::Languages": "none",
        "Acquire::Retries": 3,
        "APT::Install-Recommends": "false",
        "Debug::NoLocking": "true",
    }
    apt = ["apt-get", "--yes", *(f"--option={name}={value}" for name, value in settings.items())]
    run(*apt, "update", "--error-on=any")
    run(*apt, "install", "--download-only", *PACKAGES)
    for package in (work / "archives").glob("*.deb"):
        run("dpkg-deb", "--extract", package, work / "root")
    (work / "root").rename(folder)
    shutil.rmtree(work)
