"""The admin commands of a running target. tests/nvme has the details of each."""

import uuid

import nvme_wire as wire
from harness import MIB, eventually
from nvme_host import Host, fails_with, nvme_address, nvme_target
from nvme_wire import Command, Status, number, text

NAMESPACE_CHANGED, DISCOVERY_CHANGED = 0x040002, 0x70F002
NUMBER_OF_QUEUES, KEEP_ALIVE_TIMER = 0x07, 0x0F


def test_a_file_keeps_its_identifiers_after_a_restart_and_another_has_others(lab):
    def identifiers():
        target = nvme_target(lab, "--volume", "a=file:a.img,size=1MiB,block-size=4096",
                             "--volume", "b=file:b.img,size=2MiB")
        host, found = Host(nvme_address(target)), {}
        for entry in host.discover():
            disk = host.connect(entry.nqn)
            namespace_uuid = uuid.UUID(bytes=disk.identify(3, 1)[24:40])
            assert entry.nqn == text(disk.identity, 768, 256)
            assert entry.nqn == f"nqn.2014-08.org.nvmexpress:uuid:{namespace_uuid}"
            assert number(disk.identity, 78, 2) == disk.id
            found[disk.size_bytes, disk.block_bytes] = (entry.nqn, text(disk.identity, 4, 20))
            disk.shut_down()
        assert target.stop() == 0
        return found

    first = identifiers()
    assert not set(first[MIB, 4096]) & set(first[2 * MIB, 512])
    assert identifiers() == first


def test_growth_reaches_a_waiting_host_each_time(lab):
    target = nvme_target(lab, "--volume", "v=ram:1MiB")
    disk = Host(nvme_address(target)).connect()
    for size_bytes in (2 * MIB, 3 * MIB):
        request = disk.request_event()
        lab.run("resize", target.address, size_bytes)
        assert disk.admin.wait(request).result == NAMESPACE_CHANGED
        assert number(disk.log_page(wire.CHANGED_NAMESPACES_LOG, 4096), 0, 8) == 1
        disk.identify_all()
        assert disk.size_bytes == size_bytes


def test_discovery_tells_of_volumes_that_come_and_go(lab):
    def configure(count):
        volumes = (f'[[volume]]\nname = "v{i}"\nram = "1M"\n' for i in range(count))
        lab.path("target.toml").write_text('listen = "nvme+tcp://127.0.0.1:0"\n' + "".join(volumes))

    configure(1)
    target = lab.target("--config", "target.toml")
    discovery = Host(nvme_address(target)).connect(wire.DISCOVERY_NQN, keep_alive_ms=300_000)
    for count in (2, 1):
        generation = number(discovery.log_page(wire.DISCOVERY_LOG, 1024), 0, 8)
        request = discovery.request_event()
        configure(count)
        lab.run("reload", target.pid)
        assert discovery.admin.wait(request).result == DISCOVERY_CHANGED
        assert number(discovery.log_page(wire.DISCOVERY_LOG, 1024), 0, 8) > generation
        entries = [entry for entry in discovery.discovery_log() if entry.subsystem_type == 2]
        assert [entry.address for entry in entries] == count * [nvme_address(target)]


def test_the_health_log_counts_reads_and_writes(lab):
    disk = Host(nvme_address(nvme_target(lab, "--volume", "v=ram:1MiB"))).connect()
    disk.write(0, bytes(MIB))
    for _ in range(2):
        disk.read(0, 4096)

    def counters():
        page = disk.log_page(0x02, 512, nsid=wire.ALL_NAMESPACES)
        return [number(page, offset, 16) for offset in (32, 48, 64, 80)]

    assert eventually(lambda: counters() == [1, 3, 2, 1]), counters()


def test_a_reset_ends_the_io_queues_and_the_controller_can_be_enabled_again(lab):
    disk = Host(nvme_address(nvme_target(lab, "--volume", "v=ram:1MiB"))).connect()
    disk.write(0, 512 * b"a")
    with fails_with(Status.SEQUENCE_ERROR):
        disk.set_feature(NUMBER_OF_QUEUES, 0x10001)
    disk.set_property(wire.CC, 0)
    disk.queues.pop().wait_until_closed()
    assert eventually(lambda: disk.get_property(wire.CSTS) == 0)
    with fails_with(Status.SEQUENCE_ERROR):
        disk.identify(1)

    disk.enable()
    assert disk.set_feature(NUMBER_OF_QUEUES, 0x10001) == 0x10001
    disk.add_queue()
    disk.write(512, 512 * b"b")
    assert disk.read(0, 1024) == 512 * b"a" + 512 * b"b"


def test_a_keep_alive_timeout_that_is_set_later_ends_a_silent_controller(lab):
    disk = Host(nvme_address(nvme_target(lab, "--volume", "v=ram:1MiB"))).connect(
        keep_alive_ms=3_600_000)
    disk.admin.submit(Command(wire.SET_FEATURES, 0, KEEP_ALIVE_TIMER, 1))
    disk.admin.wait_until_closed()
    disk.io.wait_until_closed()


def test_wrong_admin_commands_fail_and_the_controller_goes_on(lab):
    disk = Host(nvme_address(nvme_target(lab, "--volume", "v=ram:1MiB"))).connect()
    for command, status in [
        (Command(0x80, 1), Status.INVALID_OPCODE),  # Format NVM.
        (Command(0x0D, data=bytes(4096)), Status.INVALID_OPCODE),  # Namespace Management.
        (Command(wire.IDENTIFY, 0, 1, receive_bytes=512), Status.SGL_LENGTH_INVALID),
        (Command(wire.IDENTIFY, 2, 0, receive_bytes=4096), Status.INVALID_NAMESPACE),
        (wire.log_command(wire.DISCOVERY_LOG, 1024), Status.INVALID_LOG_PAGE),
        (wire.log_command(wire.ANA_LOG, 2**32 - 4), Status.INVALID_FIELD),
        (wire.log_command(wire.ANA_LOG, 4, 2**64 - 4), Status.INVALID_FIELD),
    ]:
        done = disk.admin.execute(command)
        assert (done.status, done.do_not_retry) == (status, True), command.opcode
    disk.keep_alive()
    disk.write(0, bytes(512))
