"""`farblock bench`: the effect of each flag."""

import json
import os
import re
import signal
import zlib
from pathlib import Path
from typing import Any

import pytest
from harness import KIB, MIB, Argument, Lab, eventually


def file_volume(lab: Lab, size: Argument = MIB, options: str = "") -> str:
    """The address of v.img, which is all zeros unless it exists."""
    return lab.target("--volume", f"v=file:v.img,size={size}{options}").address


def ram_volume(lab: Lab, spec: str = "4MiB") -> str:
    return lab.target("--volume", f"v=ram:{spec}").address


def written_blocks(lab: Lab, size_bytes: int = 4 * KIB) -> list[int]:
    data = lab.path("v.img").read_bytes()
    return [at // size_bytes for at in range(0, len(data), size_bytes)
            if any(data[at:at + size_bytes])]


def is_running(pid: int) -> bool:
    return any(path.read_text() == "bench-0\n" for path in Path(f"/proc/{pid}").glob("task/*/comm"))


def test_the_figures_agree_with_each_other(lab: Lab) -> None:
    report = lab.json("bench", ram_volume(lab), "--seconds", 0.3, "--io-size", "8k")
    latency = [report["latency_us"][key] for key in ("min", "p50", "p99", "p999", "max")]
    assert 0.3 <= report["seconds"] < 4
    assert (report["errors"], report["pattern"], report["depth"]) == (0, "randread", 32)
    assert report["iops"] == pytest.approx(report["operations"] / report["seconds"])
    assert report["bytes_per_second"] == pytest.approx(report["iops"] * 8192)
    assert latency == sorted(latency) and 0 < latency[0] <= report["latency_us"]["mean"]
    (queue,) = report["queues"]
    polls = queue["poll_hits"] + queue["poll_misses"]
    assert report["poll_hit_rate"] == queue["poll_hits"] / polls


def test_text_has_every_figure(lab: Lab) -> None:
    text = lab.run("bench", ram_volume(lab), "--operations", 123).stdout
    for line in (r"operations +123 in", r"IOPS +\d", r"bandwidth +\d.*/s", r"p99 \d",
                 r"poll hit rate +\d", r"errors +0"):
        assert re.search(line, text)


@pytest.mark.parametrize("flag, depth", [("--depth", 1), ("--transaction-count", 5),
                                         ("--task-count", 24)])
def test_the_depth_is_the_number_in_flight(lab: Lab, flag: str, depth: int) -> None:
    report = lab.json("bench", ram_volume(lab), flag, depth, "--operations", 2400)
    in_flight = report["iops"] * report["latency_us"]["mean"] / 1e6  # Little's law.
    assert 0.6 * depth < in_flight < 1.01 * depth


@pytest.mark.parametrize("batch, submits", [(1, 100), (8, 13), (32, 4)])
def test_batch_size_is_the_requests_for_each_submit(lab: Lab, batch: int, submits: int) -> None:
    report = lab.json("bench", ram_volume(lab), "--batch-size", batch, "--operations", 100)
    assert (report["operations"], report["submits"]) == (100, submits)


def test_sequential_queues_each_walk_their_own_part_with_random_data(lab: Lab) -> None:
    report = lab.json("bench", file_volume(lab), "--pattern", "write", "--overwrite",
                      "--queues", 2, "--operations", 7)
    assert [queue["operations"] for queue in report["queues"]] == [3, 4]
    assert written_blocks(lab) == [0, 1, 2, 128, 129, 130, 131]
    assert len(zlib.compress(lab.path("v.img").read_bytes())) > 7 * 4 * KIB


def test_the_seed_fixes_the_random_offsets(lab: Lab) -> None:
    address = file_volume(lab)
    picks = []
    for seed in (1, 1, 2):
        lab.run("copy", "-", address, input=bytes(MIB), text=False)
        lab.run("bench", address, "--pattern", "randwrite", "--overwrite", "--operations", 40,
                "--seed", seed)
        picks.append(written_blocks(lab))
    assert picks[0] == picks[1] != picks[2]
    assert picks[0][0] < 64 and picks[0][-1] > 192


