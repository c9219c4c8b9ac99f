"""Checks that no way to end a call, an object or a process does harm; see python_fabric_rig.py."""

import asyncio
import contextlib
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import farblock
from farblock.aio import fabric as aio
from farblock.fabric import Access, Domain, EndpointOptions, RemoteRegion
from python_fabric_rig import (
    KIB, MIB, PATIENCE, SCHEME, Owner, Pair, address, can_resize, eventually, pattern,
    run_checks,
)
from python_raises import raises


@contextlib.contextmanager
def interrupted() -> Iterator[None]:
    """Presses Ctrl-C once this thread is in the package, which must end the block."""
    caller = threading.get_ident()

    def press() -> None:
        eventually(lambda: sys._current_frames()[caller].f_globals["__name__"].startswith("farb"))
        time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    with raises(KeyboardInterrupt):
        threading.Thread(target=press).start()
        yield


def check_asyncio_has_every_call() -> None:
    async def main() -> None:
        options = EndpointOptions(depth=4)
        async with await aio.Domain.open(SCHEME) as domain, \
                await domain.listen(address(), options=options) as listener, \
                domain.register(bytearray(4 * KIB), Access.READ_WRITE) as region:
            server, client = await asyncio.gather(
                listener.accept(), domain.connect(listener.address, options=options))
            remote, buffer = region.remote(), bytearray(4)
            await asyncio.gather(*(client.write(remote, n, bytes([n])) for n in range(200)))
            assert await client.read(remote, 0, 200) == bytes(range(200))
            await client.write_batch(remote, [2, 0], b"abcd", flush=False)
            await client.flush()
            await client.read_batch(remote, [1, 0, 3, 2], buffer)
            assert buffer == b"dcba"
            await client.atomic_write(remote, 8, 1)
            assert await client.compare_swap(remote, 8, 1, 2) == 1
            assert await client.fetch_add(remote, 8, -1) == 2

            messages = [pattern(size) for size in (300 * KIB, *range(20))]
            got = asyncio.gather(*(server.receive() for _ in messages))
            await asyncio.gather(*map(client.send, messages))
            assert await got == messages
            numbers = [bytes([number]) for number in range(200)]
            await asyncio.gather(*map(client.send, numbers))
            assert [await server.receive() for _ in numbers] == numbers
            await client.send_tagged(3, b"tagged")
            await client.send_active(b"head", b"active")
            await client.send(b"in")
            assert await server.receive_tagged(3) == (3, b"tagged")
            assert await server.receive_active() == (b"head", b"active")
            assert await server.receive_into(buffer) == 2 and buffer == b"inba"
            with raises(TimeoutError):
                await server.receive(timeout=0.001)
            waits = [server.receive_tagged(9, timeout=0.001) for _ in range(5)]
            errors = await asyncio.gather(*waits, return_exceptions=True)
            assert list(map(type, errors)) == [*[farblock.TimedOutError] * 4,
                                               farblock.QueueFullError]
            async with client:
                pass
            with raises(ConnectionError):
                await server.receive()

    asyncio.run(main())


def check_a_cancelled_receive_loses_no_message() -> None:
    async def main() -> None:
        async with await aio.Domain.open(SCHEME) as domain:
            listener = await domain.listen(address())
            client, server = await domain.connect(listener.address), await listener.accept()
            # The cancellation comes before the match, during the fetch, and after the end.
            for size in (1, MIB):
                for steps in range(8):
                    data, small = pattern(size, steps), bytearray(size)
                    receive = asyncio.ensure_future(server.receive_into(small))
                    await asyncio.sleep(0)
                    sends = asyncio.gather(client.send(data), client.send(b"next"))
                    for _ in range(steps):
                        await asyncio.sleep(0)
                    if receive.cancel():
                        with raises(asyncio.CancelledError):
                            await receive
                        assert small == bytes(size) and can_resize(small)
                        assert await server.receive() == data
                    else:
                        assert small == data
                    assert await server.receive() == b"next"
                    await sends

            # A receive that is already waiting gets the message of one that is cancelled. The
            # sender blocks the loop, so that no task sees its result before the cancellation.
            with Domain.open(SCHEME) as other:
                sender, server = other.connect(listener.address), await listener.accept()
                first, second = (asyncio.ensure_future(server.receive_tagged(5)) for _ in range(2))
                accept = asyncio.ensure_future(listener.accept())
                await asyncio.sleep(0)
                sender.send_tagged(5, b"only")
                sender.flush()
                first.cancel()
                assert (await second).data == b"only"
                other.connect(listener.address, private_data=b"late").close()
                accept.cancel()
                assert (await listener.accept()).peer_data == b"late"

    asyncio.run(main())


