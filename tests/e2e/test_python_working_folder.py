"""Relative socket paths, in a program that changes its working folder."""

import sys

import pytest
from harness import Lab
from python_rig import PACKAGES, run_python

CLIENT = """
import os, sys, time, farblock
with farblock.Disk.open(sys.argv[1], writable=True) as disk:
    os.chdir("elsewhere")
    disk.write(0, b"a" * 512)
    print("written", file=sys.stderr, flush=True)
    while not os.path.exists("restarted"):
        time.sleep(0.01)
    assert disk.read(0, 512) == b"a" * 512
"""

LISTENER = """
import os
from farblock import fabric
with fabric.Domain.open("shm") as domain, domain.listen("shm:own.sock"):
    assert os.path.exists("own.sock")
    os.chdir("/")
"""


@pytest.mark.parametrize("address, server", [
    ("shm:s.sock/v", "target --listen shm:s.sock --volume v=file:v.img,size=1MiB"),
    ("vhost:s.sock", "bridge --disk s.sock=file:v.img,size=1MiB"),
])
def test_a_disk_still_opens_queues_and_reconnects(lab: Lab, address: str, server: str) -> None:
    lab.path("elsewhere").mkdir()
    daemon = lab.daemon(*server.split())
    client = lab.spawn_program(sys.executable, "-c", CLIENT, address,
                               env={"PYTHONPATH": str(PACKAGES)})
    client.wait_for_log("written")
    daemon.kill()
    lab.daemon(*server.split())
    lab.path("elsewhere/restarted").touch()
    assert client.wait() == 0, client.log()


def test_a_listener_still_removes_its_file(lab: Lab) -> None:
    run_python(lab, "-c", LISTENER)
    assert not lab.path("own.sock").exists()
