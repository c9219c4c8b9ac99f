"""The types of buffer arguments, and the slow paths of native/buffers.cpp."""
from __future__ import annotations

import sys
from typing import Any, Iterable, SupportsIndex

from .errors import InvalidArgumentError

# Any object with the buffer protocol, or a tensor. No type says that before Python 3.12.
BufferLike = Any
Numbers = Iterable[SupportsIndex]


def is_instance(value: object, module: str, name: str) -> bool:
    """Imports nothing: if a module has not been imported, none of its objects exist."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def adapt(value: Any) -> object:
    """Returns a buffer of the memory of `value`, which has failed to export it."""
    if is_instance(value, "torch", "Tensor"):
        return _adapt_tensor(value)
    if is_instance(value, "numpy", "ndarray"):  # Its dtype has no buffer format, as datetime64.
        if value.dtype.hasobject:
            raise TypeError("this array holds Python objects, not plain bytes")
        if not value.flags.c_contiguous:
            raise InvalidArgumentError(
                "this array is not contiguous in C order; pass a contiguous copy of it")
        return sys.modules["numpy"].asarray(value).reshape(-1).view("u1")
    return value


def _adapt_tensor(tensor: Any) -> object:
    torch = sys.modules["torch"]
    if tensor.device.type != "cpu" or tensor.layout != torch.strided or tensor.is_quantized:
        raise TypeError("only a dense, unquantized tensor in main memory is a buffer")
    if tensor.is_conj() or tensor.is_neg():
        raise InvalidArgumentError("this tensor's memory lacks a pending conjugation or negation; "
                                   "pass tensor.resolve_conj().resolve_neg()")
    if not tensor.is_contiguous():
        raise InvalidArgumentError("this tensor is not contiguous; pass tensor.clone("
                                   "memory_format=torch.contiguous_format)")
    # numpy() also forbids resizing the storage, which would free it under an operation.
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()


def to_list(numbers: Any, name: str) -> list[Any]:
    """Lists the items of an array, a tensor or any other iterable."""
    listed = numbers.tolist() if hasattr(numbers, "tolist") else numbers
    # The order of a set would decide which range lies where in the buffer.
    unfit = (bytes, bytearray, str, set, frozenset)
    if isinstance(listed, unfit) or not isinstance(listed, Iterable):
        raise TypeError(f"{name} takes a sequence of integers, not {type(numbers).__name__}")
    return list(listed)
