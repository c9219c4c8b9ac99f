"""`farblock copy`."""

import os
import pty
import random
import re
import select
import socket
import struct
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedWriter
from pathlib import Path

import pytest
import storage_daemon
from harness import KIB, MIB, Lab, Process, eventually, require_program


def serve(lab: Lab, volume: str, way: str = "tcp") -> str:
    """The address of `volume` over tcp, shm, or a bridge and tcp."""
    target = lab.target("--listen", "shm:t.sock" if way == "shm" else "tcp://127.0.0.1:0",
                        "--volume", f"v={volume}")
    if way == "bridge":
        return lab.bridge("--storage-server", target.address, "--vhost", "v.sock").address
    return f"{target.address}/v"


def content(lab: Lab, address: str) -> bytes:
    return bytes(lab.run("copy", address, "-", text=False).stdout)


def allocated_bytes(path: Path) -> int:
    return path.stat().st_blocks * 512


def sparse_file(lab: Lab, name: str) -> Path:
    """24 MiB with 192 KiB of data, real holes, and zeros that were written."""
    data = random.Random(2).randbytes(64 * KIB)
    with lab.path(name).open("wb") as file:
        file.truncate(24 * MIB)
        for offset in (MIB + 4 * KIB, 5 * MIB - 32 * KIB, 20 * MIB):
            file.seek(offset)
            file.write(data)
        file.seek(8 * MIB)
        file.write(bytes(4 * MIB))
    return lab.path(name)


@contextmanager
def copy_from_pipe(lab: Lab, *arguments: str | float) -> Iterator[tuple[Process, BufferedWriter]]:
    os.mkfifo(lab.path("pipe"))
    copy = lab.spawn("copy", "pipe", *map(str, arguments))
    with lab.path("pipe").open("wb") as pipe:
        yield copy, pipe


@pytest.mark.parametrize("way", ["tcp", "shm", "bridge", "qemu"])
def test_a_file_goes_in_and_comes_back(lab: Lab, way: str) -> None:
    source = lab.random_file("in.img", 20 * MIB)
    volume = lab.random_file("v.img", 20 * MIB, seed=2)
    address = (storage_daemon.serve(lab, storage_daemon.file_node("v.img")) if way == "qemu"
               else serve(lab, "file:v.img", way))
    done = lab.run("copy", source, address)
    lab.run("copy", address, "out.img")
    assert (done.stdout, done.stderr) == ("", "")
    assert volume.read_bytes() == source.read_bytes() == lab.path("out.img").read_bytes()


@pytest.mark.parametrize("size_bytes", [1, 4097, MIB, 2 * MIB + 513])
@pytest.mark.parametrize("through_pipe", [False, True])
def test_all_after_the_source_stays(lab: Lab, size_bytes: int, through_pipe: bool) -> None:
    old = lab.random_file("v.img", 3 * MIB, seed=2).read_bytes()
    new = lab.random_file("in.img", size_bytes).read_bytes()
    address = serve(lab, "file:v.img,block-size=65536")
    lab.run("copy", "-" if through_pipe else "in.img", address, input=new, text=False)
    assert content(lab, address) == new + old[size_bytes:]


def test_between_disks_of_different_block_sizes(lab: Lab) -> None:
    small = lab.random_file("small.img", 3 * MIB + 512).read_bytes()
    large = lab.random_file("large.img", 4 * MIB, seed=2).read_bytes()
    source = serve(lab, "file:small.img,read-only", "shm")
    destination = serve(lab, "file:large.img,block-size=65536", "bridge")
    lab.run("copy", source, destination)
    assert content(lab, destination) == small + large[len(small):]


@pytest.mark.parametrize("way", ["tcp", "bridge"])
def test_holes_replace_old_data_and_stay_holes(lab: Lab, way: str) -> None:
    source = sparse_file(lab, "in.img")
    volume = lab.random_file("v.img", 24 * MIB)
    old = lab.random_file("old.img", 30 * MIB)
    address = serve(lab, "file:v.img", way)
    lab.run("copy", source, address)
    lab.run("copy", address, old)
    lab.run("copy", address, "new.img")
    for copy in (volume, old, lab.path("new.img")):
        assert copy.read_bytes() == source.read_bytes()
        assert allocated_bytes(copy) < MIB


