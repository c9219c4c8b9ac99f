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

# The callback is called before any reply is read, so it can always stop the waiting.
STOP_WAITING = """
farblock::CreateOptions late{.size_bytes = 4096, .progress = [](auto&) { return false; }};
auto stopped = farblock::create_volume({target + "late"}, late, options);
if (stopped || stopped.error().code != farblock::Errc::kCancelled) return 2;
late.progress = {};
if (!farblock::create_volume({target + "late"}, late, options)) return 3;
if (clone->volume.origin != "golden" || !deleted->changed || !pool->free_bytes) return 4;
"""


@pytest.mark.slow
def test_the_first_program_prints_what_it_wrote(lab: Lab) -> None:
    target = lab.target("--volume", "scratch=ram:1MiB")
    assert run_cpp(lab, FIRST.replace(ADDRESS, target.address)) == "hello\n"


@pytest.mark.slow
def test_the_pages_code_compiles_with_no_warning_and_runs(lab: Lab) -> None:
    lab.path("pool").mkdir()
    target = lab.target("--volume", "scratch=file:image,size=1MiB", *lab.key("client"),
                        "--pool", "dir:pool,managers=client")
    assert (ROOT / "docs/library.md").read_text().count("```cpp") == len(HEADINGS) + 2
    body = "".join(block("library.md", heading, "cpp") for heading in HEADINGS)
    body += block("library.md", "Pools", "cpp") + STOP_WAITING
    code = "#include <farblock/volumes.h>\n" + FIRST.partition("int main")[0] + MAIN.format(body)
    run_cpp(lab, code.replace(ADDRESS, target.address))
    assert lab.path("image").stat().st_size == 2 << 30
    assert sorted(path.name for path in lab.path("pool").glob("[!.]*")) == ["late", "vm1"]