def check_ctrl_c_and_timeouts_end_waits_and_lose_nothing() -> None:
    with Pair() as pair, ThreadPoolExecutor() as threads:
        for wait in (pair.server.receive, pair.listener.accept):
            with interrupted():
                wait()
        messages = [pattern(size % 3 * 100 * KIB + 1, size) for size in range(30)]
        sent = threads.submit(lambda: [pair.client.send(message) for message in messages])
        got: list[bytes] = []
        while len(got) < len(messages):
            with contextlib.suppress(TimeoutError):
                got.append(pair.server.receive(timeout=0))
        assert got == messages
        sent.result()


def check_a_cancelled_send_does_not_see_later_changes() -> None:
    async def main() -> None:
        async with await aio.Domain.open(SCHEME) as domain:
            listener = await domain.listen(address())
            client, server = await domain.connect(listener.address), await listener.accept()
            data = bytearray(pattern(MIB))
            send = asyncio.ensure_future(client.send(data))
            await asyncio.sleep(0)
            send.cancel()
            await asyncio.wait([send])
            data[:] = b"changed"
            assert await server.receive() == pattern(MIB)

    asyncio.run(main())


def check_cancelled_transfers_with_a_stopped_peer_free_their_buffers() -> None:
    buffers = [bytearray(MIB) for _ in range(3)]
    source = bytearray(b"a" * MIB)
    connected, stopped = threading.Event(), threading.Event()

    async def cancel_some(owner: Owner) -> None:
        async with await aio.Domain.open(SCHEME) as domain:
            reader, writer, dropper = [await domain.connect(owner.address) for _ in range(3)]
            for peer in (reader, writer, dropper):
                await peer.read(owner.heap, 0, 1)
            connected.set()
            stopped.wait()
            tasks = [asyncio.ensure_future(reader.read_into(owner.heap, 0, buffers[0])),
                     asyncio.ensure_future(writer.write_batch(owner.heap, [0] * 32, source,
                                                              sizes=MIB, buffer_offsets=[0] * 32))]
            await asyncio.sleep(0)
            assert not can_resize(buffers[0])
            for _ in range(2):
                for task in tasks:
                    task.cancel()
                await asyncio.sleep(0)
            dropped = dropper.read_into(owner.heap, 0, buffers[1])
            dropped.send(None)
            del dropped  # A coroutine that is destroyed cannot await.
            assert can_resize(buffers[1])
            await asyncio.wait(tasks)
            assert all(task.cancelled() for task in tasks)
            assert can_resize(buffers[0]) and can_resize(source)
            source[:] = b"b" * MIB
            writer.abort()

    with Owner() as owner, Domain.open(SCHEME) as domain, ThreadPoolExecutor() as threads:
        peer = domain.connect(owner.address)
        peer.read(owner.heap, 0, 1)
        others = threads.submit(asyncio.run, cancel_some(owner))
        assert connected.wait(PATIENCE)
        owner.pause()
        stopped.set()
        with interrupted():
            peer.read_into(owner.heap, 0, buffers[2])
        assert can_resize(buffers[2])
        others.result()
        owner.resume()
        assert b"bb" not in domain.connect(owner.address).read(owner.heap, 0, MIB)
        assert buffers == [bytes(MIB)] * 3


def check_closing_ends_the_calls_of_other_threads() -> None:
    closed = (farblock.CancelledError, farblock.InvalidArgumentError)  # If the call came late.
    with ThreadPoolExecutor() as threads:
        for close in ("client.close", "client.abort", "domain.close"):
            with Pair() as pair:
                region = pair.owner.allocate(MIB, Access.READ)
                buffer = bytearray(MIB)

                def read_for_ever() -> None:
                    while True:
                        pair.client.read_into(region.remote(), 0, buffer)

                calls = [threads.submit(call) for call in (pair.client.receive, read_for_ever)]
                accept = threads.submit(pair.listener.accept)
                time.sleep(0.01)
                name, method = close.split(".")
                getattr(getattr(pair, name), method)()
                pair.listener.close()
                for call in (*calls, accept):
                    assert isinstance(call.exception(), closed), call.exception()
                assert can_resize(buffer)


def check_a_dead_or_silent_peer_raises() -> None:
    with Owner() as owner, Domain.open(SCHEME) as domain:
        patient = domain.connect(owner.address)
        hasty = domain.connect(owner.address, options=EndpointOptions(timeout=0.05))
        owner.pause()
        with raises(TimeoutError, "no progress"):
            hasty.read(owner.heap, 0, 1)
        owner.process.kill()
        with raises(ConnectionError):
            patient.receive()