def relay_without_write_zeroes(listener: socket.socket, server_path: Path) -> None:
    """Passes one vhost-user client on, and hides that feature from it."""
    get_features, write_zeroes = 1, 1 << 14
    with listener.accept()[0] as client, socket.socket(socket.AF_UNIX) as server:
        server.connect(str(server_path))
        while True:
            sender = select.select([client, server], [], [])[0][0]
            header, fds, _, _ = socket.recv_fds(sender, 12, 8, socket.MSG_WAITALL)
            if not header:
                return
            request, _, size = struct.unpack("<III", header)
            body = sender.recv(size, socket.MSG_WAITALL) if size else b""
            if request == get_features and sender is server:
                body = struct.pack("<Q", struct.unpack("<Q", body)[0] & ~write_zeroes)
            socket.send_fds(client if sender is server else server, [header + body], fds)
            for fd in fds:
                os.close(fd)


def test_a_disk_with_no_write_zeroes_gets_its_zeros_as_data(lab: Lab) -> None:
    source = sparse_file(lab, "in.img")
    volume = lab.random_file("v.img", 24 * MIB)
    storage_daemon.serve(lab, storage_daemon.file_node("v.img"), "real")
    with socket.create_server(str(lab.path("old.sock")), family=socket.AF_UNIX) as listener:
        threading.Thread(target=relay_without_write_zeroes, daemon=True,
                         args=(listener, lab.path("real.sock"))).start()
        lab.run("copy", source, "vhost:old.sock")
    assert volume.read_bytes() == source.read_bytes()
    assert allocated_bytes(volume) >= 24 * MIB


def test_more_runs_of_zeros_than_the_queue_holds(lab: Lab) -> None:
    data = (b"x" * 4096 + bytes(4096)) * 512
    lab.random_file("v.img", len(data))
    address = serve(lab, "file:v.img")
    lab.run("copy", "-", address, input=data, text=False)
    assert content(lab, address) == data


def test_a_huge_hole_is_not_read(lab: Lab) -> None:
    with lab.path("in.img").open("wb") as file:
        file.seek(2**40 - 3)
        file.write(b"end")
    lab.run("copy", "in.img", serve(lab, "file:v.img,size=1TiB"))
    with lab.path("v.img").open("rb") as volume:
        volume.seek(-4, os.SEEK_END)
        assert volume.read() == b"\0end"


def test_holes_go_to_a_pipe_as_zeros(lab: Lab) -> None:
    source = sparse_file(lab, "in.img")
    assert content(lab, "in.img") == source.read_bytes()


def test_standard_streams_that_are_files_keep_their_positions(lab: Lab) -> None:
    data = sparse_file(lab, "in.img").read_bytes()
    lab.path("out.img").write_bytes(b"before")
    with lab.path("in.img").open("rb", 0) as source, lab.path("out.img").open("ab") as out:
        source.seek(100)
        lab.run("copy", "-", "-", stdin=source, stdout=out)
    assert lab.path("out.img").read_bytes() == b"before" + data[100:]


@pytest.fixture(name="loop_device")
def loop_device_fixture(lab: Lab) -> Iterator[str]:
    """Over device.img, of 32 MiB."""
    lab.random_file("device.img", 32 * MIB, seed=3)
    made = lab.run_program(require_program("losetup"), "--find", "--show", "device.img",
                           status=None)
    if made.returncode != 0:
        pytest.skip(f"no loop device: {made.stderr}")
    yield made.stdout.strip()
    lab.run_program(require_program("losetup"), "--detach", made.stdout.strip())


def test_block_devices_on_either_side(lab: Lab, loop_device: str) -> None:
    old = lab.path("device.img").read_bytes()
    source = sparse_file(lab, "in.img")
    os.truncate(source, 23 * MIB + 100)
    address = serve(lab, "ram:33MiB")
    assert "does not fit" in lab.run("copy", address, loop_device, status=1).stderr
    with open(os.open(loop_device, os.O_RDONLY | os.O_EXCL), "rb"):  # As a mount holds it.
        assert "busy" in lab.run("copy", source, loop_device, status=1).stderr
    lab.run("copy", source, loop_device)
    lab.run("copy", loop_device, address)
    expected = source.read_bytes() + old[23 * MIB + 100:]
    assert lab.path("device.img").read_bytes() == expected
    assert content(lab, address) == expected + bytes(MIB)


def test_a_file_that_does_not_fit_is_refused_before_any_write(lab: Lab) -> None:
    source = lab.random_file("in.img", 4 * MIB + 1)
    address = serve(lab, "ram:4MiB")
    with source.open("rb") as file:
        for side in ("in.img", "-"):
            error = lab.run("copy", side, address, stdin=file, status=1).stderr
            assert "4194305" in error and "4194304" in error and "nothing was written" in error
    assert content(lab, address) == bytes(4 * MIB)


def test_a_pipe_that_does_not_fit_ends_at_its_first_byte_too_many(lab: Lab) -> None:
    address = serve(lab, "ram:2304KiB")
    with copy_from_pipe(lab, address) as (copy, pipe):
        pipe.write(b"x" * (2304 * KIB + 1))
        pipe.flush()
        assert copy.wait() == 1
    assert "does not fit" in copy.log() and "the first 2097152 bytes were written" in copy.log()
    assert content(lab, address) == b"x" * 2 * MIB + bytes(256 * KIB)


