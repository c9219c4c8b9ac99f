"""One writer among NVMe hosts, their paths, bridges and programs; and the flush rule for a host."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import nvme_wire as wire
import pytest
from harness import Argument, Lab, require_program
from nvme_host import HOST_NQN, OTHER_HOST_NQN, Closed, Controller, Host, fails_with, nvme_address
from nvme_wire import Command, Status
from test_scenarios_data import after_a_reboot
from vhost_guest import IOERR, OK, Guest

NQN = "nqn.2026-01.org.example:v"
FILE = "file:v.img,size=1MiB"
MINE, THEIRS = b"m" * 512, b"t" * 512
OPTIMIZED, NON_OPTIMIZED, NAMESPACE_CHANGED = 1, 2, 0x040002


class Target:
    """A target with three NVMe listeners, which comes back at the same addresses."""

    def __init__(self, lab: Lab, spec: str = FILE) -> None:
        self.lab, self.spec = lab, spec
        self.addresses = ["shm:t.sock"] + [f"nvme+tcp://127.0.0.{n}:0" for n in (1, 2, 3)]
        self.start()

    def start(self, prefix: Sequence[Argument] = ()) -> None:
        self.process = self.lab.target(*(f"--listen={each}" for each in self.addresses),
                                       "--volume", f"v={self.spec}", prefix=prefix)
        self.addresses = self.process.addresses

    def restart(self, prefix: Sequence[Argument] = ()) -> None:
        self.process.kill()
        self.start(prefix)

    def host(self, nqn: str = HOST_NQN, path: int = 0) -> Host:
        return Host(nvme_address(self.process, path), nqn)

    def connect(self, nqn: str = HOST_NQN, path: int = 0) -> Controller:
        return self.host(nqn, path).connect()

    def copy(self, *flags: str, status: int = 0) -> str:
        """Has a program write THEIRS."""
        self.lab.path("theirs").write_bytes(THEIRS)
        return str(self.lab.run("copy", *flags, "theirs", "shm:t.sock", status=status).stderr)

    @contextlib.contextmanager
    def failing_syncs(self) -> Iterator[None]:
        strace = self.lab.spawn_program(
            require_program("strace"), "-fp", self.process.pid, "-P", self.lab.path("v.img"),
            "-e", "trace=fdatasync", "-e", "inject=fdatasync:error=EIO")
        strace.wait_for_log("attached")
        yield
        strace.stop()


def assert_protected(disk: Controller, content: bytes) -> None:
    assert disk.write_protected
    with fails_with(Status.WRITE_PROTECTED):
        disk.write(0, bytes(512))
    assert disk.read(0, 512) == content


def assert_one_flush_fails(disk: Controller) -> None:
    done = disk.io.execute(Command(wire.FLUSH, 1))
    assert (done.status, done.do_not_retry) == (Status.WRITE_FAULT, True)
    disk.flush()


def begin_write(disk: Controller, data: bytes) -> wire.Pdu:
    """Returns the request for the data, for send_late()."""
    disk.io.submit(disk.write_command(0, data, in_capsule=False))
    return disk.io.receive()


def send_late(disk: Controller, request: wire.Pdu) -> None:
    with contextlib.suppress(Closed):
        disk.io.handle(request)
    disk.wait_until_fenced()


def test_a_host_keeps_other_hosts_and_programs_from_writing_until_it_disconnects(lab: Lab) -> None:
    target = Target(lab)
    first = target.connect()
    first.write(0, MINE)
    second = target.connect(OTHER_HOST_NQN)
    assert_protected(second, MINE)
    target.process.wait_for_log(f"write-protected: volume v is being written by {HOST_NQN}")
    assert f"being written by {HOST_NQN}" in target.copy(status=1)
    first.shut_down()
    target.copy()
    assert_protected(second, THEIRS)
    second.close()
    target.connect(OTHER_HOST_NQN).write(0, MINE)


def test_a_host_and_a_guest_behind_a_bridge_take_turns(lab: Lab) -> None:
    target = Target(lab)
    bridge = lab.bridge("--disk", "v.sock=shm:t.sock")
    guest = Guest(lab.path("v.sock")).ring()
    assert guest.write(0, THEIRS) == OK
    assert_protected(target.connect(), THEIRS)
    assert bridge.stop() == 0
    disk = target.connect()
    disk.write(0, MINE)
    bridge = lab.bridge("--disk", "v.sock=shm:t.sock")
    assert Guest(lab.path("v.sock")).ring().write(0, THEIRS) == IOERR
    bridge.wait_for_log(f"being written by {HOST_NQN}")
    assert disk.read(0, 512) == MINE


def test_a_read_only_volume_is_write_protected(lab: Lab) -> None:
    lab.path("v.img").write_bytes(THEIRS)
    assert_protected(Target(lab, "file:v.img,read-only").connect(), THEIRS)


def test_a_reconnect_fences_a_write_of_the_old_controller(lab: Lab) -> None:
    target = Target(lab)
    old = target.connect()
    request = begin_write(old, THEIRS)
    new = target.connect()
    new.write(0, MINE)
    send_late(old, request)
    assert new.read(0, 512) == MINE


@pytest.mark.parametrize("restarts", [False, True], ids=["running", "restarted"])
def test_a_superseded_host_stays_out_until_it_has_disconnected(lab: Lab, restarts: bool) -> None:
    target = Target(lab)
    disk = target.connect()
    disk.write(0, MINE)
    target.copy("--force")
    disk.wait_until_fenced()
    for _ in range(2):
        if restarts:
            target.restart()
        disk = target.connect()
        assert_protected(disk, THEIRS)
    target.process.wait_for_log("write-protected: it is superseded")
    disk.shut_down()
    if restarts:
        target.restart()
    target.connect().write(0, MINE)


def test_a_lost_host_is_superseded_only_if_another_writes_meanwhile(lab: Lab) -> None:
    target = Target(lab)
    for count in (1, 2):
        with target.connect() as disk:
            disk.write(0, MINE)
        target.process.wait_for_log(f"ended the session of {HOST_NQN}", count)
    other = target.connect(OTHER_HOST_NQN)
    other.write(0, THEIRS)
    other.shut_down()
    assert_protected(target.connect(), THEIRS)


@pytest.mark.parametrize("end", ["kill", "stop"])
def test_a_restarted_target_keeps_the_claim_for_its_host(lab: Lab, end: str) -> None:
    target = Target(lab)
    disk = target.connect()
    disk.write(0, MINE)
    getattr(target.process, end)()
    target.start()
    assert_protected(target.connect(OTHER_HOST_NQN), MINE)
    again = target.host().connect(disk.subsystem)
    assert again.identify(3, 1)[4:20] == disk.namespace[104:120] and not again.write_protected
    again.flush()


def test_a_standby_path_reads_and_takes_over_with_its_first_write(lab: Lab) -> None:
    target = Target(lab)
    active, standby, third = (target.connect(path=path) for path in range(3))
    assert [each.ana_state() for each in (active, standby)] == [OPTIMIZED, NON_OPTIMIZED]
    active.write(0, MINE)
    assert not standby.write_protected and standby.read(0, 512) == MINE
    active.keep_alive()

    request = begin_write(active, THEIRS)
    standby.fail_over(0, MINE)
    assert standby.ana_state() == OPTIMIZED
    send_late(active, request)
    third.wait_until_fenced()
    back = target.connect()
    assert (back.ana_state(), back.read(0, 512)) == (NON_OPTIMIZED, MINE)


def test_a_write_that_the_host_gave_up_on_a_standby_never_lands(lab: Lab) -> None:
    target = Target(lab)
    active, standby = target.connect(), target.connect(path=1)
    event = standby.request_event()
    active.write(0, MINE)
    # These two stand for commands that the network has held up since before that write.
    standby.io.submit(standby.write_command(0, THEIRS))
    standby.admin.wait(event)
    standby.ana_state()
    assert standby.read(0, 512) == MINE
    standby.close()
    assert target.connect().read(0, 512) == MINE


def test_the_claim_is_released_with_a_hosts_last_path(lab: Lab) -> None:
    target = Target(lab)
    active, standby = target.connect(), target.connect(path=1)
    active.shut_down()
    standby.fail_over(0, MINE)
    assert_protected(target.connect(OTHER_HOST_NQN), MINE)
    standby.shut_down()
    target.connect(OTHER_HOST_NQN).write(0, THEIRS)


def test_a_standby_cannot_write_after_another_writer(lab: Lab) -> None:
    target = Target(lab)
    paths = target.connect(), target.connect(path=1)
    target.copy("--force")
    for path in paths:
        path.wait_until_fenced()
    assert_protected(target.connect(path=1), THEIRS)


def test_hosts_share_a_shared_volume_and_each_writes_through_one_path(lab: Lab) -> None:
    target = Target(lab, "ram:1MiB,shared")
    active, other, standby = (target.connect(), target.connect(OTHER_HOST_NQN),
                              target.connect(path=1))
    active.write(0, MINE)
    standby.fail_over(512, MINE)
    active.wait_until_fenced()
    other.write(0, THEIRS)
    assert standby.read(0, 1024) == THEIRS + MINE


@pytest.mark.parametrize("options", ["", ",shared"], ids=["claimed", "shared"])
@pytest.mark.parametrize("then", ["stays", "reconnects", "restart", "disconnects"])
def test_a_failed_sync_fails_the_hosts_next_flush(lab: Lab, options: str, then: str) -> None:
    target = Target(lab, FILE + options)
    disk = target.connect()
    disk.write(0, MINE)
    with target.failing_syncs():
        if then == "disconnects":
            disk.shut_down(fails=True)
        else:
            with fails_with(Status.WRITE_FAULT):
                disk.write(512, MINE, force_unit_access=True)
    if then == "restart":
        target.restart()
    assert_one_flush_fails(disk if then == "stays" else target.connect())


@pytest.mark.parametrize("end", ["kill", "stop", "disconnect"])
def test_a_flush_fails_after_a_reboot_that_may_have_lost_writes(lab: Lab, end: str) -> None:
    target = Target(lab)
    disk = target.connect()
    disk.write(0, MINE)
    if end == "stop":
        assert target.process.stop() == 0
    elif end == "disconnect":
        disk.shut_down()
    target.restart(after_a_reboot(lab))
    disk = target.connect()
    assert_one_flush_fails(disk) if end == "kill" else disk.flush()


def reconnect_like_linux(host: Host, old: Controller) -> Controller:
    """It has its I/O queue before it looks at the namespace."""
    new = Controller(host, old.subsystem)
    new.enable()
    new.identity = new.identify(1)
    new.add_queue()
    return new


def has_namespace(disk: Controller) -> bool:
    return any(disk.identify(2))


def test_old_io_fails_until_the_host_has_seen_its_old_volume_go(lab: Lab) -> None:
    target = Target(lab, f"ram:1MiB,nqn={NQN}")
    paths = target.connect(), target.connect(path=1)
    target.restart()
    disk = reconnect_like_linux(target.host(), paths[0])
    target.process.wait_for_log(f"last used {NQN} for another volume")
    # Linux's first scan may begin with this log, and its old I/O may come at any point.
    disk.log_page(wire.CHANGED_NAMESPACES_LOG, 4096)
    assert not any(disk.identify(0, 1))
    event = disk.request_event()
    assert not has_namespace(disk)
    assert disk.admin.wait(event).result == NAMESPACE_CHANGED
    disk.identify_all()
    with fails_with(Status.INVALID_NAMESPACE):
        disk.write(0, MINE)
    assert has_namespace(disk) and disk.read(0, 512) == bytes(512)

    # Only the path that has looked knows the new volume. A disconnect drops the old disk too.
    other = reconnect_like_linux(target.host(path=1), paths[1])
    with fails_with(Status.INVALID_NAMESPACE):
        other.write(0, MINE)
    disk.write(0, THEIRS)
    other.shut_down()
    for path, old in enumerate(paths):
        assert reconnect_like_linux(target.host(path=path), old).read(0, 512) == THEIRS


def test_a_host_that_looks_before_it_has_io_queues_gets_the_new_volume_at_once(lab: Lab) -> None:
    target = Target(lab, f"ram:1MiB,nqn={NQN}")
    target.connect()
    target.restart()
    target.connect().write(0, MINE)
    assert "for another volume" not in target.process.log()


def test_io_goes_on_at_once_where_a_chosen_nqn_still_means_its_volume(lab: Lab) -> None:
    target = Target(lab, f"{FILE},nqn={NQN}")
    disk = target.connect()
    target.restart()
    reconnect_like_linux(target.host(), disk).write(0, MINE)


def test_a_fenced_controller_answers_a_reset_and_gets_no_new_queue(lab: Lab) -> None:
    target = Target(lab)
    active, standby = target.connect(), target.connect(path=1)
    standby.fail_over(0, MINE)
    active.wait_until_fenced()
    active.set_property(wire.CC, 0)
    active.enable()
    active.queues.clear()
    with fails_with(Status.CONNECT_INVALID_PARAMETERS):
        active.add_queue()
    standby.write(0, MINE)
