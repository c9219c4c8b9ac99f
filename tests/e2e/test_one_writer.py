"""A guest never goes on with a disk that someone else has written: pauses, migrations, saved
states, cloned hosts and lost records."""

from __future__ import annotations

import contextlib
import re
import shutil
import signal
import socket
from collections.abc import Iterator
from pathlib import Path

import pytest
from bridge_rig import Rig
from harness import MIB, Argument, Lab, Process, eventually, require_program
from vhost_guest import FLUSH, IOERR, OK, READ, Guest, Region, Ring
from volume_rig import Mounts

MINE, THEIRS = b"m" * 512, b"t" * 512


class Machine:
    """A guest with two queues, whose front end acts as QEMU does."""

    def __init__(self, path: Path, saved: Machine | None = None) -> None:
        """With `saved`, it is a paused copy of that one's memory, as after a migration."""
        ram = Region(MIB, MIB)
        self.rings = [Ring(ram, index, 256, 0) for index in range(2)]
        if saved:
            ram.bytes[:], ram.used = saved.guest.ram.bytes[:], saved.guest.ram.used
            for ring, old in zip(self.rings, saved.rings):
                ring.offered, ring.taken, ring.free = old.offered, old.taken, old.free
        self.guest: Guest = Guest(path, tracks=True, ram=ram)
        if not saved:
            self.resume()

    def pause(self) -> None:
        for ring in self.rings:
            self.guest.stop(ring)

    def resume(self) -> None:
        for ring in self.rings:
            self.guest.start(ring, ring.used_index())

    def reset(self) -> None:
        self.pause()
        self.start_afresh()

    def start_afresh(self) -> None:
        self.guest.renew_in_flight()
        self.rings = [Ring(self.guest.ram, index, 256, 0) for index in range(2)]
        self.resume()

    def write(self, data: bytes = MINE) -> int:
        return self.rings[1].write(0, data)

    def flush(self) -> int:
        return self.rings[0].request(FLUSH)

    def work(self) -> None:
        assert (self.write(), self.flush(), self.rings[0].read(0, 512)) == (OK, OK, MINE)

    def is_shut_out(self) -> bool:
        read = self.rings[0].request(READ, 0, self.guest.ram.room(512))
        return (read, self.write(), self.flush()) == (IOERR,) * 3


def boot(path: Path) -> Machine:
    machine = Machine(path)
    machine.work()
    return machine


def leave(machine: Machine, bridge: Process) -> None:
    left = bridge.log().count("has detached")
    machine.guest.close()
    bridge.wait_for_log("has detached", left + 1)


def copy_onto(rig: Rig, *flags: Argument, status: int = 0) -> str:
    rig.lab.path("theirs").write_bytes(THEIRS)
    return rig.lab.run("copy", *flags, "theirs", rig.address, status=status).stderr


def restart_bridge(rig: Rig, machine: Machine, how: int = signal.SIGTERM) -> None:
    rig.bridge.stop(how)
    rig.start_bridge()
    machine.guest.connect()


def test_a_paused_guest_keeps_its_claim_also_when_the_target_restarts(lab: Lab) -> None:
    rig = Rig(lab, transport="tcp")
    machine = boot(rig.socket)
    machine.pause()
    rig.target.kill()
    rig.start_target()
    rig.target.wait_for_log("paused")
    refusal = copy_onto(rig, status=1)
    holder = rf"bridge-\w+-v\.sock on host {re.escape(socket.gethostname())}, from 127\.0\.0\.1:\d+"
    assert re.search(holder, refusal)
    machine.resume()
    assert machine.rings[0].read(0, 512) == MINE
    machine.work()


def test_a_paused_guest_that_was_forced_out_gets_errors(lab: Lab) -> None:
    rig = Rig(lab)
    machine = boot(rig.socket)
    machine.pause()
    copy_onto(rig, "--force")
    machine.resume()
    assert machine.is_shut_out()
    assert rig.stored(0, 512) == THEIRS


