"""Checks examples/python/page_cache.py against a model: FILE VOLUME LENDER LENDER_PID."""

import gc
import os
import random
import signal
import sys

import farblock
import numpy
import page_cache
import torch
from farblock import fabric

PAGE = 4096
VOLUME_PAGES, MEMORY_PAGES = 16, 4
volume, lender_address, lender_pid = sys.argv[1:]


def check_against_a_model(cache: page_cache.PageCache, pages: object, seed: int) -> None:
    """Each page that is found is its key's newest, and those that were saved last are found."""
    chance, newest, recent = random.Random(seed), {}, []
    for step in range(1, 250):
        keys = [(seed, key) for key in chance.sample(range(30), chance.choice([0, 1, 3, 6, 20]))]
        if chance.random() < 0.4:
            for row, key in enumerate(keys):
                pages[row] = newest[key] = step * 100 + key[1]
            cache.save(keys, pages)
            recent = keys[-VOLUME_PAGES:] or recent
            continue
        pages[:] = -1
        for key, page, found in zip(keys, pages, cache.load(keys, pages)):
            assert (page == newest[key]).all() if found else key not in recent
    assert cache.counts["volume"] > 0 and cache.counts["missed"] > 0


with farblock.Disk.open(volume, writable=True) as disk, fabric.Domain.open("shm") as domain:
    assert disk.info().size == VOLUME_PAGES * PAGE
    cache = page_cache.PageCache(PAGE, disk, domain.connect(lender_address), MEMORY_PAGES * PAGE)
    tensor = torch.frombuffer(domain.allocate(20 * PAGE), dtype=torch.int32).view(20, -1)
    for seed, pages in enumerate([numpy.empty((20, PAGE // 4), numpy.int32), tensor,
                                  torch.empty(20, PAGE // 4)]):
        cache.counts.clear()
        check_against_a_model(cache, pages, seed)
        assert cache.counts["memory"] > 0

    # PyTorch holds no export, and can resize a tensor that it believes to be alone.
    owned = torch.zeros(8, dtype=torch.bfloat16).share_memory_()
    with domain.register(owned, fabric.Access.WRITE) as region, domain.listen() as listener:
        domain.connect(listener.address).write(region.remote(), 0, torch.ones_like(owned))
        assert (owned == 1).all()
        try:
            owned.resize_(2**20)
            sys.exit("a registered tensor was resized")
        except RuntimeError:
            pass
    with domain.register(bytearray(b"\7" * 2**20)) as region:
        seen = torch.frombuffer(region, dtype=torch.uint8)
    del region
    gc.collect()
    assert (seen == 7).all()

    # The example's demonstration runs here, because importing PyTorch again would take long.
    sys.argv[1:] = [volume + "-large", lender_address, "--torch"]
    page_cache.main()

    os.kill(int(lender_pid), signal.SIGKILL)
    check_against_a_model(cache, tensor, 3)
tensor[:] = 5  # Its domain has closed.
assert (tensor == 5).all()
