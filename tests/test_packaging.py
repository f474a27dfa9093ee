"""What a wheel is told to hold, and what importing it does. CI also builds and installs one."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import vktrace

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
SETUPTOOLS = PROJECT["tool"]["setuptools"]


def test_every_package_is_listed():
    found = {".".join(file.parent.relative_to(ROOT).parts) for file in (ROOT / "vktrace").rglob("*.py")}
    moved = {SETUPTOOLS["package-dir"].get(name, name).replace("/", ".") for name in SETUPTOOLS["packages"]}
    assert moved == found | {"kernels"}


def test_every_kernel_file_is_shipped():
    folder = ROOT / SETUPTOOLS["package-dir"]["vktrace.kernels"]
    shipped = {
        file for pattern in SETUPTOOLS["package-data"]["vktrace.kernels"] for file in folder.glob(pattern)
    }
    assert shipped == {file for file in folder.rglob("*.*") if file.suffix not in (".py", ".pyc")}


def test_the_versions_agree():
    assert vktrace.__version__ == PROJECT["project"]["version"]


@pytest.mark.parametrize(
    ("system", "machine", "darwin", "python", "newest_wheel"),
    [
        ("linux", "x86_64", 0, "3.11", "0.30.0"),
        ("win32", "AMD64", 0, "3.14", "0.43.1"),
        ("darwin", "arm64", 23, "3.13", "0.33.1"),
        ("darwin", "arm64", 24, "3.13", "0.42.0"),
        ("darwin", "arm64", 25, "3.14", "0.43.1"),
        ("darwin", "arm64", 24, "3.14", None),
        ("darwin", "x86_64", 23, "3.13", None),
    ],
)
def test_the_compilers_extra_asks_only_for_wheels_that_exist(system, machine, darwin, python, newest_wheel):
    (wanted,) = map(Requirement, PROJECT["project"]["optional-dependencies"]["glslang"])
    environment = {"sys_platform": system, "platform_machine": machine, "python_version": python}
    environment["platform_version"] = f"Darwin Kernel Version {darwin}.6.0: root:xnu" if darwin else "1"
    assert wanted.marker.evaluate(environment) == (newest_wheel is not None)
    assert newest_wheel is None or newest_wheel in wanted.specifier


def test_importing_opens_no_device_and_needs_no_extra():
    script = "import sys, vktrace; vktrace.io.load_mnist_weights; print(*sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True
    )
    unwanted = {"vulkan", "vktrace.runtime.vulkan", "jax", "scipy", "matplotlib", "mlxtend", "slangpy"}
    assert not unwanted & set(result.stdout.split())
