"""The settings of RDMA devices, for disks and for the fabric."""
from __future__ import annotations

import dataclasses
import operator

from .errors import InvalidArgumentError


@dataclasses.dataclass(frozen=True)
class RdmaOptions:
    """Settings for rdma:// addresses. docs/rdma.md explains them."""

    device: str = ""
    """A device's name or PCI address. If it is empty, it follows from each address."""
    traffic_class: int | None = None
    service_level: int | None = None
    shared_receive_queue: bool = False
    ack_timeout: float | None = None
    """How many seconds the device waits before it sends a lost packet again."""
    relaxed_ordering: bool = False


def unpack(options: RdmaOptions) -> tuple[object, ...]:
    """Returns the checked fields, for the native module."""
    if not isinstance(options, RdmaOptions):
        raise TypeError(f"rdma takes a farblock.RdmaOptions, not {type(options).__name__}")
    for name, limit in (("traffic_class", 255), ("service_level", 15)):
        value = getattr(options, name)
        if value is not None and not 0 <= operator.index(value) <= limit:
            raise InvalidArgumentError(f"{name} is 0 to {limit}, not {value}")
    timeout = None if options.ack_timeout is None else float(options.ack_timeout)
    return (str(options.device), options.traffic_class, options.service_level,
            bool(options.shared_receive_queue), timeout, bool(options.relaxed_ordering))
