"""The Python package by pip and by `cmake --install`.

pip packs the finished build here. test_clean_system.py lets it compile.
"""

import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from harness import BUILD, ROOT, Lab, require_program

pytestmark = pytest.mark.slow

PYTHON = "python{}.{}".format(*sys.version_info)
PLUGINS = ["libfarblock-ucx.so", "libfarblock-verbs.so"]
OFFLINE = ["--no-index", "--no-cache-dir", "--disable-pip-version-check"]


def use(lab: Lab, python: Path | str, **env: str) -> tuple[Path, list[Path]]:
    """Runs a job with the package. Its folder, and the plug-ins and library that it loaded."""
    program = shutil.copy(ROOT / "tests/e2e/python_installed.py", lab.folder)
    target = lab.target("--volume", "v=ram:1MiB")
    done = lab.run_program(python, program, target.address, "ucx", "rdma",
                           env={"PYTHONPATH": "", "LD_LIBRARY_PATH": ""} | env)
    version, package, *loaded = done.stdout.splitlines()
    assert version == lab.run("--version").stdout.split()[1]
    return Path(package), [Path(path) for path in loaded]


def unpacked_sdist(lab: Lab) -> Path:
    make = "import farblock_backend; print(farblock_backend.build_sdist('.'))"
    name = lab.run_program(sys.executable, "-Bc", make,
                           env={"PYTHONPATH": f"{ROOT}/packaging/pip"}).stdout.strip()
    shutil.unpack_archive(lab.path(name), lab.folder)
    return lab.path(name.removesuffix(".tar.gz"))


def pip(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "pip", *map(str, arguments), *OFFLINE]


def test_pip_installs_from_a_git_url_a_wheel_that_has_the_plugins_and_removes_it(lab: Lab) -> None:
    source = unpacked_sdist(lab)
    git = [require_program("git"), "-C", source, "-c", "user.name=a", "-c", "user.email=a@b.test"]
    for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
        lab.run_program(*git, *command)
    lab.run_program(*pip("wheel", f"git+file://{source}", f"--config-settings=build-dir={BUILD}"),
                    timeout=600)
    (wheel,) = lab.folder.glob("*.whl")
    assert wheel.name.startswith(f"{source.name}-cp")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names} == {"farblock", f"{source.name}.dist-info"}

    lab.run_program(sys.executable, "-m", "venv", "--without-pip", "venv")
    python = lab.path("venv/bin/python")
    lab.run_program(*pip("--python", python, "install", wheel))
    package, loaded = use(lab, python)
    assert package == lab.path(f"venv/lib/{PYTHON}/site-packages/farblock")
    assert loaded == [package / ".libs" / name for name in (*PLUGINS, "libfarblock.so.1")]

    lab.run_program(sys.executable, "-m", "pip", "--python", python, "uninstall", "-y", "farblock")
    assert list(package.parent.iterdir()) == []


def test_pip_names_the_debian_packages_that_are_missing(lab: Lab) -> None:
    source = unpacked_sdist(lab)
    before = set(source.rglob("*"))
    lab.env["PYTHONDONTWRITEBYTECODE"] = "1"
    refused = lab.run_program(*pip("wheel", source), env={"PATH": "/nowhere"}, status=1).stderr
    assert "apt-get install g++ cmake ninja-build pkgconf\n" in refused

    hidden = {"CXXFLAGS": "-nostdinc", "CMAKE_ARGS": "-DCMAKE_DISABLE_FIND_PACKAGE_fmt=ON"}
    refused = lab.run_program(*pip("wheel", source), env=hidden, status=1).stderr
    assert "apt-get install libexpected-dev libfmt-dev libssl-dev\n" in refused
    assert set(source.rglob("*")) == before


@pytest.mark.parametrize("hidden", [None, "Python", "pybind11"])
def test_the_sdist_has_all_that_a_build_reads_and_python_is_optional(lab: Lab, hidden: str) -> None:
    flags = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{hidden}=ON"] if hidden else []
    said = lab.run_program("cmake", "-S", unpacked_sdist(lab), "-B", "out", "-G", "Ninja",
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
