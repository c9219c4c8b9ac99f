"""Domains and listeners, whose calls block."""
from __future__ import annotations

from typing import Mapping

from .. import _native, _runtime
from .._buffers import BufferLike
from .._key import Key
from .._rdma import RdmaOptions
from ._common import DomainBase, EndpointOptions, ListenerBase, checked_timeout
from ._endpoint import Endpoint


class Listener(ListenerBase):
    """Lets clients connect, until it is closed or dropped.

    As with a socket, a client is connected before accept() returns it. It can use the domain's
    regions from then on, so a program that only serves memory need never call accept().
    """

    def accept(self, *, timeout: float | None = None) -> Endpoint:
        """Returns the oldest connection that has not been returned yet."""
        return Endpoint(self._native.accept().run(checked_timeout(timeout)))

    def close(self) -> None:
        """Stops listening, and closes the connections that accept() has not returned."""
        self._native.close()

    def __enter__(self) -> Listener:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Domain(DomainBase):
    """One transport, the regions that its peers can reach, and a thread that serves them.

    Any threads may use a domain, and all that was made from it, at once.
    """

    @classmethod
    def open(cls, address: str, *, rdma: RdmaOptions | None = None) -> Domain:
        """`address` is any address of the transport, or only "shm", "tcp", "rdma" or "ucx"."""
        return cls(_runtime.call(_native.open_domain, _runtime.encode(address), rdma))

    def listen(self, address: str | None = None, *, private_data: BufferLike = b"",
               keys: Mapping[str, Key] | None = None, options: EndpointOptions | None = None,
               backlog: int = 1024, socket_mode: int = 0o600, socket_group: str = "") -> Listener:
        """Listens at `address`, or at one that the transport chooses.

        Every client gets `private_data`, up to 1024 bytes, as its peer_data. With `keys`, a client
        must hold one of them. `backlog` limits the connections that accept() has not returned.
        `socket_mode` and `socket_group` are for the socket file of an shm address.
        """
        return Listener(_runtime.call(self._listen, address, private_data, keys, options, backlog,
                                      socket_mode, socket_group))

    def connect(self, address: str, *, private_data: BufferLike = b"", key: Key | None = None,
                options: EndpointOptions | None = None, timeout: float | None = 5.0,
                source: str = "", client_id: int = 0) -> Endpoint:
        """Connects to a listener, which can read `private_data` and `client_id`.

        `source` is the local address to connect from, as IP or IP:PORT.
        """
        return Endpoint(self._connect(address, private_data, key, options, timeout, source,
                                      client_id).run(None))

    def close(self) -> None:
        """Closes its listeners and endpoints. Operations get a second to finish."""
        if call := self._native.close():
            call.run(None)

    def __enter__(self) -> Domain:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
