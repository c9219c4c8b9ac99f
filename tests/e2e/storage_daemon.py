"""qemu-storage-daemon, as a vhost-user-blk server that we did not write."""

import json
from typing import Any

from harness import Lab, eventually, require_program


def file_node(name: str) -> dict[str, Any]:
    return {"driver": "file", "filename": name, "locking": "off", "discard": "unmap"}


def serve(lab: Lab, node: dict[str, Any], name: str = "qsd", writable: bool = True) -> str:
    """Exports the block node that QEMU's JSON `node` describes; its address."""
    export = (f"vhost-user-blk,id=e,node-name=top,addr.type=unix,addr.path={name}.sock,"
              f"writable={'on' if writable else 'off'}")
    daemon = lab.spawn_program(require_program("qemu-storage-daemon"),
                               "--blockdev", json.dumps(node | {"node-name": "top"}),
                               "--export", export, "--pidfile", f"{name}.pid")
    assert eventually(lambda: lab.path(f"{name}.pid").exists() or not daemon.running())
    assert daemon.running(), daemon.log()
    return f"vhost:{name}.sock"