def test_randrw_mixes_and_never_writes_what_it_read(lab: Lab) -> None:
    report = lab.json("bench", file_volume(lab, "64MiB"), "--pattern", "randrw", "--overwrite",
                      "--operations", 400, "--depth", 1, "--io-size", "64k", "--seed", 1)
    assert 150 < report["reads"] < 250 and report["reads"] + report["writes"] == 400
    data = lab.path("v.img").read_bytes()
    written = sum(any(data[at:at + 16]) for at in range(0, len(data), 64 * KIB))
    assert written > 0.8 * report["writes"]


@pytest.mark.parametrize("flags, size_bytes", [
    ("", 8 * KIB), ("--io-size 24k", 24 * KIB), ("--blocks-per-io 5", 40 * KIB)])
def test_the_io_size(lab: Lab, flags: str, size_bytes: int) -> None:
    lab.run("bench", file_volume(lab, options=",block-size=8192"), "--pattern", "write",
            "--overwrite", "--operations", 1, *flags.split())
    assert written_blocks(lab, KIB) == list(range(size_bytes // KIB))


def test_each_cpu_gets_a_pinned_queue(lab: Lab) -> None:
    address = ram_volume(lab)
    cpus = sorted(os.sched_getaffinity(0), reverse=True)[:2]
    bench = lab.spawn("bench", address, "--seconds", 60, "--json",
                      *(word for cpu in cpus for word in ("--cpu", str(cpu))))

    def pins() -> list[set[int]]:
        threads = sorted((path.read_text(), int(path.parent.name))
                         for path in Path(f"/proc/{bench.pid}").glob("task/*/comm"))
        return [os.sched_getaffinity(thread) for name, thread in threads if name[:6] == "bench-"]

    assert eventually(lambda: pins() == [{cpu} for cpu in cpus])
    bench.send(signal.SIGINT)
    assert [queue["cpu"] for queue in json.loads(bench.output())["queues"]] == cpus
    assert bench.wait() == 1 and "interrupted" in bench.log()


@pytest.mark.parametrize("flags", [
    "--pattern write", "--pattern randwrite", "--pattern randrw",
    "--execution-strategy write_throughput_test",
    "--execution-strategy read_write_data_validity_test"])
def test_writing_to_a_file_needs_overwrite(lab: Lab, flags: str) -> None:
    target = lab.target("--volume", "file=file:v.img,size=1MiB", "--volume", "ram=ram:1MiB")
    words = [*flags.split(), "--operations", "50"]
    assert "--overwrite" in lab.run("bench", f"{target.address}/file", *words, status=1).stderr
    assert written_blocks(lab) == []
    assert lab.json("bench", f"{target.address}/ram", *words)["writes"] > 0


def test_writing_to_a_shared_ram_volume_needs_overwrite(lab: Lab) -> None:
    address = lab.target("--volume", "v=ram:1MiB,shared").address
    writing = ["bench", address, "--pattern", "write", "--operations", "50"]
    assert "is shared" in lab.run(*writing, status=1).stderr
    assert lab.run("copy", address, "-", text=False).stdout == bytes(MIB)
    assert lab.json(*writing, "--overwrite")["writes"] == 50


def test_only_writers_compete_for_a_volume(lab: Lab) -> None:
    address = ram_volume(lab)
    writing = ["bench", address, "--pattern", "write", "--depth", "1"]
    first = lab.spawn(*writing, "--seconds", 60, "--json")
    assert eventually(lambda: is_running(first.pid))
    lab.run("bench", address, "--operations", 10, "--force")
    lab.run(*writing, "--operations", 10, status=1)
    assert "--overwrite" in lab.run(*writing, "--operations", 10, "--force", status=1).stderr
    assert first.running()
    lab.run(*writing, "--operations", 10, "--force", "--overwrite")
    assert json.loads(first.output())["errors"] == 1 and first.wait() == 1


def test_a_lost_target_ends_the_run_after_the_io_timeout(lab: Lab) -> None:
    target = lab.target("--volume", "v=ram:1MiB")
    bench = lab.spawn("bench", target.address, "--seconds", 600, "--io-timeout", 0.3, "--json")
    assert eventually(lambda: is_running(bench.pid))
    target.kill()
    assert bench.wait(20) == 1
    assert json.loads(bench.output())["errors"] > 0 and "read at offset" in bench.log()


@pytest.mark.parametrize("flags, words", [
    ("--io-size 512", "4096-byte blocks"),
    ("--io-size 16k", "up to 8192 bytes"),
    ("--blocks-per-io 4294967295", "up to 8192 bytes"),
    ("--depth 65536", "depth of at most"),
    ("--queues 1024", "at most"),
    ("--pattern read --queues 3", "fewer queues"),
])
def test_what_the_disk_cannot_do_is_refused(lab: Lab, flags: str, words: str) -> None:
    address = ram_volume(lab, "8KiB,block-size=4096")
    assert words in lab.run("bench", address, *flags.split(), status=2).stderr


def doca(lab: Lab, strategy: str, *flags: Argument, **options: Any) -> Any:
    return lab.json("bench", "--execution-strategy", f"{strategy}_test", *flags, **options)


def test_throughput_strategies_walk_block_by_block_with_a_limit_for_each_queue(lab: Lab) -> None:
    flags: list[Argument] = [file_volume(lab), "--run-limit-operation-count", 3, "--queues", 2]
    report = doca(lab, "read_throughput", *flags)
    assert (report["reads"], report["writes"], report["depth"]) == (6, 0, 64)
    doca(lab, "write_throughput", *flags, "--overwrite")
    assert written_blocks(lab, 512) == [0, 1, 2, 1024, 1025, 1026]


@pytest.mark.parametrize("content_bytes", [MIB, 5000])
def test_read_only_validity_compares_every_byte(lab: Lab, content_bytes: int) -> None:
    plain = bytearray(lab.random_file("v.img", MIB).read_bytes()[:content_bytes])
    lab.path("plain").write_bytes(plain)
    flags: list[Argument] = [file_volume(lab), "--storage-plain-content", "plain",
                             "--blocks-per-io", 7, "--queues", 2]
    assert doca(lab, "read_only_data_validity", *flags)["verify"]["checked_bytes"] == content_bytes
    plain[-1] ^= 1
    lab.path("plain").write_bytes(plain)
    done = lab.run("bench", "--execution-strategy", "read_only_data_validity_test", *flags,
                   status=1)
    assert f"offset {content_bytes - 1} differs from plain" in done.stderr


def test_read_write_validity_writes_and_checks_the_whole_volume(lab: Lab) -> None:
    flags: list[Argument] = [file_volume(lab), "--overwrite", "--blocks-per-io", 7]
    assert doca(lab, "read_write_data_validity", *flags)["verify"]["checked_bytes"] == MIB
    assert written_blocks(lab, 512) == list(range(2048))
    plain = lab.random_file("plain", MIB)
    report = doca(lab, "read_write_data_validity", *flags, "--storage-plain-content", plain)
    assert report["verify"]["checked_bytes"] == MIB
    assert lab.path("v.img").read_bytes() == plain.read_bytes()


@pytest.mark.parametrize("name, words", [("missing", "cannot read"), ("empty", "is empty"),
                                         ("large", "is larger than"), (".", "cannot read")])
def test_plain_content_that_cannot_be_right(lab: Lab, name: str, words: str) -> None:
    lab.random_file("empty", 0)
    lab.random_file("large", MIB + 1)
    done = lab.run("bench", ram_volume(lab, "1MiB"), "--storage-plain-content", name, status=None)
    assert done.returncode in (1, 2) and words in done.stderr


@pytest.mark.parametrize("channel", [[], ["--command-channel-name", "mine"]])
def test_the_three_doca_commands_find_each_other(lab: Lab, channel: list[str]) -> None:
    lab.random_file("plain", 128 * 4096)
    assert str(lab.runtime_folder) in lab.run("bench", *channel, status=1).stderr
    target = lab.target("--block-count", 128, "--binary-content", "plain")
    lab.bridge("--storage-server", target.address.removeprefix("tcp://"), *channel)
    report = doca(lab, "read_only_data_validity", "--storage-plain-content", "plain", *channel)
    assert (report["transport"], report["reads"], report["errors"]) == ("vhost", 128, 0)