@pytest.mark.parametrize("paused", [True, False], ids=["paused", "running"])
def test_a_guest_whose_bridge_was_stopped_goes_on_only_if_nobody_wrote(
    lab: Lab, paused: bool
) -> None:
    rig = Rig(lab)
    machine = boot(rig.socket)
    for overwritten in (False, True):
        if paused:
            machine.pause()
        restart_bridge(rig, machine)
        if overwritten:
            copy_onto(rig)
        machine.resume()
        if not overwritten:
            machine.work()
    assert machine.is_shut_out()
    assert rig.stored(0, 512) == THEIRS


@pytest.mark.parametrize("restarted", [False, True], ids=["one_bridge", "restarted_bridge"])
def test_a_guest_that_read_beside_a_writer_cannot_write_until_it_is_reset(
    lab: Lab, restarted: bool
) -> None:
    rig = Rig(lab)
    other = rig.other_bridge("other.sock")
    first = boot(lab.path("other.sock"))
    second = Machine(rig.socket)
    outdated = second.rings[0].read(0, 512)
    assert (first.write(THEIRS), first.flush()) == (OK, OK)
    leave(first, other)
    if restarted:
        restart_bridge(rig, second, signal.SIGKILL)
        second.resume()
    assert eventually(
        lambda: (second.write(outdated) == IOERR and "began to read" in rig.bridge.log())
        or rig.stored(0, 512) != THEIRS)
    assert rig.stored(0, 512) == THEIRS
    second.reset()
    second.work()


@pytest.mark.parametrize("position", ["at_boot", "after_two_requests"])
def test_a_guest_that_read_does_not_pass_for_a_clone_that_paused_at_its_position(
    lab: Lab, position: str
) -> None:
    rig = Rig(lab)
    other = rig.other_bridge("other.sock")
    clone = Machine(lab.path("other.sock"))
    clone.rings[0].read(0, 512)
    reader = Machine(rig.socket)
    outdated = reader.rings[0].read(0, 512)
    if position == "after_two_requests":
        reader.rings[0].read(0, 512)
        reader.pause()
    assert clone.rings[0].write(0, THEIRS) == OK
    if position == "at_boot":
        leave(clone, other)
        clone = Machine(lab.path("other.sock"))
    clone.pause()
    if position == "after_two_requests":
        reader.resume()
    assert eventually(
        lambda: (reader.write(outdated) == IOERR and "began to read" in rig.bridge.log())
        or rig.stored(0, 512) != THEIRS)
    assert rig.stored(0, 512) == THEIRS
    clone.resume()
    clone.work()


def test_a_client_that_claims_at_its_first_write_is_refused_after_anothers_write(lab: Lab) -> None:
    rig = Rig(lab)
    ring = Guest(rig.socket).ring()
    outdated = ring.read(0, 512)
    copy_onto(rig)
    assert (ring.write(0, outdated), rig.stored(0, 512)) == (IOERR, THEIRS)


@pytest.mark.parametrize("overwritten", [False, True], ids=["untouched", "state_lost"])
def test_a_client_that_read_before_the_target_restarted_writes_only_if_nobody_else_can_have(
    lab: Lab, overwritten: bool
) -> None:
    rig = Rig(lab)
    ring = Guest(rig.socket).ring()
    outdated = ring.read(0, 512)
    if overwritten:
        copy_onto(rig)
    rig.target.stop()
    if overwritten:
        shutil.rmtree(lab.path("state"))
    rig.start_target()
    expected = (IOERR, THEIRS) if overwritten else (OK, outdated)
    assert (ring.write(0, outdated), rig.stored(0, 512)) == expected


def test_a_guest_that_read_beside_an_idle_writer_may_follow_it(lab: Lab) -> None:
    rig = Rig(lab)
    other = rig.other_bridge("other.sock")
    first = boot(lab.path("other.sock"))
    second = Machine(rig.socket)
    assert second.rings[0].read(0, 512) == MINE
    leave(first, other)
    assert eventually(lambda: second.write(THEIRS) == OK)