def test_a_pipe_may_pause_for_longer_than_the_timeout(lab: Lab) -> None:
    address = serve(lab, "ram:32MiB")
    with copy_from_pipe(lab, address, "--io-timeout", 2) as (copy, pipe):
        pipe.write(b"x" * 31 * MIB)
        with pytest.raises(subprocess.TimeoutExpired):
            copy.wait(3)
        pipe.write(b"y" * MIB)
    assert copy.wait() == 0
    assert content(lab, address) == b"x" * 31 * MIB + b"y" * MIB


def test_a_lost_target_ends_a_copy_whose_pipe_stays_open(lab: Lab) -> None:
    target = lab.target("--volume", "v=file:v.img,size=8MiB")
    with copy_from_pipe(lab, target.address, "--io-timeout", 0.5) as (copy, pipe):
        pipe.write(b"x" * MIB)
        target.kill()
        pipe.write(b"x" * 512 * KIB)
        assert copy.wait(20) == 1
    assert f"cannot write {target.address}" in copy.log() and "bytes were written" in copy.log()


def test_only_force_takes_a_volume_from_its_writer_and_only_for_a_copy_that_fits(lab: Lab) -> None:
    lab.random_file("large.img", 9 * MIB)
    new = lab.random_file("in.img", 8 * MIB).read_bytes()
    address = serve(lab, "file:v.img,size=8MiB")
    with copy_from_pipe(lab, address) as (first, pipe):
        pipe.write(b"x" * MIB)
        lab.run("info", address)
        lab.run("copy", address, "out.img", "--force")
        lab.run("copy", "in.img", address, status=1)
        lab.run("copy", "large.img", address, "--force", status=1)
        pipe.write(b"y" * MIB)
        assert eventually(lambda: lab.path("v.img").read_bytes()[2 * MIB - 1] == ord("y"))
        lab.run("copy", "in.img", address, "--force")
        pipe.write(b"z" * 512 * KIB)
    assert first.wait() == 1
    assert content(lab, address) == new


def test_a_read_only_volume_is_refused(lab: Lab) -> None:
    lab.random_file("in.img", MIB)
    lab.random_file("v.img", MIB, seed=2)
    address = serve(lab, "file:v.img,read-only")
    assert "read-only" in lab.run("copy", "in.img", address, status=1).stderr


def test_nothing_is_copied_onto_itself(lab: Lab) -> None:
    data = lab.random_file("v.img", MIB).read_bytes()
    os.link(lab.path("v.img"), lab.path("hard"))
    os.symlink("v.img", lab.path("soft"))
    for other in ("v.img", "./v.img", "hard", "soft"):
        assert "the same" in lab.run("copy", "v.img", other, status=2).stderr
    with lab.path("v.img").open("a+b") as file:
        assert "the same" in lab.run("copy", "v.img", "-", stdout=file, status=2).stderr
        assert "the same" in lab.run("copy", "-", "v.img", stdin=file, status=2).stderr
    address = serve(lab, "file:v.img")
    assert "the same" in lab.run("copy", address, address, status=2).stderr
    unnamed = address.removesuffix("/v")
    for force in ((), ("--force",)):
        assert "the same volume" in lab.run("copy", address, unnamed, *force, status=2).stderr
    assert "in use" in lab.run("copy", address, "v.img", status=1).stderr
    assert "the same volume" in lab.run("copy", "v.img", address, status=1).stderr
    assert lab.path("v.img").read_bytes() == data


def test_two_volumes_with_one_id_are_not_taken_for_the_same(lab: Lab) -> None:
    data = lab.random_file("a.img", MIB).read_bytes()
    lab.random_file("b.img", MIB, seed=2)
    ends = [lab.target("--volume", f"v=file:{name}.img,id=0123456789abcdef",
                       env={"XDG_STATE_HOME": str(lab.path(name))}).address for name in "ab"]
    lab.run("copy", *ends)
    assert lab.path("b.img").read_bytes() == data


def test_a_missing_volume_of_a_pool_gets_the_command_that_makes_it(lab: Lab) -> None:
    data = lab.random_file("in.img", MIB + 1).read_bytes()
    lab.path("pool").mkdir()
    address = lab.target("--pool", "dir:pool").address + "/new"
    said = lab.run("copy", "in.img", address, status=1).stderr
    lab.run(*said.partition("first run: farblock ")[2].split())
    lab.run("copy", "in.img", address)
    assert content(lab, address) == data + bytes(4 * KIB - 1)
    without_pool = serve(lab, "ram:2MiB") + "2"
    assert "create" not in lab.run("copy", "in.img", without_pool, status=1).stderr


