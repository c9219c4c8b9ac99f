"""The code of docs/library.md, built and run against a target."""

import os

import pytest
from harness import BUILD, ROOT, Lab
from pages import block

HEADINGS = (
    "The client library", "Keys", "Listing and growing", "Queues", "When the target goes away"
)

PROGRAM = """
#include <farblock/disk.h>

#include <array>
#include <cstdio>
#include <cstdlib>

int complain(const std::string& message) {{ return std::puts(message.c_str()), 1; }}

void write_again() {{ std::abort(); }}

int main() {{
{}
  return count != 0 && done[0].status == farblock::Errc::kOk ? 0 : 1;
}}
"""


@pytest.mark.slow
def test_the_pages_code_compiles_with_no_warning_and_runs(lab: Lab) -> None:
    target = lab.target("--volume", "scratch=file:image,size=1MiB", *lab.key("client"))
    first, key, *others = (block("library.md", heading, "cpp") for heading in HEADINGS)
    assert (ROOT / "docs/library.md").read_text().count("```cpp") == len(HEADINGS)
    first = first.replace("#include <farblock/disk.h>", "").replace("true}", "true, .key = *key}")
    code = "".join([key, first, *others]).replace("tcp://127.0.0.1:7420", target.address)
    lab.path("page.cpp").write_text(PROGRAM.format(code))
    lab.run_program(
        *(os.environ.get("CXX", "c++"), "-std=c++20", f"-I{ROOT}/include", "page.cpp"),
        *("-O2", "-Wall", "-Wextra", "-Wpedantic", "-Werror"),
        *("-o", "page", f"-L{BUILD}", f"-Wl,-rpath,{BUILD}", "-lfarblock"),
        timeout=300,
    )
    lab.run_program("./page")
    assert lab.path("image").stat().st_size == 2 << 30
