"""bench/run works from end to end. What it measures here means nothing."""

import json

import pytest
from harness import BUILD, ROOT, Lab

RUN = ROOT / "bench/run"


@pytest.mark.slow
def test_ratios_and_the_exit_status_follow_from_the_samples(lab: Lab) -> None:
    done = lab.run_program(RUN, "--build", BUILD, "--rounds", 1, "--seconds", "0.1",
                           "--size-mib", 8, "--json", "out.json", "shm-read", "tcp-write",
                           status=None)
    assert done.returncode in (0, 3), done.stdout + done.stderr
    shm = {case["name"]: case for case in json.loads(lab.path("out.json").read_text())}["shm-read"]
    (ours,), (floor,) = shm["samples"]["farblock"], shm["samples"]["memcpy"]
    ratio = ours["operations/s"] / floor["operations/s"]
    assert [goal["values"] for goal in shm["goals"]] == [[ratio]] * len(shm["goals"])
    missed = any(ratio < goal["at_least"] for goal in shm["goals"])
    assert (done.returncode == 3) == ("MISSED" in done.stdout) == missed


def test_an_unknown_case_is_wrong_usage(lab: Lab) -> None:
    assert "--list" in lab.run_program(RUN, "shm-raed", status=2).stderr
