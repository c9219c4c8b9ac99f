"""The nbdkit plugin under real NBD clients. The kernel's client is in pages_guest.py."""

import json
import os
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
from harness import (BUILD, DISK_FOLDER, KIB, MIB, Argument, Lab, Process, eventually,
                     free_port, require_program, skip_required)
from pages import NBDKIT_PLUGIN, Reader, block

SIZE = 8 * MIB
URI = "nbd+unix://?socket=nbd.sock"
ADDRESS = "address=shm:t.sock/v"

pytestmark = pytest.mark.no_asan(reason="nbdkit is not built with it, so cannot load the plugin")

on_both_block_sizes = pytest.mark.parametrize("block_bytes", [512, 4096])


@pytest.fixture(name="lab")
def lab_fixture() -> Iterator[Lab]:
    """On a filesystem with a device behind it, and with an image."""
    if not NBDKIT_PLUGIN.exists():
        skip_required("the nbdkit plugin was not built")
    for program in ("nbdkit", "nbdinfo", "nbdcopy", "qemu-img", "qemu-io", "fio"):
        require_program(program)
    with Lab(DISK_FOLDER) as made:
        made.random_file("v.img", SIZE)
        yield made


def serve(lab: Lab, options: str = "", **more: Any) -> Process:
    return lab.target("--listen", "shm:t.sock", "--volume", f"v=file:v.img{options}", **more)


def serve_with_failing_syncs(lab: Lab) -> Process:
    """Its log shows whether a sync was tried."""
    strace = [require_program("strace"), "-D", "-f", "-o", "trace", "-P", lab.path("v.img")]
    return serve(lab, prefix=[*strace, "--trace=fdatasync", "--inject=fdatasync:error=EIO"])


def start_nbdkit(lab: Lab, *parameters: Argument) -> Process:
    nbdkit = lab.spawn_program("nbdkit", "-f", "-U", "nbd.sock", "-P", "nbdkit.pid", NBDKIT_PLUGIN,
                               *(parameters or [ADDRESS]))
    assert eventually(lambda: lab.path("nbdkit.pid").exists() or not nbdkit.running())
    assert nbdkit.running(), nbdkit.log()
    return nbdkit


def export(lab: Lab) -> Any:
    return json.loads(lab.run_program("nbdinfo", "--json", URI).stdout)["exports"][0]


def qemu_io(lab: Lab, *requests: str, status: int = 0) -> str:
    words = [word for request in requests for word in ("-c", request)]
    return str(lab.run_program("qemu-io", "-f", "raw", *words, URI, status=status).stdout)


class Connection:
    """A qemu-io that stays connected, and flushes only when asked to."""

    def __init__(self, lab: Lab, *flags: str) -> None:
        self._popen = subprocess.Popen(
            ["timeout", "300", "qemu-io", "-f", "raw", "-t", "writeback", *flags, URI],
            cwd=lab.folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT, bufsize=0)
        self._until_prompt()

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, *_: object) -> None:
        self._popen.terminate()
        self._popen.wait()  # At the end of its input it would flush.
        self._popen.communicate()

    def ask(self, request: str) -> str:
        assert self._popen.stdin
        self._popen.stdin.write(f"{request}\n".encode())
        return self._until_prompt()

    def _until_prompt(self) -> str:
        assert self._popen.stdout
        text = b""
        while not text.endswith(b"qemu-io> "):
            assert (more := self._popen.stdout.read(4096)), text
            text += more
        return text.decode()


@on_both_block_sizes
def test_the_pages_commands_import_a_qcow2_image_and_copy_it_out(lab, block_bytes):
    # With a hole that must be zeroed, and an end inside a block of 4 KiB.
    raw = bytearray(lab.random_file("debian.raw", 5 * MIB + 512, seed=2).read_bytes())
    raw[MIB + 512:3 * MIB] = bytes(2 * MIB - 512)
    lab.path("debian.raw").write_bytes(raw)
    lab.run_program("qemu-img", "convert", "-O", "qcow2", "debian.raw", "debian.qcow2")
    expected = raw + lab.path("v.img").read_bytes()[len(raw):]
    lab.run("keygen", "vm.key")
    target = lab.target("--key-file", "vm.key",
                        "--volume", f"vm=file:v.img,block-size={block_bytes}")
    reader = Reader(lab, {"tcp://storage1": target.address})
    reader.run(block("nbd.md", "Import an image"))
    assert lab.path("v.img").read_bytes() == expected
    reader.run(block("nbd.md", "Copy a volume out"))
    assert lab.path("backup.raw").read_bytes() == expected


