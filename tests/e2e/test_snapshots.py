"""`snapshot` and `copy` give one moment of a volume whose writer uses several real queues.

tests/snapshot covers each filesystem, and what can go wrong meanwhile.
"""

import itertools
import struct
from collections.abc import Iterator

import pytest
from harness import KIB, MIB, Lab
from vhost_guest import OK, WRITE, WRITE_ZEROES, Guest, Region

BLOCK = 16 * KIB
BLOCKS = 509  # A prime, so that the stride below reaches every block.


def steps() -> Iterator[tuple[int, int]]:
    """Each request's block, and the stamp that it leaves there. Zero is a write-zeroes."""
    for number in itertools.count(1):
        yield number * 101 % BLOCKS, 0 if number % 7 == 0 else number


class Writer:
    """One request after the other, on two rings in turn."""

    def __init__(self, guest: Guest) -> None:
        self.ram = guest.ram
        self.rings = [guest.ring(0), guest.ring(1)]
        self.steps = steps()
        self.done = 0

    def step(self) -> None:
        block, stamp = next(self.steps)
        ring, used = self.rings[self.done % 2], self.ram.used
        if stamp:
            data = self.ram.put(struct.pack("Q", stamp) * (BLOCK // 8))
            assert ring.request(WRITE, block * BLOCK, data) == OK
        else:
            extent = self.ram.put(struct.pack("<QII", block * BLOCK // 512, BLOCK // 512, 1))
            assert ring.request(WRITE_ZEROES, 0, extent) == OK
        self.ram.used = used
        self.done += 1


def is_a_moment(image: bytes, earliest: int, latest: int) -> bool:
    blocks = [image[at:at + BLOCK] for at in range(0, len(image), BLOCK)]
    assert all(block == block[:8] * (BLOCK // 8) for block in blocks), "a block is torn"
    found = [struct.unpack_from("Q", block)[0] for block in blocks]
    model = [0] * BLOCKS
    for done, (block, stamp) in zip(range(1, latest + 1), steps()):
        model[block] = stamp
        if done >= earliest and model == found:
            return True
    return False


@pytest.mark.parametrize("spec", ["ram:{}", "file:v.img,size={}"])
def test_a_snapshot_and_a_copy_at_once_each_hold_one_moment(lab: Lab, spec: str) -> None:
    lab.path("pool").mkdir()
    lab.target("--listen", "shm:t.sock", "--pool", "dir:pool",
               "--volume", "v=" + spec.format(BLOCKS * BLOCK))
    lab.bridge("--disk", "d.sock=shm:t.sock/v")
    writer = Writer(Guest(lab.path("d.sock"), ram=Region(MIB, MIB)))
    for _ in range(BLOCKS):
        writer.step()
    commands = [lab.spawn("snapshot", "shm:t.sock/v", "moment"),
                lab.spawn("copy", "shm:t.sock/v", "copy.img")]
    while any(command.running() for command in commands):
        writer.step()
    assert [command.wait() for command in commands] == [0, 0], [each.log() for each in commands]
    for name in ("pool/moment", "copy.img"):
        assert is_a_moment(lab.path(name).read_bytes(), BLOCKS, writer.done), name
