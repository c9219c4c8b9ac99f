"""What only NVMe/RDMA has, mostly with a raw host. test_nvme_linux.py runs this in its guest."""

import os
import random
import re
import time
from dataclasses import replace
from pathlib import Path

import nvme_wire as wire
import pytest
from harness import KIB, MIB, Lab, Process, eventually
from nvme_host import OTHER_HOST_NQN, fails_with
from nvme_linux import address_of, linux_fixture, listen, read, write  # noqa: F401
from nvme_rdma_host import KEYED, RdmaHost, RdmaQueue, Rejected, private_data
from nvme_wire import Command, Status
from rdma_guest import DEVICE, HOST, limited
from rdma_shim import Shim

IS_IWARP = DEVICE.startswith("siw")
RAM, FILE, LARGE_BLOCKS = (f"nqn.2026-01.org.example:{name}" for name in ("ram", "file", "large"))
VOLUME = ("--volume", f"ram=ram:2MiB,shared,nqn={RAM}")
noise = random.Random(1).randbytes


@pytest.fixture(scope="module")
def target():
    """One serves most tests, because a start takes the guest seconds."""
    with Lab() as lab:
        started = lab.target(
            *listen("rdma"), *VOLUME, "--log-level", "debug",
            "--volume", f"file=file:v.img,size=2MiB,shared,nqn={FILE}",
            "--volume", f"large=ram:2MiB,block-size=4096,shared,nqn={LARGE_BLOCKS}")
        yield started
        assert started.stop() == 0


@pytest.fixture
def host(target: Process) -> RdmaHost:
    return RdmaHost(address_of(target))


