"""`farblock info`."""

import pytest
import storage_daemon
from harness import MIB, Lab


@pytest.mark.parametrize("listen", ["tcp://127.0.0.1:0", "shm:t.sock"])
def test_json_describes_each_volume(lab: Lab, listen: str) -> None:
    lab.random_file("a.img", MIB)
    target = lab.target("--listen", listen, "--volume", "a=file:a.img,read-only",
                        "--volume", "b=ram:3MiB,block-size=4096")
    keys = ("size_bytes", "block_size_bytes", "read_only", "in_ram", "transport")
    for volume, expected in (("a", [MIB, 512, True, False]), ("b", [3 * MIB, 4096, False, True])):
        info = lab.json("info", f"{target.address}/{volume}")
        assert [info[key] for key in keys] == [*expected, listen[:3]]


def test_text_through_the_bridge(lab: Lab) -> None:
    target = lab.target("--volume", "v=ram:3MiB,block-size=4096")
    bridge = lab.bridge("--storage-server", target.address, "--vhost", "v.sock")
    text = lab.run("info", bridge.address).stdout
    for words in ("3 MiB (3145728 bytes)", "4096 bytes", "read and write", "vhost"):
        assert words in text


def test_another_vhost_server(lab: Lab) -> None:
    lab.random_file("a.img", MIB)
    address = storage_daemon.serve(lab, storage_daemon.file_node("a.img"), writable=False)
    info = lab.json("info", address)
    assert (info["size_bytes"], info["read_only"]) == (MIB, True)


def test_each_failure_is_one_line_with_the_address(lab: Lab) -> None:
    target = lab.target("--volume", "v=ram:1MiB")
    failures = [lab.run("info", f"{target.address}/other", status=1).stderr]
    target.pause()
    failures.append(lab.run("info", target.address, "--control-timeout", 0.3, status=1).stderr)
    target.kill()
    failures.append(lab.run("info", target.address, status=1).stderr)
    assert len(set(failures)) == 3
    for failure in failures:
        assert failure.count("\n") == 1 and target.address in failure
