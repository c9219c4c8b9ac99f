"""The last release's daemons are replaced by this build's, under a running guest.

scripts/build-released builds that release. FARBLOCK_RELEASED names another folder that holds it.
"""

import os
import signal
from pathlib import Path

import pytest
from boot_disk import CHECKED_AFTER, EXIT_PORT, BootImage
from ceph_rig import Image, cluster_fixture  # noqa: F401
from harness import FARBLOCK, MIB, ROOT, Argument, Lab, Process, free_port, skip_required
from qemu_machine import Machine
from vhost_guest import FLUSH, GET_ID, IOERR, OK, READ, WRITE, Guest

pytestmark = pytest.mark.slow

OLD = Path(os.environ.get("FARBLOCK_RELEASED", ROOT / "build/released")).resolve() / "farblock"
NEW = FARBLOCK
BLOCK = 4096

either_order = pytest.mark.parametrize("order", [("bridge", "target"), ("target", "bridge")],
                                       ids="_then_".join)


class Site:
    """A target and a bridge of the release, with a key that it has made.

    The volume is the file vm.img, unless `volume` says otherwise.
    """

    def __init__(self, lab: Lab, transport: str = "tcp", volume: str = "file:vm.img") -> None:
        if not OLD.exists():
            skip_required("the last release is not built; run scripts/build-released")
        self.lab, self.volume = lab, volume
        lab.run_program(OLD, "keygen", "vm.key")
        self.listen = "shm:t.sock" if transport == "shm" else f"tcp://127.0.0.1:{free_port()}"
        self.address = f"{self.listen}/vm"
        self.target = self.start_target(OLD, self.listen)
        self.bridge = self.start_bridge(OLD)

    def start(self, program: Path, *arguments: Argument) -> Process:
        daemon = self.lab.spawn_program(program, *arguments, "--key-file", "vm.key")
        daemon.wait_until_ready()
        return daemon

    def start_target(self, program: Path, listen: str) -> Process:
        return self.start(program, "target", "--listen", listen, "--volume", f"vm={self.volume}")

    def start_bridge(self, program: Path) -> Process:
        return self.start(program, "bridge", "--disk", f"vm.sock={self.address}")

    def replace(self, daemon: str, number: int = signal.SIGTERM) -> None:
        """Ends the "target" or the "bridge" by that signal, and starts this build's."""
        assert getattr(self, daemon).stop(number) in (0, -signal.SIGKILL)
        if daemon == "target":
            self.target = self.start_target(NEW, self.listen)
        else:
            self.bridge = self.start_bridge(NEW)

    def copy(self, program: Path, *arguments: Argument, status: int = 0) -> str:
        done = self.lab.run_program(program, "copy", *arguments, "--key-file", "vm.key",
                                    status=status)
        return str(done.stderr)

    def assert_refuses_a_copy_by(self, program: Path, address: str = "") -> None:
        source = self.lab.random_file("foreign", MIB, seed=2)
        refusal = self.copy(program, source, address or self.address, status=1)
        assert "vm.sock" in refusal and "--force" in refusal


