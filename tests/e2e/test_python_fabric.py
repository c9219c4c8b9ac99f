"""farblock.fabric and farblock.aio.fabric. The checks themselves are in python_fabric_*.py."""

import sys
from pathlib import Path

import pytest
from harness import BUILD, Lab, skip_required

ENV = {"PYTHONPATH": str(BUILD / "python"), "PYTHONDONTWRITEBYTECODE": "1"}


@pytest.mark.parametrize("checks", ["calls", "safety"])
@pytest.mark.parametrize("scheme", ["shm", "tcp", pytest.param("ucx", marks=pytest.mark.slow)])
def test_the_checks_pass_with_no_warning(lab: Lab, scheme: str, checks: str) -> None:
    if scheme == "ucx" and not (BUILD / "libfarblock-ucx.so").exists():
        skip_required("the ucx plug-in was not built")
    program = Path(__file__).with_name(f"python_fabric_{checks}.py")
    done = lab.run_program(sys.executable, "-X", "dev", program, scheme, env=ENV, timeout=180)
    assert "check_" in done.stdout
    assert "Warning" not in done.stderr and "Traceback" not in done.stderr, done.stderr
