"""`farblock copy` gives exit status 0 only for a state that its source was in."""

import mmap
import os
import time
from collections.abc import Callable
from pathlib import Path

import pytest
import storage_daemon
from harness import KIB, MIB, Lab, eventually, skip_required
from test_copy import copy_from_pipe, loop_device_fixture, serve  # noqa: F401
from test_upgrade import OLD

# More than a copy holds in memory, except on tcp, where a target that is slow to answer counts as
# distant, and may be read to its end at once.
SIZE = 8 * MIB
ON_SHM = ("--listen", "shm:t.sock")
NEW = b"n" * 4 * KIB


def copy_to_pipe(lab: Lab, source: str, meanwhile: Callable[[], object],
                 *flags: str) -> tuple[int, str, bytes]:
    """Calls `meanwhile` when the source's start has been read and its end has not."""
    copy = lab.spawn("copy", source, "-", *flags)
    assert copy.popen.stdout
    data = copy.popen.stdout.read(MIB)
    assert len(data) == MIB, copy.log()
    meanwhile()
    data += copy.popen.stdout.read()
    return copy.wait(), copy.log(), data


def copy_around(lab: Lab, source: str, meanwhile: Callable[[], object],
                *flags: str) -> tuple[int, str]:
    return copy_to_pipe(lab, source, meanwhile, *flags)[:2]


def check_torn(outcome: tuple[int, str], why: str = "") -> None:
    assert outcome[0] == 1 and "was written during the copy" in outcome[1], outcome
    assert why in outcome[1]


def write_start(path: Path | str) -> None:
    with open(path, "r+b", 0) as file:
        file.write(NEW)
        os.fsync(file.fileno())


@pytest.mark.parametrize("way, volume", [("tcp", f"file:v.img,size={SIZE}"),
                                         ("shm", f"ram:{SIZE}")])
def test_a_volume_that_is_written_meanwhile_is_copied_as_it_was(
    lab: Lab, way: str, volume: str
) -> None:
    address = serve(lab, volume, way)
    # Each replaces data with data, data with holes, and holes with data.
    first, second = (b"1" * MIB + bytes(MIB)) * 4, bytes(5 * MIB) + b"2" * 3 * MIB

    def write(data: bytes) -> Callable[[], object]:
        return lambda: lab.run("copy", "-", address, input=data, text=False)

    write(first)()
    assert copy_to_pipe(lab, address, write(second)) == (0, "", first)
    assert copy_to_pipe(lab, address, write(first)) == (0, "", second)
    write(b"3" * SIZE)()
    status, said, data = copy_to_pipe(lab, address, write(b"4" * SIZE), "--allow-inconsistent")
    assert (status, said, data[:1]) == (0, "", b"3")
    assert way == "tcp" or data[-1:] == b"4"


def test_a_bridge_gives_no_snapshot_so_a_write_fails_the_copy(lab: Lab) -> None:
    lab.random_file("v.img", SIZE)
    target = lab.target("--volume", "v=file:v.img,shared")
    source = lab.bridge("--disk", f"v.sock={target.address}").address

    def write(data: bytes) -> Callable[[], object]:
        return lambda: lab.run("copy", "-", target.address, input=data, text=False)

    check_torn(copy_around(lab, source, write(NEW)), "use the address of the volume's target")
    check_torn(copy_around(lab, source, write(bytes(4 * KIB))))
    assert copy_around(lab, source, write(NEW), "--allow-inconsistent") == (0, "")


def test_a_snapshot_that_runs_out_of_space_fails_the_copy_and_not_the_writer(lab: Lab) -> None:
    old = lab.random_file("old.img", SIZE).read_bytes()
    new = lab.random_file("new.img", SIZE, seed=2).read_bytes()
    small = lab.own_mounts("mkdir small; mount -t tmpfs -o size=12m x small; cp old.img small/v")
    address = lab.target(*ON_SHM, "--volume", "v=file:small/v", prefix=small).address
    status, said, data = copy_to_pipe(lab, address, lambda: lab.run("copy", "new.img", address))
    assert status == 1 and "out of space for the snapshot" in said and old.startswith(data)
    assert lab.run("copy", address, "-", text=False).stdout == new


def test_a_snapshot_gives_its_space_to_the_writer_of_another_volume(lab: Lab) -> None:
    lab.random_file("old.img", SIZE)
    new = lab.random_file("new.img", SIZE, seed=2).read_bytes()
    small = lab.own_mounts(f"mkdir small; mount -t tmpfs -o size={SIZE * 9 // 4} x small; "
                           f"cp old.img small/v; truncate -s {SIZE} small/other")
    address = lab.target(*ON_SHM, "--pool", "dir:small", prefix=small).address

    def write_both() -> None:
        for name in ("v", "other"):
            lab.run("copy", "new.img", f"{address}/{name}")

    status, said, _ = copy_to_pipe(lab, f"{address}/v", write_both)
    assert status == 1 and "out of space for the snapshot" in said
    assert lab.run("copy", f"{address}/other", "-", text=False).stdout == new


def test_part_of_a_block_is_not_written_to_a_shared_volume(lab: Lab) -> None:
    image = lab.random_file("v.img", 2 * MIB, seed=2)
    old = image.read_bytes()
    address = serve(lab, "file:v.img,shared,block-size=4k")
    source = lab.random_file("in.img", MIB + 512)
    assert "multiple of 4096" in lab.run("copy", source, address, status=1).stderr
    assert "multiple of 4096" in lab.run("copy", "-", address, input="x" * 512, status=1).stderr
    assert image.read_bytes() == old
    os.truncate(source, MIB + 4 * KIB)
    lab.run("copy", source, address)
    assert image.read_bytes() == source.read_bytes() + old[MIB + 4 * KIB:]


