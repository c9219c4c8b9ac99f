"""Does from Python what `farblock perf` does with batches in its latency mode.

    python_batches.py own ADDRESS SPAN
    python_batches.py read|write ADDRESS SPAN RANGES RANGE_SIZE SECONDS blocking|asyncio

The client prints its batches per second.
"""

import array
import asyncio
import itertools
import random
import signal
import sys
import time
from collections.abc import Iterator

from farblock import fabric
from farblock.aio import fabric as aio

# The offsets are made beforehand, as a cache's index would hold them.
DIFFERENT_BATCHES = 2048
BATCHES_PER_CLOCK_READING = 16

Batch = tuple["array.array[int]", "array.array[int]"]


def filled(domain: fabric.Domain | aio.Domain, span: int) -> fabric.Region:
    region = domain.allocate(span, fabric.Access.READ_WRITE)
    region.view()[:] = b"\1" * span
    return region


def own(address: str, span: int) -> None:
    with fabric.Domain.open(address) as domain, filled(domain, span) as region:
        listener = domain.listen(address, private_data=bytes(region.remote()))
        print("ready", listener.address, flush=True)
        signal.pause()


class Load:
    """Random batches for a warm-up, and then for the measurement."""

    def __init__(self, span: int, ranges: int, size: int, seconds: float) -> None:
        def offsets() -> "array.array[int]":
            return array.array("q", random.choices(range(0, span, size), k=ranges))

        self._batches = itertools.cycle([(offsets(), offsets()) for _ in range(DIFFERENT_BATCHES)])
        self._seconds = seconds
        self.rate = 0.0

    def __iter__(self) -> Iterator[Batch]:
        for seconds in (self._seconds / 10, self._seconds):
            start, count = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - start) < seconds or count == 0:
                yield from itertools.islice(self._batches, BATCHES_PER_CLOCK_READING)
                count += BATCHES_PER_CLOCK_READING
            self.rate = count / elapsed


def run_blocking(operation: str, address: str, span: int, size: int, load: Load) -> None:
    with fabric.Domain.open(address) as domain, domain.connect(address) as peer:
        local, remote = filled(domain, span), fabric.RemoteRegion(peer.peer_data)
        move = getattr(peer, f"{operation}_batch")
        for offsets, local_offsets in load:
            move(remote, offsets, local, sizes=size, buffer_offsets=local_offsets)


async def run_asyncio(operation: str, address: str, span: int, size: int, load: Load) -> None:
    async with await aio.Domain.open(address) as domain, await domain.connect(address) as peer:
        local, remote = filled(domain, span), fabric.RemoteRegion(peer.peer_data)
        move = getattr(peer, f"{operation}_batch")
        for offsets, local_offsets in load:
            await move(remote, offsets, local, sizes=size, buffer_offsets=local_offsets)


def main() -> None:
    role, address, span = sys.argv[1], sys.argv[2], int(sys.argv[3])
    if role == "own":
        return own(address, span)
    size = int(sys.argv[5])
    load = Load(span, int(sys.argv[4]), size, float(sys.argv[6]))
    if sys.argv[7] == "asyncio":
        asyncio.run(run_asyncio(role, address, span, size, load))
    else:
        run_blocking(role, address, span, size, load)
    print(load.rate)


main()
