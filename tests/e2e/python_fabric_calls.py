"""Checks what each call of farblock.fabric does; see python_fabric_rig.py."""

import array
import contextlib
import copy
import mmap
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import farblock
import numpy
from farblock.fabric import Access, Domain, EndpointOptions, RemoteRegion
from python_fabric_rig import (
    KIB, MIB, SCHEME, Owner, Pair, address, can_resize, eventually, pattern, run_checks,
)
from python_raises import raises


def check_a_sleeping_process_serves_its_regions() -> None:
    with Owner() as owner, Domain.open(SCHEME) as domain, domain.connect(owner.address) as peer:
        for region in (owner.allocated, owner.heap):
            assert peer.read(region, 0, MIB) == pattern(MIB)
            peer.write(region, 5, b"hello")
            assert peer.read(region, 4, 7) == b"\x05hello\x0b"


def check_a_computing_thread_serves_its_regions() -> None:
    with Pair() as pair, pair.owner.register(bytearray(8), Access.WRITE) as region:
        seen = region.view()
        writer = threading.Thread(target=pair.client.write, args=(region.remote(), 0, b"x"))
        writer.start()
        while seen[0] == 0:
            pass
        writer.join()


def check_a_write_is_visible_when_it_returns() -> None:
    heap = numpy.zeros(64 * KIB, numpy.uint32)
    with Pair() as pair, pair.owner.register(heap, Access.WRITE) as region:
        source = numpy.frombuffer(pair.domain.allocate(heap.nbytes), numpy.uint32)
        for number in range(1, 30):
            source[:] = number
            if number % 3 == 0:
                pair.client.write(region.remote(), 0, source)
            elif number % 3 == 1:
                pair.client.write_batch(region.remote(), range(0, heap.nbytes, 4 * KIB), source)
            else:
                pair.client.write(region.remote(), 0, source, flush=False)
                pair.client.flush()
            assert heap[-1] == number and (heap == number).all()


def check_any_buffer_can_be_registered_read_and_written() -> None:
    with Pair() as pair, mmap.mmap(-1, 16) as mapping:
        for buffer in (bytearray(16), array.array("i", [0] * 4), numpy.zeros((2, 4), "f2"), mapping,
                       memoryview(bytearray(20))[4:]):
            with pair.owner.register(buffer, Access.READ_WRITE) as region:
                pair.client.write(region.remote(), 0, pattern(16))
                assert bytes(buffer) == pattern(16)
            with pair.owner.register(pattern(16, 9), Access.READ) as constant:
                assert constant.view().readonly
                pair.client.read_into(constant.remote(), 0, buffer)
                assert bytes(buffer) == pattern(16, 9)


def check_batches_take_every_form_of_argument() -> None:
    with Pair() as pair:
        one, other = (pair.owner.allocate(64 * KIB, Access.READ_WRITE) for _ in range(2))
        one.view()[:], other.view()[:] = pattern(64 * KIB), pattern(64 * KIB, 100)
        peer, remote, local = pair.client, one.remote(), pair.domain.allocate(8)
        for offsets in ([8, 0], (8, 0), range(8, -1, -8), numpy.array([8, 0]),
                        numpy.array([8, 0], numpy.int32), numpy.array([8, 1, 0])[::2]):
            local.view()[:] = bytes(8)
            peer.read_batch(remote, offsets, local)
            assert bytes(local) == bytes([9, 10, 11, 12, 1, 2, 3, 4])
        buffer = bytearray(6)
        peer.read_batch([remote, other.remote()], [0, 0], buffer, sizes=[1, 2],
                        buffer_offsets=[5, 0])
        assert buffer == bytes([101, 102, 0, 0, 0, 1])
        peer.write_batch(remote, [4, 0], b"abcdef", sizes=2, buffer_offsets=[0, 4])
        assert one.view()[:6] == b"ef\x03\x04ab"
        peer.read_batch(remote, [], bytearray())
        peer.write_batch(remote, [], b"")
        many = bytearray(64 * KIB)
        peer.read_batch(other.remote(), range(64 * KIB - 1, -1, -1), many)
        assert many == bytes(other)[::-1]