@on_both_block_sizes
def test_nbdcopy_writes_a_file_of_any_length_over_connections_that_share_a_disk(lab, block_bytes):
    target = serve(lab, f",block-size={block_bytes}")
    start_nbdkit(lab)
    source = lab.random_file("source", 7654321, seed=2).read_bytes()
    expected = source + lab.path("v.img").read_bytes()[len(source):]
    lab.run_program("nbdcopy", "--flush", "--connections=4", "--threads=4", "source", URI)
    assert lab.path("v.img").read_bytes() == expected
    assert target.log().count("attached ") == 2  # The other is the try at the start.


@on_both_block_sizes
def test_fio_verifies_neighbouring_writes_from_two_connections(lab, block_bytes):
    serve(lab, f",block-size={block_bytes}")
    start_nbdkit(lab)
    done = lab.run_program(
        "fio", "--ioengine=nbd", f"--uri={URI}", "--iodepth=32", "--verify=crc32c",
        "--verify_state_save=0", "--output-format=json", "--output=fio.json",
        *("--name=mixed", "--rw=randwrite", "--bsrange=512-128k", "--offset=1m", "--size=7m"),
        # Many at once within each block.
        *("--name=small", "--rw=write", "--bs=256", "--size=128k"))
    jobs = json.loads(lab.path("fio.json").read_text())["jobs"]
    assert [(job["error"], job["read"]["io_bytes"] > 0) for job in jobs] == [(0, True)] * 2, done


def test_a_core_file_of_nbdkit_would_hold_no_memory(lab):
    serve(lab)
    nbdkit = start_nbdkit(lab)
    assert int(Path(f"/proc/{nbdkit.pid}/coredump_filter").read_text(), 16) == 0x10


@pytest.mark.parametrize("block_bytes", [512, 4096, 65536])
def test_the_export_states_what_it_can_do(lab, block_bytes):
    serve(lab, f",block-size={block_bytes}")
    start_nbdkit(lab)
    stated = export(lab)
    assert all(stated[f"can_{what}"] for what in ("flush", "fua", "trim", "zero", "multi_conn"))
    assert (stated["export-size"], stated["is_read_only"]) == (SIZE, False)
    sizes = [stated[f"block_size_{which}"] for which in ("minimum", "preferred", "maximum")]
    assert sizes == [1, max(block_bytes, 4096), 32 * MIB]


def test_requests_that_end_inside_blocks_change_only_their_own_bytes(lab):
    serve(lab, ",block-size=4k")
    start_nbdkit(lab)
    expected = bytearray(lab.path("v.img").read_bytes())
    ranges = [(1, 1), (4095, 2), (8192, 100), (20000, 3 * 4096), (40960, 4097), (SIZE - 7, 7)]
    for offset, size in ranges:
        qemu_io(lab, f"write -P 7 {offset} {size}", f"read -P 7 {offset} {size}")
        expected[offset:offset + size] = b"\7" * size
    zeroed = [(MIB + 5, 10, ""), (2 * MIB - 5, 9000, ""), (3 * MIB + 1, MIB, "-u")]
    for offset, size, flags in zeroed:
        qemu_io(lab, f"write -z {flags} {offset} {size}")
        expected[offset:offset + size] = bytes(size)
    assert lab.path("v.img").read_bytes() == expected


def test_trim_and_zero_free_space_only_when_they_may(lab):
    serve(lab, ",block-size=4k")
    start_nbdkit(lab)
    image = lab.path("v.img")
    before = image.read_bytes()

    def freed_by(request: str) -> int:
        used = image.stat().st_blocks
        qemu_io(lab, request)
        return round((used - image.stat().st_blocks) * 512 / MIB)

    assert freed_by(f"discard {MIB - 512} {MIB + 1024}") == 1
    assert freed_by("write -z 4M 1M") == 0
    assert freed_by("write -z -u 6M 1M") == 1
    after = image.read_bytes()
    assert after[:MIB] == before[:MIB] and after[2 * MIB:4 * MIB] == before[2 * MIB:4 * MIB]


