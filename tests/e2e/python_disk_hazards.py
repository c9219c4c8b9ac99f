"""Programs that treat a disk badly. test_python_safety.py runs each in an interpreter of its own:

    python_disk_hazards.py NAME ADDRESS SERVER_PID

The server is the test's own, and a program may stop and resume it.
"""

import asyncio
import atexit
import contextlib
import ctypes
import gc
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from python_raises import raises

import farblock
import farblock.aio
import farblock.fabric

SIZE = 256 * 1024
OLD, NEW, MINE = (letter * SIZE for letter in (b"o", b"n", b"m"))
# No timeout ends a wait in place of what is being tested.
PATIENT_WRITER: dict[str, Any] = {"writable": True, "control_timeout": 600, "io_timeout": None}
ADDRESS, SERVER = sys.argv[2], int(sys.argv[3])


def opened() -> farblock.Disk:
    disk = farblock.Disk.open(ADDRESS, **PATIENT_WRITER)
    disk.write(0, OLD)
    return disk


def stop_server() -> None:
    os.kill(SERVER, signal.SIGSTOP)
    tasks = Path(f"/proc/{SERVER}/task")
    while True:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # A thread has ended.
            if all(") T " in (task / "stat").read_text() for task in tasks.iterdir()):
                return


@contextlib.contextmanager
def stopped_server() -> Iterator[None]:
    stop_server()
    try:
        yield
    finally:
        os.kill(SERVER, signal.SIGCONT)


def waits_in(thread: threading.Thread, function: str) -> None:
    """Returns once the thread has released the GIL in a function of that name."""
    while True:
        frame: Any = sys._current_frames().get(thread.ident or 0)
        if frame and frame.f_code.co_name == function:
            return
        time.sleep(0.001)


def signal_in(function: str, number: int = signal.SIGINT) -> None:
    def send() -> None:
        waits_in(threading.main_thread(), function)
        os.kill(os.getpid(), number)

    sys.setswitchinterval(60)  # So the main thread gives up the GIL only where it waits.
    threading.Thread(target=send, daemon=True).start()


def interrupt(function: str, call: Callable[..., object], *args: object, **options: Any) -> None:
    with raises(KeyboardInterrupt):
        signal_in(function)
        call(*args, **options)


def ctrl_c_gives_the_memory_back() -> None:
    with opened() as disk:
        for memory in bytearray(SIZE), disk.allocate(SIZE):
            disk.write(0, OLD)
            with stopped_server():
                interrupt("read_into", disk.read_into, 0, memory)
                memory[:] = MINE
            disk.write(SIZE, memory)
            assert disk.read(0, 2 * SIZE) == OLD + MINE and bytes(memory) == MINE
            disk.read_into(0, memory)
            assert bytes(memory) == OLD

        for memory in bytearray(SIZE), disk.allocate(SIZE):
            disk.write(0, OLD)
            memory[:] = NEW
            with stopped_server():
                interrupt("write", disk.write, 0, memory)
                memory[:] = MINE
            # The read waits for the abandoned write, which had been sent.
            assert disk.read(0, SIZE) == NEW


def allocated_memory_is_not_copied() -> None:
    """A copy would have been made before the change."""
    with opened() as disk:
        memory = disk.allocate(SIZE)
        memory[:] = NEW

        def change_and_resume(*_: object) -> None:
            memory[:] = MINE
            os.kill(SERVER, signal.SIGCONT)

        signal.signal(signal.SIGUSR1, change_and_resume)
        stop_server()
        signal_in("write", signal.SIGUSR1)
        disk.write(0, memoryview(memory)[512:])
        assert disk.read(0, SIZE - 512) == MINE[512:]


def ctrl_c_ends_every_other_wait() -> None:
    disk = opened()
    with stopped_server():
        interrupt("flush", disk.flush)
        interrupt("call", disk.write_mark)
        interrupt("call", disk.extents)
        interrupt("call", farblock.list_volumes, ADDRESS, control_timeout=600)
        interrupt("call", farblock.delete_volume, ADDRESS, control_timeout=600)
        interrupt("call", farblock.Disk.open, ADDRESS, control_timeout=600)
        interrupt("_close", disk.close)
        assert disk.closed
    disk.close()


def ctrl_c_ends_the_program() -> None:
    with opened() as disk:
        memory = disk.allocate(SIZE)
        stop_server()
        signal_in("read_into")
        disk.read_into(0, memory)


def a_timeout_gives_the_memory_back() -> None:
    opened().close()
    with farblock.Disk.open(ADDRESS, io_timeout=0.2) as disk:
        logging.disable()
        memory = disk.allocate(SIZE)
        with stopped_server(), raises(TimeoutError, "cannot read"):
            disk.read_into(0, memory)
        memory[:] = MINE
    with farblock.Disk.open(ADDRESS) as disk:
        assert disk.read(0, SIZE) == OLD and bytes(memory) == MINE


