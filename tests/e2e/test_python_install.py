"""The Python package by pip and by `cmake --install`.

pip packs the finished build here. test_clean_system.py lets it compile.
"""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
from harness import BUILD, ROOT, Lab, require_program

pytestmark = pytest.mark.slow

PYTHON = "python{}.{}".format(*sys.version_info)
PLUGINS = ["libfarblock-ucx.so", "libfarblock-verbs.so"]
OFFLINE = ["--no-index", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"]
FINISHED = {"FARBLOCK_WHEEL_FROM": str(BUILD)}
NEEDS = "apt-get install g++ cmake ninja-build pkgconf libexpected-dev libfmt-dev libssl-dev"


def use(lab: Lab, python: Path | str, **env: str) -> tuple[Path, list[Path]]:
    """Runs a job with the package. Its folder, and the plug-ins and library that it loaded."""
    program = shutil.copy(ROOT / "tests/e2e/python_installed.py", lab.folder)
    target = lab.target("--volume", "v=ram:1MiB")
    done = lab.run_program(python, program, target.address, "ucx", "rdma",
                           env={"PYTHONPATH": "", "LD_LIBRARY_PATH": ""} | env)
    version, package, *loaded = done.stdout.splitlines()
    assert version == lab.run("--version").stdout.split()[1]
    return Path(package), [Path(path) for path in loaded]


def checkout(lab: Lab) -> Path:
    """A copy of the sources, because setuptools writes beside them."""
    needless = shutil.ignore_patterns("build", "dist", "*.egg-info", ".git", ".*cache", "tests")
    return shutil.copytree(ROOT, lab.path("source"), ignore=needless)


def venv(lab: Lab) -> Path:
    """The Python of a new virtual environment, which uses the system's pip and setuptools."""
    lab.run_program(sys.executable, "-m", "venv", "--without-pip", "--system-site-packages", "venv")
    return lab.path("venv/bin/python")


def pip(python: Path, *arguments: object) -> list[str]:
    return [str(python), "-m", "pip", "install", *map(str, arguments), *OFFLINE]


@pytest.mark.parametrize("scheme", ["", "git+file://"], ids=["checkout", "git"])
def test_pip_installs_the_package_with_its_plugins_and_removes_it(lab: Lab, scheme: str) -> None:
    source, python = checkout(lab), venv(lab)
    git = [require_program("git"), "-C", source, "-c", "user.name=a", "-c", "user.email=a@b.test"]
    for command in (["init"], ["add", "."], ["commit", "-qm", "All"]):
        lab.run_program(*git, *command)
    earlier = source / f"build/lib.{sysconfig.get_platform()}-{sys.implementation.cache_tag}"
    (earlier / "farblock").mkdir(parents=True)
    (earlier / "farblock/libfarblock-stale.so").touch()
    lab.run_program(*pip(python, f"{scheme}{source}"), env=FINISHED, timeout=600)
    assert lab.run_program(*git, "status", "--porcelain").stdout == ""
    assert (earlier / "farblock/py.typed").exists() == (scheme == "")

    package, loaded = use(lab, python)
    assert package == lab.path(f"venv/lib/{PYTHON}/site-packages/farblock")
    assert loaded == [package / ".libs" / name for name in (*PLUGINS, "libfarblock.so.1")]
    assert sorted(package.rglob("libfarblock*")) == loaded
    version = lab.run("--version").stdout.split()[1]
    assert sorted(os.listdir(package.parent)) == ["farblock", f"farblock-{version}.dist-info"]

    lab.run_program(python, "-m", "pip", "uninstall", "-y", "farblock")
    assert os.listdir(package.parent) == []


def test_pip_refuses_an_editable_install(lab: Lab) -> None:
    refused = lab.run_program(*pip(venv(lab), "-e", checkout(lab)), env=FINISHED, status=1)
    assert "farblock has no editable install" in refused.stderr


def test_pip_names_the_debian_packages_when_cmake_is_missing(lab: Lab) -> None:
    refused = lab.run_program(*pip(venv(lab), checkout(lab)), env={"PATH": "/nowhere"}, status=1)
    assert NEEDS in refused.stderr


def test_pybind11_as_a_python_package_comes_first_and_cmakes_error_is_shown(lab: Lab) -> None:
    folder = lab.path("packages/pybind11/share/cmake/pybind11")
    folder.mkdir(parents=True)
    (folder / "pybind11ConfigVersion.cmake").write_text("set(PACKAGE_VERSION_COMPATIBLE TRUE)")
    (folder / "pybind11Config.cmake").write_text('message(FATAL_ERROR "This one is broken")')
    refused = lab.run_program(*pip(venv(lab), checkout(lab)), status=1, timeout=600,
                              env={"PYTHONPATH": str(lab.path("packages"))}).stderr
    assert refused.index("This one is broken") < refused.index(NEEDS)


def test_the_sdist_has_all_that_a_build_reads_and_python_is_optional(lab: Lab) -> None:
    make = "from setuptools import build_meta; build_meta.build_sdist('..')"
    lab.run_program("env", "-C", checkout(lab), sys.executable, "-c", make)
    (sdist,) = lab.folder.glob("farblock-*.tar.gz")
    shutil.unpack_archive(sdist, lab.folder)
    source = lab.path(sdist.name.removesuffix(".tar.gz"))
    assert {"LICENSE", "README.md", "pyproject.toml", "setup.py"} <= set(os.listdir(source))

    for hidden in (None, "Python", "pybind11"):
        flags = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}={name == hidden}"
                 for name in ("Python", "pybind11")]
        said = lab.run_program("cmake", "-S", source, "-B", "out", "-G", "Ninja",
                               "-DFARBLOCK_PROGRAM=OFF", *flags).stdout
        commands = lab.run_program("ninja", "-C", "out", "-t", "commands", "all").stdout
        assert "libfarblock.so" in commands
        assert ("_native" not in commands) == ("python3-dev" in said) == bool(hidden)


def test_a_prefix_that_was_moved_imports_with_its_own_library_and_plugins(lab: Lab) -> None:
    lab.run_program("cmake", "--install", BUILD, "--prefix", lab.path("first"))
    prefix = lab.path("first").rename(lab.path("moved"))
    # As for --prefix ~/.local.
    package, (*plugins, library) = use(lab, sys.executable, PYTHONUSERBASE=str(prefix))
    assert package.is_relative_to(prefix) and library.is_relative_to(prefix)
    assert plugins == [library.parent / "farblock" / name for name in PLUGINS]


@pytest.mark.parametrize("prefix", ["/usr", "/usr/local/"])
def test_under_the_systems_prefixes_it_lies_where_python_looks(lab: Lab, prefix: str) -> None:
    lab.run_program("cmake", "--install", BUILD, "--prefix", prefix,
                    env={"DESTDIR": str(lab.path("root"))})
    (marker,) = lab.path("root").rglob("py.typed")
    folder = "/" / marker.parents[1].relative_to(lab.path("root"))
    listing = "import site; print(*site.getsitepackages(), sep='\\n')"
    assert str(folder) in lab.run_program(sys.executable, "-c", listing).stdout.splitlines()
    assert folder.parents[2] == Path(prefix)
    assert use(lab, sys.executable, PYTHONPATH=str(marker.parents[1]))[0] == marker.parent
