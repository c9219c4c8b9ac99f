"""Checks that a buffer is free as soon as its call is cut short; see python_fabric_rig.py."""

import asyncio
import signal
import sys
import threading
import time

from farblock.aio import fabric as aio
from farblock.fabric import Domain
from python_fabric_rig import MIB, SCHEME, Owner, can_resize, eventually, run_checks
from python_raises import raises


def check_a_buffer_is_free_when_cancel_returns() -> None:
    async def main(owner: Owner) -> None:
        async with await aio.Domain.open(SCHEME) as domain:
            peer, buffer = await domain.connect(owner.address), bytearray(MIB)
            await peer.read(owner.heap, 0, 1)
            owner.pause()
            # gather() ends with the first of its tasks that does, and an atomic ends at once.
            both = asyncio.gather(peer.read_into(owner.heap, 0, buffer),
                                  peer.fetch_add(owner.heap, 8, 1))
            await asyncio.sleep(0)
            assert not can_resize(buffer)
            both.cancel()
            assert can_resize(buffer)
            with raises(asyncio.CancelledError):
                await both
            owner.resume()
            await (await domain.connect(owner.address)).read(owner.heap, 0, 1)
            assert buffer == bytes(MIB)

    with Owner() as owner:
        asyncio.run(main(owner))


def check_a_second_ctrl_c_ends_the_connection() -> None:
    class Again(KeyboardInterrupt):
        pass

    presses = [Again, KeyboardInterrupt]
    caller = threading.get_ident()

    def handler(*_: object) -> None:
        kind = presses.pop()
        if presses:  # The second press comes during the grace.
            signal.setitimer(signal.ITIMER_REAL, 0.1)
        raise kind

    def press() -> None:
        eventually(lambda: sys._current_frames()[caller].f_code.co_name == "read_into"
                   and not can_resize(buffer))
        time.sleep(0.01)
        signal.pthread_kill(caller, signal.SIGINT)

    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGALRM, handler)
    with Owner() as owner, Domain.open(SCHEME) as domain:
        peer, buffer = domain.connect(owner.address), bytearray(MIB)
        peer.read(owner.heap, 0, 1)
        owner.pause()
        threading.Thread(target=press).start()
        with raises(Again):
            peer.read_into(owner.heap, 0, buffer)
        eventually(lambda: can_resize(buffer))
        owner.resume()
        with raises(ConnectionError, "had been cancelled"):
            peer.flush()
        domain.connect(owner.address).read(owner.heap, 0, 1)
        assert buffer == bytes(MIB)


run_checks(globals())
