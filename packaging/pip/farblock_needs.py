"""What the build needs of the system, and which Debian packages bring the parts that it lacks."""

from __future__ import annotations

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NoReturn

COMPILER = shlex.split(os.environ.get("CXX") or "c++")
# Any one of a package's programs will do.
PROGRAMS = {
    "g++": [COMPILER[0]],
    "cmake": ["cmake"],
    "ninja-build": ["ninja", "make"],
    "pkgconf": ["pkg-config", "pkgconf"],
}
HEADERS = {
    "libexpected-dev": "tl/expected.hpp",
    "libfmt-dev": "fmt/format.h",
    "libssl-dev": "openssl/ssl.h",
}

# For each Python from this one on, the first pybind11 that supports it.
_FIRST_PYBIND11 = {(3, 9): (2, 10), (3, 12): (2, 12), (3, 13): (2, 13), (3, 14): (3, 0)}
PYBIND11 = max(first for python, first in _FIRST_PYBIND11.items() if sys.version_info >= python)
PYBIND11_REQUIREMENT = "pybind11>={}.{}".format(*PYBIND11)


def find_pybind11() -> Path | None:
    """The folder with the CMake files of a pybind11 that suits this Python."""
    module = importlib.util.find_spec("pybind11")
    prefixes = [Path(module.origin).parent] if module and module.origin else []
    prefixes += map(Path, (sys.prefix, sys.base_prefix, "/usr/local", "/usr"))
    for prefix in prefixes:
        for parent in ("share", "lib"):
            file = prefix / parent / "cmake/pybind11/pybind11ConfigVersion.cmake"
            text = file.read_text() if file.exists() else ""
            version = re.search(r'PACKAGE_VERSION "(\d+)\.(\d+)', text)
            if version and (int(version[1]), int(version[2])) >= PYBIND11:
                return file.parent
    return None


def require_programs() -> None:
    """Libraries are left to CMake, which knows of more places to look."""
    if _missing_programs():
        give_up("it needs a C++ compiler, CMake, Ninja or Make, and pkg-config")


def give_up(why: str) -> NoReturn:
    missing = _missing_programs() + [name for name, file in HEADERS.items() if not _has(file)]
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        missing.append("python3-dev")
    if find_pybind11() is None:
        missing.append("pybind11-dev")
    remedy = f"On Debian, run this and try again:\n  sudo apt-get install {' '.join(missing)}"
    sys.exit(f"farblock cannot be built: {why}.\n{remedy if missing else ''}")


def _missing_programs() -> list[str]:
    return [name for name, programs in PROGRAMS.items() if not any(map(shutil.which, programs))]


def _has(header: str) -> bool:
    if not shutil.which(COMPILER[0]):
        return Path("/usr/include", header).exists()
    command = [*COMPILER, *shlex.split(os.environ.get("CXXFLAGS", "")), "-E", "-xc++", "-"]
    probe = f"#if !__has_include(<{header}>)\n#error\n#endif\n"
    return subprocess.run(command, input=probe.encode(), capture_output=True).returncode == 0
