"""No Python program crashes its interpreter or corrupts data through a disk.

The programs are in python_disk_hazards.py. Each must end well and print nothing, under -X dev.
"""

import signal
from pathlib import Path

import pytest
from fabric_lab import require_provider
from harness import Lab, Process, require_program
from python_rig import run_python

from farblock import _native
from farblock.fabric import Region

HAZARDS = Path(__file__).with_name("python_disk_hazards.py")

BOTH = ["ctrl_c_gives_the_memory_back", "cancellation_gives_the_memory_back",
        "a_timeout_gives_the_memory_back", "ctrl_c_ends_every_other_wait",
        "close_ends_the_calls_of_other_threads", "a_signal_handler_may_use_and_close_the_disk",
        "dropped_objects_free_what_they_hold", "a_child_leaves_its_parent_alone"]


def start(lab: Lab, transport: str) -> tuple[str, Process]:
    """A volume's address, and the process that answers there."""
    if transport == "vhost":
        bridge = lab.bridge("--disk", f"{lab.path('v.sock')}=file:v.img,size=1MiB")
        return bridge.address, bridge
    listen = "tcp://127.0.0.1:0" if transport == "tcp" else f"shm:{lab.path('target.sock')}"
    target = lab.target("--listen", listen, "--volume", "v=file:v.img,size=1MiB")
    return f"{target.address}/v", target


@pytest.mark.parametrize("name, transport", [
    *((name, transport) for name in BOTH for transport in ("shm", "tcp")),
    ("ctrl_c_gives_the_memory_back", "vhost"), ("allocated_memory_is_not_copied", "shm"),
    ("a_second_loop_is_refused", "tcp"), ("close_ends_questions_to_a_stopped_target", "tcp"),
])
def test_hazard(lab: Lab, name: str, transport: str) -> None:
    address, server = start(lab, transport)
    run_python(lab, HAZARDS, name, address, server.pid)


def test_a_cancelled_call_takes_no_pages_from_a_card(lab: Lab) -> None:
    require_provider("ucx")
    address, server = start(lab, "shm")
    run_python(lab, HAZARDS, "memory_that_a_card_may_pin_keeps_its_pages", address, server.pid)


def test_no_native_object_can_be_made_without_its_value() -> None:
    kinds = [kind for kind in vars(_native).values() if isinstance(kind, type)]
    assert _native.FabricRegion in kinds
    for kind in *kinds, Region, type("Derived", (_native.FabricRegion,), {}):
        for base in kind.__mro__:
            with pytest.raises(TypeError):
                base.__new__(kind)
        with pytest.raises(TypeError):
            kind()


def test_a_cancelled_flush_hides_no_failure(lab: Lab) -> None:
    image = lab.random_file("v.img", 1 << 20)
    strace = [require_program("strace"), "-D", "-f", "-o", "trace", "-P", image,
              "--trace=fdatasync", "--inject=fdatasync:error=EIO:when=1"]
    target = lab.target("--volume", "v=file:v.img", prefix=strace)
    run_python(lab, HAZARDS, "a_cancelled_flush_hides_no_failure", target.address, target.pid)


@pytest.mark.slow
def test_one_ctrl_c_ends_a_program_whose_target_is_stopped(lab: Lab) -> None:
    address, server = start(lab, "shm")
    run_python(lab, HAZARDS, "ctrl_c_ends_the_program", address, server.pid,
               status=-signal.SIGINT, quiet=False)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_the_exit_lets_finalizers_write_and_frees_the_claim(lab: Lab, transport: str) -> None:
    address, server = start(lab, transport)
    run_python(lab, HAZARDS, "exit_leaves_daemon_threads_and_tasks_behind", address, server.pid)
    assert lab.path("v.img").read_bytes().startswith(b"n" * 256 * 1024)
    run_python(lab, "-c", f"import farblock; farblock.Disk.open('{address}', writable=True)")
