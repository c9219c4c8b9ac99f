"""The NVM commands over NVMe/TCP, on each kind of volume."""

import random
from collections.abc import Iterator
from dataclasses import replace

import nvme_wire as wire
import pytest
from harness import DISK_FOLDER, KIB, MIB, Lab, Process
from nvme_host import Controller, Host, fails_with, nvme_address, nvme_target
from nvme_wire import Command, Status

SIZE = 6 * MIB
NQN = "nqn.2026-01.org.example:"
VOLUMES = {
    "ram-512": f"ram:{SIZE},block-size=512",
    "ram-4096": f"ram:{SIZE},block-size=4096",
    "file-512": f"file:a.img,size={SIZE},block-size=512",
    "file-4096": f"file:b.img,size={SIZE},block-size=4096",
    "direct-4096": f"file:c.img,size={SIZE},block-size=4096,direct",
}
noise = random.Random(1).randbytes


@pytest.fixture(scope="module")
def served() -> Iterator[tuple[Lab, Process]]:
    with Lab(DISK_FOLDER) as lab:
        yield lab, nvme_target(lab, *(f"--volume={name}={spec},nqn={NQN}{name}"
                                      for name, spec in VOLUMES.items()))


@pytest.fixture(params=VOLUMES)
def disk(served, request) -> Iterator[Controller]:
    controller = Host(nvme_address(served[1])).connect(NQN + request.param, io_queues=2)
    assert controller.size_bytes == SIZE
    assert request.param.endswith(f"-{controller.block_bytes}")
    yield controller
    controller.shut_down()


def fill(disk: Controller, size_bytes: int) -> bytearray:
    data = noise(size_bytes)
    disk.write(0, data)
    return bytearray(data)


def test_reads_return_what_was_written_at_each_size(disk):
    block, capsule = disk.block_bytes, disk.io.in_capsule_bytes
    largest = 4096 << disk.identity[77]
    for size in (block, capsule, capsule + block, 128 * KIB + block, largest):
        for offset in (block, SIZE - size):
            data = noise(size)
            disk.write(offset, data)
            intact = disk.read(offset, size) == data
            assert intact, (offset, size)


@pytest.mark.parametrize("in_capsule", [True, False])
def test_a_write_changes_only_its_blocks_and_other_queues_see_it(disk, in_capsule):
    block = disk.block_bytes
    expected = fill(disk, 5 * block)
    for at, force_unit_access in ((block, False), (3 * block, True)):
        expected[at : at + block] = data = noise(block)
        disk.write(at, data, in_capsule=in_capsule, force_unit_access=force_unit_access)
    disk.flush()
    disk.io.run(Command(wire.FLUSH, wire.ALL_NAMESPACES))
    assert disk.queues[1].run(disk.read_command(0, 5 * block)).data == expected


def test_a_full_queue_of_commands_completes_and_reports_its_head(disk):
    queue, step = disk.queues[1], 32 * KIB
    written = [noise((4 * KIB, step)[index % 2]) for index in range(127)]
    ids = [queue.submit(disk.write_command(index * step, data))
           for index, data in enumerate(written)]
    assert {queue.wait(each).status for each in ids} == {Status.OK}
    ids = [queue.submit(disk.read_command(index * step, len(data)))
           for index, data in enumerate(written)]
    intact = [queue.wait(each).data for each in ids] == written
    assert intact
    # With Connect, 255 commands have passed through the 128 entries.
    ends = [queue.run(Command(wire.FLUSH, 1)) for _ in range(2)]
    assert [(done.queue_id, done.queue_head) for done in ends] == [(2, 0), (2, 1)]


@pytest.mark.parametrize("bits", [0, wire.DEALLOCATE, wire.FORCE_UNIT_ACCESS])
def test_write_zeroes_clears_only_its_blocks(disk, bits):
    block = disk.block_bytes
    expected = fill(disk, 20 * block)
    disk.write_zeroes(block, 17 * block, bits)
    expected[block : 18 * block] = bytes(17 * block)
    assert disk.read(0, 20 * block) == expected


def test_write_zeroes_may_be_longer_than_a_transfer(disk):
    disk.write(SIZE - 4096, noise(4096))
    disk.write_zeroes(0, SIZE)
    assert disk.read(SIZE - 4096, 4096) == bytes(4096)


