"""A front end that, as Firecracker, neither passes the block size on nor tracks requests."""

import struct

import pytest
from bridge_rig import Rig
from harness import Lab
from vhost_guest import F_FLUSH, FLUSH, OK, Guest, Message

F_BLOCK_SIZE = 1 << 6
ACKNOWLEDGEMENTS_AND_CONFIGURATION = 1 << 3 | 1 << 9


def connect(rig: Rig, features: int = F_FLUSH) -> Guest:
    guest = Guest(rig.socket, features)
    guest.must(Message.SET_PROTOCOL_FEATURES, struct.pack("Q", ACKNOWLEDGEMENTS_AND_CONFIGURATION))
    return guest


def test_it_is_served_single_sectors_by_default(lab: Lab) -> None:
    rig = Rig(lab)
    ring = connect(rig).ring()
    assert (ring.write(512, b"f" * 512), ring.request(FLUSH)) == (OK, OK)
    assert rig.stored(0, 1536) == rig.content[:512] + b"f" * 512 + rig.content[1024:1536]


def test_larger_blocks_are_only_for_a_client_that_takes_the_block_size(lab: Lab) -> None:
    rig = Rig(lab, options=",block-size=4096")
    guest = connect(rig)
    with pytest.raises((AssertionError, ConnectionError), match="was refused|hung up"):
        guest.ring()
    rig.bridge.wait_for_log("serve the volume with block-size=512")
    guest.close()
    rig.bridge.wait_for_log("has detached")
    assert connect(rig, F_FLUSH | F_BLOCK_SIZE).ring().read(0, 4096) == rig.content[:4096]
