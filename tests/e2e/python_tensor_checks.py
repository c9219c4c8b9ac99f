"""Moves tensors' storage at the worst moments: FILE SCHEME VOLUME. See python_fabric_rig.py."""

import asyncio
import multiprocessing
import sys
import weakref
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import farblock
import farblock.aio
import torch
from farblock.aio import fabric as aio
from farblock.fabric import Access, Domain
from python_fabric_rig import MIB, SCHEME, Owner, Pair, address, eventually, pattern
from python_raises import raises

VOLUME = sys.argv[2]
SIZE = 4 * MIB  # More than a disk stages at once.
blocks: dict[int, bytearray] = {}


def tensor_of(data: bytes) -> Any:
    """move() overwrites the memory that it had, as a later allocation would."""
    block = bytearray(data)
    tensor = torch.frombuffer(block, dtype=torch.uint8)
    blocks[id(tensor)] = block
    return tensor


def move(tensor: Any) -> None:
    tensor.share_memory_()
    block = blocks[id(tensor)]
    block[:] = b"?" * len(block)


def content(tensor: Any) -> bytes:
    return bytes(tensor.numpy())


def only_a_tensor_that_stays_can_be_registered() -> None:
    with Pair() as pair:
        tensor = torch.zeros(MIB, dtype=torch.uint8)
        array = tensor.numpy()
        for movable in tensor, tensor[8:], array, array[8:].view("u4"), memoryview(array)[8:]:
            with raises(farblock.InvalidArgumentError, "share_memory_() first"):
                pair.owner.register(movable, Access.READ_WRITE)
        tensor.share_memory_()
        with raises(farblock.InvalidArgumentError, "numpy() again"):
            pair.owner.register(array)
        for shared in tensor[8:], tensor.numpy()[8:]:
            tensor.zero_()
            with pair.owner.register(shared, Access.READ_WRITE) as region:
                sender, receiver = multiprocessing.Pipe()
                sender.send(tensor)
                pair.client.write(region.remote(), 0, b"seen")
                assert content(receiver.recv()[8:12]) == content(tensor[8:12]) == b"seen"


def a_sent_tensor_leaves_its_allocated_memory() -> None:
    with Pair() as pair:
        region = pair.owner.allocate(MIB, Access.WRITE)
        tensor = torch.frombuffer(region, dtype=torch.uint8)
        pair.client.write(region.remote(), 0, b"old")
        tensor.share_memory_()
        pair.client.write(region.remote(), 0, b"new")
        assert (content(tensor[:3]), region.view()[:3]) == (b"old", b"new")
        alive = weakref.ref(region)
        del region
        assert alive() is None


async def moving(tensor: Any, call: Coroutine[Any, Any, Any], then: Any = None) -> None:
    task = asyncio.ensure_future(call)
    await asyncio.sleep(0)
    assert not task.done()
    move(tensor)
    if then:
        await then
    await task


async def a_loop_may_move_the_tensor_of_a_disk_call() -> None:
    async with await farblock.aio.Disk.open(VOLUME, writable=True) as disk:
        tensor = tensor_of(pattern(SIZE))
        await moving(tensor, disk.write(0, tensor))
        assert await disk.read(0, SIZE) == pattern(SIZE)
        tensor = tensor_of(bytes(SIZE))
        await moving(tensor, disk.read_into(0, tensor.numpy()))
        assert content(tensor) == pattern(SIZE)
        tensor = tensor_of(bytes(2048))
        await moving(tensor, disk.read_batch([512, 0], tensor[8:].view(torch.int32), sizes=512,
                                             buffer_offsets=[1024, 0]))
        assert content(tensor) == (bytes(8) + pattern(512) + bytes(512) + pattern(1024)[512:]
                                   + bytes(504))


async def a_loop_may_move_the_tensor_of_a_fabric_call(owner: Owner) -> None:
    async def resume() -> None:
        owner.resume()

    async with await aio.Domain.open(SCHEME) as domain:
        peer = await domain.connect(owner.address)
        tensor = tensor_of(bytes(MIB))
        owner.pause()
        await moving(tensor, peer.read_into(owner.heap, 0, tensor), resume())
        assert content(tensor) == pattern(MIB)

        tensor = tensor_of(pattern(MIB, 7))
        owner.pause()
        await moving(tensor, peer.write_batch(owner.heap, [0] * 32, tensor, sizes=MIB - 1,
                                              buffer_offsets=[1] * 32), resume())
        assert await peer.read(owner.heap, 0, MIB - 1) == pattern(MIB - 1, 8)

        listener = await domain.listen(address())
        client, server = await domain.connect(listener.address), await listener.accept()
        tensor = tensor_of(bytes(4))
        await moving(tensor, server.receive_into(tensor[1:]), client.send(tensor_of(b"abc")))
        assert content(tensor) == b"\0abc"


def a_thread_may_move_the_tensor_of_a_blocking_call(owner: Owner) -> None:
    sys.setswitchinterval(60)  # So the reader gives up the GIL only where it waits.
    with Domain.open(SCHEME) as domain, ThreadPoolExecutor() as threads:
        peer, tensor = domain.connect(owner.address), tensor_of(bytes(MIB))
        owner.pause()
        read = threads.submit(peer.read_into, owner.heap, 0, tensor)
        eventually(lambda: any(frame.f_code.co_name == "read_into"
                               for frame in sys._current_frames().values()))
        move(tensor)
        owner.resume()
        read.result()
        assert content(tensor) == pattern(MIB)


only_a_tensor_that_stays_can_be_registered()
a_sent_tensor_leaves_its_allocated_memory()
asyncio.run(a_loop_may_move_the_tensor_of_a_disk_call())
with Owner() as started:
    a_thread_may_move_the_tensor_of_a_blocking_call(started)
    asyncio.run(a_loop_may_move_the_tensor_of_a_fabric_call(started))
