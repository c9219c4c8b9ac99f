"""Orders of messages that vhost-user allows, other than the usual one."""

import itertools
import struct
from collections.abc import Callable

from bridge_rig import Rig
from harness import KIB, Lab
from vhost_guest import F_FLUSH, F_LOG_ALL, OK, READ, Guest, Message, Region, Ring, Span, eventfd


def test_a_ring_can_be_set_up_in_any_order_and_its_past_is_left_alone(lab: Lab) -> None:
    rig = Rig(lab)
    guest = Guest(rig.socket)
    ram = guest.ram

    def set_state(kind: Message, value: int) -> None:
        guest.must(kind, struct.pack("II", 0, value))

    steps: list[Callable[[Ring], None]] = [
        lambda ring: set_state(Message.SET_VRING_NUM, ring.size),
        lambda ring: set_state(Message.SET_VRING_BASE, ring.offered),
        guest.set_addresses,
        lambda ring: guest.must(Message.SET_VRING_KICK, bytes(8), [ring.kick]),
    ]
    set_state(Message.SET_VRING_ENABLE, 1)
    past = Span(ram.address, 0)
    for number, order in enumerate(itertools.permutations(steps)):
        ram.write(past.address, b"\xff" * past.size)  # The guest has another use for it now.
        ring = Ring(ram, 0, 8 << number % 2, 2 * number + 1)
        guest.must(Message.SET_VRING_CALL, bytes(8), [ring.call])
        for step in order:
            step(ring)
        assert ring.read(0, 512) == rig.content[:512]
        assert guest.stop(ring) == ring.used_index() == ring.offered
        assert ram.read(past) == b"\xff" * past.size
        past = Span(ring.used, 6 + 8 * ring.size)
    assert "ring 0" not in rig.bridge.log()


def test_a_ring_that_is_not_described_again_resumes_at_its_first_kick(lab: Lab) -> None:
    rig = Rig(lab)
    guest = Guest(rig.socket)
    ring = guest.ring(start=7)
    guest.stop(ring)
    ring.kick = eventfd()
    guest.must(Message.SET_VRING_KICK, bytes(8), [ring.kick])
    assert ring.read(0, 512) == rig.content[:512]


def test_a_dirty_log_that_comes_after_the_rings_have_started_misses_nothing(lab: Lab) -> None:
    """Up to 7.1, this is QEMU's order when a disk starts during a migration."""
    guest = Guest(Rig(lab).socket, F_FLUSH | F_LOG_ALL)
    for _ in ("with no log", "with one that QEMU has let go"):
        ring, room, log = guest.ring(), guest.ram.room(512), Region(0, 4 * KIB)
        assert ring.request(READ, 0, room) == OK
        guest.ask(Message.SET_LOG_BASE, struct.pack("QQ", log.size, 0), [log.fd])
        assert int.from_bytes(log.bytes[:], "little") >> room.address // 4096 & 1
        guest.stop(ring)
