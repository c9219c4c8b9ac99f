"""Does what disk_batches.cpp does, with the Python package, and then checks the last batch.

    disk_batches.py ADDRESS read|write PAGE_BYTES PAGES SECONDS allocated|bytearray|asyncio
"""

import asyncio
import itertools
import random
import sys
import time
from collections.abc import Iterator

import farblock
import farblock.aio

ADDRESS, DIRECTION, STYLE = sys.argv[1], sys.argv[2], sys.argv[6]
PAGE_BYTES, PAGES, SECONDS = int(sys.argv[3]), int(sys.argv[4]), float(sys.argv[5])
WRITES = DIRECTION == "write"
last_batch: list[int] = []


def timed_batches(volume_bytes: int) -> Iterator[list[int]]:
    """Gives lists of offsets for SECONDS, and prints the result."""
    places = range(0, volume_bytes - PAGE_BYTES + 1, PAGE_BYTES)
    batches = [random.sample(places, PAGES) for _ in range(1024)]
    start = time.perf_counter()
    for count, offsets in enumerate(itertools.cycle(batches), 1):
        yield offsets
        if (elapsed := time.perf_counter() - start) >= SECONDS:
            last_batch.extend(offsets)
            print(count * PAGES, elapsed)
            return


def blocking() -> bytes:
    size = PAGES * PAGE_BYTES
    with farblock.Disk.open(ADDRESS, writable=WRITES) as disk:
        memory: bytearray | farblock.Buffer = (bytearray(size) if STYLE == "bytearray"
                                               else disk.allocate(size))
        memory[:] = random.randbytes(size)
        for offsets in timed_batches(disk.info().size):
            if WRITES:
                disk.write_batch(offsets, memory)
            else:
                disk.read_batch(offsets, memory)
    return bytes(memory[:])


async def awaited() -> bytes:
    async with await farblock.aio.Disk.open(ADDRESS, writable=WRITES) as disk:
        memory = await disk.allocate(PAGES * PAGE_BYTES)
        memory[:] = random.randbytes(len(memory))
        for offsets in timed_batches(disk.info().size):
            if WRITES:
                await disk.write_batch(offsets, memory)
            else:
                await disk.read_batch(offsets, memory)
    return bytes(memory[:])


moved = asyncio.run(awaited()) if STYLE == "asyncio" else blocking()
with farblock.Disk.open(ADDRESS) as checker:
    if moved != b"".join(checker.read(offset, PAGE_BYTES) for offset in last_batch):
        sys.exit("the last batch differs from the volume")
