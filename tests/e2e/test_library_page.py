"""The code of docs/library.md, built and run against a target."""

import pytest
from harness import ROOT, Lab
from pages import block, run_cpp

ADDRESS = "tcp://127.0.0.1:7420"
FIRST = block("library.md", "A first program", "cpp")
HEADINGS = ("Keys", "Listing and growing", "Queues", "When the target goes away",
            "Which ranges hold data")

MAIN = """
void write_again() {{ std::abort(); }}

int main() {{
{}
  return count != 0 && done[0].status == farblock::Errc::kOk ? 0 : 1;
}}
"""


@pytest.mark.slow
def test_the_first_program_prints_what_it_wrote(lab: Lab) -> None:
    target = lab.target("--volume", "scratch=ram:1MiB")
    assert run_cpp(lab, FIRST.replace(ADDRESS, target.address)) == "hello\n"


@pytest.mark.slow
def test_the_pages_code_compiles_with_no_warning_and_runs(lab: Lab) -> None:
    target = lab.target("--volume", "scratch=file:image,size=1MiB", *lab.key("client"))
    assert (ROOT / "docs/library.md").read_text().count("```cpp") == len(HEADINGS) + 1
    body = "".join(block("library.md", heading, "cpp") for heading in HEADINGS)
    code = FIRST.partition("int main")[0] + MAIN.format(body)
    run_cpp(lab, code.replace(ADDRESS, target.address))
    assert lab.path("image").stat().st_size == 2 << 30