def test_a_pipe_that_gives_nothing_is_no_restore(lab: Lab) -> None:
    said = lab.run("copy", "-", serve(lab, "ram:1MiB"), input="", status=1).stderr
    assert "standard input is empty" in said and "nothing was written" in said


def test_a_file_survives_a_copy_from_a_server_that_does_not_lock_it(lab: Lab) -> None:
    data = sparse_file(lab, "v.img").read_bytes()
    address = storage_daemon.serve(lab, storage_daemon.file_node("v.img"))
    assert "in use" in lab.run("copy", address, "v.img", status=1).stderr
    assert lab.path("v.img").read_bytes() == data


@pytest.mark.parametrize("source", ["missing.img", "vhost:missing.sock", "."])
def test_a_bad_source_leaves_the_destination_alone(lab: Lab, source: str) -> None:
    lab.path("old.img").write_bytes(b"old")
    for destination in ("old.img", "new.img"):
        assert lab.run("copy", source, destination, status=None).returncode in (1, 2)
    assert lab.path("old.img").read_bytes() == b"old"
    assert not lab.path("new.img").exists()


@pytest.mark.parametrize(
    "typo", ["127.0.0.1:7420", "host:7420/v", "t.sock", "t.sock/v", "smh:t.sock", "smh:t.sock/v"]
)
def test_a_mistyped_address_does_not_become_a_file(lab: Lab, typo: str) -> None:
    lab.target("--listen", "shm:t.sock", "--volume", "v=ram:1MiB")
    lab.random_file("in.img", KIB)
    assert "shm:SOCKET/VOLUME" in lab.run("copy", "in.img", typo, status=2).stderr
    assert not lab.path(typo).is_file()


@pytest.mark.parametrize("name", ["./host:7420", "at-06:00.img", "7420", "name:"])
def test_a_file_s_name_may_have_a_colon(lab: Lab, name: str) -> None:
    source = lab.random_file("in.img", KIB)
    lab.run("copy", "in.img", name)
    assert lab.path(name).read_bytes() == source.read_bytes()


def test_a_closed_standard_stream_is_a_failure(lab: Lab) -> None:
    old = lab.random_file("old.img", KIB).read_bytes()
    shell = ("sh", "-c", 'exec "$@" <&- >&-', "sh")
    lab.run("copy", "old.img", "-", prefix=shell, status=1)
    lab.run("copy", "-", "old.img", prefix=shell, status=1)
    assert lab.path("old.img").read_bytes() == old


def test_a_full_destination_is_a_failure(lab: Lab) -> None:
    lab.random_file("in.img", MIB)
    assert "No space left" in lab.run("copy", "in.img", "/dev/full", status=1).stderr


def test_a_failed_flush_is_a_failure(lab: Lab) -> None:
    lab.random_file("in.img", MIB)
    lab.random_file("v.img", MIB, seed=2)
    address = storage_daemon.serve(lab, {"driver": "raw", "file": {
        "driver": "blkdebug", "image": storage_daemon.file_node("v.img"),
        "inject-error": [{"event": "flush_to_disk", "iotype": "flush"}]}})
    assert "flush" in lab.run("copy", "in.img", address, status=1).stderr


def test_a_file_and_its_folder_are_synced_after_the_last_write(lab: Lab) -> None:
    lab.random_file("in.img", 2 * MIB)
    lab.run("copy", "in.img", "out.img",
            prefix=[require_program("strace"), "-y", "-o", "trace", "-e", "write,fsync,/^rename"])
    calls = re.findall(r"^(write|fsync|rename)\w*\((?:\d+<([^>]*)>)?",
                       lab.path("trace").read_text(), re.M)
    calls = [call for call in calls if not call[1].startswith("pipe:")]  # Those are UBSan's.
    new = calls[-4][1]
    assert calls[-4:] == [("write", new), ("fsync", new), ("rename", ""),
                          ("fsync", str(lab.folder))]


def test_progress_shows_on_a_terminal_and_data_does_not(lab: Lab) -> None:
    lab.random_file("in.img", 4 * MIB)
    reader, terminal = pty.openpty()
    with open(reader, "rb", 0) as screen, open(terminal, "wb") as stream:
        assert "terminal" in lab.run("copy", "in.img", "-", stdout=stream, status=2).stderr
        lab.run("copy", "in.img", "out.img", stderr=stream)
        shown = b""
        while not shown.endswith(b"\n"):
            shown += screen.read(4096)
    assert b"\r512 KiB of 4 MiB (12%)" in shown and b"\r4 MiB of 4 MiB (100%)" in shown