def test_another_vhost_user_servers_disk_that_is_written_meanwhile(lab: Lab) -> None:
    image = lab.random_file("v.img", SIZE)
    source = storage_daemon.serve(lab, storage_daemon.file_node("v.img"))
    check_torn(copy_around(lab, source, lambda: write_start(image)))


@pytest.mark.slow
def test_a_volume_of_the_last_releases_target_which_counts_no_writes(lab: Lab) -> None:
    if not OLD.exists():
        skip_required("the last release is not built; run scripts/build-released")
    lab.random_file("v.img", SIZE)
    target = lab.spawn_program(OLD, "target", "--listen", "shm:t.sock", "--volume", "v=file:v.img")
    target.wait_until_ready()
    assert copy_around(lab, target.address, lambda: None) == (0, "")
    check_torn(copy_around(lab, target.address,
                           lambda: lab.run("copy", "-", target.address, input=NEW, text=False)),
               "too old")


def test_a_writer_that_is_idle_does_no_harm(lab: Lab) -> None:
    image = lab.random_file("v.img", SIZE)
    address = serve(lab, "file:v.img")
    with copy_from_pipe(lab, address) as (_, pipe):
        pipe.write(b"x" * MIB)
        assert eventually(lambda: image.read_bytes()[:MIB] == b"x" * MIB)
        lab.run("copy", address, "out.img")
        assert copy_around(lab, address, lambda: None) == (0, "")
        assert copy_around(lab, "v.img", lambda: None) == (0, "")
    assert lab.path("out.img").read_bytes() == image.read_bytes()


@pytest.mark.parametrize("written", [False, True])
def test_a_target_that_restarts_meanwhile(lab: Lab, written: bool) -> None:
    old = lab.random_file("v.img", SIZE).read_bytes()
    arguments = ("--listen", "shm:t.sock", "--volume", "v=file:v.img")
    target = lab.target(*arguments)

    def restart() -> None:
        if written:
            lab.run("copy", "-", target.address, input=NEW, text=False)
        target.kill()
        lab.target(*arguments)

    status, said, data = copy_to_pipe(lab, target.address, restart)
    if written:
        assert status == 1 and "the snapshot ended" in said and old.startswith(data)
    else:
        assert (status, data) == (0, old)


def test_a_file_that_is_written_or_grows_meanwhile(lab: Lab) -> None:
    image = lab.random_file("in.img", SIZE)
    check_torn(copy_around(lab, "in.img", lambda: write_start(image)))
    check_torn(copy_around(lab, "in.img", lambda: os.truncate(image, 2 * SIZE)))
    assert copy_around(lab, "in.img", image.read_bytes) == (0, "")
    assert copy_around(lab, "in.img", lambda: image.chmod(0o600)) == (0, "")
    assert copy_around(lab, "in.img", lambda: os.truncate(image, SIZE))[0] == 1


def test_a_long_copy_fails_soon_after_the_write_and_not_at_its_end(lab: Lab) -> None:
    image = lab.random_file("in.img", SIZE)
    copy = lab.spawn("copy", "in.img", "-")
    assert copy.popen.stdout and copy.popen.stdout.read(MIB)
    write_start(image)
    time.sleep(1.1)  # It looks once a second.
    assert len(copy.popen.stdout.read()) < SIZE - MIB
    check_torn((copy.wait(), copy.log()))


@pytest.mark.parametrize("mapped", ["before", "meanwhile"])
def test_a_write_that_leaves_the_files_time_as_it_was(lab: Lab, mapped: str) -> None:
    image = lab.random_file("in.img", SIZE)
    first = image.stat()

    def map_image() -> mmap.mmap:
        with image.open("r+b") as file:
            return mmap.mmap(file.fileno(), 0)

    early = map_image() if mapped == "before" else None

    def write() -> None:
        with early or map_image() as memory:
            memory[:len(NEW)] = NEW
        os.utime(image, ns=(first.st_atime_ns, first.st_mtime_ns))

    check_torn(copy_around(lab, "in.img", write))


def test_a_device_that_is_written_behind_its_cache(lab: Lab, loop_device: str) -> None:
    check_torn(copy_around(lab, loop_device, lambda: write_start(lab.path("device.img"))))


def test_a_read_only_volume_whose_device_is_written_meanwhile(lab: Lab, loop_device: str) -> None:
    source = serve(lab, f"file:{loop_device},read-only")
    assert copy_around(lab, source, lambda: None) == (0, "")
    check_torn(copy_around(lab, source, lambda: write_start(loop_device)))


@pytest.mark.parametrize("source", ["file", "volume"])
def test_a_source_that_nobody_writes_is_read_once(lab: Lab, source: str) -> None:
    lab.random_file("in.img", SIZE)
    reader, terminal = os.openpty()
    with open(reader, "rb", 0) as screen, open(terminal, "wb", 0) as stream:
        lab.run("copy", "in.img" if source == "file" else serve(lab, "file:in.img"), "out.img",
                stderr=stream)
        stream.write(b"end")
        shown = b""
        while not shown.endswith(b"end"):
            shown += screen.read(4096)
    assert b"100%" in shown and b"again" not in shown
