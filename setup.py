"""Puts the executable, the two libraries and the C header in one wheel, for any Python 3."""

import re
from pathlib import Path

from setuptools import setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools_rust import Binding, RustBin, RustExtension, Strip


class AnyPythonWheel(bdist_wheel):  # type: ignore[misc]
    """The libraries are loaded through ctypes, so they depend on the platform alone."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


class PlainLibraryName(build_ext):  # type: ignore[misc]
    """A linker finds libbatchring.so, and would not find a name with Python's ABI in it."""

    def get_ext_filename(self, name: str) -> str:
        return name.replace(".", "/") + ".so"


class WithHeader(build_py):  # type: ignore[misc]
    def run(self) -> None:
        super().run()
        folder = Path(self.build_lib, "batchring", "include")
        folder.mkdir(parents=True, exist_ok=True)
        self.copy_file("bindings/c/include/batchring.h", str(folder))


def library(name: str, crate: str, profile: str) -> RustExtension:
    return RustExtension(
        f"batchring.{name}",
        f"{crate}/Cargo.toml",
        args=["--locked", "--profile", profile],
        binding=Binding.NoBinding,
        debug=False,
        strip=Strip.All,
    )


setup(
    version=re.findall(r'^version = "(.+)"', Path("Cargo.toml").read_text(), re.MULTILINE)[0],
    cmdclass={"bdist_wheel": AnyPythonWheel, "build_ext": PlainLibraryName, "build_py": WithHeader},
    rust_extensions=[
        RustBin("batchring", args=["--locked"], debug=False, strip=Strip.All),
        library("libbatchring", "bindings/c", "client"),
        library("compat.libbatchring_compat", "bindings/compat", "release"),
    ],
)
