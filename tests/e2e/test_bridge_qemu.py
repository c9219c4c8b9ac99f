"""The real QEMU as the front end, with the test as the guest's driver. No guest code runs."""

import struct

from bridge_rig import Rig
from harness import MIB, Lab, eventually, require_program
from qemu_machine import connect
from vhost_guest import DEVICE_WRITES, F_FLUSH, READ, Span, descriptors, header

F_ANY_LAYOUT = 1 << 27
SLOT, PORTS = 4, 0xC000
# The legacy interface's registers.
OFFERED, ACCEPTED, RING_PAGE, RING_SIZE, NOTIFY, STATUS = (
    PORTS + offset for offset in (0, 4, 8, 12, 16, 18)
)
TABLE = MIB


class Qtest:
    """QEMU's ports and memory, through its test protocol."""

    def __init__(self, lab: Lab) -> None:
        qemu = lab.spawn_program(
            require_program("qemu-system-x86_64"),
            *("-accel", "tcg", "-S", "-qtest", "unix:qtest.sock,server=on", "-qtest-log", "none"),
            *("-nodefaults", "-display", "none", "-machine", "pc,memory-backend=ram"),
            *("-object", "memory-backend-memfd,id=ram,size=16M,share=on"),
            *("-chardev", "socket,id=disk,path=v.sock"),
            *("-device", f"vhost-user-blk-pci,chardev=disk,addr={SLOT}"),
        )
        self._stream = connect(lab, "qtest.sock", qemu)

    def ask(self, *words: object) -> str:
        print(*words, file=self._stream, flush=True)
        verdict, _, value = self._stream.readline().strip().partition(" ")
        assert verdict == "OK", (words, value)
        return str(value.removeprefix("0x"))

    def configure(self, register: int, value: int) -> None:
        self.ask("outl", 0xCF8, 1 << 31 | SLOT << 11 | register)
        self.ask("outl", 0xCFC, value)

    def write(self, address: int, data: bytes) -> None:
        self.ask("write", address, len(data), f"0x{data.hex()}")

    def read(self, address: int, size: int) -> bytes:
        return bytes.fromhex(self.ask("read", address, size))


def test_a_legacy_driver_may_accept_any_layout_which_qemu_offers_unasked(lab: Lab) -> None:
    rig = Rig(lab)
    qemu = Qtest(lab)
    qemu.configure(0x10, PORTS)
    qemu.configure(0x04, 0b101)  # Ports, and bus mastering.
    assert int(qemu.ask("inl", OFFERED), 16) & F_ANY_LAYOUT
    qemu.ask("outb", STATUS, 0b011)
    qemu.ask("outl", ACCEPTED, F_ANY_LAYOUT | F_FLUSH)
    qemu.ask("outl", RING_PAGE, TABLE // 4096)
    size = int(qemu.ask("inw", RING_SIZE), 16)
    available = TABLE + 16 * size
    used = -(-(available + 6 + 2 * size) // 4096) * 4096

    request, room = Span(2 * MIB, 16), Span(3 * MIB, 513, DEVICE_WRITES)
    qemu.write(request.address, header(READ, 512))
    qemu.write(TABLE, descriptors([request, room]))
    qemu.write(available, struct.pack("<HHH", 0, 1, 0))
    qemu.ask("outw", NOTIFY, 0)  # A legacy driver's first kick starts the device.
    assert eventually(lambda: qemu.read(used + 2, 2) == b"\1\0" or "failed" in rig.bridge.log())
    assert qemu.read(room.address, room.size) == rig.content[512:1024] + b"\0", rig.bridge.log()
