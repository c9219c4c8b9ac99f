"""A bridge that opens its volumes itself: each kind, locks, restarts, the flush rule, growth."""

import os
import signal
import socket
import struct
from collections.abc import Iterator
from typing import Any

import pytest
from fault_rig import Client, Volume
from harness import DISK_FOLDER, KIB, MIB, PATIENCE, Argument, Lab, require_program
from pages import Reader, blocks
from scenario_rig import Freezer
from test_metrics import scrape
from test_storage import qemu_io, start_machine
from vhost_guest import F_RO, FLUSH, GET_ID, IOERR, OK, UNANSWERED, WRITE, Guest, Message, Ring
from volume_rig import assert_gets_errors, assert_goes_on, loop_device

BLOCK = b"x" * 4096


@pytest.fixture
def lab() -> Iterator[Lab]:
    """On a filesystem that takes direct I/O, and with an image."""
    with Lab(DISK_FOLDER) as made:
        made.random_file("v.img", MIB)
        yield made


def guest_on(lab: Lab, name: str = "v.sock") -> Ring:
    return Guest(lab.path(name), tracks=True).ring()


def reconnect(ring: Ring) -> None:
    assert ring.guest
    ring.guest.connect()
    ring.guest.start(ring, ring.used_index())


def serial_of(ring: Ring) -> bytes:
    room = ring.ram.room(20)
    assert ring.request(GET_ID, 0, room) == OK
    return ring.ram.read(room)


def disks(lab: Lab) -> dict[str, Any]:
    daemons = lab.json("status")["daemons"]
    return {disk["socket"]: disk for daemon in daemons for disk in daemon.get("disks", [])}


def failing_syncs(lab: Lab) -> list[Argument]:
    return [require_program("strace"), "-D", "-f", "-o", "trace", "-P", lab.path("v.img"),
            "--trace=fdatasync", "--inject=fdatasync:error=EIO"]


def test_the_readme_s_first_run_works(lab):
    _, start, use, *_ = blocks("../README.md", "Use")
    image = lab.random_file("debian.raw", MIB)
    reader = Reader(lab, {"--seconds 5": "--operations 100"})
    bridge = reader.start(start)
    said = reader.run(use)
    assert "size        8 GiB" in said and "disk vm.sock: idle, 20 GiB" in said
    assert bridge.stop() == 0
    assert "warning" not in bridge.log() and "error" not in bridge.log()
    with lab.path("vm.img").open("rb") as stored:
        assert stored.read(MIB) == image.read_bytes()


def test_one_bridge_serves_each_kind_of_volume_beside_a_remote_one(lab):
    key = lab.key("a")
    target = lab.target("--volume", "far=ram:1MiB", *key)
    content = lab.path("v.img").read_bytes()
    with loop_device(lab, lab.random_file("device.img", MIB)) as device:
        specs = {"ram": "ram:1MiB", "ram2": "ram:1048576", "new": "file:a,,b=c.img,size=1M",
                 "direct": "file:d.img,size=1M,direct,block-size=4k,id=mine",
                 "device": f"file:{device}", "far": target.address}
        bridge = lab.bridge(*key, *(f"--disk={name}.sock={spec}" for name, spec in specs.items()),
                            "--storage-server", "file:v.img,read-only", "--vhost", "ro.sock",
                            "--disk", "ro2.sock=file:v.img,read-only", "--force")
        guests = {name: guest_on(lab, f"{name}.sock") for name in specs}
        for name, guest in guests.items():
            assert guest.write(0, name.encode().ljust(4096)) == guest.request(FLUSH) == OK
        for name, guest in guests.items():
            assert guest.read(0, 4096).strip() == name.encode()
        assert len({serial_of(guest) for guest in guests.values()}) == len(guests)
        for name in ("ro.sock", "ro2.sock"):
            reader = guest_on(lab, name)
            assert reader.guest.offered & F_RO and reader.write(0, BLOCK) == IOERR
            assert reader.read(0, 4096) == content[:4096]
        assert bridge.stop() == 0
    for name, path in (("new", "a,b=c.img"), ("direct", "d.img"), ("device", "device.img")):
        assert lab.path(path).read_bytes()[:4096].strip() == name.encode()
    assert lab.path("v.img").read_bytes() == content


def test_a_bridge_with_no_file_of_its_own_makes_no_state_folder(lab):
    lab.bridge("--disk", "a.sock=ram:1M", "--disk", "b.sock=shm:t.sock")
    assert not lab.state_folder.exists()