@pytest.mark.parametrize("count", [1, 3, 256])
@pytest.mark.parametrize("in_capsule", [True, False])
def test_deallocate_clears_each_of_its_ranges_and_nothing_between(disk, count, in_capsule):
    expected = fill(disk, count * 8192 + 4096)
    starts = random.Random(count).sample(range(4096, len(expected), 8192), count)
    command = wire.deallocate_command(
        *((at // disk.block_bytes, 4096 // disk.block_bytes) for at in starts))
    disk.io.run(replace(command, in_capsule=in_capsule))
    for at in starts:
        expected[at : at + 4096] = bytes(4096)
    intact = disk.read(0, len(expected)) == expected
    assert intact


def test_hints_and_empty_ranges_deallocate_nothing(disk):
    expected = fill(disk, 8192)
    disk.io.run(replace(wire.deallocate_command((0, 1), (1, 1)), cdw11=3))
    disk.deallocate((0, 0), (4096, 0))
    assert disk.read(0, 8192) == expected


def test_ranges_past_the_end_fail_and_change_nothing(disk):
    block, end = disk.block_bytes, SIZE // disk.block_bytes
    first_block, last_block = fill(disk, block), noise(block)
    disk.write(SIZE - block, last_block)
    # As an offset in bytes, the third wraps around to zero.
    for first in (end - 1, end, 2**64 // block, 2**64 - 1):
        write = disk.write_command(first * block, noise(2 * block))
        for command in (
            disk.read_command(first * block, 2 * block), write, replace(write, in_capsule=False),
            wire.block_command(wire.WRITE_ZEROES, first, 2), wire.deallocate_command((first, 2)),
            wire.deallocate_command((8, 1), (first, 2), (9, 1)),
        ):
            done = disk.io.execute(command)
            assert (done.status, done.do_not_retry) == (Status.OUT_OF_RANGE, True), command
    assert (disk.read(0, block), disk.read(SIZE - block, block)) == (first_block, last_block)


def test_commands_with_bad_fields_fail_and_change_nothing(disk):
    block = disk.block_bytes
    expected = fill(disk, 2 * block)
    read, write = disk.read_command(0, block), disk.write_command(0, noise(block))
    deallocate = wire.deallocate_command((0, 1))
    too_long = (4096 << disk.identity[77]) + block
    cases = [
        (replace(write, opcode=0x05), Status.INVALID_OPCODE),  # Compare
        (replace(write, opcode=0x0D, in_capsule=False), Status.INVALID_OPCODE),  # A reservation
        (Command(0x04, 1), Status.INVALID_OPCODE),  # Write Uncorrectable
        (replace(write, flags=0x41), Status.INVALID_FIELD),  # Fused
        (replace(write, cdw12=1), Status.SGL_LENGTH_INVALID),
        (replace(write, cdw12=1, in_capsule=False), Status.SGL_LENGTH_INVALID),
        (replace(read, cdw12=1), Status.SGL_LENGTH_INVALID),
        (replace(read, receive_bytes=2 * block), Status.SGL_LENGTH_INVALID),
        (replace(deallocate, cdw10=1), Status.SGL_LENGTH_INVALID),
        (disk.read_command(0, too_long), Status.INVALID_FIELD),
        (disk.write_command(0, bytes(too_long)), Status.INVALID_FIELD),
        (Command(wire.FLUSH, 2), Status.INVALID_NAMESPACE),
    ]
    cases += [(replace(command, nsid=nsid), Status.INVALID_NAMESPACE)
              for command in (read, write, deallocate, wire.block_command(wire.WRITE_ZEROES, 0, 1))
              for nsid in (0, 2, wire.ALL_NAMESPACES)]
    results = [disk.io.execute(command) for command, _ in cases]
    assert [done.status for done in results] == [status for _, status in cases]
    assert all(done.do_not_retry for done in results)
    assert disk.read(0, 2 * block) == expected


def test_native_clients_and_nvme_hosts_see_each_other_s_data(lab):
    image = lab.random_file("in.img", MIB).read_bytes()
    target = nvme_target(lab, "--volume", "v=ram:1MiB")
    lab.run("copy", "in.img", target.address)
    disk = Host(nvme_address(target)).connect()
    assert disk.read(0, MIB) == image
    disk.write(0, image[::-1])
    assert lab.run("copy", target.address, "-", text=False).stdout == image[::-1]


def test_a_read_only_volume_is_write_protected(lab):
    image = lab.random_file("v.img", 8192).read_bytes()
    disk = Host(nvme_address(nvme_target(lab, "--volume", "v=file:v.img,read-only"))).connect()
    assert disk.write_protected
    for command in (
        disk.write_command(0, bytes(512)), disk.write_command(0, bytes(512), in_capsule=False),
        wire.block_command(wire.WRITE_ZEROES, 0, 1), wire.deallocate_command((0, 8), (8, 8)),
    ):
        with fails_with(Status.WRITE_PROTECTED):
            disk.io.run(command)
    disk.flush()
    assert disk.read(0, 8192) == image == lab.path("v.img").read_bytes()


def test_a_full_filesystem_fails_writes_until_space_is_deallocated(lab):
    small = lab.own_mounts("mkdir small; mount -t tmpfs -o size=1M none small; "
                           "truncate -s 4M small/v.img")
    target = nvme_target(lab, "--volume", "v=file:small/v.img", prefix=small)
    disk, data = Host(nvme_address(target)).connect(), noise(768 * KIB)
    disk.write(0, data)
    with fails_with(Status.CAPACITY_EXCEEDED):
        disk.write(2 * MIB, data)
    assert disk.read(0, len(data)) == data
    disk.deallocate((0, MIB))
    disk.write(2 * MIB, data)
    assert disk.read(2 * MIB, len(data)) == data


def test_an_open_queue_reaches_what_growth_has_added(lab):
    target = nvme_target(lab, "--volume", "v=ram:1MiB")
    disk, data = Host(nvme_address(target)).connect(), noise(64 * KIB)
    with fails_with(Status.OUT_OF_RANGE):
        disk.write(MIB, data)
    lab.run("resize", target.address, "2MiB")
    disk.write(MIB, data)
    assert disk.read(MIB, len(data)) == data
