"""farblock.fabric and farblock.aio.fabric. The checks themselves are in python_fabric_*.py."""

import re
import sys
from pathlib import Path

import pytest
from harness import BUILD, ROOT, Lab, skip_required

PAGE = ROOT / "docs/python-fabric.md"
ENV = {"PYTHONPATH": str(BUILD / "python"), "PYTHONDONTWRITEBYTECODE": "1"}


@pytest.mark.parametrize("checks", ["calls", "safety"])
@pytest.mark.parametrize("scheme", ["shm", "tcp", pytest.param("ucx", marks=pytest.mark.slow)])
def test_the_checks_pass_with_no_warning(lab: Lab, scheme: str, checks: str) -> None:
    if scheme == "ucx" and not (BUILD / "libfarblock-ucx.so").exists():
        skip_required("the ucx plug-in was not built")
    program = Path(__file__).with_name(f"python_fabric_{checks}.py")
    done = lab.run_program(sys.executable, "-X", "dev", program, scheme, env=ENV, timeout=180)
    print(done.stdout)
    assert "check_" in done.stdout
    assert "Warning" not in done.stderr and "Traceback" not in done.stderr, done.stderr


def test_the_pages_code_runs(lab: Lab) -> None:
    first, *rest = re.findall(r"^```python\n(.*?)^```$", PAGE.read_text(), re.M | re.S)
    assert len(rest) >= 5
    lab.run("keygen", "alice.key")
    python = (sys.executable, "-X", "dev", "-c")
    assert lab.run_program(*python, first, env=ENV).stdout == "b'hello'\n"
    # With -X dev, asyncio reports each step that a loaded machine makes slow.
    quiet = "import logging; logging.getLogger('asyncio').setLevel(logging.ERROR)\n"
    done = lab.run_program(*python, quiet + "".join(rest), env=ENV)
    assert (done.stdout, done.stderr) == ("alice\nb'ping'\n", "")