@pytest.mark.parametrize(("flags", "status", "words"), [
    ("--disk v.sock=v.img", 2, "for a local disk file:PATH"),
    ("--disk v.sock=fiel:v.img", 2, "for a local disk file:PATH"),
    ("--disk file:v.img,size=1M", 2, "write SOCKET=ADDRESS"),
    ("--disk v.sock=file:v.img,driect", 2, "'driect' is not a volume option"),
    ("--disk v.sock=file:v.img,writers=a", 2, "not a volume option; they are size="),
    ("--disk v.sock=shm:t.sock,file:v.img", 2, "give each volume its own disk"),
    ("--storage-server shm:t.sock --vhost file:v.img", 2, "the socket's path alone"),
    ("--disk a.sock=file:v.img --disk b.sock=file:./v.img", 2, "a.sock and b.sock are the same"),
    ("--disk a.sock=file:v.img --disk b.sock=file:link --check", 2, "are the same file"),
    ("--disk v.sock=file:none.img", 1, "add ,size=SIZE to create it"),
    ("--disk a.sock=ram:1M --disk v.sock=file:none.img", 1, "v.sock: cannot serve none.img"),
    ("--disk v.sock=file:none.img --check", 1, "cannot use none.img"),
    ("--disk v.sock=file:v.qcow2", 1, "qemu-img convert"),
    ("--disk v.img=file:v.img", 1, "v.img"),
])
def test_a_mistake_is_named_with_its_remedy_and_harms_nothing(lab, flags, status, words):
    content = lab.path("v.img").read_bytes()
    lab.path("link").symlink_to("v.img")
    lab.path("v.qcow2").write_bytes(b"QFI\xfb\0\0\0\3".ljust(MIB, b"\0"))
    assert words in lab.run("bridge", *flags.split(), status=status).stderr
    assert lab.path("v.img").read_bytes() == content
    assert not list(lab.folder.glob("*.sock")) and not lab.path("none.img").exists()


@pytest.mark.parametrize(("good", "fault"), [
    ("bridge --disk v.sock=", "--disk no/w.sock=ram:1M"),
    ("bridge --disk v.sock=", "--disk w.sock=file:none.img"),
    ("target --listen shm:t.sock --volume v=", "--listen shm:no/t.sock"),
])
def test_a_start_that_fails_leaves_no_trace_of_the_file_that_it_created(lab, good, fault):
    command, *flags = f"{good}file:new.img,size=1M,id=mine".split()
    said = lab.run(command, *fault.split(), *flags, status=1).stderr
    assert "removed the blank disk new.img" in said and "another process" not in said
    assert not lab.path("new.img").exists() and not list(lab.state_folder.iterdir())
    daemon = lab.spawn(command, *flags)
    daemon.wait_until_ready()
    assert daemon.stop() == 0 and "served before" not in daemon.log()
    assert lab.path("new.img").exists()


def test_a_local_disk_and_qemu_a_target_or_another_bridge_keep_each_other_out(lab):
    bridge = lab.bridge("--disk", "v.sock=file:v.img")
    assert "lock" in qemu_io(lab, status=1)
    rivals = [lab.spawn("bridge", "--disk", "w.sock=file:v.img"),
              lab.spawn("target", "--listen", "shm:t.sock", "--volume", "v=file:v.img,read-only")]
    for rival in rivals:
        assert rival.wait() == 1 and "target, bridge or virtual machine has it open" in rival.log()
    assert bridge.stop() == 0
    assert start_machine(lab, read_only=False)
    assert "it is in use" in lab.run("bridge", "--disk", "v.sock=file:v.img", status=1).stderr


@pytest.mark.parametrize("options", ["", ",direct,block-size=4k"])
def test_verified_io_on_a_local_disk_lives_through_kills_of_the_bridge(lab, options):
    volume = Volume(lab, "busy", 16 * KIB)
    flags = ("--disk", f"v.sock=file:busy.img,size={volume.size_bytes}{options}")
    bridge = lab.bridge(*flags)
    client = Client(lab, volume, "vhost:v.sock")
    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGKILL):
        client.await_progress()
        assert bridge.stop(number) == (0 if number == signal.SIGTERM else -number)
        bridge = lab.bridge(*flags)
    client.await_progress()
    client.finish()


def test_a_killed_bridge_loses_no_write_and_fails_no_flush(lab):
    bridge = lab.bridge("--disk", "v.sock=file:v.img")
    guest = guest_on(lab)
    assert guest.write(0, BLOCK) == OK
    serial = serial_of(guest)
    bridge.kill()
    lab.bridge("--disk", f"v.sock=file:{lab.path('v.img')},size=1M")
    reconnect(guest)
    assert (guest.request(FLUSH), guest.read(0, 4096), serial_of(guest)) == (OK, BLOCK, serial)


