"""A target's file volumes beside QEMU's programs, and with syncs that are slow or fail."""

import contextlib
import os
import socket
import time
from pathlib import Path

import pytest
from harness import DISK_FOLDER, MIB, PATIENCE, Lab, eventually, require_program

VOLUME = "v=file:v.img"


@pytest.fixture
def lab():
    """On a filesystem with a device behind it, which /tmp need not be, and with an image."""
    with Lab(DISK_FOLDER) as made:
        made.random_file("v.img", MIB)
        yield made


def qemu_io(lab, *flags, status):
    command = (require_program("qemu-io"), "-f", "raw", *flags, "-c", "read 0 512", "v.img")
    return lab.run_program(*command, status=status).stderr


def start_machine(lab, read_only):
    """A paused virtual machine with the image as its disk; None if QEMU cannot get its locks."""
    machine = lab.spawn_program(
        *(require_program("qemu-system-x86_64"), "-S", "-nodefaults", "-display", "none"),
        *("-drive", f"if=virtio,format=raw,file=v.img,readonly={'on' if read_only else 'off'}"),
        *("-qmp", "unix:qmp.sock,server=on,wait=off"),
    )
    with socket.socket(socket.AF_UNIX) as monitor, contextlib.suppress(ConnectionError):
        path = str(lab.path("qmp.sock"))
        assert eventually(lambda: not machine.running() or monitor.connect_ex(path) == 0)
        if machine.running():
            # QEMU greets at once, but answers only when its devices are there.
            monitor.settimeout(PATIENCE)
            monitor.sendall(b'{"execute": "qmp_capabilities"}')
            if any('"return"' in line for line in monitor.makefile()):
                return machine
    assert machine.wait() == 1 and "lock" in machine.log()
    return None


def with_syncs(lab, fault):
    """A target whose syncs of the image have one of strace's faults injected."""
    strace = [require_program("strace"), "-D", "-f", "-o", "trace", "-P", lab.path("v.img")]
    strace += ["--trace=fdatasync", f"--inject=fdatasync:{fault}"]
    return lab.target("--volume", VOLUME, prefix=strace)


def test_qemu_keeps_off_a_file_that_is_served(lab):
    target = lab.target("--volume", VOLUME)
    assert not start_machine(lab, read_only=False)
    assert not start_machine(lab, read_only=True)
    assert "lock" in qemu_io(lab, status=1)
    qemu_io(lab, "-r", "--force-share", status=0)
    target.stop()
    qemu_io(lab, status=0)


def test_qemu_may_read_but_not_change_a_file_that_is_served_read_only(lab):
    lab.target("--volume", f"{VOLUME},read-only")
    assert "lock" in qemu_io(lab, status=1)
    resize = (require_program("qemu-img"), "resize", "-f", "raw", "v.img", "2M")
    assert "lock" in lab.run_program(*resize, status=1).stderr
    assert start_machine(lab, read_only=True)


@pytest.mark.parametrize("machine_only_reads", [False, True])
def test_a_machine_s_disk_is_served_only_if_both_just_read(lab, machine_only_reads):
    assert start_machine(lab, machine_only_reads)
    writer, reader = (
        lab.spawn("target", "--listen", "tcp://127.0.0.1:0", "--volume", VOLUME + options)
        for options in ("", ",read-only")
    )
    for refused in [writer] if machine_only_reads else [writer, reader]:
        assert refused.wait() == 1
        assert "cannot serve v.img: it is in use" in refused.log()
    if machine_only_reads:
        reader.wait_until_ready()


def test_a_successor_waits_for_a_killed_target_s_locks(lab):
    first = lab.target("--volume", VOLUME)
    successor = lab.spawn("target", "--listen", "tcp://127.0.0.1:0", "--volume", VOLUME)
    successor.wait_for_log("workers:")
    time.sleep(0.1)
    assert "volume v" not in successor.log()
    first.kill()
    successor.wait_until_ready()


def test_a_flush_is_answered_only_after_its_sync(lab):
    target = with_syncs(lab, "delay_enter=1s")
    start = time.monotonic()
    lab.run("copy", lab.random_file("source", 4096), target.address)
    assert time.monotonic() - start >= 1


@pytest.mark.parametrize("through_bridge", [False, True])
def test_a_failed_sync_reaches_the_client_the_log_and_the_exit_status(lab, through_bridge):
    target = with_syncs(lab, "error=EIO")
    server = lab.bridge("--disk", f"v.sock={target.address}") if through_bridge else target
    failure = lab.run("copy", lab.random_file("source", 4096), server.address, status=1).stderr
    assert "flush" in failure
    assert "cannot sync v.img: Input/output error" in target.log()
    assert target.stop() == 1


@pytest.mark.slow
def test_a_target_whose_last_sync_outlasts_4_seconds_exits_1(lab):
    target = with_syncs(lab, "delay_enter=6s")
    assert target.stop() == 1
    assert "did not stop cleanly" in target.log()


@pytest.mark.parametrize("options", ["", ",direct,block-size=4k"])
def test_verified_io_passes_where_io_uring_is_forbidden(lab, options):
    strace = [require_program("strace"), "-D", "-f", "-o", "trace", "--seccomp-bpf"]
    strace += ["--trace=io_uring_setup", "--inject=io_uring_setup:error=EPERM"]
    target = lab.target("--volume", VOLUME + options, prefix=strace)
    assert "io_uring cannot be used here" in target.log()
    result = lab.json(
        *("bench", target.address, "--pattern", "randrw", "--verify", "--overwrite"),
        *("--operations", 2000),
    )
    assert result["errors"] == 0 and result["verify"]["checked_bytes"] > 0


@pytest.mark.parametrize("closing", [">&-", "2>&-", "<&- >&- 2>&-"])
def test_what_goes_to_a_closed_stream_does_not_reach_the_volume(lab, closing):
    image = lab.random_file("v.img", 4096)
    content = image.read_bytes()
    shell = ("sh", "-c", f'exec "$@" {closing}', "sh")
    target = lab.spawn("target", "--listen", "shm:t.sock", "--volume", "v=file:v.img", prefix=shell)
    assert eventually(lambda: lab.run("info", "shm:t.sock", status=None).returncode == 0)
    assert (target.stop(), image.read_bytes()) == (0, content)


@pytest.mark.parametrize("listen", ["shm:t.sock", "tcp://127.0.0.1:0"])
def test_a_sparse_file_in_ram_is_read_whole_stays_sparse_and_may_be_shortened(listen):
    with Lab("/dev/shm") as lab:
        image = lab.random_file("v.img", 8 * MIB)
        os.truncate(image, 16 * MIB)
        allocated = image.stat().st_blocks
        target = lab.daemon("target", "--listen", listen, "--volume", VOLUME)
        reads = ("bench", target.address, "--pattern", "read", "--operations", 8192)
        lab.path("copy").write_bytes(image.read_bytes())
        result = lab.json(*reads, "--storage-plain-content", "copy")
        assert result["verify"]["checked_bytes"] == 32 * MIB
        assert image.stat().st_blocks == allocated
        status = Path(f"/proc/{target.pid}/status").read_text()
        assert int(status.split("RssShmem:")[1].split()[0]) * 1024 >= 8 * MIB, "it was not mapped"

        os.truncate(image, 2 * MIB + 512)
        lab.run(*reads, status=1)
        target.wait_for_log("has shortened it; ")
        lab.run(*reads[:-1], 512, status=1)
