"""The Python package's disks, blocking and in asyncio, against a real target."""

import array
import asyncio
import ctypes
import errno
import inspect
import logging
import mmap
import pickle
import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy
import pytest
from harness import KIB, MIB, Lab, eventually
from python_rig import Served, run_python, serving

import farblock
import farblock.aio

SIZE = 10 * MIB
PAGE = 4 * KIB


class Awaited:
    """Gives an asyncio disk the blocking interface, so that one test checks both."""

    def __init__(self, address: str, **options: Any) -> None:
        self.disk = asyncio.run(farblock.aio.Disk.open(address, **options))

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.disk, name)
        if not inspect.iscoroutinefunction(member):
            return member
        return lambda *args, **options: asyncio.run(member(*args, **options))


@pytest.fixture(scope="module")
def served() -> Iterator[Served]:
    names = ("shm", "tcp", "vhost", "other")
    with serving(*(f"{name}=file:{name}.img,size={SIZE}" for name in names)) as made:
        yield made


@pytest.fixture(scope="module")
def addresses(served: Served) -> dict[str, str]:
    bridge = served.lab.bridge("--storage-server", served.address("shm", "vhost"),
                               "--vhost", served.lab.path("bridge.sock"))
    return {"shm": served.address("shm", "shm"), "tcp": served.address("tcp", "tcp"),
            "vhost": bridge.address}


@pytest.fixture(scope="module", params=["shm", "tcp", "vhost", "shm-aio", "tcp-aio", "vhost-aio"])
def disk(request: pytest.FixtureRequest, addresses: dict[str, str]) -> Iterator[Any]:
    transport, _, aio = request.param.partition("-")
    opened = (Awaited if aio else farblock.Disk.open)(addresses[transport], writable=True)
    yield opened
    opened.close()


@pytest.fixture
def other(served: Served) -> str:
    return served.address("tcp", "other")


def test_a_write_of_many_requests_is_in_the_file_and_reads_back(disk: Any, served: Served) -> None:
    info = disk.info()
    assert (info.size, info.block_size, info.read_only) == (SIZE, 512, False)
    data = random.randbytes(3 * MIB + 512)
    disk.write(1536, data)
    disk.flush()
    assert served.lab.path(f"{info.transport}.img").read_bytes()[1536:][:len(data)] == data
    assert disk.read(1536, len(data)) == data
    assert disk.read(SIZE, 0) == b""
    assert disk.failure() is None


def test_zeroes_discard_and_extents(disk: Any) -> None:
    disk.write_zeroes(0, SIZE, unmap=True)
    disk.write(8 * MIB, b"x" * 2 * PAGE, force_unit_access=True)
    disk.write_zeroes(8 * MIB + PAGE, PAGE, force_unit_access=True)
    assert disk.read(8 * MIB, 2 * PAGE) == b"x" * PAGE + bytes(PAGE)
    extents = disk.extents()
    assert any(offset <= 8 * MIB < offset + size for offset, size in extents)
    if disk.info().transport != "vhost":
        assert sum(extent.size for extent in extents) < SIZE
        assert disk.extents(8 * MIB, PAGE) == [farblock.Extent(8 * MIB, PAGE)]
        disk.discard(0, SIZE)
        assert disk.extents() == []