def test_a_guest_migrates_there_and_back_and_only_its_last_host_can_write(lab: Lab) -> None:
    rig = Rig(lab)
    other = rig.other_bridge("other.sock")
    source = boot(rig.socket)
    source.pause()
    cancelled = Machine(lab.path("other.sock"), source)
    leave(cancelled, other)
    source.resume()
    source.work()

    source.pause()
    destination = Machine(lab.path("other.sock"), source)
    destination.resume()
    destination.work()
    source.resume()
    assert source.is_shut_out()
    leave(source, rig.bridge)

    destination.pause()
    returned = Machine(rig.socket, destination)
    leave(destination, other)  # While the guest is still paused.
    returned.resume()
    returned.work()
    assert "warning" not in other.log()
    assert "last writer" not in rig.target.log()


@pytest.mark.parametrize("first_ring", [0, 1])
def test_a_guest_that_stays_paused_while_its_bridge_restarts_can_migrate(
    lab: Lab, first_ring: int
) -> None:
    rig = Rig(lab)
    rig.other_bridge("other.sock")
    source = boot(rig.socket)
    source.pause()
    restart_bridge(rig, source)
    source.resume()  # QEMU does that as it reconnects, and then does not stop the rings again.
    assert "being written by" in copy_onto(rig, status=1)
    destination = Machine(lab.path("other.sock"), source)
    for ring in (destination.rings[first_ring], destination.rings[1 - first_ring]):
        destination.guest.start(ring, ring.used_index())
    destination.work()


def test_a_guest_migrates_from_a_bridge_that_was_killed(lab: Lab) -> None:
    rig = Rig(lab)
    rig.other_bridge("other.sock")
    source = boot(rig.socket)
    rig.bridge.kill()
    destination = Machine(lab.path("other.sock"), source)
    destination.resume()
    destination.work()


@pytest.mark.parametrize("writer", ["a_copy", "the_guest_itself"])
def test_a_saved_guest_gets_errors_if_its_disk_was_written_since(lab: Lab, writer: str) -> None:
    rig = Rig(lab)
    other = rig.other_bridge("other.sock")
    machine = boot(lab.path("other.sock"))
    machine.pause()
    saved = Machine(rig.socket, machine)
    if writer == "the_guest_itself":
        machine.resume()
        assert machine.write(THEIRS) == OK
    leave(machine, other)
    if writer == "a_copy":
        copy_onto(rig)
    rig.target.stop()
    rig.start_target()
    saved.resume()
    assert saved.is_shut_out()
    assert rig.stored(0, 512) == THEIRS
    assert "was not the volume's last writer" in rig.bridge.log()


@contextlib.contextmanager
def failing_syncs(rig: Rig) -> Iterator[None]:
    """Of the image, and not of the state folder."""
    strace = rig.lab.spawn_program(
        require_program("strace"), "-fp", rig.target.pid, "-P", rig.image,
        "-e", "trace=fdatasync", "-e", "inject=fdatasync:error=EIO")
    strace.wait_for_log("attached")
    yield
    strace.stop()


@pytest.mark.parametrize("source_ends", [False, True], ids=["paused", "killed"])
def test_a_sync_that_fails_at_the_source_fails_the_guests_next_flush(
    lab: Lab, source_ends: bool
) -> None:
    rig = Rig(lab)
    rig.other_bridge("other.sock")
    source = boot(rig.socket)
    assert source.write() == OK
    if source_ends:
        rig.bridge.kill()
        rig.other_bridge("third.sock")
        with failing_syncs(rig):
            assert Guest(lab.path("third.sock")).ring().request(FLUSH) == IOERR
    else:
        with failing_syncs(rig):
            source.pause()
        assert "may not be durable" in rig.bridge.log()
    destination = Machine(lab.path("other.sock"), source)
    destination.resume()
    assert (destination.flush(), destination.flush()) == (IOERR, OK)


