"""What pip calls to build the Python package: the hooks of PEP 517.

CMake does the work, so pip has nothing to download where the system has pybind11.
"""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import farblock_archives as archives
import farblock_needs as needs

Settings = dict[str, str]


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    needs.require_programs()
    return [] if needs.find_pybind11() else [needs.PYBIND11_REQUIREMENT]


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: Settings | None = None
) -> str:
    return archives.write_metadata(Path(metadata_directory)).name


def build_sdist(sdist_directory: str, config_settings: Settings | None = None) -> str:
    return archives.write_sdist(Path(sdist_directory)).name


def build_wheel(
    wheel_directory: str,
    config_settings: Settings | None = None,
    metadata_directory: str | None = None,
) -> str:
    """The setting build-dir names a build folder to keep. One that exists keeps its options."""
    needs.require_programs()
    with tempfile.TemporaryDirectory(prefix="farblock-wheel-") as scratch:
        build = Path((config_settings or {}).get("build-dir", f"{scratch}/build")).resolve()
        content = Path(scratch, "content")
        if not (build / "cmake_install.cmake").exists():
            _configure(build)
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or len(os.sched_getaffinity(0))
        _cmake("--build", build, "--target", "farblock_wheel", "--parallel", jobs)
        _cmake("--install", build, "--component", "wheel", "--prefix", content, "--strip")
        _require_module_for_this_python(content, build)
        return archives.write_wheel(content, Path(wheel_directory)).name


def _configure(build: Path) -> None:
    pybind11 = needs.find_pybind11()
    if pybind11 is None:
        needs.give_up(f"{needs.PYBIND11_REQUIREMENT} is not installed")
    options = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_UNITY_BUILD": "ON",
        # For libraries that only CMake finds, such as those of a conda environment.
        "CMAKE_INSTALL_RPATH_USE_LINK_PATH": "ON",
        "CMAKE_REQUIRE_FIND_PACKAGE_Python": "ON",
        "CMAKE_REQUIRE_FIND_PACKAGE_pybind11": "ON",
        "FARBLOCK_PROGRAM": "OFF",
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11,
    }
    _cmake("-S", archives.ROOT, "-B", build, *(["-GNinja"] if shutil.which("ninja") else []),
           *(f"-D{name}={value}" for name, value in options.items()),
           *shlex.split(os.environ.get("CMAKE_ARGS", "")))


def _cmake(*arguments: object) -> None:
    command = ["cmake", *map(str, arguments)]
    if subprocess.run(command, env=os.environ | {"DESTDIR": ""}, check=False).returncode != 0:
        needs.give_up(f"`{shlex.join(command[:3])} ...` failed, as shown above")


def _require_module_for_this_python(content: Path, build: Path) -> None:
    if not (content / f"farblock/_native{sysconfig.get_config_var('EXT_SUFFIX')}").exists():
        sys.exit(f"farblock: {build} is configured for another Python; choose a new build-dir")
