"""The code of docs/fabric.md, and the flags that the headers take."""

import os
import re

import pytest
from harness import ROOT, Lab
from pages import COMPILER, block, run_cpp

PROGRAM = """
#include <farblock/fabric_pool.h>
#include <farblock/fabric_session.h>

#include <deque>

using namespace farblock;
using namespace farblock::fabric;

@Keeping an active message@

struct Serving : Later {
  void on_completion(Endpoint&, const Completion& done) override { received = done.size_bytes; }
  std::size_t received = 0;
};

bool use_memory(Endpoint& endpoint, const Domain& domain) {
  const Region owned = domain.allocate(8 * 4096, Access::kReadWrite).value();
  const Region pages = domain.allocate(3 * 4096).value();
  const Region record = domain.allocate(1).value();
  const RemoteRegion region = owned.remote();
  const std::uint64_t my_id = 9;
  owned.data()[2 * 4096] = *record.data() = std::byte{2};
  const std::uint64_t posts = endpoint.posted() + 4;
@Batches@
@Atomics@
  if (loading != Errc::kOk || lock != Errc::kOk || put != Errc::kOk || unlock != Errc::kOk) {
    return false;
  }
  while (endpoint.finished() != posts) {
    if (!endpoint.worker().wait(std::chrono::seconds(30))) return false;
  }
  return pages.data()[4096] == std::byte{2} && owned.data()[64] == std::byte{2} &&
         owned.data()[0] == std::byte{0};
}

int main() {
  const std::string address = "shm:page.sock";
  Handler handler;
  Serving serving;
  const Domain domain = Domain::open(address).value();
  const auto worker = Worker::create(domain).value();
  Worker& server = *worker;
  Worker& client = *worker;
  const auto answer = [&](Request request) { request.accept(serving).value(); };
@Keys@
  if (!set || !listener || !endpoint) return 1;
  Endpoint& channel = **endpoint;
@Messages@
  if (one != Errc::kOk || two != Errc::kOk || any != Errc::kOk) return 2;
  if (channel.send_active({}, std::span(text)) != Errc::kOk) return 3;
  while (serving.kept.empty()) {
    if (!worker->wait(std::chrono::seconds(30))) return 4;
  }
  if (!use_memory(channel, domain)) return 6;
  return serving.received == sizeof(words) + text.size() && buffer[16] == std::byte{'h'} ? 0 : 5;
}
"""


@pytest.mark.slow
def test_the_first_program_prints_what_it_wrote(lab: Lab) -> None:
    assert run_cpp(lab, block("fabric.md", "A first program", "cpp")) == "hello\n"


@pytest.mark.slow
def test_the_pages_code_compiles_with_no_warning_and_runs(lab: Lab) -> None:
    code, count = re.subn(r"@(.+)@", lambda found: block("fabric.md", str(found[1]), "cpp"),
                          PROGRAM)
    # The two whole programs have tests of their own.
    assert count + 2 == (ROOT / "docs/fabric.md").read_text().count("```cpp")
    lab.run("keygen", "alice.key")
    run_cpp(lab, code)


@pytest.mark.slow
def test_the_server_on_several_threads_compiles_with_no_warning(lab: Lab) -> None:
    lab.path("server.cpp").write_text(block("fabric.md", "A server on several threads", "cpp"))
    lab.run_program(*COMPILER, "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-fsyntax-only",
                    "server.cpp", timeout=300)


# The C header passes no string of C++.
@pytest.mark.parametrize("header",
                         sorted(set(os.listdir(ROOT / "include/farblock")) - {"farblock.h"}))
def test_the_old_string_abi_fails_to_build_and_says_why(lab: Lab, header: str) -> None:
    lab.path("old.cpp").write_text(f"#include <farblock/{header}>\n")
    built = lab.run_program(
        *COMPILER, "-D_GLIBCXX_USE_CXX11_ABI=0", "-E", "old.cpp", "-o", "old.ii", status=1
    )
    assert "build without -D_GLIBCXX_USE_CXX11_ABI=0" in built.stderr
