"""Messages between processes, and reads and writes of each other's memory.

docs/python-fabric.md is the guide. farblock.aio.fabric has the same calls for asyncio.
"""
from ._common import ActiveMessage, EndpointOptions, TaggedMessage
from ._domain import Domain, Listener
from ._endpoint import Endpoint
from ._memory import Access, Region, RemoteRegion

__all__ = ["Access", "ActiveMessage", "Domain", "Endpoint", "EndpointOptions", "Listener",
           "Region", "RemoteRegion", "TaggedMessage"]
