"""Lets setuptools build the Python package with CMake. docs/install.md lists the settings."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

PROJECT = r'project\(farblock\s+VERSION ([\d.]+)[^)]*DESCRIPTION "([^"]*)"'
VERSION, SUMMARY = re.findall(PROJECT, Path("CMakeLists.txt").read_text("utf-8"))[0]
OPTIONS = [
    "-GNinja", "-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_UNITY_BUILD=ON", "-DFARBLOCK_PROGRAM=OFF",
    "-DCMAKE_INSTALL_RPATH_USE_LINK_PATH=ON",  # For libraries that only CMake finds, as in conda.
    "-DCMAKE_REQUIRE_FIND_PACKAGE_Python=ON", f"-DPython_EXECUTABLE={sys.executable}",
    # CMake looks among the Python packages first, and then in the system's folders.
    "-DCMAKE_REQUIRE_FIND_PACKAGE_pybind11=ON", f"-Dpybind11_ROOT={';'.join(sys.path)}",
]


def cmake(*arguments: str) -> None:
    try:
        subprocess.run(["cmake", *arguments], env=os.environ | {"DESTDIR": ""}, check=True)
    except (OSError, subprocess.CalledProcessError):
        sys.exit("farblock: CMake failed or is missing; on Debian, the build needs: "
                 "sudo apt-get install g++ cmake ninja-build pkgconf libexpected-dev libfmt-dev "
                 "libssl-dev python3-dev pybind11-dev")


class BuildWithCMake(build_ext):  # type: ignore[misc]
    def run(self) -> None:
        if self.inplace:
            sys.exit("farblock has no editable install: leave out -e, or build with CMake and set "
                     "PYTHONPATH=build/release/python")
        module = Path(self.get_ext_fullpath("farblock._native"))
        shutil.rmtree(module.parent, ignore_errors=True)  # An earlier build's files.
        with tempfile.TemporaryDirectory(prefix="farblock-wheel-") as scratch:
            build = os.environ.get("FARBLOCK_WHEEL_FROM") or scratch
            if build == scratch:
                cmake("-S.", "-B", build, *OPTIONS, *shlex.split(os.environ.get("CMAKE_ARGS", "")))
            cmake("--build", build, "--target", "farblock_wheel")
            cmake("--install", build, "--component", "wheel", "--strip", "--prefix", self.build_lib)
        if not module.exists():
            sys.exit(f"farblock: {build} was built for another Python; unset FARBLOCK_WHEEL_FROM")
        # A wheel would hold a link as a second copy. The loader asks for the link's name.
        for link in filter(Path.is_symlink, list(module.parent.rglob("*"))):
            link.resolve().replace(link)


setup(version=VERSION, description=SUMMARY, license="Apache-2.0",
      ext_modules=[Extension("farblock._native", [])], cmdclass={"build_ext": BuildWithCMake})