def test_a_failed_last_sync_fails_the_exit_and_the_guests_next_flush_once(lab):
    bridge = lab.bridge("--disk", "v.sock=file:v.img", prefix=failing_syncs(lab))
    guest = guest_on(lab)
    assert guest.write(0, BLOCK) == OK
    assert bridge.stop() == 1
    assert "cannot sync v.img: Input/output error" in bridge.log()
    lab.bridge("--disk", "v.sock=file:v.img")
    reconnect(guest)
    assert guest.request(FLUSH) == IOERR
    assert_goes_on(guest)


def test_a_failed_sync_reaches_the_guest_the_status_and_the_metrics(lab):
    bridge = lab.bridge("--disk", "v.sock=file:v.img", "--metrics", 0, prefix=failing_syncs(lab))
    guest = guest_on(lab)
    assert (guest.write(0, BLOCK), guest.request(FLUSH)) == (OK, IOERR)
    assert scrape(bridge)['failed_syncs_total{disk="v.sock"}'] == 1
    assert "errors    1 failed sync" in lab.run("status").stdout


def test_a_volume_with_no_client_is_flushed_at_the_exit(lab):
    bridge = lab.bridge("--disk", "v.sock=file:v.img", prefix=failing_syncs(lab))
    assert bridge.stop() == 1 and "cannot sync v.img" in bridge.log()


@pytest.mark.parametrize("change", ["cp other v.img", "mv other v.img"])
def test_a_file_that_changed_while_the_bridge_was_down_is_not_resumed(lab, change):
    bridge = lab.bridge("--disk", "v.sock=file:v.img")
    guest = guest_on(lab)
    assert_goes_on(guest)
    assert bridge.stop() == 0
    content = lab.random_file("other", MIB, seed=2).read_bytes()
    lab.run_program(*change.split())
    bridge = lab.bridge("--disk", "v.sock=file:v.img")
    reconnect(guest)
    assert_gets_errors(guest)
    bridge.wait_for_log("not the one that was open")
    assert lab.path("v.img").read_bytes() == content


def test_a_ram_disk_is_not_resumed_by_the_next_bridge(lab):
    bridge = lab.bridge("--disk", "v.sock=ram:1M")
    guest = guest_on(lab)
    assert_goes_on(guest)
    bridge.kill()
    lab.bridge("--disk", "v.sock=ram:1M")
    reconnect(guest)
    assert_gets_errors(guest)


def test_a_file_moves_to_a_target_and_back_under_a_running_guest(lab):
    daemons = [lab.bridge("--disk", "v.sock=file:v.img")]
    guest = guest_on(lab)
    for address in ("shm:t.sock/vm", "file:v.img"):
        assert_goes_on(guest)
        assert guest.write(0, BLOCK) == OK
        for daemon in reversed(daemons):
            assert daemon.stop() == 0 and "warning" not in daemon.log()
        daemons = []
        if address.startswith("shm"):
            daemons.append(lab.target("--listen", "shm:t.sock", "--volume", "vm=file:v.img"))
        daemons.append(lab.bridge("--disk", f"v.sock={address}"))
        reconnect(guest)
    assert_goes_on(guest)


def test_a_missing_file_is_tried_again_while_the_other_disks_serve(lab):
    flags = ("--disk", "v.sock=file:v.img", "--disk", "far.sock=shm:t.sock", "--metrics", 0)
    lab.target("--listen", "shm:t.sock", "--volume", "far=ram:1M")
    assert lab.bridge(*flags).stop() == 0
    lab.path("v.img").rename(lab.path("away"))
    assert "no such file" in lab.run("bridge", *flags[:2], status=1).stderr
    bridge = lab.bridge(*flags)
    assert_goes_on(guest_on(lab, "far.sock"))
    shown = disks(lab)
    assert shown["far.sock"]["volume"] is None
    assert shown["v.sock"]["volume"]["state"] == "failed"
    assert "no such file" in shown["v.sock"]["error"]
    assert scrape(bridge)['serving{disk="v.sock"}'] == 0
    assert "not open" in lab.run("resize", "vhost:v.sock", "2M", status=1).stderr

    waiting = lab.spawn("info", "vhost:v.sock", "--control-timeout", PATIENCE)
    bridge.wait_for_log("the client waits")
    lab.path("away").rename(lab.path("v.img"))
    assert "1 MiB" in waiting.output()


