"""A disk whose boot sector is a whole guest: it writes and reads back, and needs only firmware."""

from pathlib import Path

from harness import MIB, Lab, Process, eventually
from pages import Reader
from qemu_machine import BRIDGE_COMMAND, Machine

# The guest ends QEMU through this port at its first I/O error or wrong byte.
EXIT_PORT = ("-device", "isa-debug-exit,iobase=0xf4")
# So many rounds after boot_sector.s has read into a page, it looks at it again.
CHECKED_AFTER = 64


class BootImage:
    """The file vm.img, with boot_sector.s on it."""

    def __init__(self, lab: Lab) -> None:
        lab.run_program("as", "--32", "-o", "boot.o", Path(__file__).with_name("boot_sector.s"))
        lab.run_program("ld", "-melf_i386", "-Ttext=0x7c00", "--oformat=binary", "-o", "boot",
                        "boot.o")
        self.image = lab.path("vm.img")
        self.image.write_bytes(lab.path("boot").read_bytes().ljust(MIB, b"\0"))

    def rounds(self) -> int:
        with self.image.open("rb") as image:
            return int.from_bytes(image.read(516)[512:], "little")

    def assert_is_used_by(self, machine: Machine, rounds: int = 10) -> None:
        start = self.rounds()
        assert eventually(lambda: self.rounds() > start + rounds or not machine.process.running())
        assert machine.process.running(), "the guest found wrong data, or an I/O error"


class BootDisk(BootImage):
    """That file as a volume, behind the bridge of docs/qemu.md."""

    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        self._lab = lab
        lab.run("keygen", "vm.key")
        self.target = lab.target("--key-file", "vm.key", "--volume", "vm=file:vm.img")
        self.bridge = self.start_bridge("vm.sock")

    def start_bridge(self, socket: str) -> Process:
        replacements = {"tcp://storage1": self.target.address, "vm.sock": socket}
        return Reader(self._lab, replacements).start(BRIDGE_COMMAND)