@pytest.mark.parametrize("durable", ["write -f 0 4k", "write -f 1 1", "write -z -f 0 4k", "flush"])
def test_fua_and_flush_reach_the_targets_storage_and_a_plain_write_does_not(lab, durable):
    target = serve_with_failing_syncs(lab)
    nbdkit = start_nbdkit(lab)
    with Connection(lab) as connection:
        assert "wrote 4096" in connection.ask("write 8k 4k")
        assert "cannot sync" not in target.log()
        assert "wrote" not in connection.ask(durable)
        assert "cannot sync" in target.log() and "error: cannot" in nbdkit.log()


@pytest.mark.parametrize("stopping", [False, True])
def test_the_last_clients_writes_are_flushed_also_when_nbdkit_stops(lab, stopping):
    serve_with_failing_syncs(lab)
    nbdkit = start_nbdkit(lab)
    with Connection(lab) as connection:
        assert "wrote 4096" in connection.ask("write 8k 4k")
        if stopping:
            nbdkit.send(signal.SIGTERM)
            assert eventually(lambda: "failed" in connection.ask("read 0 4k"))
    nbdkit.wait_for_log("cannot flush")


def test_a_failed_flush_after_the_last_client_fails_the_next_clients_flush(lab):
    target = serve_with_failing_syncs(lab)
    nbdkit = start_nbdkit(lab)
    with Connection(lab) as connection:
        assert "wrote 4096" in connection.ask("write 8k 4k")
    nbdkit.wait_for_log("cannot flush")
    target.kill()
    serve(lab)
    with Connection(lab) as connection:
        assert "wrote 4096" in connection.ask("write 0 4k")
        connection.ask("flush")
    assert "earlier connections" in nbdkit.log()
    qemu_io(lab, "write 0 4k", "flush")


def test_the_pages_import_fails_if_its_data_cannot_be_made_durable(lab):
    lab.random_file("raw", MIB)
    lab.run_program("qemu-img", "convert", "-O", "qcow2", "raw", "debian.qcow2")
    address = serve_with_failing_syncs(lab).address
    reader = Reader(lab, {"tcp://storage1/vm key-file=vm.key": address})
    with pytest.raises(AssertionError, match="qemu-img: error while writing"):
        reader.run(block("nbd.md", "Import an image"))


@pytest.mark.parametrize("cause", ["flag", "volume", "key"])
def test_an_export_is_read_only_by_the_flag_the_volume_or_the_key(lab, cause):
    lab.run("keygen", "k.key")
    options = {"flag": "", "volume": ",read-only", "key": ",readers=k"}[cause]
    target = lab.target("--key-file", "k.key", "--volume", f"v=file:v.img{options}")
    start_nbdkit(lab, *["-r"] * (cause == "flag"), target.address, "key-file=k.key")
    assert export(lab)["is_read_only"]
    lab.run_program("nbdcopy", URI, "copy")
    assert lab.path("copy").read_bytes() == lab.path("v.img").read_bytes()


def test_the_claim_is_held_only_while_a_client_is_connected(lab):
    target = serve(lab)
    nbdkit = start_nbdkit(lab)
    source = lab.random_file("source", 4 * KIB)
    lab.run("copy", source, target.address)
    with Connection(lab):
        lab.run("copy", source, target.address, status=1)
    target.wait_for_log("detached ", 3)

    lab.spawn("bench", target.address, "--pattern", "write", "--overwrite", "--depth", 1,
              "--seconds", 600)
    assert eventually(lambda: lab.path("v.img").read_bytes()[:4 * KIB] != source.read_bytes())
    lab.run_program("nbdinfo", URI, status=1)
    assert "--force" in nbdkit.log()
    lab.run_program("nbdkit", "-r", "-U", "-", NBDKIT_PLUGIN, ADDRESS, "--run", 'nbdinfo "$uri"')


def test_a_client_that_lost_the_volume_gets_eperm(lab):
    target = serve(lab)
    start_nbdkit(lab)
    with Connection(lab) as connection:
        lab.run("copy", lab.random_file("source", 4 * KIB), target.address, "--force")
        assert "Operation not permitted" in connection.ask("write 0 4k")


def test_a_full_filesystem_is_enospc(lab):
    mounted = lab.own_mounts("mkdir small; mount -t tmpfs -o size=1m none small")
    target = lab.target("--volume", "v=file:small/v.img,size=8MiB", prefix=mounted)
    start_nbdkit(lab, target.address)
    assert "No space left on device" in qemu_io(lab, "write 0 4M", status=1)


