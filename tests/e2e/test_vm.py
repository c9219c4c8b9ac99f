"""QEMU on a bridge's disk: firmware, the numbers of queues, and docs/qemu.md."""

import pytest
from boot_disk import EXIT_PORT, BootDisk
from harness import MIB, eventually, require_program
from linux_guest import Linux, make_boot_files
from pages import block
from qemu_machine import Machine

pytestmark = pytest.mark.guest


@pytest.mark.parametrize("cpus, options", [(1, ""), (4, ""), (16, ""), (4, ",queue-size=1024")])
def test_firmware_boots_from_the_disk_and_again_after_a_reset(lab, cpus, options):
    disk = BootDisk(lab)
    machine = Machine(lab, "vm", "-smp", cpus, *EXIT_PORT,
                      changes={"chardev=disk": f"chardev=disk{options}"})
    disk.assert_is_used_by(machine)
    machine.ask("stop")
    before = disk.rounds()
    machine.ask("system_reset")
    machine.ask("cont")
    assert eventually(lambda: disk.rounds() != before)  # It counts from 1 again.
    disk.assert_is_used_by(machine)


@pytest.mark.parametrize("cpus", [1, 16])  # test_vm_linux.py has 4.
def test_linux_uses_a_queue_for_each_processor(lab, cpus):
    image = lab.random_file("vm.img", MIB)
    source = image.read_bytes()[:cpus * 4096]
    target = lab.target("--listen", "shm:t.sock", "--volume", "vm=file:vm.img")
    lab.bridge("--storage-server", target.address, "--vhost", "vm.sock")
    make_boot_files(lab)
    guest = Linux(lab, "vm", cpus)
    guest.wait_for_boot()
    assert len(guest.run("ls /sys/block/vda/mq").split()) == cpus
    guest.run(f"for n in $(seq 0 {cpus - 1}); do taskset -c $n dd if=/dev/vda of=/dev/vda bs=4k "
              "count=1 skip=$n seek=$((128 + n)) iflag=direct oflag=direct; done")
    assert image.read_bytes()[128 * 4096:].startswith(source)


@pytest.mark.parametrize("memory", [
    {"memfd": "ram", "share=on": "share=off"},
    {"memory-backend-memfd": "memory-backend-file,mem-path=.", "share=on": "share=off"},
    {",memory-backend=ram": ""},
], ids=["anonymous", "private_file", "default"])
def test_memory_that_is_not_shared_gets_an_error_that_names_the_remedy(lab, memory):
    disk = BootDisk(lab)
    Machine(lab, "vm", changes=memory)
    disk.bridge.wait_for_log("share=on")


def test_the_pages_domain_fits_libvirts_schema(lab):
    require_program("xmllint")
    lab.path("vm.xml").write_text(block("qemu.md", "libvirt", "xml"))
    lab.run_program(require_program("virt-xml-validate"), "vm.xml", "domain")