def test_a_failed_sync_follows_a_guest_of_a_shared_volume_through_one_migration(lab: Lab) -> None:
    rig = Rig(lab, options=",shared")
    for name in ("other.sock", "third.sock", "fourth.sock"):
        rig.other_bridge(name)
    source = boot(rig.socket)
    assert source.write() == OK
    with failing_syncs(rig):
        source.pause()
    assert "may not be durable" in rig.bridge.log()
    boot(lab.path("fourth.sock"))
    destination = Machine(lab.path("other.sock"), source)
    destination.resume()
    assert (destination.flush(), destination.flush()) == (IOERR, OK)
    leave(source, rig.bridge)
    destination.pause()
    last = Machine(lab.path("third.sock"), destination)
    last.resume()
    last.work()


def test_a_guest_that_is_reset_while_the_target_is_away_is_told_of_lost_writes(lab: Lab) -> None:
    rig = Rig(lab, "--stop-timeout", 1, transport="tcp")
    machine = boot(rig.socket)
    assert machine.write() == OK
    rig.target.kill()
    machine.pause()
    rig.bridge.wait_for_log("may not be durable")
    host = Mounts(lab)
    host.change_boot_id()
    rig.target = lab.target("--listen", rig.listen, "--volume", "v=file:image", prefix=host.prefix)
    machine.start_afresh()
    assert (machine.flush(), machine.flush()) == (IOERR, OK)


def test_bridges_with_one_machine_id_and_one_socket_path_are_two_clients(lab: Lab) -> None:
    rig = Rig(lab, transport="tcp")
    lab.path("sockets").mkdir()

    def container(name: str) -> Process:
        lab.path(name).mkdir()
        prefix = lab.own_mounts(f"mount --bind {name} sockets")
        return lab.bridge("--storage-server", rig.address, "--vhost", "sockets/v.sock",
                          prefix=prefix)

    first_bridge, second_bridge = container("first"), container("second")
    first = boot(lab.path("first/v.sock"))
    first_bridge.pause()
    second = Machine(lab.path("second/v.sock"))
    assert second.write(THEIRS) == IOERR
    assert "being written by" in second_bridge.log()
    first_bridge.resume()
    assert first.rings[0].read(0, 512) == MINE
    first.work()


def test_a_guest_keeps_its_claim_when_its_sockets_folder_is_made_anew(lab: Lab) -> None:
    rig = Rig(lab)
    lab.path("sockets").mkdir()
    bridge = rig.other_bridge("sockets/v.sock")
    machine = boot(lab.path("sockets/v.sock"))
    bridge.kill()
    lab.path("sockets").rename(lab.path("old"))
    lab.path("sockets").mkdir()
    rig.other_bridge("sockets/v.sock")
    machine.guest.connect()
    machine.resume()
    machine.work()


def test_a_superseded_writer_stays_out_of_a_target_that_has_lost_its_state(lab: Lab) -> None:
    rig = Rig(lab)
    machine = boot(rig.socket)
    rig.bridge.pause()
    copy_onto(rig, "--force")
    rig.target.stop()
    shutil.rmtree(lab.path("state"))
    rig.start_target()
    rig.bridge.resume()
    assert machine.is_shut_out()
    assert rig.stored(0, 512) == THEIRS


def test_a_target_that_has_lost_its_state_fails_the_flush_of_a_shared_volume(lab: Lab) -> None:
    rig = Rig(lab, options=",shared")
    machine = boot(rig.socket)
    for lost in (False, True):
        assert machine.write() == OK
        rig.target.kill()
        if lost:
            shutil.rmtree(lab.path("state"))
        rig.start_target()
        assert machine.flush() == (IOERR if lost else OK)
    machine.work()


def test_an_address_with_no_volume_stays_on_its_volume_when_another_is_added(lab: Lab) -> None:
    rig = Rig(lab, transport="tcp")
    bridge = lab.bridge("--storage-server", rig.listen, "--vhost", "bare.sock")
    machine = boot(lab.path("bare.sock"))
    for volumes in (["v=file:image", "a=ram:1MiB"], ["renamed=file:image"]):
        rig.target.stop()
        rig.target = lab.target("--listen", rig.listen, *(f"--volume={each}" for each in volumes))
        assert machine.rings[0].read(512, 512) == rig.content[512:1024]
        machine.work()
    assert "error" not in bridge.log()