def check_a_registered_object_lives_until_peers_are_done() -> None:
    with Pair() as pair, ThreadPoolExecutor() as threads:
        region = pair.owner.register(bytearray(pattern(MIB)), Access.READ)
        gc.collect()
        assert pair.client.read(region.remote(), 0, MIB) == pattern(MIB)

        for how in ("close", "drop"):
            heap = bytearray(MIB)
            region = pair.owner.register(heap, Access.WRITE)

            def write_for_ever(remote: RemoteRegion) -> None:
                while True:
                    pair.client.write(remote, 0, b"x" * MIB)

            writing = threads.submit(write_for_ever, region.remote())
            eventually(lambda: heap[-1])
            assert not can_resize(heap)
            if how == "close":
                region.close()
                assert can_resize(heap)
            else:
                del region
                eventually(lambda: can_resize(heap))
            heap[:] = bytes(MIB)
            assert isinstance(writing.exception(), PermissionError), writing.exception()
            assert heap == bytes(MIB)
        pair.client.send(b"still connected")
        assert pair.server.receive() == b"still connected"


def check_views_outlive_their_region_and_domain() -> None:
    with Domain.open(SCHEME) as domain, domain.allocate(MIB, Access.READ_WRITE) as region:
        view = region.view()
    del domain, region
    gc.collect()
    view[:] = pattern(MIB)
    assert view == pattern(MIB)


def check_dropped_objects_close_and_leave_nothing() -> None:
    def used() -> tuple[int, int]:
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    with Domain.open(SCHEME) as owner, owner.listen(address()) as listener:
        for turn in range(4):
            if turn == 1:
                before = used()  # The first turn has started what the process keeps.
            client = Domain.open(SCHEME).connect(listener.address)
            gc.collect()
            client.send(b"the endpoint has kept its domain")
            del client
            with listener.accept() as server:
                assert server.receive() == b"the endpoint has kept its domain"
                with raises(ConnectionError, "has closed"):
                    server.receive()
        eventually(lambda: all(now <= then for now, then in zip(used(), before)))


def check_a_forked_child_cannot_harm_its_parent() -> None:
    with Pair() as pair, ThreadPoolExecutor() as threads:
        region = pair.owner.allocate(4 * KIB, Access.READ_WRITE)
        region.view()[:6] = b"parent"
        done = threading.Event()

        def keep_reading() -> None:
            while not done.is_set():
                assert pair.client.read(region.remote(), 0, 6) == b"parent"

        def child() -> None:
            region.view()[:6] = b"child!"
            for call in (pair.client.flush, pair.server.receive, pair.listener.accept,
                         pair.domain.listen, lambda: pair.domain.allocate(1),
                         lambda: pair.client.read(region.remote(), 0, 1)):
                with raises(ConnectionError, "parent process"):
                    call()
            if SCHEME != "ucx":
                with Domain.open(SCHEME) as domain, domain.connect(pair.listener.address) as peer:
                    assert peer.read(region.remote(), 0, 6) == b"parent"
            for inherited in (region, pair.client, pair.listener, pair.domain):
                inherited.close()
            vars(pair).clear()
            gc.collect()

        busy = threads.submit(keep_reading), threads.submit(pair.server.receive)
        try:
            for _ in range(3):
                process = multiprocessing.get_context("fork").Process(target=child)
                process.start()
                process.join()
                assert process.exitcode == 0
        finally:
            done.set()
            pair.client.send(b"alive")
        assert [call.result() for call in busy] == [None, b"alive"]


EXITS = """
import asyncio, logging, os, sys, threading
from farblock import fabric
from farblock.aio import fabric as aio

logging.disable(logging.WARNING)  # ucx warns when it is opened, and asyncio when it is slow.
domain = fabric.Domain.open(sys.argv[1])
peer = domain.connect(sys.argv[1])
remote = fabric.RemoteRegion(peer.peer_data)
region = domain.register(bytearray(1 << 20), fabric.Access.READ_WRITE)
receiving = threading.Event()

def read_for_ever():
    while True:
        peer.read_into(remote, 0, bytearray(1 << 16))

async def receive_for_ever():
    other = await (await aio.Domain.open(sys.argv[1])).connect(sys.argv[1])
    asyncio.get_running_loop().call_soon(receiving.set)
    await other.receive()

if os.fork() == 0:
    sys.exit()  # Unlike multiprocessing's children, it destroys what it has inherited.
assert os.wait()[1] == 0
for work in (read_for_ever, peer.receive, lambda: asyncio.run(receive_for_ever())):
    threading.Thread(target=work, daemon=True).start()
receiving.wait()
peer.send(b"goodbye")
"""


def check_exit_with_daemon_threads_is_quiet_and_graceful() -> None:
    with Domain.open(SCHEME) as domain:
        region = domain.allocate(64 * KIB, Access.READ)
        listener = domain.listen(address(), private_data=bytes(region.remote()))
        done = subprocess.run([sys.executable, "-X", "dev", "-c", EXITS, listener.address],
                              capture_output=True, text=True, timeout=PATIENCE)
        assert (done.returncode, done.stderr) == (0, "")
        assert listener.accept().receive() == b"goodbye"


run_checks(globals())
