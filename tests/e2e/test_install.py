"""The installed library, as a program outside the checkout meets it."""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import c_header
import pytest
from fabric_lab import listen_address, serve
from harness import BUILD, ROOT, Lab, require_program

pytestmark = pytest.mark.slow

PROJECT = """
cmake_minimum_required(VERSION 3.16)
project(outside CXX)
find_package(farblock 0.1 REQUIRED)
add_executable(server 01_ping_pong_server.cpp)
target_link_libraries(server PRIVATE farblock::fabric)
add_executable(version version.cpp)
target_link_libraries(version PRIVATE farblock::farblock)
"""


@pytest.fixture(scope="module")
def prefix() -> Iterator[Path]:
    """An installed tree that has been moved since."""
    with Lab() as lab:
        lab.run_program("cmake", "--install", BUILD, "--prefix", lab.path("first"))
        yield lab.path("first").rename(lab.path("moved"))


def library_folder(prefix: Path) -> Path:
    return next(prefix.rglob("libfarblock.so")).parent


def test_programs_build_by_cmake_and_by_pkg_config_and_find_the_plugins(
    lab: Lab, prefix: Path
) -> None:
    for name in ("01_ping_pong_server.cpp", "01_ping_pong_client.cpp", "example.h"):
        shutil.copy(ROOT / "examples/fabric" / name, lab.folder)
    headers = sorted(path.name for path in (ROOT / "include/farblock").iterdir())
    lab.path("version.cpp").write_text(
        "".join(f"#include <farblock/{name}>\n" for name in headers)
        + "#include <cstdio>\nint main() { std::puts(std::string(farblock::version()).c_str()); }"
    )
    lab.path("CMakeLists.txt").write_text(PROJECT)
    lab.run_program("cmake", "-B", "out", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    lab.run_program("cmake", "--build", "out", timeout=300)

    libraries = library_folder(prefix)
    lab.env["PKG_CONFIG_PATH"] = str(libraries / "pkgconfig")
    flags = lab.run_program("pkg-config", "--cflags", "--libs", "farblock").stdout.split()
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", f"-Wl,-rpath,{libraries}"]
    lab.run_program(*compiler, "01_ping_pong_client.cpp", *flags, "-o", "client", timeout=300)

    version = lab.run_program("pkg-config", "--modversion", "farblock").stdout
    assert lab.run_program("out/version").stdout == version
    for program in ("out/server", "./client"):
        loaded = re.search(r"libfarblock\.so\.1 => (\S+)", lab.run_program("ldd", program).stdout)
        assert loaded and Path(loaded[1]).resolve().parent == libraries
    for provider in ("shm", "tcp", "ucx"):
        server = serve(lab, "out/server", listen_address(provider))
        assert "counted to 100" in lab.run_program("./client", server.address).stdout
        assert server.wait() == 0


def test_the_installed_program_finds_the_plugins(lab: Lab, prefix: Path) -> None:
    program = prefix / "bin/farblock"
    server = serve(lab, program, "perf", "server", "--listen", listen_address("ucx"), "--insecure")
    assert f"{library_folder(prefix)}/farblock/" in Path(f"/proc/{server.pid}/maps").read_text()


def test_the_library_exports_the_public_api_and_nothing_else(lab: Lab, prefix: Path) -> None:
    library = library_folder(prefix) / "libfarblock.so"
    listing = lab.run_program(require_program("nm"), "-C", "-D", "--defined-only", library).stdout
    # Each symbol's class, or its own name. Type A is the version's name.
    exported = set(re.findall(r"^\w+ [^A] (?:farblock::(?:fabric::)?)?(\w+)", listing, re.M))

    headers = "".join(path.read_text() for path in (prefix / "include/farblock").iterdir())
    definition = r"^(?:class|struct) (?:\[\[\w+\]\] )?(\w+)[^;\n]*\{\n(.*?)^\};"
    classes = dict(re.findall(definition, headers, re.M | re.S))
    # Those that declare a function and leave its body to the library.
    declaration = r"\n  [^\s/][^={\n]*\)[ a-z]*;"
    with_code = {name for name, body in classes.items() if re.search(declaration, body)}
    assert {"Disk", "Endpoint", "Session"} < with_code
    functions = {"describe", "list_volumes", "resize_volume", "version", "written_between",
                 "create_volume", "snapshot_volume", "delete_volume", "pool_info",
                 *(function.name for function in c_header.FUNCTIONS)}
    assert with_code | functions <= exported <= {*classes, *functions}
