"""QEMU on a bridge's disk: firmware, the numbers of queues, and docs/qemu.md."""

from pathlib import Path

import pytest
from harness import MIB, Lab, Process, eventually, require_program
from linux_guest import Linux, make_boot_files
from pages import Reader, block
from qemu_machine import BRIDGE_COMMAND, Machine

pytestmark = pytest.mark.guest

EXIT_PORT = ("-device", "isa-debug-exit,iobase=0xf4")
# So many rounds after boot_sector.s has read into a page, it looks at it again.
CHECKED_AFTER = 64


class BootDisk:
    """A volume with boot_sector.s on it, behind the page's bridge."""

    def __init__(self, lab: Lab) -> None:
        self._lab = lab
        lab.run_program("as", "--32", "-o", "boot.o", Path(__file__).with_name("boot_sector.s"))
        lab.run_program("ld", "-melf_i386", "-Ttext=0x7c00", "--oformat=binary", "-o", "boot",
                        "boot.o")
        self.image = lab.path("vm.img")
        self.image.write_bytes(lab.path("boot").read_bytes().ljust(MIB, b"\0"))
        lab.run("keygen", "vm.key")
        self.target = lab.target("--key-file", "vm.key", "--volume", "vm=file:vm.img")
        self.bridge = self.start_bridge("vm.sock")

    def start_bridge(self, socket: str) -> Process:
        replacements = {"tcp://storage1": self.target.address, "vm.sock": socket}
        return Reader(self._lab, replacements).start(BRIDGE_COMMAND)

    def rounds(self) -> int:
        with self.image.open("rb") as image:
            return int.from_bytes(image.read(516)[512:], "little")

    def assert_is_used_by(self, machine: Machine, rounds: int = 10) -> None:
        start = self.rounds()
        assert eventually(lambda: self.rounds() > start + rounds or not machine.process.running())
        assert machine.process.running(), "the guest found wrong data, or an I/O error"


@pytest.mark.parametrize("cpus, options", [(1, ""), (4, ""), (16, ""), (4, ",queue-size=1024")])
def test_firmware_boots_from_the_disk_and_again_after_a_reset(lab, cpus, options):
    disk = BootDisk(lab)
    machine = Machine(lab, "vm", "-smp", cpus, *EXIT_PORT,
                      changes={"chardev=disk": f"chardev=disk{options}"})
    disk.assert_is_used_by(machine)
    machine.ask("stop")
    with disk.image.open("r+b") as image:
        image.seek(512)
        image.write(bytes(512))
    machine.ask("system_reset")
    machine.ask("cont")
    disk.assert_is_used_by(machine)


@pytest.mark.parametrize("cpus", [1, 16])  # test_vm_linux.py has 4.
def test_linux_uses_a_queue_for_each_processor(lab, cpus):
    image = lab.random_file("vm.img", MIB)
    source = image.read_bytes()[:cpus * 4096]
    target = lab.target("--listen", "shm:t.sock", "--volume", "vm=file:vm.img")
    lab.bridge("--storage-server", target.address, "--vhost", "vm.sock")
    make_boot_files(lab)
    guest = Linux(lab, "vm", cpus)
    guest.wait_for_boot()
    assert len(guest.run("ls /sys/block/vda/mq").split()) == cpus
    guest.run(f"for n in $(seq 0 {cpus - 1}); do taskset -c $n dd if=/dev/vda of=/dev/vda bs=4k "
              "count=1 skip=$n seek=$((128 + n)) iflag=direct oflag=direct; done")
    assert image.read_bytes()[128 * 4096:].startswith(source)


@pytest.mark.parametrize("memory", [
    {"memfd": "ram", "share=on": "share=off"},
    {"memory-backend-memfd": "memory-backend-file,mem-path=.", "share=on": "share=off"},
    {",memory-backend=ram": ""},
], ids=["anonymous", "private_file", "default"])
def test_memory_that_is_not_shared_gets_an_error_that_names_the_remedy(lab, memory):
    disk = BootDisk(lab)
    Machine(lab, "vm", changes=memory)
    disk.bridge.wait_for_log("share=on")


def test_firmware_migrates_to_another_bridge_after_a_cancelled_attempt(lab):
    disk = BootDisk(lab)
    disk.start_bridge("other.sock")
    source = Machine(lab, "vm", *EXIT_PORT)
    disk.assert_is_used_by(source, CHECKED_AFTER)
    source.cancel_a_migration()
    disk.assert_is_used_by(source)

    destination = Machine(lab, "other", *EXIT_PORT, "-incoming", "unix:migration.sock")
    source.migrate("unix:migration.sock")
    disk.assert_is_used_by(destination, CHECKED_AFTER + 1)


def test_the_pages_domain_fits_libvirts_schema(lab):
    require_program("xmllint")
    lab.path("vm.xml").write_text(block("qemu.md", "libvirt", "xml"))
    lab.run_program(require_program("virt-xml-validate"), "vm.xml", "domain")