class Driver:
    """A guest that outlives its bridge, as QEMU's does."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.guest = Guest(site.lab.path("vm.sock"), tracks=True)
        self.ring = self.guest.ring()
        self.written: list[bytes] = []

    def reconnect(self) -> None:
        self.guest.connect()
        self.guest.start(self.ring, self.ring.used_index())

    def replace(self, daemon: str, number: int = signal.SIGTERM) -> None:
        self.site.replace(daemon, number)
        if daemon == "bridge":
            self.reconnect()

    def serial(self) -> bytes:
        room = self.ring.ram.room(20)
        assert self.ring.request(GET_ID, 0, room) == OK
        return self.ring.ram.read(room)

    def write(self) -> int:
        """One more block, which is not flushed; its status."""
        self.written.append(bytes([len(self.written) + 1]) * BLOCK)
        return self.ring.write((len(self.written) - 1) * BLOCK, self.written[-1])

    def assert_works(self) -> None:
        """It leaves a write that is not flushed."""
        assert self.ring.request(FLUSH) == OK
        assert self.write() == OK
        assert self.ring.read(0, len(self.written) * BLOCK) == b"".join(self.written)


@pytest.mark.guest
@either_order
def test_a_qemu_guest_sees_only_a_pause(lab, order):
    disk = BootImage(lab)
    site = Site(lab)
    machine = Machine(lab, "vm", *EXIT_PORT)
    disk.assert_is_used_by(machine, CHECKED_AFTER)
    for daemon in order:
        site.replace(daemon)
        disk.assert_is_used_by(machine, CHECKED_AFTER + 1)
    site.assert_refuses_a_copy_by(NEW)
    disk.assert_is_used_by(machine)


@either_order
@pytest.mark.parametrize("transport, number", [("tcp", signal.SIGKILL), ("shm", signal.SIGTERM)],
                         ids=["tcp_killed", "shm_stopped"])
def test_a_guest_keeps_its_data_its_claim_and_its_serial_number(lab, order, transport, number):
    image = lab.random_file("vm.img", MIB)
    site = Site(lab, transport)
    driver = Driver(site)
    driver.assert_works()
    serial = driver.serial()
    for daemon in order:
        driver.replace(daemon, number)
        driver.assert_works()
        assert driver.serial() == serial
    site.assert_refuses_a_copy_by(OLD)
    # What this build has now stored must hold as well.
    for daemon in order:
        driver.replace(daemon, number)
        driver.assert_works()
    assert image.read_bytes().startswith(b"".join(driver.written))


def test_a_request_that_the_released_bridge_had_taken_completes_once(lab):
    image = lab.random_file("vm.img", MIB)
    site = Site(lab)
    driver = Driver(site)
    driver.assert_works()
    ring = driver.ring
    site.target.kill()
    status = ring.begin(WRITE, 8 * BLOCK, ring.ram.put(b"w" * BLOCK))
    # The bridge answers this itself, out of order. Only the in-flight region knows of the write.
    driver.serial()
    site.bridge.kill()
    site.target = site.start_target(NEW, site.listen)
    site.bridge = site.start_bridge(NEW)
    driver.reconnect()
    ring.wait()
    assert ring.ram.read(status)[0] == OK
    assert image.read_bytes()[8 * BLOCK:9 * BLOCK] == b"w" * BLOCK
    driver.assert_works()
    assert ring.used_index() == ring.offered


@either_order
def test_a_guest_that_was_forced_out_stays_out(lab, order):
    image = lab.random_file("vm.img", MIB)
    site = Site(lab)
    driver = Driver(site)
    driver.assert_works()
    # Paused, so that only the state file and the in-flight region can tell of the takeover.
    site.bridge.pause()
    source = lab.random_file("source", MIB, seed=3)
    site.copy(OLD, "--force", source, site.address)
    for daemon in order:
        site.replace(daemon, signal.SIGKILL)
    driver.reconnect()
    assert driver.write() == IOERR
    assert image.read_bytes() == source.read_bytes()


@either_order
def test_a_guest_gets_errors_if_the_upgrade_has_lost_its_ram_volume(lab, order):
    site = Site(lab, volume="ram:1MiB")
    driver = Driver(site)
    driver.assert_works()
    for daemon in order:
        site.replace(daemon, signal.SIGKILL)
    driver.reconnect()
    assert driver.ring.request(READ, 0, driver.ring.ram.room(BLOCK)) == IOERR


def test_the_tools_of_each_version_work_with_the_daemons_of_the_other(lab):
    lab.random_file("vm.img", MIB)
    site = Site(lab)
    for seed, program in enumerate((NEW, OLD), 3):
        source = lab.random_file("source", MIB, seed)
        site.copy(program, source, site.address)
        site.copy(program, site.address, f"copy-{seed}")
        assert lab.path(f"copy-{seed}").read_bytes() == source.read_bytes()
        site.replace("target")


def test_each_version_lists_the_volumes_of_the_other(lab):
    lab.random_file("vm.img", MIB)
    site = Site(lab)
    for address in (site.listen, site.address):
        (listed,) = lab.json("list", address, "--key-file", "vm.key")["volumes"]
        assert (listed["name"], listed["nvme"]) == ("vm", None)
    assert "warning" not in site.target.log()
    target = site.start(NEW, "target", "--listen", "tcp://127.0.0.1:0",
                        "--listen", "nvme+tcp://127.0.0.1:0", "--volume", "new=ram:1MiB")
    assert "new " in lab.run_program(OLD, "list", target.address, "--key-file", "vm.key").stdout


@pytest.mark.parametrize("transport", ["tcp", "shm"])
@pytest.mark.parametrize(("server", "client"), [(OLD, NEW), (NEW, OLD)], ids=["to_old", "to_new"])
def test_the_fabric_of_each_version_works_with_that_of_the_other(lab, server, client, transport):
    if not OLD.exists():
        skip_required("the last release is not built; run scripts/build-released")
    address = "shm:p.sock" if transport == "shm" else f"tcp://127.0.0.1:{free_port()}"
    daemon = lab.spawn_program(server, "perf", "server", "--listen", address)
    daemon.wait_until_ready()
    # The first uses every kind of operation, and the second checks the data.
    lab.run_program(client, "perf", "client", address, "--size", 1, "--size", MIB + 1,
                    "--iterations", 5, "--window", 2)
    lab.run_program(client, "perf", "soak", address, "--size", "1:256KiB", "--iterations", 100,
                    "--retries", 0)
    if client == NEW:
        # Each test of batches checks the data first. These have more ranges than are asked for
        # at once.
        new = ["perf", "client", address, "--iterations", "2", "--mode", "bandwidth"]
        lab.run(*new, "--operation", "write-batch", "--operation", "read-batch", "--size", 1,
                "--size", 1100, "--ranges", 5000, "--span", "8MiB")
        assert "too old" in lab.run(*new, "--operation", "fetch-add", status=1).stderr
    assert daemon.stop() == 0


def ceph_site(lab: Lab, image: Image) -> Site:
    lab.env |= image.cluster.env
    return Site(lab, volume=f"rbd:{image.name}")


@either_order
def test_a_guest_keeps_its_claim_on_an_rbd_image(ceph, lab, order):
    image = ceph.image(size="1M")
    site = ceph_site(lab, image)
    standby = site.start_target(OLD, "tcp://127.0.0.1:0")
    driver = Driver(site)
    driver.assert_works()
    # A killed target leaves its lock and its record; a stopped one only the record.
    for daemon in order:
        driver.replace(daemon, signal.SIGTERM if daemon == order[0] else signal.SIGKILL)
        driver.assert_works()
    # A target that is yet to be upgraded understands this build's record.
    site.assert_refuses_a_copy_by(NEW, standby.address)
    driver.assert_works()
    assert image.export().startswith(b"".join(driver.written))


def test_a_guest_that_was_forced_off_an_rbd_image_stays_out(ceph, lab):
    image = ceph.image(size="1M")
    site = ceph_site(lab, image)
    driver = Driver(site)
    driver.assert_works()
    site.bridge.pause()
    source = lab.random_file("source", MIB, seed=3)
    site.copy(OLD, "--force", source, site.address)
    site.replace("target")
    driver.replace("bridge", signal.SIGKILL)
    assert driver.write() == IOERR
    assert image.export() == source.read_bytes()