def check_bad_arguments_are_refused_and_keep_the_connection() -> None:
    with Pair() as pair:
        region = pair.owner.allocate(16, Access.READ_WRITE)
        readable = pair.owner.allocate(16, Access.READ)
        peer, remote = pair.client, region.remote()
        invalid, denied = farblock.InvalidArgumentError, farblock.AccessDeniedError
        closed = pair.domain.allocate(8)
        closed.close()
        for kind, words, call, *arguments in [
            (farblock.OutOfRangeError, "of 16 bytes", peer.write, remote, 9, bytes(8)),
            (farblock.OutOfRangeError, "", peer.write_batch, remote, [0, 2**64 - 1], b"ab"),
            (invalid, "negative", peer.write, remote, -1, b"a"),
            (invalid, "negative", peer.read, remote, 0, -1),
            (farblock.OutOfRangeError, "of 16 bytes", peer.read, remote, 0, 2**50),
            (TypeError, "not set", peer.write_batch, remote, {0, 8}, b"ab"),
            (invalid, "bytes(region.remote())", RemoteRegion, b"x" * 32),
            (invalid, "outside the buffer",
             lambda: peer.write_batch(remote, [0], b"ab", sizes=2, buffer_offsets=[1])),
            (invalid, "2 regions", peer.write_batch, [remote, remote], [0], b"a"),
            (invalid, "65536", peer.write_batch, remote, [0] * 65537, b""),
            (invalid, "contiguous", peer.write, remote, 0, numpy.ones(4, "u1")[::2]),
            (invalid, "multiple of 8", peer.fetch_add, remote, 4, 1),
            (invalid, "closed", peer.write, remote, 0, closed),
            (invalid, "closed", memoryview, closed),
            (invalid, "256", peer.send_active, bytes(257)),
            (invalid, "32 bytes", RemoteRegion, b"short"),
            (invalid, "descriptor", RemoteRegion, bytes(32)),
            (invalid, "empty", pair.domain.allocate, 0),
            (invalid, "", pair.domain.connect, "nonsense"),
            (denied, "Access.WRITE", peer.write, readable.remote(), 0, b"a"),
            (denied, "Access.READ_WRITE", peer.compare_swap, readable.remote(), 0, 0, 1),
            (farblock.UnsupportedError, "persistent", peer.flush_persistent, remote, 0, 8),
            (TypeError, "RemoteRegion", peer.write, region, 0, b"a"),
            (TypeError, "read-only", peer.read_into, remote, 0, b"constant"),
            (TypeError, "read-only", peer.read_into, remote, 0, pair.domain.register(b"constant")),
            (TypeError, "read-only", pair.domain.register, b"constant", Access.WRITE),
            (TypeError, "objects", pair.domain.register, numpy.array([None]), Access.WRITE),
            (TypeError, "", peer.send, "text"),
            (ValueError, "", pair.domain.allocate, 8, 7),
            *[(TypeError, "cannot pickle", make, live) for make in (pickle.dumps, copy.copy)
              for live in (peer, region, pair.domain, pair.listener)],
        ]:
            with raises(kind, words):
                call(*arguments)
        assert peer.read(remote, 0, 16) == bytes(16)
        assert pickle.loads(pickle.dumps(remote)) == remote == RemoteRegion(bytes(remote))
        assert (remote.size, remote.access, remote.persistent) == (16, Access.READ_WRITE, False)


def check_atomics_change_one_word() -> None:
    with Pair() as pair, pair.owner.allocate(16, Access.READ_WRITE) as region:
        peer, remote, words = pair.client, region.remote(), region.view().cast("Q")
        peer.atomic_write(remote, 8, 2**64 - 1)
        assert list(words) == [0, 2**64 - 1]
        assert peer.fetch_add(remote, 8, 6) == 2**64 - 1
        assert peer.fetch_add(remote, 8, -2) == 5
        assert peer.compare_swap(remote, 8, 4, 9) == 3
        assert peer.compare_swap(remote, 8, 3, 9) == 3
        assert list(words) == [0, 9]


def check_a_mapped_file_is_written() -> None:
    with Pair() as pair, pair.owner.map_file("log", 4 * KIB, Access.WRITE) as region:
        pair.client.write(region.remote(), 0, b"entry", flush=False)
        if region.remote().persistent:
            pair.client.flush_persistent(region.remote(), 0, 5)
        else:
            pair.client.flush()
        with open("log", "rb") as file:
            assert file.read(5) == b"entry"


