"""QEMU, with Linux or with firmware alone, on a bridge's disk."""

import json
import signal
import socket
import time
from pathlib import Path
from typing import Any

import pytest
from bridge_rig import Rig
from harness import PATIENCE, ROOT, Lab, eventually, require_program

SCRIPT = """
set -ex
cat /sys/block/vda/serial >serial
mkfs.ext4 -q /dev/vda
mount /dev/vda /mnt
cp source /mnt/copy
touch writing
until [ -e restarted ]; do
    fio --name=verified --filename=/mnt/load --size=8M --rw=randwrite --bsrange=512-64k \
        --ioengine=libaio --direct=1 --iodepth=64 --verify=crc32c --verify_fatal=1 \
        --verify_state_save=0 --minimal
done
rm /mnt/load
sync
fstrim /mnt
umount /mnt
rmmod virtio_blk
modprobe virtio_blk
echo 'write through' >/sys/block/vda/cache_type
e2fsck -fn /dev/vda
"""


@pytest.mark.guest
def test_a_guests_filesystem_lives_through_restarts_of_the_bridge_and_the_target(lab: Lab) -> None:
    for program in ("qemu-system-x86_64", "fio"):
        require_program(program)
    source = lab.random_file("source", 1234567)
    target_flags = ("--listen", "shm:t.sock", "--volume", "vm=file:vm.img,size=64MiB")
    bridge_flags = ("--storage-server", "shm:t.sock/vm", "--vhost", "vm.sock")
    target, bridge = lab.target(*target_flags), lab.bridge(*bridge_flags)
    qemu = "-chardev socket,id=disk,path=vm.sock,reconnect=1"
    qemu += " -device vhost-user-blk-pci,chardev=disk,queue-size=1024"
    guest = lab.spawn_program(
        ROOT / "scripts/guest-run",
        *[part for word in qemu.split() for part in ("--qemu-arg", word)],
        *("--", "sh", "-c", SCRIPT),
    )
    assert eventually(lambda: lab.path("writing").exists() or not guest.running(), 600)
    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL):
        time.sleep(1.5)
        bridge.stop(number)
        bridge = lab.bridge(*bridge_flags)
        bridge.wait_for_log("has attached")
    time.sleep(1)
    target.kill()
    target = lab.target(*target_flags)
    lab.path("restarted").touch()
    assert guest.wait(600) == 0

    assert "failed" not in bridge.log()
    assert (bridge.stop(), target.stop()) == (0, 0)
    assert lab.path("serial").read_text().startswith("fb-vol-")
    lab.run_program(require_program("e2fsck"), "-fn", "vm.img")
    lab.run_program(require_program("debugfs"), "-R", "dump /copy copy", "vm.img")
    assert lab.path("copy").read_bytes() == source.read_bytes()


class Machine:
    """QEMU with default queues, booting from the disk at `disk`."""

    def __init__(self, lab: Lab, disk: str, *flags: str, share: str = "on") -> None:
        monitor = lab.path(f"{disk}.qmp")
        self.process = lab.spawn_program(
            *(require_program("qemu-system-x86_64"), "-nodefaults", "-display", "none"),
            *("-accel", "tcg,thread=single", "-machine", "q35,memory-backend=ram", "-m", "32M"),
            "-object",
            f"memory-backend-{'memfd' if share == 'on' else 'ram'},id=ram,size=32M,share={share}",
            *("-chardev", f"socket,id=disk,path={disk},reconnect=1"),
            *("-device", "vhost-user-blk-pci,chardev=disk"),
            *("-device", "isa-debug-exit,iobase=0xf4"),
            *("-qmp", f"unix:{monitor},server=on,wait=off", *flags),
        )
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(PATIENCE)
        assert eventually(lambda: connection.connect_ex(str(monitor)) == 0)
        self.monitor = connection.makefile("rw")
        self.ask("qmp_capabilities")

    def ask(self, command: str, **arguments: Any) -> Any:
        request = json.dumps({"execute": command, "arguments": arguments})
        print(request, file=self.monitor, flush=True)
        while "return" not in (answer := json.loads(self.monitor.readline())):
            assert "error" not in answer, answer
        return answer["return"]

    def await_migration(self, status: str) -> None:
        assert eventually(lambda: self.ask("query-migrate").get("status") == status)


def bootable(lab: Lab) -> Rig:
    rig = Rig(lab)
    lab.run_program("as", "--32", "-o", "boot.o", Path(__file__).with_name("boot_sector.s"))
    lab.run_program("ld", "-melf_i386", "-Ttext=0x7c00", "--oformat=binary", "-o", "boot", "boot.o")
    with rig.image.open("r+b") as image:
        image.write(lab.path("boot").read_bytes() + bytes(512))
    return rig


def assert_keeps_working(rig: Rig, machine: Machine) -> None:
    def rounds() -> int:
        assert machine.process.running(), "the guest found wrong data, or an I/O error"
        return int.from_bytes(rig.stored(512, 4), "little")

    start = rounds()
    assert eventually(lambda: rounds() > start + 200)


@pytest.mark.guest
@pytest.mark.parametrize("cpus", ["1", "16"])
def test_firmware_boots_from_the_disk_and_again_after_a_reset(lab: Lab, cpus: str) -> None:
    rig = bootable(lab)
    machine = Machine(lab, "v.sock", "-smp", cpus)
    assert_keeps_working(rig, machine)
    machine.ask("stop")
    with rig.image.open("r+b") as image:
        image.seek(512)
        image.write(bytes(512))
    machine.ask("system_reset")
    machine.ask("cont")
    assert_keeps_working(rig, machine)


@pytest.mark.guest
def test_memory_that_is_not_shared_gets_an_error_that_names_the_remedy(lab: Lab) -> None:
    rig = bootable(lab)
    Machine(lab, "v.sock", share="off")
    rig.bridge.wait_for_log("share=on")


@pytest.mark.guest
def test_a_machine_migrates_to_another_bridge_after_a_cancelled_attempt(lab: Lab) -> None:
    rig = bootable(lab)
    rig.other_bridge("other.sock")
    source = Machine(lab, "v.sock")
    assert_keeps_working(rig, source)

    # Held at the switch-over, when the source's disk has stopped and given up its claim.
    hold = {"capability": "pause-before-switchover", "state": True}
    source.ask("migrate-set-capabilities", capabilities=[hold])
    source.ask("migrate", uri="exec:cat >/dev/null")
    source.await_migration("pre-switchover")
    source.ask("migrate_cancel")
    source.await_migration("cancelled")
    assert_keeps_working(rig, source)

    destination = Machine(lab, "other.sock", "-incoming", "unix:migration.sock")
    source.ask("migrate-set-capabilities", capabilities=[hold | {"state": False}])
    source.ask("migrate-set-parameters", **{"max-bandwidth": 1 << 20})
    source.ask("migrate", uri="unix:migration.sock")
    source.await_migration("completed")
    assert_keeps_working(rig, destination)
