"""The package's calls for asyncio. They have the names of the blocking ones, and are awaited."""
from . import fabric
from ._disk import Disk
from ._volumes import (
    create_volume, delete_volume, list_volumes, pool_info, resize_volume, snapshot_volume,
)

__all__ = ["Disk", "create_volume", "delete_volume", "fabric", "list_volumes", "pool_info",
           "resize_volume", "snapshot_volume"]
