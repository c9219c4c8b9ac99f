"""The code and the table of errors in docs/python.md, and the native module's stubs."""

import builtins
import errno
import re
import sys

import pytest
from harness import ROOT, Lab
from python_rig import PACKAGES, run_python

import farblock

PAGE = (ROOT / "docs/python.md").read_text()


@pytest.mark.slow
def test_the_pages_code_runs(lab: Lab) -> None:
    lab.path("pool").mkdir()
    target = lab.target("--volume", "scratch=ram:64MiB", "--pool", "dir:pool")
    code = "".join(re.findall(r"^```python\n(.*?)^```$", PAGE, re.M | re.S))
    printed = run_python(lab, "-c", code.replace("tcp://127.0.0.1:7420", target.address),
                         quiet=False)
    assert printed.startswith("b'hello'\n")
    assert f"vm1 {32 << 20} golden\n" in printed and "nothing" in printed


def test_the_table_of_errors_is_true_and_whole() -> None:
    rows = re.findall(r"^\| `(\w+Error)` \|(?: `(\w+)`)? \| `(E\w+)` \|", PAGE, re.M)
    assert {name for name, _, _ in rows} == set(farblock.errors.__all__) - {"Error"}
    for name, builtin, number in rows:
        error = getattr(farblock, name)("why")
        assert isinstance(error, getattr(builtins, builtin or "OSError"))
        assert (error.errno, error.strerror) == (getattr(errno, number), "why")


@pytest.mark.slow
def test_the_stubs_match_the_native_module(lab: Lab) -> None:
    done = lab.run_program(sys.executable, "-m", "mypy.stubtest", "farblock._native", status=None,
                           env={"PYTHONPATH": str(PACKAGES), "MYPYPATH": str(PACKAGES)})
    assert done.returncode == 0, done.stdout + done.stderr
