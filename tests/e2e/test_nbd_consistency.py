"""The nbdkit plugin beside another writer: no torn copy, and no write that undoes another's."""

import pytest
from harness import KIB, MIB, Lab, eventually
from pages import NBDKIT_PLUGIN, Reader, block
from test_nbd import lab_fixture, pytestmark  # noqa: F401
from test_nbd import ADDRESS, URI, Connection, export, serve, start_nbdkit


def write_start(lab: Lab) -> None:
    lab.run("copy", "-", "shm:t.sock/v", input=b"\7" * 4 * KIB, text=False)


def address_by(lab: Lab, way: str, options: str = "") -> str:
    target = serve(lab, options)
    return lab.bridge("--disk", f"v.sock={target.address}").address if way == "vhost" else ADDRESS


@pytest.mark.parametrize("way", ["target", "vhost"])
def test_a_read_only_export_never_mixes_two_states(lab, way):
    nbdkit = start_nbdkit(lab, "-r", address_by(lab, way, ",shared"))
    lab.run_program("nbdcopy", "--request-size=4096", URI, "copy")
    assert lab.path("copy").read_bytes() == lab.path("v.img").read_bytes()
    with Connection(lab, "-r") as connection:
        assert "read 1000/1000" in connection.ask(f"read {MIB - 5} 1000")
        write_start(lab)
        assert "Input/output error" in connection.ask("read 0 4k")
    assert "allow-inconsistent=true" in nbdkit.log()
    # One request at a time: nbdkit 1.32 can abort if a client hangs up on several replies.
    copy = ("nbdcopy", "--synchronous", "--connections=1", URI, "copy")
    assert eventually(lambda: lab.run_program(*copy, status=None).returncode == 0)
    assert lab.path("copy").read_bytes() == lab.path("v.img").read_bytes()


def test_the_user_may_ask_for_a_live_view(lab):
    serve(lab)
    start_nbdkit(lab, "-r", ADDRESS, "allow-inconsistent=true")
    with Connection(lab, "-r") as connection:
        assert "read 4096" in connection.ask("read 0 4k")
        write_start(lab)
        assert connection.ask("read -P 7 0 4k").startswith("read 4096")


def test_the_pages_copy_of_a_busy_volume_fails_and_keeps_the_old_backup(lab):
    target = lab.target(*lab.key("vm"), "--volume", "vm=file:v.img")
    reader = Reader(lab, {"tcp://storage1": target.address})
    reader.run(block("nbd.md", "Copy a volume out"))
    backup = lab.path("backup.raw")
    old = backup.read_bytes()
    assert backup.stat().st_mode & 0o777 == 0o600
    lab.spawn("bench", target.address, *lab.key("vm"), "--pattern", "randwrite", "--overwrite",
              "--seconds", 600)
    assert eventually(lambda: lab.path("v.img").read_bytes() != old)
    # The delay keeps the copy going for as long as a busy machine may hold the writer up.
    slowly = block("nbd.md", "Copy a volume out").replace(
        "--run 'nbdcopy", "--filter=delay rdelay=1 --run 'nbdcopy --synchronous")
    with pytest.raises(AssertionError, match="the volume was written"):
        reader.run(slowly)
    assert backup.read_bytes() == old


@pytest.mark.parametrize("way", ["target", "vhost"])
def test_a_shared_volume_takes_only_whole_blocks(lab, way):
    old = lab.path("v.img").read_bytes()
    address = address_by(lab, way, ",shared,block-size=4k")
    start_nbdkit(lab, address)
    assert export(lab)["block_size_minimum"] == 4096
    # This filter hides the minimum from the client, which then sends parts of blocks.
    careless = ("nbdkit", "-U", "-", "--filter=blocksize-policy", NBDKIT_PLUGIN, address,
                "blocksize-minimum=1", "--run")
    for request in ("write 512 512", "write 0 4608", "write -z 4k 4608"):
        done = lab.run_program(*careless, f'qemu-io -f raw -c "{request}" "$uri"', status=1)
        assert "Invalid argument" in done.stdout and "blocks of 4096 bytes" in done.stderr
    assert lab.path("v.img").read_bytes() == old
    lab.run_program(*careless, 'qemu-io -f raw -c "write -P 7 0 4k" -c "read -P 7 1 1" "$uri"')
