"""What the tests of the fabric's examples and of `farblock perf` share."""

import os
from pathlib import Path

import pytest
from harness import BUILD, Argument, Lab, Process, skip_required

# In a guest with an RDMA device, the same tests run on that.
RDMA_HOST = os.environ.get("GUEST_RDMA_ADDR")
PROVIDERS = ["rdma"] if RDMA_HOST else ["shm", "tcp", "ucx"]
on_every_provider = pytest.mark.parametrize("provider", PROVIDERS)

LOG_LINES_AT = 4096


def require_provider(provider: str) -> str:
    plugin = {"ucx": "libfarblock-ucx.so", "rdma": "libfarblock-verbs.so"}.get(provider)
    if plugin and not (BUILD / plugin).exists():
        skip_required(f"{plugin} was not built")
    return provider


def listen_address(provider: str) -> str:
    if require_provider(provider) == "shm":
        return "shm:fabric.sock"
    return f"{provider}://{RDMA_HOST or '127.0.0.1'}:0"


def example(name: str) -> Path:
    return BUILD / "examples/fabric" / name


def serve(lab: Lab, *command: Argument) -> Process:
    server = lab.spawn_program(*command)
    server.wait_until_ready()
    return server


def lines_of_log(path: Path) -> list[str]:
    """What lies before the tail of a file of the persistent-log example."""
    data = path.read_bytes()
    text = data[LOG_LINES_AT:][: int.from_bytes(data[:8], "little")].decode()
    assert text == "" or text.endswith("\n"), "the tail is in the middle of a line"
    return text.splitlines()
