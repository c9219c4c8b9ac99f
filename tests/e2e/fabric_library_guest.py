"""Tests that need the guest of test_rdma.py: its disk and its persistent memory."""

import mmap
import os

from fabric_lab import example, lines_of_log, listen_address, serve
from harness import DISK_FOLDER, Lab

LOG = example("04_persistent_log")


def device_content(path: str) -> bytes:
    """Past the page cache, and with no effect on that of a filesystem's files."""
    with open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as device:
        with mmap.mmap(-1, device.seek(0, os.SEEK_END)) as aligned:
            assert os.preadv(device.fileno(), [aligned], 0) == len(aligned)
            return aligned[:]


def test_data_written_by_rdma_is_on_the_disk_when_its_flush_completes() -> None:
    with Lab(DISK_FOLDER) as lab:
        server = serve(lab, LOG, "server", listen_address("rdma"), "log")
        # After the first sync the page is clean, and the device's writes do not dirty it again.
        lines = [os.urandom(16).hex() for _ in range(3)]
        lab.run_program(LOG, "client", server.address, *lines)
        text = "".join(line + "\n" for line in lines).encode()
        disk = device_content("/dev/vda")
        assert text in disk
        assert len(text).to_bytes(4096, "little") + text in disk, "the tail is not on the disk"


def test_a_dax_file_is_synced_by_libpmem2() -> None:
    with Lab("/run/dax") as lab:
        strace = ["strace", "-f", "--seccomp-bpf", "-o", "trace", "-e", "trace=msync,mmap"]
        server = serve(lab, *strace, LOG, "server", "tcp://127.0.0.1:0", "log")
        lab.run_program(LOG, "client", server.address, "one", "two")
        trace = lab.path("trace").read_text()
        assert "MAP_SYNC" in trace
        assert "msync(" not in trace
        assert lines_of_log(lab.path("log")) == ["one", "two"]


def test_a_dax_file_is_synced_by_msync_where_libpmem2_cannot_be_loaded() -> None:
    with Lab("/run/dax") as lab:
        lab.path("libpmem2.so.1").write_text("not a library")
        strace = ["strace", "-f", "--seccomp-bpf", "-o", "trace", "-e", "trace=msync"]
        strace += ["-E", f"LD_LIBRARY_PATH={lab.folder}"]
        server = serve(lab, *strace, LOG, "server", listen_address("rdma"), "log")
        lab.run_program(LOG, "client", server.address, "one")
        assert lab.path("trace").read_text().count("MS_SYNC) = 0") == 2
        assert lines_of_log(lab.path("log")) == ["one"]
