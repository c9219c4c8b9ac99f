"""How the daemons wait: their workers under a CPU quota, busy polling, and `bench --rate`."""

import os
from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import Argument, Lab, Process, eventually, skip_required

VOLUME = ("--volume", "v=ram:4MiB")


@pytest.fixture
def half_a_core() -> Iterator[list[Argument]]:
    """A prefix that runs a command in a new cgroup with that quota. Name it before `lab`."""
    top = Path("/sys/fs/cgroup")
    version_1 = (top / "cpu/cpu.cfs_quota_us").exists()
    group = (top / "cpu" if version_1 else top) / f"farblock-test-{os.getpid()}"
    try:
        group.mkdir()
    except OSError as error:
        skip_required(f"a cgroup cannot be made: {error}")
    try:
        quota = group / ("cpu.cfs_quota_us" if version_1 else "cpu.max")
        if not quota.exists():
            skip_required("the cpu controller of cgroups is not enabled")
        quota.write_text("50000")
        yield ["sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', group]
    finally:
        group.rmdir()


def workers_of(daemon: Process) -> list[Path]:
    return [task for task, name in daemon.threads().items() if name.startswith("fb-worker-")]


def states_of_workers(daemon: Process) -> set[str]:
    """R is running or runnable, and S asleep."""
    return {(task / "stat").read_text().rpartition(") ")[2][0] for task in workers_of(daemon)}


def test_the_default_number_of_workers_follows_a_cpu_quota(half_a_core, lab: Lab) -> None:
    target = lab.target(*VOLUME, prefix=half_a_core)
    bridge = lab.bridge("--disk", f"v.sock={target.address}", prefix=half_a_core)
    for daemon in (target, bridge):
        assert "workers: 1, unpinned" in daemon.log()
        assert eventually(lambda: len(workers_of(daemon)) == 1)  # A thread names itself.
    report = lab.json("bench", bridge.address, "--pattern", "randrw", "--verify", "--queues", 2,
                      "--operations", 2000)
    assert (report["operations"], report["errors"]) == (2000, 0)


@pytest.mark.parametrize("flags, state", [((), "S"), (("--busy-poll",), "R")])
def test_workers_sleep_after_work_unless_they_are_to_poll(lab: Lab, flags, state: str) -> None:
    one_worker = ("--cpu", min(os.sched_getaffinity(0)))
    target = lab.target("--listen", "shm:t.sock", *VOLUME, *one_worker, *flags)
    bridge = lab.bridge("--disk", f"v.sock={target.address}", *one_worker, *flags)
    report = lab.json("bench", bridge.address, "--pattern", "randrw", "--verify",
                      "--operations", 200)
    assert (report["operations"], report["errors"]) == (200, 0)
    for daemon in (bridge, target):
        assert ("busy polling" in daemon.log()) == bool(flags)
        assert eventually(lambda: all(states_of_workers(daemon) == {state} for _ in range(50)))
        assert daemon.stop() == 0


def test_busy_polling_with_less_than_a_core_for_each_worker_is_named(half_a_core, lab: Lab) -> None:
    core = ("--cpu", str(min(os.sched_getaffinity(0))))
    for prefix, flags, words in ((half_a_core, (), "allows 0.5 for 1"), ([], core * 2, " for 2, ")):
        target = lab.target(*VOLUME, "--busy-poll", *flags, prefix=prefix)
        assert target.stop() == 0
        assert words in target.log()


def test_busy_polling_can_be_set_in_a_file(lab: Lab) -> None:
    lab.path("t.toml").write_text('listen = "shm:t.sock"\nbusy-poll = true\n')
    assert "busy polling" in lab.target("--config", "t.toml").log()


@pytest.mark.parametrize("queues", [1, 3])
def test_a_paced_run_never_gets_ahead_of_its_rate(lab: Lab, queues: int) -> None:
    report = lab.json("bench", lab.target(*VOLUME).address, "--rate", 200, "--operations", 60,
                      "--queues", queues)
    assert (report["operations"], report["rate"], report["errors"]) == (60, 200, 0)
    assert report["seconds"] >= 59 / 200


def test_a_paced_run_ends_at_its_time_and_not_at_its_next_request(lab: Lab) -> None:
    report = lab.json("bench", lab.target(*VOLUME).address, "--rate", 1, "--queues", 100,
                      "--depth", 1, "--seconds", 0.9)
    assert report["operations"] == 1
    assert report["seconds"] < 50  # The last queue's first request is due after 99 s.


def test_the_time_that_a_full_queue_holds_a_paced_request_back_is_latency(lab: Lab) -> None:
    report = lab.json("bench", lab.target(*VOLUME).address, "--rate", 10**9, "--depth", 1,
                      "--operations", 2000)
    assert report["latency_us"]["max"] > 0.99e6 * report["seconds"] - 2


def test_a_rate_goes_with_no_batch_size_and_is_not_zero(lab: Lab) -> None:
    assert "not both" in lab.run("bench", "shm:x", "--rate", 5, "--batch-size", 2, status=2).stderr
    assert "--rate" in lab.run("bench", "shm:x", "--rate", 0, status=2).stderr