@pytest.mark.parametrize("allocated", [False, True])
def test_a_batch_deeper_than_the_queue_scatters_and_gathers(disk: Any, allocated: bool) -> None:
    count = 700
    memory = disk.allocate(count * PAGE) if allocated else bytearray(count * PAGE)
    pages = numpy.frombuffer(memory, "u1").reshape(count, PAGE)
    memory[:] = content = random.randbytes(count * PAGE)
    offsets = [PAGE * page for page in random.sample(range(SIZE // PAGE), count)]
    disk.write_batch(offsets, pages)
    assert disk.read(offsets[5], PAGE) == content[5 * PAGE:6 * PAGE]

    pages[:] = 0
    disk.read_batch(numpy.array(offsets), memory)
    assert bytes(memory) == content

    pages[:] = 0
    disk.read_batch(offsets[:3], pages[1:], sizes=[512, 0, 1024], buffer_offsets=(2001, 0, 7))
    expected = bytearray(len(content))
    expected[PAGE + 2001:PAGE + 2513] = content[:512]
    expected[PAGE + 7:PAGE + 1031] = content[2 * PAGE:][:1024]
    assert bytes(memory) == expected
    disk.read_batch([], memory)


def test_a_bad_range_starts_nothing_and_says_why(disk: Any) -> None:
    disk.write_zeroes(0, 512)
    for offsets, kind, words in (([0, SIZE], farblock.OutOfRangeError, f"ends at {SIZE}"),
                                 ([0, 2**64 - 512], farblock.OutOfRangeError, "ends at"),
                                 ([0, 100], farblock.InvalidArgumentError, "block size, 512"),
                                 ([0, -512], ValueError, "negative"),
                                 (numpy.array([0, -512]), ValueError, "negative"),
                                 ([0, 512.0], TypeError, "integers, not float"),
                                 ([0, 512, 1024], ValueError, "equal ranges")):
        with pytest.raises(kind, match=words):
            disk.write_batch(offsets, b"x" * 1024)
    with pytest.raises(ValueError, match="range 1 of the batch.* outside the buffer"):
        disk.write_batch([0, 512], b"x" * 1024, sizes=512, buffer_offsets=[0, 513])
    with pytest.raises(ValueError, match="2 offsets, but 1 sizes"):
        disk.write_batch([0, 512], b"x" * 1024, sizes=[512])
    with pytest.raises(farblock.OutOfRangeError):
        disk.read(0, 2**60)
    for size, kind in ((0, ValueError), (-1, ValueError), (2**63, farblock.NoResourcesError)):
        with pytest.raises(kind):
            disk.allocate(size)
    assert disk.read(0, 512) == bytes(512)


def test_threads_share_a_blocking_disk_and_tasks_an_asyncio_one(disk: Any) -> None:
    def content(index: int) -> bytes:
        return random.Random(index).randbytes(512 * (1 + index % 80))

    def work(index: int) -> bytes:
        disk.write(index * 40 * KIB, content(index))
        return bytes(disk.read(index * 40 * KIB, len(content(index))))

    async def task(index: int) -> bytes:
        await disk.disk.write(index * 40 * KIB, content(index))
        return bytes(await disk.disk.read(index * 40 * KIB, len(content(index))))

    async def tasks() -> list[bytes]:
        return list(await asyncio.gather(*map(task, range(200))))

    with ThreadPoolExecutor(8) as pool:
        got = asyncio.run(tasks()) if isinstance(disk, Awaited) else [*pool.map(work, range(200))]
    assert got == [content(index) for index in range(200)]


def test_any_contiguous_buffer_is_read_and_written(other: str) -> None:
    dtypes = ["?", "f2", ">i4", "c16", "g", "M8[s]", "m8[ns]", "S8", "U4", [("Odd", "u8")]]
    buffers = [bytearray(PAGE), array.array("d", bytes(PAGE)), mmap.mmap(-1, PAGE),
               memoryview(bytearray(PAGE + 1))[1:], (ctypes.c_int32 * 1024)(),
               *(numpy.zeros((2, PAGE // 2), "u1").view(dtype) for dtype in dtypes)]
    with farblock.Disk.open(other, writable=True) as disk:
        for buffer in buffers:
            data = random.randbytes(PAGE)
            disk.write(0, data)
            disk.read_into(0, buffer)
            disk.write(PAGE, buffer)
            assert disk.read(PAGE, PAGE) == data, buffer


def test_any_integers_are_offsets_and_sizes(other: str) -> None:
    with farblock.Disk.open(other, writable=True) as disk:
        disk.write(numpy.int64(0), b"a" * 512 + b"b" * 512 + b"c" * 512)
        for offsets in (range(1024, -1, -1024), (1024, 0), iter([1024, 0]),
                        array.array("Q", [1024, 0]), numpy.array([1024, 0], "i4"),
                        numpy.array([1024, 0], ">u8"), numpy.array([0, 1024])[::-1]):
            got = bytearray(1024)
            disk.read_batch(offsets, got, sizes=numpy.int32(512))
            assert got == b"c" * 512 + b"a" * 512


def test_a_buffer_that_would_be_misread_is_refused(other: str) -> None:
    square = numpy.zeros((64, 64), "u8")
    with farblock.Disk.open(other, writable=True) as disk:
        for buffer, kind, words in (
                (square.T, ValueError, "not contiguous"), (square[::2], ValueError, "contiguous"),
                (square.view("M8[s]").T, ValueError, "not contiguous"),
                (memoryview(bytearray(1024))[::-1], ValueError, "not contiguous"),
                (numpy.empty(64, object), TypeError, "Python objects"),
                (numpy.empty(32, [("a", "O"), ("b", "M8[s]")]), TypeError, "Python objects"),
                ("x" * 512, TypeError, "bytes-like"), (None, TypeError, "bytes-like")):
            for call in (disk.read_into, disk.write):
                with pytest.raises(kind, match=words):
                    call(0, buffer)
        for buffer in (bytes(512), numpy.frombuffer(bytes(512), "M8[s]")):
            with pytest.raises(TypeError, match="read-only"):
                disk.read_into(0, buffer)


def test_mistakes_in_opening_get_pythons_remedies(served: Served) -> None:
    address = served.address("tcp", "other")
    with farblock.Disk.open(address.encode(), writable=True, io_timeout=numpy.int64(30)) as disk:
        with pytest.raises(TypeError, match="force takes True or False"):
            farblock.Disk.open(address, writable=True, force="no")
        with pytest.raises(TypeError, match="force takes True or False"):
            farblock.delete_volume(address, force="no")
        with pytest.raises(farblock.BusyError, match="force=True"):
            farblock.Disk.open(address, writable=True)
        with pytest.raises(TypeError, match="use Disk.open"):
            farblock.Disk(address)
        disk.flush()


TENSORS = """
import gc, sys, farblock
assert not {"numpy", "torch", "asyncio"} & set(sys.modules)
import torch
with farblock.Disk.open(sys.argv[1], writable=True) as disk:
    for dtype in torch.bfloat16, torch.float16, torch.int64, torch.complex64, torch.bool:
        saved = (torch.rand(4, 512) * 100 - 50).to(dtype)
        loaded = torch.zeros_like(saved)
        disk.write(0, saved)
        disk.read_into(0, loaded)
        assert torch.equal(saved, loaded)
    weights = torch.nn.Parameter(torch.rand(2, 256).bfloat16())
    disk.write_batch(torch.tensor([512, 0]), weights)
    shared = torch.frombuffer(disk.allocate(1024), dtype=torch.bfloat16).view(2, 256)
    gc.collect()
    disk.read_into(0, shared)
    for bad in weights.t(), torch.ones(64, dtype=torch.complex64).conj(), weights.to("meta"):
        try:
            disk.write(0, bad)
        except (TypeError, ValueError):
            continue
        raise AssertionError(bad)
del disk
gc.collect()
assert torch.equal(shared, weights.flip(0))
"""


@pytest.mark.slow
def test_a_tensor_is_a_buffer_and_keeps_allocated_memory_alive(served: Served) -> None:
    run_python(served.lab, "-c", TENSORS, served.address("shm", "other"), quiet=False)


def test_errors_are_those_of_the_standard_library_and_pickle(served: Served, other: str) -> None:
    with pytest.raises(FileNotFoundError, match="nothing") as caught:
        farblock.Disk.open(served.address("tcp", "nothing"))
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.errno) == (farblock.NotFoundError, errno.ENOENT)
    assert copy.strerror == caught.value.strerror
    with pytest.raises(ConnectionRefusedError):
        farblock.Disk.open(f"shm:{served.lab.path('other.img')}/v")
    with farblock.Disk.open(other) as disk, pytest.raises(PermissionError, match="writable=True"):
        disk.write(0, bytes(512))
    assert disk.closed and isinstance(disk.failure(), farblock.InvalidArgumentError)
    with pytest.raises(ValueError, match="the disk is closed"):
        disk.read(0, 512)
    disk.close()


@pytest.mark.parametrize("options, kind, words", [
    ({"io_timeout": 0}, ValueError, "io_timeout must be above zero"),
    ({"control_timeout": float("nan")}, ValueError, "control_timeout"),
    ({"control_timeout": "5"}, TypeError, "seconds"),
    ({"key": "client.key"}, TypeError, "Key.load"),
    ({"name": "a\0b"}, ValueError, "null character"),
    ({"rdma": farblock.RdmaOptions(traffic_class=256)}, ValueError, "0 to 255"),
    ({"writable": True, "snapshot": True}, ValueError, "only one of"),
])
def test_a_bad_option_is_named(other: str, options: Any, kind: Any, words: str) -> None:
    with pytest.raises(kind, match=words):
        farblock.Disk.open(other, **options)


def test_a_snapshot_marks_growth_and_a_rival_writer(other: str, caplog: Any) -> None:
    caplog.set_level(logging.DEBUG, "farblock")
    with farblock.Disk.open([other, other], writable=True, io_timeout=None) as disk:
        disk.write(0, b"a" * 512)
        mark = disk.write_mark()
        assert farblock.written_between(mark, disk.write_mark()) is farblock.Written.NO
        with farblock.Disk.open(other, snapshot=True) as moment:
            disk.write(0, b"b" * 512)
            assert moment.read(0, 512) == b"a" * 512
        assert farblock.written_between(mark, disk.write_mark()) is farblock.Written.YES

        farblock.resize_volume(other, 2 * SIZE)
        assert eventually(lambda: disk.info().size == 2 * SIZE)
        assert disk.read(SIZE, 512) == bytes(512)

        with farblock.Disk.open(other, writable=True, force=True, name="rival"):
            with pytest.raises(farblock.FencedError, match="cannot write 512 bytes at offset 0"):
                disk.write(0, bytes(512))
        assert isinstance(disk.failure(), farblock.FencedError)
    assert eventually(lambda: any(record.name == "farblock" for record in caplog.records))


def test_a_key_opens_a_disk_and_stays_secret(lab: Lab) -> None:
    key = farblock.Key.generate(lab.path("client.key"))
    assert key == farblock.Key.load(lab.path("client.key")) != farblock.Key.from_secret(bytes(32))
    assert key == farblock.Key.from_secret(bytes.fromhex(lab.path("client.key").read_text()))
    address = lab.target("--volume", "v=ram:1MiB", *lab.key("client")).address
    with pytest.raises(PermissionError):
        farblock.Disk.open(address)
    with farblock.Disk.open(address, key=key) as disk:
        assert disk.info().in_ram
        for live in (key, disk, disk.allocate(1)):
            with pytest.raises(TypeError, match="cannot pickle"):
                pickle.dumps(live)
