"""A guest's memory on an RDMA device. Runs only inside the guest of test_rdma.py."""

from __future__ import annotations

import mmap
import os
import random
import re
import struct
from pathlib import Path
from typing import Any

import pytest
from harness import KIB, MIB, Argument, Lab, eventually
from rdma_guest import DEVICE, HOST, limited
from rdma_shim import Shim
from vhost_guest import (
    DEVICE_WRITES,
    F_BASIC,
    F_FLUSH,
    F_LOG_ALL,
    OK,
    READ,
    WRITE,
    Guest,
    Message,
    Region,
    Ring,
    Span,
)

PAGE = 4 * KIB
VOLUME_BYTES = 6 * MIB
STATUS = ("status", "--timeout", "60")


class Disks:
    """A volume that holds `old`, and a bridge with the disks of `config` on it."""

    def __init__(self, lab: Lab, *flags: Argument, transport: str = "rdma", config: str = "",
                 **options: Any) -> None:
        self.lab = lab
        lab.env |= {"UCX_NET_DEVICES": f"{DEVICE}:1", "UCX_TLS": "rc_verbs",
                    "UCX_SOCKADDR_TLS_PRIORITY": "rdmacm", "UCX_WARN_UNUSED_ENV_VARS": "n"}
        self.image = lab.random_file("v.img", VOLUME_BYTES)
        self.old = self.image.read_bytes()
        self.target = lab.target("--listen", f"{transport}://{HOST}:0", "--insecure", "--cpu", 0,
                                 "--volume", "v=file:v.img,block-size=512")
        lab.path("bridge.toml").write_text(
            f'[[disk]]\nsocket = "v.sock"\naddress = "{self.target.address}"\n{config}\n')
        self.bridge = lab.bridge("--config", "bridge.toml", "--cpu", 1, "--control-timeout", 50,
                                 *flags, **options)
        self.guest = Guest(lab.path("v.sock"))

    def memory_use(self) -> str | None:
        daemons = self.lab.json(*STATUS)["daemons"]
        (disk,) = [disk for daemon in daemons for disk in daemon.get("disks", [])]
        return disk["guest_memory"]

    def pinned_bytes(self) -> int:
        status = Path(f"/proc/{self.bridge.pid}/status").read_text()
        return int(re.findall(r"VmPin:\s*(\d+)", status)[0]) * KIB

    def after_a_balloon(self, ring: Ring) -> tuple[bool, bool]:
        """Whether a read, and a write, are right in pages that were given back and used again."""
        memory = Region(64 * MIB, 4 * PAGE)
        self.guest.add(memory)
        room, data = memory.room(2 * PAGE), memory.put(b"a" * 2 * PAGE)
        assert ring.request(READ, 0, room) == OK and memory.read(room) == self.old[: room.size]
        assert ring.request(WRITE, MIB, data) == OK
        memory.bytes.madvise(mmap.MADV_REMOVE)
        memory.write(data.address, b"b" * data.size)
        assert ring.request(READ, 0, room) == OK and ring.request(WRITE, MIB, data) == OK
        outcome = (memory.read(room) == self.old[: room.size],
                   self.image.read_bytes()[MIB : MIB + data.size] == b"b" * data.size)
        self.guest.remove(memory)
        return outcome


@pytest.mark.parametrize("transport", ["rdma", "ucx"])
def test_by_default_a_balloon_does_no_harm(lab: Lab, transport: str) -> None:
    disks = Disks(lab, transport=transport)
    assert disks.after_a_balloon(disks.guest.ring()) == (True, True)
    assert disks.memory_use() == "copied" and re.search(r"memory +copied", lab.run(*STATUS).stdout)
    assert disks.bridge.log().count("guest memory: copied") == 1
    disks.guest.close()
    assert (disks.bridge.stop(), disks.target.stop()) == (0, 0)


@pytest.mark.parametrize("transport, flags, config", [
    ("rdma", ["--fixed-memory"], ""), ("ucx", [], "fixed-memory = true")], ids=["rdma", "ucx"])
def test_fixed_memory_is_pinned_which_is_why_it_is_not_the_default(
    lab: Lab, transport: str, flags: list[str], config: str
) -> None:
    disks = Disks(lab, *flags, transport=transport, config=config)
    assert disks.after_a_balloon(disks.guest.ring()) == (False, False)
    assert disks.memory_use() == "pinned" and "guest memory: pinned" in disks.bridge.log()
    assert disks.pinned_bytes() >= disks.guest.ram.size


def test_a_reload_changes_fixed_memory_for_the_next_client(lab: Lab) -> None:
    disks = Disks(lab, config="fixed-memory = true")
    config = lab.path("bridge.toml")
    config.write_text(config.read_text().replace("true", "false"))
    answer = lab.run("reload", disks.bridge.pid, "--timeout", 60).stdout
    assert "(fixed-memory from its next client on)" in answer and disks.memory_use() == "pinned"
    disks.guest.close()
    disks.bridge.wait_for_log("has detached")
    disks.guest = Guest(lab.path("v.sock"))
    assert disks.after_a_balloon(disks.guest.ring()) == (True, True)


