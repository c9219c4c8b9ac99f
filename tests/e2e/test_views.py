"""A reader's snapshot over a network that breaks. tests/block/view_test.cpp has the other cases."""

import contextlib
import socket
from hashlib import sha256

from harness import MIB, Lab, eventually, require_program
from scenario_rig import HoldingProxy
from volume_rig import volume_status

# More than a copy holds in memory.
SIZE = 48 * MIB
CUT = b"reset every connection"


def test_a_reader_that_reconnects_keeps_its_moment_of_a_volume_that_was_written(lab: Lab) -> None:
    old = lab.random_file("v.img", SIZE).read_bytes()
    target = lab.target("--volume", "v=file:v.img")
    with contextlib.closing(HoldingProxy(target.address, CUT)) as proxy:
        copy = lab.spawn("copy", proxy.address, "-")
        assert copy.popen.stdout
        start = copy.popen.stdout.read(MIB)
        (session,) = volume_status(lab, "v")["sessions"]
        assert session["reads_snapshot"]
        lab.run("copy", "-", target.address, input=b"\7" * SIZE, text=False)
        with socket.create_connection(("127.0.0.1", int(proxy.address.rpartition(":")[2]))) as cut:
            cut.sendall(CUT)
            assert eventually(lambda: volume_status(lab, "v")["reconnects"] == 1)
        assert sha256(start + copy.popen.stdout.read()).digest() == sha256(old).digest()
        assert copy.wait() == 0
    assert eventually(lambda: volume_status(lab, "v")["sessions"] == [])


def test_a_copy_is_of_one_moment_where_no_filesystem_has_unnamed_files(lab: Lab) -> None:
    scratch = lab.path("scratch")
    scratch.mkdir()
    old = lab.random_file("old", SIZE).read_bytes()
    # Only O_TMPFILE opens the folder itself.
    refuse = (require_program("strace"), "-Dfo", "calls", "-P", scratch,
              "-e", "trace=openat", "-e", "inject=openat:error=EOPNOTSUPP")
    target = lab.target("--listen", "shm:t.sock", "--volume", f"v=ram:{SIZE}",
                        "--binary-content", "old", prefix=refuse, env={"TMPDIR": str(scratch)})
    copy = lab.spawn("copy", target.address, "-")
    assert copy.popen.stdout
    start = copy.popen.stdout.read(MIB)
    lab.run("copy", "-", target.address, input=b"\7" * SIZE, text=False)
    assert not list(scratch.iterdir())
    assert sha256(start + copy.popen.stdout.read()).digest() == sha256(old).digest()
    assert copy.wait() == 0
    assert "O_TMPFILE" in lab.path("calls").read_text()