def counts_of(target: Process, close) -> dict[str, int]:
    """Calls `close`, which ends the newest first I/O queue. Returns that queue's counters."""
    peer = re.findall(r"connection with (\S+), queue 1: ", target.log())[-1]
    start = len(target.log())
    close()
    ended = re.compile(f"{peer} has ended: (.*)")
    assert eventually(lambda: ended.search(target.log(), start))
    line = ended.findall(target.log())[-1]
    return {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", line)}


def test_bad_private_data_is_rejected_with_its_status_and_explained(target, host):
    cases = [(host, private_data(version=1), 2, "is not NVMe's"),
             (host, private_data(queue_id=129), 3, "asks for queue 129"),
             (host, private_data(entries=129), 4, "queue size of 129"),
             (host, private_data(receives=8), 5, "only 8 responses")]
    # Other transports pad private data, and iWARP turns a read depth of 0 into 1.
    cases.append((host, bytes(8), 1, "too short") if IS_IWARP
                 else (replace(host, read_depth=0), private_data(), 7, "allows no RDMA reads"))
    for each, request, status, words in cases:
        with pytest.raises(Rejected) as caught:
            RdmaQueue(each, RAM, request)
        assert (caught.value.version, caught.value.status) == (0, status)
        target.wait_for_log(words)
    assert RdmaQueue(host, RAM, private_data(entries=48)).accept_data == b"\0\0\x30\0" + bytes(28)


def test_a_connect_command_must_match_the_private_data_and_a_refusal_arrives(target, host):
    queue = host.open(RAM)
    for options, offset in (({"queue_id": 1}, 42), ({"entries": 33}, 44)):
        done = queue.execute(queue.connect_command(**options))
        assert (done.status, done.result) == (Status.CONNECT_INVALID_PARAMETERS, offset)
    target.wait_for_log("it connects queue 0 with 33 entries, but asked for queue 0 with 32")
    with fails_with(Status.CONNECT_INVALID_PARAMETERS):
        host.open("nqn.2026-01.org.example:none").connect()


@pytest.mark.parametrize("subsystem", [RAM, FILE, LARGE_BLOCKS], ids=["ram", "file", "4096"])
def test_data_moves_by_key_and_in_the_capsule_with_no_copy(target, host, subsystem):
    disk, queue = replace(host, memory_bytes=MIB).attach(subsystem)
    expected = bytearray(noise(512 * KIB))
    disk.write(0, bytes(expected))
    # The device must see the pages that the processor writes after a discard.
    disk.deallocate((0, 8 * KIB), (64 * KIB, 8 * KIB))
    for offset, size, padding in ((0, 8 * KIB, 0), (64 * KIB, 4 * KIB, 24), (68 * KIB, 4 * KIB, 0)):
        expected[offset : offset + size] = data = noise(size)
        command = disk.write_command(offset, data, in_capsule=True)
        assert queue.wait(queue.submit(command, padding=padding)).status == Status.OK
    intact = disk.read(0, len(expected)) == expected
    assert intact
    counts = counts_of(target, disk.close)
    assert counts["in_capsule"] == 3
    if not IS_IWARP:
        # Besides the write, it reads and copies the data of Connect and the list of ranges.
        assert (counts["writes"], counts["reads"], counts["copied_bytes"]) == (1, 3, 1024 + 32)


@pytest.mark.skipif(IS_IWARP, reason="soft-iWARP has no memory windows")
def test_a_response_invalidates_the_key_if_the_command_asks_for_it(host):
    disk, queue = host.attach(RAM)
    commands = [(queue, disk.write_command(0, noise(512))), (queue, disk.read_command(0, 512)),
                (queue, disk.read_command(2 * MIB, 512)),
                (queue, wire.deallocate_command((0, 1), (2, 1))),
                (disk.admin, Command(wire.IDENTIFY, 0, 1, receive_bytes=4096))]
    for each, command in commands:
        each.wait(each.submit(command, invalidate=True))
        assert each.invalidated == [each.last_key]
        each.invalidated.clear()
    disk.read(0, 512)
    assert not queue.invalidated
    queue.wait(queue.submit(disk.read_command(0, 512), invalidate=True))
    queue.submit(disk.read_command(0, 512), queue.last_key)
    queue.wait_until_closed()


@pytest.mark.parametrize("subsystem", [RAM, FILE], ids=["ram", "file"])
def test_a_full_queue_is_served_in_chains_within_the_hosts_read_depth(target, host, subsystem):
    disk, queue = replace(host, read_depth=1, memory_bytes=256 * KIB).attach(subsystem, 128)
    blocks = [noise(512) for _ in range(127)]

    def at_once(commands):
        target.pause()
        ids = [queue.submit(command) for command in commands]
        target.resume()
        return [queue.wait(each) for each in ids]

    written = at_once(disk.write_command(512 * at, data) for at, data in enumerate(blocks))
    assert {done.status for done in written} == {Status.OK}
    assert [done.data for done in at_once(disk.read_command(512 * at, 512)
                                          for at in range(len(blocks)))] == blocks
    counts = counts_of(target, disk.close)
    assert counts["work_requests"] == 2 * counts["commands"]
    if subsystem == RAM and not IS_IWARP:
        assert counts["doorbells"] < counts["commands"] / 2 > counts["signalled"]


def test_a_bad_descriptor_fails_only_its_command(target, host):
    disk, queue = host.attach(RAM)
    data = noise(512)
    disk.write(0, data)
    writing = disk.write_command(0, bytes(512))
    cases = [(replace(writing, sgl=(wire.TRANSPORT, 0, 512)), Status.SGL_TYPE_INVALID),
             (replace(writing, sgl=(wire.IN_CAPSULE, 2**64 - 8, 512)), Status.SGL_OFFSET_INVALID),
             (replace(writing, sgl=(wire.IN_CAPSULE, 8, 512)), Status.SGL_LENGTH_INVALID),
             (replace(writing, sgl=(KEYED, 0, 1024)), Status.SGL_LENGTH_INVALID),
             (replace(disk.read_command(0, 512), sgl=(wire.IN_CAPSULE, 0, 512)),
              Status.SGL_TYPE_INVALID),
             (replace(wire.deallocate_command((0, 1)), sgl=(KEYED, 0, MIB)),
              Status.SGL_LENGTH_INVALID)]
    assert [queue.execute(command).status for command, _ in cases] == [each for _, each in cases]
    with fails_with(Status.SGL_TYPE_INVALID):
        disk.admin.run(Command(wire.IDENTIFY, 0, 1, sgl=(wire.IN_CAPSULE, 0, 4096)))
    target.wait_for_log("refused command 0x06")
    assert disk.read(0, 512) == data


def test_a_broken_rule_ends_only_the_senders_connection(target, host):
    bystander, _ = replace(host, nqn=OTHER_HOST_NQN).attach(FILE)
    data = noise(512)
    bystander.write(0, data)

    def overrun(disk, queue):
        target.pause()
        for _ in range(8):
            queue.submit(disk.read_command(0, 512))
        target.resume()

    cases = [(lambda _, queue: queue.send_message(bytes(63)), "shorter than a command"),
             (overrun, "more commands in flight"),
             (lambda _, queue: queue.send_message(bytes(9000)), "longer than 8256 bytes"),
             (lambda disk, queue: queue.submit(disk.read_command(0, 512), queue.key ^ 1), "a key"),
             (lambda disk, queue: queue.submit(disk.write_command(0, bytes(512)), queue.key ^ 1),
              "a key")]
    for offend, words in cases:
        before = target.log().count(words)
        disk, queue = host.attach(FILE, entries=4)
        offend(disk, queue)
        queue.wait_until_closed()
        if not IS_IWARP:  # It only disconnects.
            target.wait_for_log(words, before + 1)
        disk.close()
        assert bystander.read(0, 512) == data


@pytest.mark.skipif(IS_IWARP, reason="on iWARP a message that finds no buffer ends the connection")
def test_a_host_that_takes_no_responses_is_fenced_all_the_same(host):
    host = replace(host, memory_bytes=MIB)
    stalled = host.connect(FILE, io_queues=0)
    queue = host.add_queue(stalled, receives=1)
    for _ in range(31):
        queue.submit(stalled.read_command(0, 512 * KIB))
    disk, _ = host.attach(FILE)
    disk.write(0, bytes(512))
    assert disk.read(0, 512) == bytes(512)
    queue.wait_until_closed()


def pinned_bytes(target: Process) -> int:
    status = Path(f"/proc/{target.pid}/status").read_text()
    return KIB * int(re.findall(r"VmPin:\s*(\d+)", status)[0])


def activity(target: Process) -> list[str]:
    """Each worker's processor time and sleeps."""
    tasks = [task for task, name in target.threads().items() if name.startswith("fb-worker")]
    assert tasks
    return [(task / "schedstat").read_text() for task in tasks]


@pytest.mark.skipif(IS_IWARP, reason="on iWARP each queue has its own buffers")
def test_queues_share_their_buffers_idle_for_free_and_open_no_memory(lab):
    shim = Shim(lab, "target", card="open-access")
    target = lab.target(*listen("rdma"), *VOLUME, env=shim.env)
    host = RdmaHost(address_of(target))
    unconnected = pinned_bytes(target)
    disk = host.connect(RAM, io_queues=0)
    for _ in range(4):
        host.add_queue(disk, 128)
    before = pinned_bytes(target)
    assert before - unconnected < 5 * MIB
    for _ in range(4):
        queue = host.add_queue(disk, 128)
    assert pinned_bytes(target) - before <= 4 * 32 * KIB
    disk.write(0, noise(512))
    disk.read(0, 512)
    assert {call["remote"] for call in shim.calls("register")} == {0}

    def sleeps() -> bool:
        earlier = activity(target)
        time.sleep(0.3)
        return activity(target) == earlier

    assert eventually(sleeps)
    # This would show the target a shared buffer that holds an earlier command.
    queue.write_immediate()
    target.wait_for_log("an RDMA write with immediate data")
    disk.close()
    assert eventually(lambda: pinned_bytes(target) == unconnected)

    # Its last response has asked for no completion, and the stop must not wait for one.
    disk, _ = host.attach(RAM)
    disk.read(0, 512)
    assert target.stop() == 0


@pytest.mark.skipif(IS_IWARP, reason="on iWARP only a connection pins memory")
def test_a_low_locked_memory_limit_is_named_at_the_start_and_at_a_connect(lab):
    done = lab.run("target", *listen("rdma"), *VOLUME, prefix=limited(MIB), status=1)
    assert "locked-memory limit is 1 MiB" in done.stderr and "ulimit -l" in done.stderr
    target = lab.target(*listen("rdma"), *VOLUME, prefix=limited(256 * MIB))
    host = RdmaHost(address_of(target))
    disk, _ = host.attach(RAM)
    lab.run_program("prlimit", "--pid", target.pid, f"--memlock={pinned_bytes(target)}")
    with pytest.raises(Rejected) as caught:
        host.add_queue(disk)
    assert caught.value.status == 6
    target.wait_for_log("the locked-memory limit is")
    assert disk.read(0, 512) == bytes(512)


def test_a_wildcard_listener_serves_two_devices_and_a_volume_that_has_grown(lab):
    second = "198.51.100.9"
    lab.run_program("ip", "-batch", "-", input="link add rdma9 type dummy\n"
                    f"address add {second}/24 dev rdma9\nlink set rdma9 up")
    lab.run_program("rdma", "link", "add", "second", "type", "rxe", "netdev", "rdma9")
    target = lab.target(*listen(), "--listen", "nvme+rdma://0.0.0.0:0", "--insecure", *VOLUME,
                        "--log-level", "debug")
    port = address_of(target).rpartition(":")[2]
    one = RdmaHost(f"nvme+rdma://{HOST}:{port}")
    other = RdmaHost(f"nvme+rdma://{second}:{port}", nqn=OTHER_HOST_NQN)
    assert [entry.address for entry in other.discover()] == [other.address]
    (first, _), (last, _) = one.attach(RAM), other.attach(RAM)
    lab.run("resize", f"{target.address}/ram", "4MiB")
    for offset in (0, 3 * MIB):
        for writer, reader in ((first, last), (last, first)):
            writer.write(offset, data := noise(4096))
            assert reader.read(offset, 4096) == data
    assert f"queue 1: {DEVICE} port 1" in target.log() and "queue 1: second port 1" in target.log()


def test_linux_sends_small_writes_in_the_capsule_and_has_its_keys_invalidated(target, linux):
    path = linux.connect(address_of(target), RAM, "--nr-io-queues", 1)
    disk = path.disk()
    for size in (4 * KIB, 8 * KIB, 64 * KIB):
        write(disk, 0, data := os.urandom(size))
        assert read(disk, 0, size) == data
    counts = counts_of(target, path.disconnect)
    assert counts["in_capsule"] == 3  # With Connect.
    # Linux registers the memory of every other command that has data.
    assert counts["invalidations"] == counts["commands"] - 3 >= 4
    assert not re.search(r"nvme.*(failed|Bogus)", linux.log())