def cut_up(span: Span, count: int) -> list[Span]:
    """Into pieces of odd sizes, which are not in the order of their addresses."""
    edges = sorted(random.Random(count).sample(range(1, span.size), count - 1))
    pieces = [Span(span.address + start, end - start, span.flags)
              for start, end in zip([0, *edges], [*edges, span.size])]
    return pieces[::-1]


def test_copying_serves_any_request_within_the_usual_locked_memory_limit(lab: Lab) -> None:
    """Also: a disk's own key overrules the flag."""
    disks = Disks(lab, "--fixed-memory", config="fixed-memory = false", prefix=limited(8 * MIB))
    ring, ram = disks.guest.ring(size=1024), disks.guest.ram

    def joined(pieces: list[Span]) -> bytes:
        return b"".join(map(ram.read, pieces))

    # More than the buffer holds, in one request.
    new = random.Random(2).randbytes(5 * MIB)
    pieces = cut_up(ram.put(new), 100)
    assert ring.request(WRITE, 512, *pieces, indirect=True) == OK
    stored = disks.old[:512] + joined(pieces) + disks.old[512 + 5 * MIB :]
    assert disks.image.read_bytes() == stored

    # At once: more bytes, then more pieces, then more requests than there is room for.
    shapes = [(MIB - 512, 3)] * 5 + [(8 * KIB, 1000)] * 6 + [(512, 1)] * 300
    disks.bridge.pause()
    reads = []
    for number, (size, count) in enumerate(shapes):
        offset, pieces = number * 3 * 512, cut_up(ram.room(size), count)
        reads.append((offset, size, pieces, ring.begin(READ, offset, *pieces, indirect=True)))
    disks.bridge.resume()
    for _ in reads:
        ring.wait()
    for offset, size, pieces, status in reads:
        assert ram.read(status)[0] == OK and joined(pieces) == stored[offset : offset + size]
    assert ring.request(READ, 0) == OK


def test_copying_keeps_the_dirty_log_and_never_stores_a_missing_page(lab: Lab) -> None:
    disks = Disks(lab)
    guest, ring = disks.guest, disks.guest.ring()
    assert ring.write(0, disks.old[:512]) == OK
    room, log = Span(guest.ram.address + 8 * MIB, 4 * PAGE, DEVICE_WRITES), Region(0, PAGE)
    # The log begins while the read is under way, and has to cover the copy at its end.
    disks.target.pause()
    guest.ask(Message.SET_LOG_BASE, struct.pack("QQ", PAGE, 0), [log.fd])
    ring.begin(READ, 0, room)
    guest.set_features(F_BASIC | F_FLUSH | F_LOG_ALL)
    log.bytes[:] = bytes(PAGE)
    disks.target.resume()
    ring.wait()
    dirty = int.from_bytes(log.bytes[:], "little") >> (room.address // PAGE - 1)
    assert dirty == 0b11110 and guest.ram.read(room) == disks.old[: room.size]

    for kind in (WRITE, READ):
        short = Region(64 * MIB, 4 * PAGE)
        guest.add(short)
        data = short.put(b"n" * short.size, DEVICE_WRITES if kind == READ else 0)
        os.ftruncate(short.fd, PAGE)
        ring.begin(kind, 0, data)
        assert guest.hung_up() and ring.used_index() == ring.taken
        guest = Guest(lab.path("v.sock"))
        ring = guest.ring()
    assert disks.bridge.log().count("the file behind it has shrunk") == 2
    assert disks.image.read_bytes() == disks.old


def test_with_on_demand_paging_present_pages_are_prefetched_and_huge_ones_used(lab: Lab) -> None:
    shim = Shim(lab, "bridge", "on-demand")
    disks = Disks(lab, env=shim.env)
    assert disks.memory_use() == "on-demand" and "guest memory: on-demand" in disks.bridge.log()

    def prefetched(memory: Region, expected: list[tuple[int, int]]) -> dict[str, int]:
        disks.guest.add(memory)
        call = shim.calls("register")[-1]
        start = call["address"]

        def ranges() -> list[tuple[int, int]]:
            return [(each["address"] - start, each["bytes"]) for each in shim.calls("prefetch")
                    if 0 <= each["address"] - start < memory.size and each["for_writing"]]

        assert eventually(lambda: ranges() == expected), ranges()
        return call

    sparse = Region(64 * MIB, 20 * MIB)
    present = [(0, 2 * PAGE), (MIB, PAGE), (19 * MIB, 3 * PAGE)]
    for offset, size in present:
        sparse.write(sparse.address + offset, b"x" * size)
    call = prefetched(sparse, present)
    assert (call["on_demand"], call["huge"], call["bytes"]) == (1, 0, sparse.size)
    assert os.fstat(sparse.fd).st_blocks * 512 == 6 * PAGE

    Path("/proc/sys/vm/nr_hugepages").write_text("2")
    huge = Region(128 * MIB, 4 * MIB)
    huge.fd = os.memfd_create("huge", os.MFD_HUGETLB)
    os.ftruncate(huge.fd, huge.size)
    call = prefetched(huge, [(0, huge.size)])
    assert (call["on_demand"], call["huge"]) == (1, 1)
    assert disks.memory_use() == "on-demand"
    disks.guest.close()
    assert eventually(lambda: disks.memory_use() is None)
