"""The pages' commands that need root and RDMA. Runs only inside the guest of test_rdma.py."""

import grp
import os
import stat

from harness import MIB
from pages import Reader, block, blocks

HOST = os.environ["GUEST_RDMA_ADDR"]


def test_the_kernels_nbd_client_mounts_a_volume_with_blocks_of_4_kib(lab):
    lab.run("keygen", "vm.key")
    source = lab.random_file("source", 123456)
    # On RDMA, which has the most to lose when nbdkit forks.
    target = lab.target("--listen", f"rdma://{HOST}:0", "--key-file", "vm.key", "--cpu", 0,
                        "--volume", "vm=file:vm.img,size=8MiB,block-size=4k")
    reader = Reader(lab, {"tcp://storage1": target.address})
    reader.run(block("nbd.md", "Get a block device"), timeout=300)
    reader.run("cp source /mnt/copy")
    reader.run(block("nbd.md", "Remove the device"))
    target.wait_for_log("detached ", 2)  # The first was the try at the start.

    lab.run_program("e2fsck", "-fn", "vm.img")
    lab.run_program("debugfs", "-R", "dump /copy copy", "vm.img")
    assert lab.path("copy").read_bytes() == source.read_bytes()


def test_one_bridge_serves_several_disks_over_roce_to_a_group(lab):
    lab.run_program("groupadd", "-f", "kvm")
    images = {name: lab.random_file(f"{name}.img", MIB // 4, seed)
              for seed, name in enumerate(("web", "db"))}
    reader = Reader(lab, {"192.0.2.10": HOST})
    daemons = [reader.start(script) for script in blocks("qemu.md", "Several machines over RoCE")]
    for name, image in images.items():
        status = lab.path(f"{name}.sock").stat()
        assert (stat.S_IMODE(status.st_mode), status.st_gid) == (0o660, grp.getgrnam("kvm").gr_gid)
        source = lab.random_file("source", 4096, seed=len(name))
        expected = source.read_bytes() + image.read_bytes()[4096:]
        lab.run("copy", source, f"vhost:{name}.sock")
        assert image.read_bytes() == expected
    assert [daemon.stop() for daemon in reversed(daemons)] == [0, 0]