def test_a_damaged_file_shows_as_failed_and_sighup_reopens_it_as_a_new_volume(lab):
    bridge = lab.bridge("--disk", "v.sock=file:v.img")
    guest = guest_on(lab)
    assert_goes_on(guest)
    os.truncate(lab.path("v.img"), MIB // 2)
    bridge.wait_for_log("has shortened it")
    said = lab.run("status").stdout
    assert "disk v.sock: failed" in said and said.count("has shortened it") == 1
    bridge.send(signal.SIGHUP)
    bridge.wait_for_log("reopened volume v.sock")
    assert_gets_errors(guest)
    guest.guest.close()
    assert_goes_on(guest_on(lab))


@pytest.mark.slow
def test_a_volume_that_hangs_holds_up_no_other_disk(lab):
    freezer = Freezer(lab)
    try:
        one_worker = ("--cpu", min(os.sched_getaffinity(0)))
        bridge = lab.bridge("--disk", f"cold.sock=file:{freezer.folder}/a.img,size=1M",
                            "--disk", "v.sock=file:v.img", *one_worker)
        cold = guest_on(lab, "cold.sock")
        assert_goes_on(cold)
        freezer.freeze()
        stalled = cold.begin(WRITE, 0, cold.ram.put(BLOCK))
        resize = lab.spawn("resize", "vhost:cold.sock", "2M")
        assert_goes_on(guest_on(lab))
        assert disks(lab)["cold.sock"]["state"] == "connected"
        lab.run("resize", "vhost:v.sock", "2M")

        late = lab.bridge("--disk", f"new.sock=file:{freezer.folder}/b.img,size=1M",
                          "--disk", "ram.sock=ram:1M")
        assert_goes_on(guest_on(lab, "ram.sock"))
        assert "new.sock: its storage has not answered yet" in late.log()
        assert cold.ram.read(stalled)[0] == UNANSWERED
        freezer.thaw()
        cold.wait()
        assert cold.ram.read(stalled)[0] == OK and resize.wait() == 0
        assert bridge.stop() == 0
    finally:
        freezer.thaw()


@pytest.mark.parametrize("spec", ["file:v.img", "ram:1M"])
def test_a_guest_is_told_that_its_local_disk_has_grown(lab, spec):
    lab.path("sub").mkdir()
    lab.bridge("--disk", "other.sock=ram:1M")
    lab.bridge("--disk", f"sub/v.sock={spec}")
    guest = Guest(lab.path("sub/v.sock"), tracks=True)
    notices, theirs = socket.socketpair()
    notices.settimeout(PATIENCE)
    guest.must(Message.SET_BACKEND_REQ_FD, b"", [theirs.fileno()])
    ring = guest.ring()
    absolute = lab.path("sub/v.sock")
    for path, size, new in (("sub/v.sock", "3M", 3 * MIB), (absolute, "+1M", 4 * MIB)):
        assert ring.write(new - 4096, BLOCK) == IOERR
        assert f"({new} bytes)" in lab.run("resize", f"vhost:{path}", size).stdout
        assert notices.recv(12) == struct.pack("III", 2, 1, 0)
        assert guest.config(0, 8) == struct.pack("<Q", new // 512)
        assert ring.write(new - 4096, BLOCK) == OK and ring.read(new - 4096, 4096) == BLOCK
    assert lab.json("info", "vhost:other.sock")["size_bytes"] == MIB


def test_a_resize_that_cannot_be_done_says_why(lab):
    lab.random_file("ro.img", MIB)
    lab.bridge("--disk", "v.sock=file:v.img", "--disk", "ro.sock=file:ro.img,read-only",
               "--disk", "far.sock=shm:t.sock/vm")
    for name, size, words in [("v", "4k", "shrink"), ("v", MIB + 1, "blocks"),
                              ("ro", "2M", "read-only"), ("far", "2M", "shm:t.sock/vm"),
                              ("none", "2M", "no bridge of yours")]:
        (line,) = lab.run("resize", f"vhost:{name}.sock", size, status=1).stderr.splitlines()
        assert words in line
    assert lab.path("v.img").stat().st_size == lab.path("ro.img").stat().st_size == MIB


def test_the_status_shows_a_local_disk_and_its_volume(lab):
    lab.bridge("--disk", "v.sock=file:v.img,block-size=4k")
    guest = guest_on(lab)
    assert_goes_on(guest)
    disk = disks(lab)["v.sock"]
    address = f"file:{lab.path('v.img').resolve()}"
    assert (disk["state"], disk["addresses"], disk["size_bytes"]) == ("connected", [address], MIB)
    assert disk["io"]["written_bytes"] == 4096
    volume = disk["volume"]
    assert (volume["state"], volume["block_size_bytes"]) == ("serving", 4096)
    assert volume["claim"]["initiator"] == disk["initiator"]
    assert f"    address   {address}, in use\n    volume    serving\n" in lab.run("status").stdout