def test_a_lost_target_is_eio_after_the_timeout_and_work_resumes(lab):
    target = serve(lab)
    start_nbdkit(lab, ADDRESS, "io-timeout=1000ms")
    with Connection(lab) as connection:
        assert eventually(lambda: "wrote" in connection.ask("write -P 7 0 4k"))
        target.kill()
        assert "Input/output error" in connection.ask("read 0 4k")
        serve(lab)
        assert eventually(lambda: connection.ask("read -P 7 0 4k").startswith("read 4096"))


def test_a_new_connection_sees_a_volume_that_has_grown(lab):
    target = serve(lab)
    start_nbdkit(lab)
    with Connection(lab):
        lab.run("resize", target.address, 2 * SIZE)
        assert eventually(lambda: export(lab)["export-size"] == 2 * SIZE)
        qemu_io(lab, f"write -P 7 {2 * SIZE - 512} 512")
    assert lab.path("v.img").read_bytes()[-513:] == b"\0" + b"\7" * 512


@pytest.mark.parametrize("transport", ["shm", "ucx", "vhost"])
def test_it_works_in_the_background_with_a_relative_path(lab, transport):
    listen = "ucx://127.0.0.1:0" if transport == "ucx" else "shm:t.sock"
    address = lab.target("--listen", listen, "--volume", "v=file:v.img").address
    if transport == "vhost":
        address = lab.bridge("--disk", f"v.sock={address}").address
    lab.run_program("nbdkit", "-U", "nbd.sock", "-P", "nbdkit.pid", NBDKIT_PLUGIN, address)
    pid_file = lab.path("nbdkit.pid")
    assert eventually(lambda: pid_file.exists() and pid_file.read_text())
    try:
        qemu_io(lab, "write -P 7 0 1M")
    finally:
        os.kill(int(pid_file.read_text()), signal.SIGKILL)
    assert lab.path("v.img").read_bytes()[:MIB] == b"\7" * MIB


def test_a_vhost_user_server_with_one_queue_takes_small_and_large_requests(lab):
    lab.spawn_program(
        require_program("qemu-storage-daemon"), "--pidfile", "server.pid",
        "--blockdev", "driver=file,node-name=f,filename=v.img", "--export",
        "type=vhost-user-blk,id=e,node-name=f,writable=on,addr.type=unix,addr.path=v.sock")
    assert eventually(lab.path("server.pid").exists)
    start_nbdkit(lab, "vhost:v.sock")
    qemu_io(lab, "write -P 7 0 4k", "write -P 7 4k 1M", "flush", "read -P 7 0 1028k")


def test_wrong_parameters_are_reported_before_nbdkit_goes_to_the_background(lab):
    for name in ("right.key", "wrong.key"):
        lab.run("keygen", name)
    target = lab.target("--key-file", "right.key", "--volume", "v=file:v.img")
    dead = f"127.0.0.1:{free_port()}"
    for words, parameters in [
        ("add address=tcp://", []),
        ("known transport", ["address=v.img"]),
        (dead, [f"address=tcp://{dead}/v"]),
        ("nothing", [f"address={target.address}/nothing", "key-file=right.key"]),
        ("key", [target.address]),
        ("key", [target.address, "key-file=wrong.key"]),
        ("missing.key", [target.address, "key-file=missing.key"]),
        ("io-timeout", [target.address, "io-timeout=-1"]),
        ("the nearest valid one is 'key-file'", [target.address, "keyfile=right.key"]),
        ("unknown parameter 'size'; there are", [target.address, "size=1"]),
    ]:
        done = lab.run_program("nbdkit", "-U", "nbd.sock", NBDKIT_PLUGIN, *parameters, status=1)
        assert words in done.stderr and not lab.path("nbd.sock").exists()


@pytest.mark.slow
def test_it_is_installed_beside_nbdkits_plugins_and_finds_the_library(lab):
    lab.run_program("cmake", "--install", BUILD, "--prefix", lab.path("usr"))
    (plugin,) = lab.path("usr").rglob(NBDKIT_PLUGIN.name)
    own = lab.run_program("pkg-config", "--variable=plugindir", "nbdkit").stdout.strip()
    assert plugin.parts[-3:-1] == Path(own).parts[-2:]
    assert "name=farblock" in lab.run_program("nbdkit", plugin, "--dump-plugin").stdout
