"""farblock.fabric and farblock.aio.fabric. The checks themselves are in python_fabric_*.py."""

import importlib.util
import re
import sys
from pathlib import Path

import pytest
from fabric_lab import example, listen_address, serve
from harness import BUILD, ROOT, Lab, skip_required

PAGE = ROOT / "docs/python-fabric.md"
ENV = {"PYTHONPATH": str(BUILD / "python"), "PYTHONDONTWRITEBYTECODE": "1"}


@pytest.mark.parametrize("checks", ["calls", "safety", "interruptions"])
@pytest.mark.parametrize("scheme", ["shm", "tcp", pytest.param("ucx", marks=pytest.mark.slow)])
def test_the_checks_pass_with_no_warning(lab: Lab, scheme: str, checks: str) -> None:
    if scheme == "ucx" and not (BUILD / "libfarblock-ucx.so").exists():
        skip_required("the ucx plug-in was not built")
    program = Path(__file__).with_name(f"python_fabric_{checks}.py")
    done = lab.run_program(sys.executable, "-X", "dev", program, scheme, env=ENV, timeout=180)
    print(done.stdout)
    assert "check_" in done.stdout
    assert "Warning" not in done.stderr and "Traceback" not in done.stderr, done.stderr


@pytest.mark.slow
def test_a_tensor_may_move_at_any_time(lab: Lab) -> None:
    if importlib.util.find_spec("torch") is None:
        skip_required("PyTorch is not installed")
    target = lab.target("--volume", "v=ram:4MiB")
    program = Path(__file__).with_name("python_tensor_checks.py")
    lab.run_program(sys.executable, "-X", "dev", program, "tcp", f"{target.address}/v",
                    env=ENV | {"OMP_NUM_THREADS": "1"}, timeout=180)


CLIENT_OF_CPP = """
import sys
from farblock import fabric
with fabric.Domain.open(sys.argv[1]) as domain, domain.connect(sys.argv[1]) as server:
    text, word = fabric.RemoteRegion(server.peer_data), bytearray(4)
    server.read_batch(text, [11, 0], word)
    assert word == b"ayfa", word
    server.write(text, 0, server.read(text, 0, text.size).upper())
"""

SERVER_OF_CPP = """
import subprocess, sys
from farblock import fabric
address, ping_pong, read_write = sys.argv[1:]
with fabric.Domain.open(address) as domain:
    text = bytearray(b"near")
    region = domain.register(text, fabric.Access.READ_WRITE)
    listener = domain.listen(address, private_data=bytes(region.remote()))
    with subprocess.Popen([ping_pong, listener.address]), listener.accept() as client:
        for _ in range(100):
            client.send((int.from_bytes(client.receive(), "little") + 1).to_bytes(8, "little"))
    subprocess.run([read_write, "client", listener.address], check=True)
    assert text == b"NEAR"
"""


@pytest.mark.parametrize("scheme", ["shm", "tcp"])
def test_python_and_cpp_are_peers(lab: Lab, scheme: str) -> None:
    read_write = example("02_read_write")
    server = serve(lab, read_write, "server", listen_address(scheme), "far, far away")
    lab.run_program(sys.executable, "-c", CLIENT_OF_CPP, server.address, env=ENV)
    assert server.output() == "FAR, FAR AWAY\n"
    assert server.wait() == 0
    done = lab.run_program(sys.executable, "-c", SERVER_OF_CPP, listen_address(scheme),
                           example("01_ping_pong_client"), read_write, env=ENV)
    assert done.stdout == "counted to 100 in 100 round trips\nnear\n"


def test_the_pages_code_runs(lab: Lab) -> None:
    first, *rest = re.findall(r"^```python\n(.*?)^```$", PAGE.read_text(), re.M | re.S)
    assert len(rest) >= 5
    lab.run("keygen", "alice.key")
    python = (sys.executable, "-X", "dev", "-c")
    assert lab.run_program(*python, first, env=ENV).stdout == "b'hello'\n"
    # With -X dev, asyncio reports each step that a loaded machine makes slow.
    quiet = "import logging; logging.getLogger('asyncio').setLevel(logging.ERROR)\n"
    done = lab.run_program(*python, quiet + "".join(rest), env=ENV)
    assert (done.stdout, done.stderr) == ("alice\nb'ping'\n", "")
