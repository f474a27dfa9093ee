"""The one C extension, which only the JAX plugin needs. All else is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

FOLDER = "vktrace/jax_plugin/_pjrt"

setup(
    ext_modules=[
        Extension(
            "vktrace.jax_plugin._pjrt.native",
            sources=[f"{FOLDER}/native.c"],
            depends=glob(f"{FOLDER}/**/*.h", recursive=True),
            # The stable ABI, so that one build serves Python 3.11 and all later ones.
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            py_limited_api=True,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
