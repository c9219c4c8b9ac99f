"""`farblock copy` with a target that is a long round trip away."""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Iterator

from harness import MIB, Lab

DELAY_SECONDS = 0.005


def relay(source: socket.socket, destination: socket.socket) -> None:
    """Passes each piece on after the delay, with no limit on the pieces that are under way."""
    pieces: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def receive() -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(MIB):
                pieces.put((time.monotonic() + DELAY_SECONDS, data))
        pieces.put((0, b""))

    receiver = threading.Thread(target=receive)
    receiver.start()
    with contextlib.suppress(OSError):
        for due, data in iter(pieces.get, (0, b"")):
            time.sleep(max(0, due - time.monotonic()))
            destination.sendall(data)
    with contextlib.suppress(OSError):
        destination.shutdown(socket.SHUT_RDWR)
    receiver.join()


@contextlib.contextmanager
def distant(address: str) -> Iterator[tuple[str, list[socket.socket]]]:
    """Gives a delayed way to a loopback target, and the two sockets of each connection so far."""
    sockets: list[socket.socket] = []
    relays: list[threading.Thread] = []

    def accept(listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                pair = [listener.accept()[0],
                        socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])))]
                sockets.extend(pair)
                for ends in (pair, pair[::-1]):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    relays.append(threading.Thread(target=relay, args=ends))
                    relays[-1].start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        acceptor = threading.Thread(target=accept, args=(listener,))
        acceptor.start()
        try:
            yield f"tcp://127.0.0.1:{listener.getsockname()[1]}", sockets
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            for thread in (acceptor, *relays):
                thread.join()
            for each in sockets:
                each.close()


def test_data_goes_in_across_and_out_on_several_connections(lab: Lab) -> None:
    source = lab.random_file("in.img", 40 * MIB)  # Enough for a flush on the way.
    with source.open("r+b") as file:
        file.seek(9 * MIB + 512)
        file.write(bytes(3 * MIB))
    key = lab.key("vm")
    target = lab.target("--volume=a=file:a.img,size=40MiB", "--volume=b=ram:40MiB", *key)
    with distant(target.address) as (address, sockets):
        for ends in ((source, f"{address}/a"), (f"{address}/a", f"{address}/b"),
                     (f"{address}/b", "out.img")):
            before = len(sockets)
            lab.run("copy", *ends, *key)
            assert (len(sockets) - before) // 2 > 4
    assert lab.path("out.img").read_bytes() == source.read_bytes()
