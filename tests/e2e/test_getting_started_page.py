"""The commands of docs/getting-started.md, with loopback in place of the other host."""

import shlex

import pytest
from boot_disk import EXIT_PORT, BootImage
from harness import Lab, eventually, require_program
from pages import Reader, block, blocks, commands, replaced, without_space
from qemu_machine import reconnect_option

PAGE = "getting-started.md"


@pytest.mark.guest
def test_the_pages_commands_boot_a_guest_that_outlives_a_restart_of_the_bridge(lab: Lab) -> None:
    disk = BootImage(lab)
    lab.run_program(require_program("qemu-img"), "convert", "-O", "qcow2", "vm.img", "debian.qcow2")
    disk.image.unlink()

    target = Reader(lab, {"0.0.0.0": "127.0.0.1:0"}).start(block(PAGE, "2. Serve a volume"))
    reader = Reader(lab, {"tcp://storage1": target.address})
    _, listing = commands(block(PAGE, "3. Connect"))  # One folder stands for both hosts: no scp.
    assert without_space(reader.run(listing)) == without_space(block(PAGE, "3. Connect", "text"))
    reader.run(block(PAGE, "4. Put a system on the volume"))
    start_bridge, check_disk = blocks(PAGE, "5. Start the bridge")
    bridge = reader.start(start_bridge)
    assert "20 GiB" in reader.run(check_disk)

    (qemu,) = commands(block(PAGE, "6. Start the VM"))
    changes = {"kvm": "tcg", "4G": "32M", "reconnect=1": reconnect_option()}
    guest = lab.spawn_program(*shlex.split(replaced(qemu, changes)), *EXIT_PORT)

    def assert_guest_writes() -> None:
        start = disk.rounds()
        assert eventually(lambda: disk.rounds() > start + 10 or not guest.running())
        assert guest.running(), guest.log()

    assert_guest_writes()
    status = reader.run(block(PAGE, "7. Look at it"))
    assert "volume vm: serving" in status and "disk vm.sock: connected" in status

    assert bridge.stop() == 0
    reader.start(start_bridge)
    assert_guest_writes()
