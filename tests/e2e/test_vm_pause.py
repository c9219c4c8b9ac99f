"""A QEMU guest keeps its volume while it is paused, and still migrates with no --force."""

import signal

import pytest
from boot_disk import CHECKED_AFTER, EXIT_PORT, BootDisk
from harness import MIB, Lab, eventually
from qemu_machine import Machine, qemu_version

pytestmark = pytest.mark.guest

# An earlier QEMU overlooks a hang-up while its guest is paused; see docs/qemu.md.
RECONNECTS_WHILE_PAUSED = (9, 1)


def boot(lab: Lab) -> tuple[BootDisk, Machine]:
    disk = BootDisk(lab)
    machine = Machine(lab, "vm", *EXIT_PORT)
    disk.assert_is_used_by(machine, CHECKED_AFTER)
    return disk, machine


def copy_onto(lab: Lab, disk: BootDisk, *flags: str, status: int = 0) -> str:
    source = lab.random_file("foreign", MIB)
    done = lab.run("copy", *flags, source, disk.target.address, *lab.key("vm"), status=status)
    return str(done.stderr)


def assert_refuses_a_copy(lab: Lab, disk: BootDisk, holder: str = "vm.sock") -> None:
    before = disk.image.read_bytes()
    refusal = copy_onto(lab, disk, status=1)
    assert holder in refusal and "--force" in refusal
    assert disk.image.read_bytes() == before


def resume(disk: BootDisk, machine: Machine) -> None:
    machine.ask("cont")
    disk.assert_is_used_by(machine, CHECKED_AFTER + 1)


def is_claimed(lab: Lab) -> bool:
    (target,) = (each for each in lab.json("status")["daemons"] if each["kind"] == "target")
    claim = target["volumes"][0]["claim"]
    return claim is not None and bool(claim["connected"])


def restart_bridge(disk: BootDisk, how: int) -> None:
    disk.bridge.stop(how)
    disk.bridge = disk.start_bridge("vm.sock")
    disk.bridge.wait_for_log("has attached")


def arrive_paused(lab: Lab, disk: BootDisk, source: Machine, name: str) -> Machine:
    disk.start_bridge(f"{name}.sock")
    destination = Machine(lab, name, *EXIT_PORT, "-incoming", "unix:paused.sock")
    source.migrate("unix:paused.sock")
    assert eventually(lambda: destination.ask("query-status")["status"] == "paused")
    return destination


def test_a_paused_guest_keeps_its_claim_until_qemu_ends_also_with_a_restarted_bridge(lab):
    disk, machine = boot(lab)
    for how in (signal.SIGTERM, signal.SIGKILL):
        machine.ask("stop")
        assert_refuses_a_copy(lab, disk)
        resume(disk, machine)
        restart_bridge(disk, how)
        disk.assert_is_used_by(machine)

    machine.ask("stop")
    assert_refuses_a_copy(lab, disk)
    machine.process.stop()
    assert eventually(lambda: not is_claimed(lab))
    copy_onto(lab, disk)


def test_a_guest_whose_bridge_was_restarted_during_its_pause_can_go_on_elsewhere(lab):
    disk, machine = boot(lab)
    machine.ask("stop")
    restart_bridge(disk, signal.SIGTERM)
    if qemu_version() >= RECONNECTS_WHILE_PAUSED:
        assert eventually(lambda: is_claimed(lab))
        assert_refuses_a_copy(lab, disk)
        resume(disk, machine)
        machine.ask("stop")
        restart_bridge(disk, signal.SIGKILL)
    resume(disk, arrive_paused(lab, disk, machine, "other"))


@pytest.mark.parametrize("how", ["by_force", "while_its_bridge_is_stopped"])
def test_a_paused_guest_whose_volume_was_overwritten_does_not_go_on(lab, how):
    disk, machine = boot(lab)
    machine.ask("stop")
    if how == "by_force":
        copy_onto(lab, disk, "--force")
    else:
        assert disk.bridge.stop() == 0
        copy_onto(lab, disk)
        disk.bridge = disk.start_bridge("vm.sock")
        disk.bridge.wait_for_log("has attached")
    machine.ask("cont")
    if how == "by_force" or qemu_version() >= RECONNECTS_WHILE_PAUSED:
        assert machine.process.wait() % 2 == 1  # The statuses of EXIT_PORT are odd.
    else:
        disk.bridge.wait_for_log("has overlooked a restart")
        assert "share=on" not in disk.bridge.log()
    assert disk.image.read_bytes() == lab.path("foreign").read_bytes()


def test_a_migration_hands_the_claim_over_and_a_cancelled_one_keeps_it(lab):
    disk, first = boot(lab)
    first.cancel_a_migration()
    disk.assert_is_used_by(first)

    disk.start_bridge("second.sock")
    second = Machine(lab, "second", *EXIT_PORT, "-incoming", "unix:live.sock")
    first.migrate("unix:live.sock")
    disk.assert_is_used_by(second, CHECKED_AFTER + 1)
    first.process.stop()

    second.ask("stop")
    second.cancel_a_migration()
    assert_refuses_a_copy(lab, disk, "second.sock")
    resume(disk, second)

    second.ask("stop")
    third = arrive_paused(lab, disk, second, "third")
    assert_refuses_a_copy(lab, disk, "second.sock")
    second.process.stop()
    resume(disk, third)
    third.ask("stop")
    assert_refuses_a_copy(lab, disk, "third.sock")
    resume(disk, third)
