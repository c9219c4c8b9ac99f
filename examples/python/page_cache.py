"""A cache of fixed-size tensor pages, such as a language model's attention keys and values.

Pages are saved to a peer's memory, which is fast, and to a remote volume, which is large. Each of
the two evicts the pages that were used longest ago. A call moves all its pages in one batch for
each, straight from or into the caller's tensor. If the peer is lost, the volume takes over.

With farblock and NumPy installed, run these from the top of the source tree:

    farblock target --listen tcp://127.0.0.1:7420 --volume pages=ram:32MiB &
    python3 examples/python/memory_lender.py shm:lender.sock &
    python3 examples/python/page_cache.py tcp://127.0.0.1:7420/pages shm:lender.sock

Start the last once the others have printed "ready". Add --torch to it to use PyTorch's tensors.
"""
from __future__ import annotations

import argparse
import collections
import functools
import logging
import random
from typing import Any, Callable, Hashable, Mapping, Sequence

import farblock
from farblock import fabric

# read_batch or write_batch, which take the same arguments for a disk and for a peer's region.
Batch = Callable[..., None]
# For each key, the number of its page in the caller's buffer.
Rows = Mapping[Hashable, int]


class Tier:
    """Numbered slots in remote memory or on a volume, and the index of what they hold."""

    def __init__(self, size: int, page_size: int, read: Batch, write: Batch) -> None:
        self._page_size, self._read, self._write = page_size, read, write
        self._free = list(range(size // page_size))
        # The page that was used longest ago comes first.
        self._slots: collections.OrderedDict[Hashable, int] = collections.OrderedDict()

    def forget(self, rows: Rows) -> None:
        self._free += [self._slots.pop(key) for key in rows if key in self._slots]

    def touch(self, rows: Rows) -> dict[Hashable, int]:
        """Counts the pages that it holds as just used, and returns their rows."""
        held = {key: row for key, row in rows.items() if key in self._slots}
        for key in held:
            self._slots.move_to_end(key)
        return held

    def save(self, rows: Rows, buffer: Any) -> None:
        """Stores pages that it does not hold. If they are too many, it keeps the last."""
        room = len(self._free) + len(self._slots)
        keys = list(rows)[max(0, len(rows) - room):]
        slots = [self._free.pop() if self._free else self._slots.popitem(last=False)[1]
                 for _ in keys]
        # If this raises, the slots are never used again, because the write may yet land in them.
        self._move(self._write, slots, buffer, [rows[key] for key in keys])
        self._slots.update(zip(keys, slots))

    def load(self, rows: Rows, buffer: Any) -> dict[Hashable, int]:
        """Reads the pages that it holds, and returns their rows."""
        held = self.touch(rows)
        self._move(self._read, [self._slots[key] for key in held], buffer, list(held.values()))
        return held

    def _move(self, batch: Batch, slots: list[int], buffer: Any, rows: list[int]) -> None:
        size = self._page_size
        if slots:
            batch([slot * size for slot in slots], buffer, sizes=size,
                  buffer_offsets=[row * size for row in rows])


class PageCache:
    """For one thread. It overwrites the volume, and starts empty, since its index is in memory."""

    def __init__(self, page_size: int, disk: farblock.Disk, lender: fabric.Endpoint,
                 memory_size: int) -> None:
        """Borrows `memory_size` bytes from `lender`, a connection to memory_lender.py."""
        if page_size <= 0 or page_size % disk.info().block_size != 0:
            raise ValueError(f"a page must be a multiple of {disk.info().block_size} bytes")
        lender.send(memory_size.to_bytes(8, "little"))
        region = fabric.RemoteRegion(lender.receive(timeout=10))
        self._page_size = page_size
        self._memory = Tier(region.size, page_size, functools.partial(lender.read_batch, region),
                            functools.partial(lender.write_batch, region))
        self._volume = Tier(disk.info().size, page_size, disk.read_batch, disk.write_batch)
        self.counts: collections.Counter[str] = collections.Counter()

    def save(self, keys: Sequence[Hashable], pages: Any) -> None:
        """Stores pages[i] under keys[i], in place of what the key had."""
        rows = self._rows(keys, pages)
        # First from both, so that no failure below leaves an old page to be found.
        self._memory.forget(rows)
        self._volume.forget(rows)
        self._volume.save(rows, pages)
        self._in_memory(self._memory.save, rows, pages)

    def load(self, keys: Sequence[Hashable], pages: Any) -> list[bool]:
        """Fills pages[i] with the page of keys[i]. Returns which were found; the rest hold junk."""
        rows = self._rows(keys, pages)
        near = self._in_memory(self._memory.load, rows, pages) or {}
        self._volume.touch(near)
        far = self._volume.load({key: row for key, row in rows.items() if key not in near}, pages)
        self._in_memory(self._memory.save, far, pages)
        self.counts.update(memory=len(near), volume=len(far),
                           missed=len(rows) - len(near) - len(far))
        return [key in near or key in far for key in keys]

    def _rows(self, keys: Sequence[Hashable], pages: Any) -> Rows:
        rows = {key: row for row, key in enumerate(keys)}
        if len(rows) != len(keys) or len(pages) < len(keys):
            raise ValueError("the keys must differ, and each must have a page")
        if keys and _size_of(pages[0]) != self._page_size:
            raise ValueError(f"a page has {self._page_size} bytes, not {_size_of(pages[0])}")
        return rows

    def _in_memory(self, method: Callable[[Rows, Any], Any], rows: Rows, pages: Any) -> Any:
        try:
            return method(rows, pages)
        except (ConnectionError, TimeoutError, PermissionError) as error:
            logging.warning("going on with the volume alone: %s", error)
            self._memory = Tier(0, self._page_size, _no_batch, _no_batch)
            return None


def _size_of(page: Any) -> int:
    return int(page.nbytes if hasattr(page, "nbytes") else page.numel() * page.element_size())


def _no_batch() -> None:
    raise AssertionError("a tier with no slots moves nothing")


# The rest is a demonstration. A page holds keys and values for 16 tokens and 8 heads.
PAGE_SHAPE = (2, 16, 8, 128)
PAGE_SIZE = 64 * 1024
BATCH = 64


def tensors(region: fabric.Region, with_torch: bool) -> tuple[Any, Any]:
    """Returns the region as a tensor of pages, and one page's worth of small whole numbers."""
    if with_torch:
        import torch
        pages = torch.frombuffer(region, dtype=torch.bfloat16).view(-1, *PAGE_SHAPE)
        return pages, (torch.arange(PAGE_SIZE // 2) % 101).to(torch.bfloat16).view(PAGE_SHAPE)
    import numpy
    return (numpy.frombuffer(region.view(), numpy.float16).reshape(-1, *PAGE_SHAPE),
            (numpy.arange(PAGE_SIZE // 2) % 101).astype(numpy.float16).reshape(PAGE_SHAPE))


def compute(key: int, base: Any) -> Any:
    """Stands for the costly work whose results are cached."""
    page = base.clone() if hasattr(base, "clone") else base.copy()
    page[0, 0, 0, 0], page[-1, -1, -1, -1] = divmod(key, 128)
    return page


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs a cache of tensor pages, and checks it.")
    parser.add_argument("volume", help="the address of a volume, which is overwritten")
    parser.add_argument("lender", help="the address of memory_lender.py")
    parser.add_argument("--torch", action="store_true", help="use PyTorch instead of NumPy")
    arguments = parser.parse_args()

    with farblock.Disk.open(arguments.volume, writable=True) as disk, \
            fabric.Domain.open(arguments.lender) as domain, \
            domain.connect(arguments.lender) as lender:
        cache = PageCache(PAGE_SIZE, disk, lender, memory_size=128 * PAGE_SIZE)
        pages, base = tensors(domain.allocate(BATCH * PAGE_SIZE), arguments.torch)
        chance = random.Random(1)
        for _ in range(30):
            # Low keys are the most popular, and there are more keys than both tiers can hold.
            keys = list({int(4000 * chance.random() ** 4) for _ in range(BATCH)})
            missed = []
            for key, page, found in zip(keys, pages, cache.load(keys, pages)):
                if not found:
                    missed.append(key)
                elif not (page == compute(key, base)).all():
                    raise SystemExit(f"page {key} is wrong")
            for row, key in enumerate(missed):
                pages[row] = compute(key, base)
            cache.save(missed, pages)
    print("{memory} pages came from the peer's memory and {volume} from the volume; "
          "{missed} were computed".format_map(cache.counts))


if __name__ == "__main__":
    main()
