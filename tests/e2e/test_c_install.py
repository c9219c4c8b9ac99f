"""The C API as a C programmer meets it: pkg-config, CMake with no C++, and the manual pages."""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest
from c_header import CONSTANTS, FUNCTIONS, STRUCTS, functions_in
from harness import BUILD, ROOT, Lab, require_program

PAGES = {path.name.removesuffix(".3.scd"): path.read_text()
         for path in (ROOT / "packaging/man").glob("*.3.scd")}

PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(outside C)
{}
add_executable(disk disk.c)
target_link_libraries(disk PRIVATE farblock::farblock)
"""
FETCH = f"""
include(FetchContent)
FetchContent_Declare(farblock SOURCE_DIR {ROOT})
FetchContent_MakeAvailable(farblock)
"""


@pytest.fixture(scope="module")
def prefix() -> Iterator[Path]:
    """An installed tree with no header but C's."""
    with Lab() as lab:
        lab.run_program("cmake", "--install", BUILD, "--prefix", lab.folder)
        for header in lab.path("include/farblock").iterdir():
            if header.name != "farblock.h":
                header.unlink()
        yield lab.folder


def names_of(page: str) -> list[str]:
    return re.findall(r"\w+", page.partition("# NAME")[2].partition(" - ")[0])


def test_each_function_is_on_one_page_with_its_prototype_and_a_description() -> None:
    shown = []
    for title, page in PAGES.items():
        synopsis, _, description = page.partition("# DESCRIPTION")
        own = functions_in(synopsis)
        assert names_of(page) == [title, *(each.name for each in own)]
        assert [each.name for each in own if f"*{each.name}*()" not in description] == []
        shown += own
    assert sorted(shown, key=str) == sorted(FUNCTIONS, key=str)


def test_the_pages_name_every_constant_and_member_and_nothing_that_is_gone() -> None:
    text = "".join(PAGES.values())
    words = {word.strip("_") for word in re.findall(r"\w+", text)}
    members = {member for struct in STRUCTS.values() for member in struct}
    assert {*CONSTANTS, *STRUCTS, *members} - words == set()
    known = set(re.findall(r"\w+", (ROOT / "include/farblock/farblock.h").read_text()))
    named = set(re.findall(r"\bfarblock_\w+|\bFARBLOCK_\w+", text))
    assert named - known - set(PAGES) == set()


@pytest.mark.slow
def test_man_finds_a_functions_page(lab: Lab, prefix: Path) -> None:
    folder = prefix / "share/man/man3"
    assert {path.stem for path in folder.iterdir()} == {*PAGES, *(each.name for each in FUNCTIONS)}
    shown = lab.run_program(require_program("man"), "--warnings", "-M", folder.parent,
                            "farblock_disk_open")
    assert shown.stdout.startswith("farblock_disk(3)") and shown.stderr == ""


@pytest.mark.slow
def test_the_examples_build_alone_by_pkg_config_and_by_cmake(lab: Lab, prefix: Path) -> None:
    libraries = next(prefix.rglob("libfarblock.so")).parent
    lab.env |= {"PKG_CONFIG_PATH": f"{libraries}/pkgconfig", "LD_LIBRARY_PATH": str(libraries)}
    for name in ("disk.c", "fabric.c"):
        source = Path(shutil.copy(ROOT / "examples/c" / name, lab.folder)).read_text()
        lab.run_program("sh", "-ec", re.findall(r"^//   (cc .*)", source, re.M)[0])
    assert "usage" in lab.run_program("./fabric", status=2).stderr

    lab.path("CMakeLists.txt").write_text(PROJECT.format("find_package(farblock 0.1 REQUIRED)"))
    lab.run_program("cmake", "-B", "out", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}",
                    "-DCMAKE_DISABLE_FIND_PACKAGE_tl-expected=ON")
    lab.run_program("cmake", "--build", "out")
    target = lab.target("--volume", "v=ram:1MiB")
    for program in ("./disk", "out/disk"):
        assert "read them back" in lab.run_program(program, target.address).stdout


@pytest.mark.slow
def test_a_project_with_only_c_can_fetch_the_library(lab: Lab) -> None:
    shutil.copy(ROOT / "examples/c/disk.c", lab.folder)
    lab.path("CMakeLists.txt").write_text(PROJECT.format(FETCH))
    lab.run_program("cmake", "-B", "out", "-G", "Ninja")
    # To build it would take minutes.
    commands = lab.run_program("ninja", "-C", "out", "-t", "commands", "disk").stdout.splitlines()
    assert "libfarblock.so" in commands[-1] and "++" not in commands[-1].partition(" -o ")[0]
    assert all("-std=c++20" in command for command in commands if command.endswith(".cpp"))