def check_each_kind_of_message_arrives() -> None:
    with Pair(EndpointOptions(max_message_size=MIB)) as pair, ThreadPoolExecutor() as threads:
        client, server = pair.client, pair.server
        for size in (0, 1, 100 * KIB, MIB):
            data = pattern(size)
            sends = [threads.submit(client.send, data), threads.submit(client.send_tagged, 7, data),
                     threads.submit(client.send_active, b"head", data)]
            assert server.receive_active() == (b"head", data)
            assert server.receive_tagged(7) == (7, data)
            assert server.receive() == data
            for send in sends:
                send.result()
        for tag in (0x21, 0x12, 0x13):
            client.send_tagged(tag, bytes([tag]))
        assert server.receive_tagged(0x10, mask=0xF0) == (0x12, b"\x12")
        assert server.receive_tagged(0, mask=0).tag == 0x21

        client.send(b"four")
        small, large = bytearray(3), bytearray(5)
        with raises(farblock.TruncatedError, "waits for a receive"):
            server.receive_into(small)
        assert server.receive_into(large) == 4 and large == b"four\0" and can_resize(small)
        for send, receive in ((client.send, server.receive),
                              (lambda data: client.send_active(b"", data), server.receive_active)):
            sent = threads.submit(send, bytes(MIB + 1))
            with raises(farblock.TruncatedError, "max_message_size is 1048576"):
                receive()
            sent.result()


def check_messages_outlast_their_senders_close() -> None:
    with Pair() as pair:
        pair.client.send(b"last")
        pair.client.send_active(b"words")
        pair.client.close()
        assert pair.server.receive() == b"last"
        assert pair.server.receive_active().header == b"words"
        for call in (pair.server.receive, pair.server.receive_active, pair.server.flush):
            with raises(ConnectionError, "has closed the connection"):
                call()
        with raises(ValueError, "has been closed"):
            pair.client.send(b"more")


def check_keys_and_private_data() -> None:
    alice, bob = (farblock.Key.from_secret(pattern(32, seed)) for seed in (1, 2))
    with Domain.open(SCHEME) as domain:
        listener = domain.listen(address(), keys={"alice": alice}, private_data=b"welcome")
        for key in (None, bob):
            with raises(PermissionError):
                domain.connect(listener.address, key=key)
        client = domain.connect(listener.address, key=alice, private_data=b"hello", client_id=9)
        server = listener.accept()
        assert (client.peer_data, server.peer_data) == (b"welcome", b"hello")
        assert (server.key_name, server.client_id) == ("alice", 9)
        listener.replace_keys({"bob": bob})
        with raises(PermissionError):
            domain.connect(listener.address, key=alice)
        with domain.connect(listener.address, key=bob):
            assert listener.accept().key_name == "bob"
        with raises(TimeoutError):
            listener.accept(timeout=0)
        listener.close()
        with raises(ValueError, "closed"):
            listener.accept()
    for call in (lambda: domain.allocate(1), domain.listen, client.flush,
                 lambda: domain.connect(listener.address)):
        with raises(ValueError, "closed"):
            call()


def check_a_full_backlog_refuses_clients() -> None:
    with Domain.open(SCHEME) as domain, domain.listen(address(), backlog=1) as listener:
        first = domain.connect(listener.address)
        with raises(farblock.BusyError, "backlog"):
            domain.connect(listener.address)
        first.send(b"first")
        assert listener.accept().receive() == b"first"

        def comes_and_goes() -> bool:
            with contextlib.suppress(farblock.BusyError), domain.connect(listener.address):
                return True
            return False

        for _ in range(3):  # A client that has left gives up its place, with no accept().
            eventually(comes_and_goes)


def check_threads_share_an_endpoint() -> None:
    with Pair(EndpointOptions(depth=2)) as pair, ThreadPoolExecutor(8) as threads:
        region = pair.owner.allocate(7 * 4 * KIB, Access.READ_WRITE)
        peer, remote = pair.client, region.remote()
        waiting = threads.submit(peer.receive)

        def work(number: int) -> list[int]:
            tickets = []
            for turn in range(40):
                data = pattern(4 * KIB, number + turn)
                peer.write(remote, number * 4 * KIB, data)
                assert peer.read(remote, number * 4 * KIB, 4 * KIB) == data
                tickets.append(peer.fetch_add(remote, 0, 1))
            return tickets

        assert sorted(sum(threads.map(work, range(1, 7)), [])) == list(range(240))
        pair.server.send(b"done")
        assert waiting.result() == b"done"


run_checks(globals())
