"""The Python package's functions for volumes, blocking and in asyncio."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from typing import Any

import pytest
from harness import MIB, Lab
from python_rig import PACKAGES

import farblock
import farblock.aio


@pytest.mark.parametrize("module", [farblock, farblock.aio])
def test_volumes_are_created_cloned_grown_listed_and_deleted(lab: Lab, module: Any) -> None:
    lab.path("pool").mkdir()
    target = lab.target(*lab.key("admin"), *lab.key("guest"), "--pool", "dir:pool,managers=admin")
    keys = {name: farblock.Key.load(lab.path(f"{name}.key")) for name in ("admin", "guest")}

    def call(name: str, volume: str, *args: object, key: str = "admin", **options: object) -> Any:
        got = getattr(module, name)(f"{target.address}/{volume}", *args, key=keys[key], **options)
        return asyncio.run(got) if module is farblock.aio else got

    base = call("create_volume", "base", MIB, block_size=4096, readers="guest", writers=["admin"])
    assert base.changed and not call("create_volume", "base", MIB, block_size=4096,
                                     readers="guest", writers=["admin"]).changed
    assert (base.volume.size, base.volume.block_size, base.volume.in_pool) == (MIB, 4096, True)
    assert [(one.name, one.read_only) for one in call("list_volumes", "", key="guest")] == [
        ("base", True)]
    with farblock.Disk.open(f"{target.address}/base", writable=True, key=keys["admin"]) as disk:
        disk.write(0, b"x" * 4096)
        threads = []
        golden = call("snapshot_volume", "base", "golden",
                      progress=lambda done, total: threads.append(threading.current_thread()))
        assert set(threads) == {threading.current_thread()}
        with pytest.raises(farblock.BusyError):
            call("delete_volume", "base")
    assert (golden.volume.is_snapshot, golden.volume.origin) == (True, "base")

    assert call("create_volume", "clone", source="golden", shared=True, iops=9000).volume.shared
    assert lab.path("pool/clone").read_bytes()[:4096] == b"x" * 4096
    assert call("resize_volume", "clone", 2 * MIB).size == 2 * MIB
    assert call("delete_volume", "base") and not call("delete_volume", "base", force=True)
    assert [one.name for one in call("list_volumes", "")] == ["clone", "golden"]
    assert call("pool_info", "").free > 0
    assert call("pool_info", "").may_manage and not call("pool_info", "", key="guest").may_manage

    with pytest.raises(ZeroDivisionError):
        call("create_volume", "late", MIB, progress=lambda done, total: 1 / 0)
    assert call("create_volume", "late", MIB).volume.name == "late"
    with pytest.raises(PermissionError):
        call("create_volume", "mine", MIB, key="guest")
    with pytest.raises(FileNotFoundError):
        call("create_volume", "orphan", source="nothing")
    for options, words in (({}, "size= or source="), ({"size": -1}, "negative"),
                           ({"size": MIB, "block_size": 2**32 + 512}, "block_size")):
        with pytest.raises(ValueError, match=words):
            call("create_volume", "bad", **options)


def test_asyncio_has_each_blocking_call_with_the_same_arguments() -> None:
    assert farblock.__file__.startswith(str(PACKAGES))
    pairs: list[tuple[Callable[..., Any], Callable[..., Any]]] = [
        (getattr(farblock, name), getattr(farblock.aio, name))
        for name in farblock.__all__ if "volume" in name or name == "pool_info"]
    pairs += [(getattr(farblock.Disk, name), getattr(farblock.aio.Disk, name))
              for name in vars(farblock.Disk) if not name.startswith("_")]
    for blocking, awaited in pairs:
        assert inspect.iscoroutinefunction(awaited)
        assert inspect.signature(blocking) == inspect.signature(awaited)
