"""Finds out, for native/tensors.cpp, whether PyTorch can move a buffer that lies at `address`."""
from __future__ import annotations

import sys
import threading
from typing import Any

from ._buffers import is_instance
from .errors import InvalidArgumentError


def _tensor_behind(value: Any) -> Any:
    while value is not None and not is_instance(value, "torch", "Tensor"):
        if isinstance(value, memoryview):
            value = value.obj
        elif is_instance(value, "numpy", "ndarray") or hasattr(value, "__array_interface__"):
            value = getattr(value, "base", None)
        else:
            return None
    return value


def _place(value: Any, address: int) -> tuple[Any, int] | None:
    tensor = _tensor_behind(value)
    if tensor is None:
        return None
    if hasattr(sys.modules["torch"].Tensor, "untyped_storage"):
        storage = tensor.untyped_storage()
    else:  # Before PyTorch 2.
        storage = tensor.storage()
        storage = getattr(storage, "_storage", storage)
    if tensor is value:
        return storage, tensor.storage_offset() * tensor.element_size()
    offset = address - storage.data_ptr()
    if not 0 <= offset < storage.nbytes():
        raise InvalidArgumentError("PyTorch has moved the tensor behind this array, and freed the "
                                   "array's memory; call the tensor's numpy() again")
    return storage, offset


def _stays(storage: Any, offset: int, address: int) -> bool:
    # Another thread may have moved it since `address` was taken.
    return bool(storage.is_shared() and storage.data_ptr() + offset == address)


def movable(value: Any, address: int) -> tuple[Any, int] | None:
    """Returns the storage that can move, if there is one, and the buffer's offset in it."""
    place = _place(value, address)
    return None if place is None or _stays(*place, address) else place


def movable_by_threads(value: Any, address: int) -> tuple[Any, int] | None:
    """The same while this thread is blocked. Queue.put(), for one, leaves the move to a thread."""
    # First, because a thread that has ended cannot move it after we have looked.
    caller = threading.current_thread()
    alone = all(thread is caller or thread.name.startswith("farblock ")
                for thread in threading.enumerate())
    place = _place(value, address)
    if place is None or alone and place[0].data_ptr() + place[1] == address:
        return None
    return None if _stays(*place, address) else place


def refuse_movable(value: Any, address: int) -> None:
    if movable(value, address):
        raise InvalidArgumentError(
            "cannot register memory that PyTorch frees when its tensor is sent to another process; "
            "call tensor.share_memory_() first, or make the tensor with "
            "torch.frombuffer(domain.allocate(size, access), dtype=...) and use that region")