def close_ends_the_calls_of_other_threads() -> None:
    disk = opened()
    memories = [bytearray(SIZE), disk.allocate(SIZE), disk.allocate(SIZE)]
    errors = []

    def read(memory: object) -> None:
        try:
            disk.read_into(0, memory)
        except farblock.CancelledError as error:
            errors.append(error)

    sys.setswitchinterval(60)
    readers = [threading.Thread(target=read, args=(memory,)) for memory in memories]
    closer = threading.Thread(target=disk.close)
    with stopped_server():
        for reader in readers:
            reader.start()
            waits_in(reader, "read_into")
        with raises(BufferError):
            memories[0].clear()
        closer.start()
        for reader, memory in zip(readers, memories):
            reader.join()
            memory[:] = MINE
    closer.join()
    assert len(errors) == 3 and all(bytes(memory) == MINE for memory in memories)
    memories[0].clear()


def close_ends_questions_to_a_stopped_target() -> None:
    def ask(question: Callable[[], object]) -> None:
        with raises(farblock.CancelledError, "closed"):
            question()
        ended.append(question)

    async def main() -> None:
        other = await farblock.aio.Disk.open(ADDRESS, **options)
        with stopped_server():
            tasks = asyncio.gather(other.extents(), other.write_mark(), return_exceptions=True)
            await asyncio.sleep(0.01)
            await other.close()
            assert list(map(type, await tasks)) == [farblock.CancelledError] * 2

    logging.disable()
    options: dict[str, Any] = {"control_timeout": 1, "io_timeout": None}
    disk = farblock.Disk.open(ADDRESS, **options)
    ended: list[object] = []
    askers = [threading.Thread(target=ask, args=(one,)) for one in (disk.extents, disk.write_mark)]
    with stopped_server():
        for asker in askers:
            asker.start()
            waits_in(asker, "call")
        disk.close()
        for asker in askers:
            asker.join()
        assert len(ended) == 2
    asyncio.run(main())


def memory_that_a_card_may_pin_keeps_its_pages() -> None:
    def mappings(memory: farblock.Buffer) -> list[str]:
        """The rights of the mappings that it lies in. They end in p where it has been remapped."""
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        rows = (line.split() for line in Path("/proc/self/maps").read_text().splitlines())
        return [row[1] for row in rows if start <= int(row[0].split("-")[0], 16) < start + SIZE]

    async def main() -> None:
        async with await farblock.aio.Disk.open(ADDRESS, **PATIENT_WRITER) as disk:
            await disk.write(0, OLD)
            for registered_first in True, False:
                memory = await disk.allocate(SIZE)
                region = domain.register(memory) if registered_first else None
                with stopped_server():
                    read = asyncio.create_task(disk.read_into(0, memory))
                    await asyncio.sleep(0.01)
                    region = region or domain.register(memory)
                    pinned = mappings(memory)
                    read.cancel()
                    assert mappings(memory) == pinned == ["rw-s" if registered_first else "rw-p"]
                    memory[:] = MINE
                assert await disk.read(0, SIZE) == OLD and bytes(region.view()) == MINE
                await disk.read_into(0, memory)
                assert region.view() == OLD
                region.close()

    logging.disable()
    with farblock.fabric.Domain.open("ucx") as domain:
        asyncio.run(main())


def a_signal_handler_may_use_and_close_the_disk() -> None:
    disk = opened()
    got = []

    def handler(*_: object) -> None:
        os.kill(SERVER, signal.SIGCONT)
        got.append(disk.read(0, SIZE))
        disk.close()

    signal.signal(signal.SIGUSR1, handler)
    memory = disk.allocate(SIZE)
    stop_server()
    signal_in("read_into", signal.SIGUSR1)
    with contextlib.suppress(farblock.CancelledError):  # The handler's read may have finished it.
        disk.read_into(0, memory)
    assert got == [OLD] and disk.closed


def dropped_objects_free_what_they_hold() -> None:
    def mappings() -> int:
        return Path("/proc/self/maps").read_text().count("farblock-python")

    def await_free_claim() -> None:  # A dropped disk closes in the background.
        while True:
            with contextlib.suppress(farblock.BusyError):
                return opened().close()

    async def forget_to_close() -> None:
        disk = await farblock.aio.Disk.open(ADDRESS, writable=True)
        await disk.flush()
        del disk
        await asyncio.to_thread(await_free_claim)

    disk = opened()
    view = memoryview(disk.allocate(SIZE))[512:]
    disk.read_into(0, view)
    del disk
    gc.collect()
    await_free_claim()  # Although the memory is still in use.
    assert view == OLD[512:] and mappings() == 2
    del view
    asyncio.run(forget_to_close())
    while mappings():
        time.sleep(0.01)


