"""For tests of a Ceph pool: a namespace, targets on it, and a writer whose order shows."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Iterator
from typing import Any

from ceph_rig import Cluster
from harness import MIB, Argument, Lab, eventually, skip_required
from pool_rig import PoolTarget
from vhost_guest import OK, Guest

OBJECT = 4 * MIB
_numbers = itertools.count()


class Namespace:
    """Ceph's own view of it comes through its Python modules, which are quicker than its tools."""

    def __init__(self, ceph: Cluster, lab: Lab) -> None:
        try:
            import rados  # type: ignore[import]
            import rbd  # type: ignore[import]
        except ImportError:
            skip_required("python3-rbd is not installed")
        self.ceph, self.lab, self.module, self.rbd = ceph, lab, rbd, rbd.RBD()
        self.client = rados.Rados(conffile=str(ceph.conf), conf={"rbd_default_clone_format": "2"})
        self.client.connect()
        self.objects = self.client.open_ioctx("rbd")
        self.name = f"pool-{next(_numbers)}"
        self.rbd.namespace_create(self.objects, self.name)
        self.objects.set_namespace(self.name)

    def close(self) -> None:
        self.objects.close()
        self.client.shutdown()

    def target(self, *flags: Argument, options: str = "", ceph_args: str = "") -> PoolTarget:
        env = self.ceph.env | {"CEPH_ARGS": ceph_args}
        pool = ("--pool", f"rbd:rbd/{self.name}{options}")
        return PoolTarget(self.lab, self.lab.target(*pool, *flags, env=env))

    def user(self, profile: str) -> str:
        """The options for a user that has no more than that profile, and only here."""
        name = f"{self.name}-{profile}"
        rights = ("mon", "profile rbd", "osd", f"profile {profile} pool=rbd namespace={self.name}")
        self.ceph.run("ceph", "auth", "get-or-create", f"client.{name}", *rights,
                      "-o", self.lab.path(name))
        return f",user={name},keyring={name}"

    def create(self, name: str, size: int = 2 * OBJECT, **options: Any) -> None:
        self.rbd.create(self.objects, name, size, **options)

    def open(self, name: str, **options: Any) -> Any:
        return self.module.Image(self.objects, name, **options)

    def write(self, name: str, offset: int, data: bytes) -> None:
        with self.open(name) as image:
            image.write(data, offset)

    def content(self, name: str) -> bytes:
        with self.open(name, read_only=True) as image:
            return bytes(image.read(0, image.size()))

    def snapshots(self, name: str) -> list[str]:
        with self.open(name, read_only=True) as image:
            return [snapshot["name"] for snapshot in image.list_snaps()]

    def images(self) -> set[str]:
        return set(self.rbd.list(self.objects))

    def stored(self, prefix: str = "") -> set[str]:
        """The names of its objects, except those that stay when its last image has gone."""
        names = {each.key for each in self.objects.list_objects() if each.key.startswith(prefix)}
        return names - {"rbd_directory", "rbd_info", "rbd_trash"}

    def is_empty(self) -> bool:
        return not self.images() and not self.stored()


class Counter:
    """A guest that writes 1, 2, 3... round four objects, each when the last is acknowledged.

    With several addresses it uses them in turn.
    """

    SLOTS = 4
    SIZE = SLOTS * OBJECT

    def __init__(self, lab: Lab, *addresses: str) -> None:
        sockets = [f"counter-{next(_numbers)}.sock" for _ in addresses]
        self.bridge = lab.bridge(*(f"--disk={s}={a}" for s, a in zip(sockets, addresses)))
        self.rings = [Guest(lab.path(socket), tracks=True).ring() for socket in sockets]
        self.acknowledged = 0

    def step(self) -> None:
        number = self.acknowledged + 1
        ring = self.rings[number % len(self.rings)]
        used = ring.ram.used
        assert ring.write(number % self.SLOTS * OBJECT, number.to_bytes(512, "little")) == OK
        ring.ram.used = used
        self.acknowledged = number

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        stop, stopped = threading.Event(), threading.Event()

        def count() -> None:
            while not stop.is_set():
                self.step()
            stopped.set()

        thread = threading.Thread(target=count)
        thread.start()
        try:
            assert eventually(lambda: self.acknowledged >= self.SLOTS)
            yield
        finally:
            stop.set()
            thread.join()
        assert stopped.is_set(), f"a write has failed:\n{self.bridge.log()}"

    @classmethod
    def moment(cls, content: bytes) -> int:
        """The last number in a copy, which must hold all before it."""
        starts = range(0, cls.SIZE, OBJECT)
        numbers = sorted(int.from_bytes(content[at:at + 512], "little") for at in starts)
        assert numbers == list(range(numbers[0], numbers[0] + cls.SLOTS))
        return numbers[-1]
