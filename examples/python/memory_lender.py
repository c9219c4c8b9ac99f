"""Lends memory to its clients, for page_cache.py. That file says how to run both.

A client sends the size that it wants, and gets the descriptor of a region of its own. It then reads
and writes the region with no help from this program's Python code, until it disconnects.
"""
from __future__ import annotations

import argparse
import asyncio
import contextlib
import logging

from farblock.aio import fabric

MIB = 2**20


class Lender:
    def __init__(self, domain: fabric.Domain, limit: int) -> None:
        self._domain = domain
        self._free = limit

    async def serve(self, client: fabric.Endpoint) -> None:
        with contextlib.suppress(OSError):  # One client's failure is no reason to stop.
            async with client:
                size = int.from_bytes(await client.receive(timeout=10), "little")
                if 0 < size <= self._free:
                    await self._lend(client, size)
                else:
                    logging.warning("refused %d bytes, since --limit-mib leaves %d", size,
                                    self._free)

    async def _lend(self, client: fabric.Endpoint, size: int) -> None:
        self._free -= size
        try:
            async with self._domain.allocate(size, fabric.Access.READ_WRITE) as region:
                await client.send(bytes(region.remote()))
                await client.receive()  # This raises when the client leaves.
        finally:
            self._free += size


async def main() -> None:
    parser = argparse.ArgumentParser(description="Lends memory to page_cache.py.")
    parser.add_argument("address", help="where to listen, such as shm:lender.sock")
    parser.add_argument("--limit-mib", type=int, default=1024, help="for all clients together")
    arguments = parser.parse_args()

    async with await fabric.Domain.open(arguments.address) as domain:
        lender = Lender(domain, arguments.limit_mib * MIB)
        options = fabric.EndpointOptions(keep_alive=30, max_message_size=8)
        listener = await domain.listen(arguments.address, options=options)
        print("ready", listener.address, flush=True)
        tasks: set[asyncio.Task[None]] = set()  # The loop itself would not keep them alive.
        while True:
            task = asyncio.create_task(lender.serve(await listener.accept()))
            tasks.add(task)
            task.add_done_callback(tasks.discard)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main())