def cancellation_gives_the_memory_back() -> None:
    async def main() -> None:
        async with await farblock.aio.Disk.open(ADDRESS, **PATIENT_WRITER) as disk:
            for memory in bytearray(3 * SIZE), await disk.allocate(3 * SIZE):
                await disk.write(0, OLD * 3)
                memory[:] = NEW * 3
                # The parts have pages in common.
                first, second, third = (memoryview(memory)[100 + part * (SIZE - 512):][:SIZE - 512]
                                        for part in range(3))
                with stopped_server():
                    read = asyncio.create_task(disk.read_into(0, first))
                    survivor = asyncio.create_task(disk.read_into(0, second))
                    write = asyncio.create_task(disk.write(SIZE, third))
                    await asyncio.sleep(0.01)
                    read.cancel()
                    first[:] = MINE[512:]
                    write.cancel()
                    third[:] = MINE[512:]
                    await asyncio.wait([read, write])
                    assert read.cancelled() and write.cancelled() and not survivor.done()
                await survivor
                assert await disk.read(SIZE, SIZE - 512) == NEW[512:]
                assert (first, second, third) == (MINE[512:], OLD[512:], MINE[512:])

            with stopped_server():
                with raises(asyncio.TimeoutError):
                    await asyncio.wait_for(farblock.aio.Disk.open(ADDRESS), 0.01)
                pending = asyncio.create_task(disk.read(0, SIZE))
                await asyncio.sleep(0.01)
                closing = asyncio.create_task(disk.close())
                with raises(farblock.CancelledError, "closed"):
                    await pending
            await closing

    asyncio.run(main())


def a_cancelled_flush_hides_no_failure() -> None:
    """The server's first sync fails."""
    async def main() -> None:
        async with await farblock.aio.Disk.open(ADDRESS, **PATIENT_WRITER) as disk:
            await disk.write(0, NEW)
            flush = asyncio.create_task(disk.flush())
            for _ in range(2):  # One turn of the loop starts it, and the next sends it.
                await asyncio.sleep(0)
            assert flush.cancel()
            with raises(farblock.Error, "cannot flush"):
                await disk.flush()

    logging.getLogger("farblock").disabled = True
    asyncio.run(main())


def a_second_loop_is_refused() -> None:
    loop = asyncio.new_event_loop()
    disk = loop.run_until_complete(farblock.aio.Disk.open(ADDRESS))
    loop.run_until_complete(disk.read(0, 512))
    for call in disk.flush, disk.close:
        with raises(RuntimeError, "another event loop"):
            asyncio.run(call())
    loop.close()
    asyncio.run(disk.close())


def a_child_leaves_its_parent_alone() -> None:
    def keep_busy() -> None:
        while not finished.is_set():
            disk.read_into(0, disk.allocate(4096))

    def child() -> None:
        for call in (disk.flush, disk.info, disk.extents, lambda: disk.allocate(1),
                     lambda: disk.read_into(0, memory)):
            with raises(farblock.DisconnectedError, "parent process"):
                call()
        assert bytes(memory) == NEW and disk.closed
        memory[:] = MINE
        disk.close()
        with farblock.Disk.open(ADDRESS) as own:
            own.read_into(0, memory)
        assert bytes(memory) == OLD

    disk = opened()
    memory = disk.allocate(SIZE)
    memory[:] = NEW
    finished = threading.Event()
    busy = threading.Thread(target=keep_busy)
    busy.start()
    for _ in range(4):
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        assert process.exitcode == 0
    if os.fork() == 0:  # Unlike multiprocessing's, this child runs the destructors.
        child()
        sys.exit()
    assert os.wait()[1] == 0
    finished.set()
    busy.join()
    disk.write(0, memory)
    assert disk.read(0, SIZE) == NEW


def exit_leaves_daemon_threads_and_tasks_behind() -> None:
    class Late:
        def __init__(self) -> None:
            self.write = disk.write

        def __del__(self, data: bytes = NEW) -> None:
            self.write(0, data)

    def forever(memory: object) -> None:
        while True:
            disk.read_into(0, memory)

    def reopen() -> None:
        while True:
            farblock.Disk.open(ADDRESS).allocate(512)

    async def tasks() -> None:
        other = await farblock.aio.Disk.open(ADDRESS)
        while True:
            await other.read(0, SIZE)

    disk = opened()
    sys.late = Late()  # type: ignore[attr-defined]
    atexit.register(disk.flush)
    for target, args in ((forever, [bytearray(SIZE)]), (forever, [disk.allocate(SIZE)]),
                         (reopen, []), (asyncio.run, [tasks()])):
        threading.Thread(target=target, args=args, daemon=True).start()
    time.sleep(0.1)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A test runner may ignore it.
    logging.getLogger("asyncio").setLevel(logging.ERROR)  # With -X dev it reports slow steps.
    globals()[sys.argv[1]]()
