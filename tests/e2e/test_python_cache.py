"""examples/python: the cache of tensor pages, and the program that lends it memory."""

import importlib.util
import re
import sys
from pathlib import Path

import pytest
from harness import BUILD, ROOT, Lab, skip_required
from pages import Reader

EXAMPLES = ROOT / "examples/python"
ENV = {"PYTHONPATH": f"{BUILD / 'python'}:{EXAMPLES}", "PYTHONDONTWRITEBYTECODE": "1"}
SUMMARY = r"[1-9]\d* pages came from the peer's memory and [1-9]\d* from the volume; [1-9]\d* were"


def test_the_example_runs_as_its_header_says(lab: Lab) -> None:
    header = (EXAMPLES / "page_cache.py").read_text().split('"""')[1]
    start_target, start_lender, run = re.findall(r"^    (\S.*)$", header, re.M)
    lab.env.update(ENV)
    python = {"python3 examples/": f"{sys.executable} -X dev {ROOT}/examples/"}
    target = Reader(lab, {":7420": ":0"}).start(start_target)
    lender = Reader(lab, python).start(start_lender)
    printed = Reader(lab, python | {"tcp://127.0.0.1:7420": target.address}).run(run)
    assert re.match(SUMMARY, printed)
    assert lender.running() and lender.log() == ""


@pytest.mark.slow
def test_the_cache_is_right_with_numpy_and_torch_and_outlives_its_peer(lab: Lab) -> None:
    if importlib.util.find_spec("torch") is None:
        skip_required("PyTorch is not installed")
    target = lab.target("--volume", "pages=ram:64KiB", "--volume", "pages-large=ram:32MiB")
    lender = lab.spawn_program(sys.executable, EXAMPLES / "memory_lender.py", "shm:lender.sock",
                               env=ENV)
    lender.wait_until_ready()
    done = lab.run_program(sys.executable, "-X", "dev",
                           Path(__file__).with_name("python_cache_checks.py"),
                           f"{target.address}/pages", lender.address, lender.pid,
                           env=ENV | {"OMP_NUM_THREADS": "1"}, timeout=180)
    assert re.match(SUMMARY, done.stdout)
    assert done.stderr.count("going on with the volume alone") == 1
