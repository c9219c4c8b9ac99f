"""How NVMe hosts find a volume and get in, and what a reload or a stop does to them."""

from __future__ import annotations

import os
import uuid
from dataclasses import replace

import nvme_wire as wire
import pytest
from harness import MIB, Lab, eventually
from nvme_host import (HOST_NQN, OTHER_HOST_NQN, Controller, Host, fails_with, nvme_address,
                       nvme_target)
from nvme_keys import Chap, Secrets
from nvme_wire import Command, Completion, Status
from test_config_reload import Configured, volume
from test_private_by_default import OTHER, REFUSAL, Users
from volume_rig import volume_status

A, B = "nqn.2026-01.org.example:a", "nqn.2026-01.org.example:b"
LISTEN = 'listen = ["nvme+tcp://127.0.0.1:0", "shm:t.sock"]\n'
DATA = b"d" * 512
# The results of "invalid parameters": a field's offset, and bit 16 if it is in the data.
QUEUE_ID, QUEUE_SIZE, CONTROLLER_ID, SUBSYSTEM, HOST = 42, 44, 0x10010, 0x10100, 0x10200
NAMESPACE_CHANGED, DISCOVERY_CHANGED = 0x040002, 0x70F002


def ram(name: str, *lines: str) -> str:
    return volume(name, 'ram = "1M"', *lines)


def keys(lab: Lab, *names: str) -> str:
    return f"key-file = {[lab.key(name)[1] for name in names]}\n"


def try_connect(host: Host, subsystem: str, *arguments: int, **options: int) -> Completion:
    queue = host.open(subsystem)
    return queue.execute(queue.connect_command(*arguments, **options))


def blamed(done: Completion, for_good: bool = True) -> int:
    assert (done.status, done.do_not_retry) == (Status.CONNECT_INVALID_PARAMETERS, for_good)
    return done.result


def test_a_session_shows_its_host_and_transport_until_the_shutdown(lab: Lab) -> None:
    target = nvme_target(lab, "--volume", "v=ram:1MiB")
    disk = Host(nvme_address(target)).connect(io_queues=3)
    status = volume_status(lab, "v")
    (session,) = status["sessions"]
    assert (session["transport"], session["initiator"], session["queues"]) == (
        "nvme+tcp", HOST_NQN, 3)
    assert status["claim"]["initiator"] == HOST_NQN
    disk.shut_down()
    status = volume_status(lab, "v")
    assert (status["sessions"], status["claim"]) == ([], None)
    assert "warning" not in target.log()


def test_machines_with_the_nqn_of_zeros_are_told_apart_by_their_host_ids(lab: Lab) -> None:
    target = nvme_target(lab, "--volume", "v=ram:1MiB")
    prefix, first_id = "nqn.2014-08.org.nvmexpress:uuid:", uuid.UUID(int=1)
    first = Host(nvme_address(target), f"{prefix}{uuid.UUID(int=0)}", first_id)
    disk = first.connect()
    other = replace(first, id=uuid.UUID(int=2), source="127.0.0.2").connect()
    assert other.write_protected
    disk.write(0, DATA)
    assert not replace(first, source="127.0.0.3").connect().write_protected
    target.wait_for_log(f"goes by its host id, as {prefix}{first_id}")


def test_a_refused_connect_blames_its_field_and_is_logged_and_counted(lab: Lab) -> None:
    target = nvme_target(lab, "--volume", f"a=ram:1MiB,nqn={A}",
                         "--volume", f"b=ram:1MiB,nqn={B},hosts={OTHER_HOST_NQN}")
    host = Host(nvme_address(target))
    assert blamed(try_connect(host, A, entries=129)) == QUEUE_SIZE
    assert blamed(try_connect(host, A, controller_id=1)) == CONTROLLER_ID
    assert blamed(try_connect(replace(host, nqn="a\nb"), A)) == HOST
    assert blamed(try_connect(host, A + "\x85")) == blamed(try_connect(host, B)) == SUBSYSTEM
    for words in ("a queue has 2 to 128 entries", "only dynamic ones", "host NQN is not valid",
                  f"no volume has the NQN {A}\\xc2\\x85", "replaced or touched",
                  "correct its /etc/nvme/hostnqn", "add its NQN to hosts="):
        target.wait_for_log(words)
    (daemon,) = lab.json("status")["daemons"]
    assert daemon["refusals"] == {"protocol": 3, "not_found": 1, "access_denied": 1}


def test_a_queue_takes_one_connect_and_nothing_before_it(lab: Lab) -> None:
    host = Host(nvme_address(nvme_target(lab, "--volume", f"a=ram:1MiB,nqn={A}")))
    get_status = Command(wire.FABRICS, wire.PROPERTY_GET, 0, wire.CSTS)
    queue = host.open(B)
    assert queue.execute(get_status).status == Status.SEQUENCE_ERROR
    assert blamed(queue.execute(queue.connect_command())) == SUBSYSTEM
    assert queue.execute(get_status).status == Status.SEQUENCE_ERROR

    disk = host.connect()
    for queue in (disk.admin, disk.io):
        assert queue.execute(queue.connect_command()).status == Status.SEQUENCE_ERROR
    assert disk.io.execute(get_status).status == Status.INVALID_OPCODE
    disk.write(0, DATA)


def test_an_io_queue_must_fit_its_controller(lab: Lab) -> None:
    target = nvme_target(lab, "--volume", f"a=ram:1MiB,nqn={A}", "--volume", f"b=ram:1MiB,nqn={B}")
    host = Host(nvme_address(target), id=uuid.UUID(int=1))
    disk = Controller(host, A)
    assert try_connect(host, A, 1, disk.id).status == Status.SEQUENCE_ERROR
    disk.enable()
    disk.identify_all()
    disk.set_feature(0x07, 0x10001)
    disk.add_queue()
    assert try_connect(host, A, 1, disk.id).status == Status.SEQUENCE_ERROR
    assert blamed(try_connect(host, A, 3, disk.id)) == QUEUE_ID
    discovery = host.connect(wire.DISCOVERY_NQN)
    assert blamed(try_connect(host, wire.DISCOVERY_NQN, 1, discovery.id)) == QUEUE_ID
    # The controller may just have ended, and Linux must then connect again.
    for done in (try_connect(host, A, 2, 0), try_connect(host, B, 2, disk.id),
                 try_connect(replace(host, nqn=OTHER_HOST_NQN), A, 2, disk.id),
                 try_connect(replace(host, id=uuid.UUID(int=2)), A, 2, disk.id)):
        assert blamed(done, for_good=False) == CONTROLLER_ID
    disk.add_queue().run(disk.write_command(0, DATA))
    disk.io.close()
    assert eventually(lambda: try_connect(host, A, 1, disk.id).status == Status.OK)


def test_another_user_gets_in_only_while_the_target_is_insecure(lab: Lab) -> None:
    Users(lab)
    target = Configured(lab, "target", LISTEN + ram("a", f'nqn = "{A}"'))
    host = Host(nvme_address(target.process))

    def as_other_user() -> Controller:
        os.seteuid(OTHER)
        try:
            return replace(host, nqn=OTHER_HOST_NQN).connect(A)
        finally:
            os.seteuid(0)

    own = host.connect()
    with fails_with(Status.CONNECT_INVALID_HOST):
        as_other_user()
    target.process.wait_for_log(f"{REFUSAL}, and this is user {OTHER}")
    target.reload(LISTEN + "insecure = true\n" + ram("a", f'nqn = "{A}"'))
    other = as_other_user()
    target.reload(LISTEN + ram("a", f'nqn = "{A}"'))
    other.wait_until_closed()
    own.write(0, DATA)


def test_a_host_is_told_to_retry_until_its_volume_has_opened(lab: Lab) -> None:
    first = nvme_target(lab, "--volume", "v=file:v.img,size=1MiB")
    (entry,) = Host(nvme_address(first)).discover()
    host = Host(nvme_address(
        nvme_target(lab, "--volume", "v=file:v.img", "--volume", f"a=ram:1MiB,nqn={A}")))
    done = try_connect(host, entry.nqn)
    assert (done.status, done.do_not_retry) == (Status.CONNECT_BUSY, False)
    discovery = host.connect(wire.DISCOVERY_NQN)
    event = discovery.request_event()
    assert first.stop() == 0
    assert discovery.admin.wait(event).result == DISCOVERY_CHANGED
    host.connect(entry.nqn).write(0, DATA)


def test_discovery_shows_each_port_at_the_address_that_the_host_has_reached(lab: Lab) -> None:
    target = nvme_target(lab, "--listen", "nvme+tcp://0.0.0.0:0", *lab.key("k"),
                         "--volume", f"a=ram:1MiB,nqn={A}")
    reached = "nvme+tcp://127.0.0.7:" + nvme_address(target, 1).rpartition(":")[2]
    host = Host(reached, authenticate=Chap(Secrets.of(lab, "k")))
    assert [(each.nqn, each.address) for each in host.discover()] == [
        (A, reached), (A, nvme_address(target))]


def test_discovery_tells_a_host_only_of_changes_to_what_it_may_use(lab: Lab) -> None:
    def settings(*volumes: str) -> str:
        return LISTEN + keys(lab, "k", "other") + "".join(volumes)

    a = ram("a", f'nqn = "{A}"', 'writers = ["k"]')
    b = ram("b", f'nqn = "{B}"', 'writers = ["other"]')
    target = Configured(lab, "target", settings(a))
    host = Host(nvme_address(target.process), authenticate=Chap(Secrets.of(lab, "k")))
    discovery = host.connect(wire.DISCOVERY_NQN)
    event = discovery.request_event()
    target.reload(settings(a, b))
    discovery.keep_alive()
    assert not discovery.admin.has_completed(event)
    b += 'readers = ["k"]\n'
    for volumes, names in (((a, b), [A, B]), ((b,), [B])):
        target.reload(settings(*volumes))
        assert discovery.admin.wait(event).result == DISCOVERY_CHANGED
        assert [each.nqn for each in discovery.discovery_log()] == [wire.DISCOVERY_NQN, *names]
        event = discovery.request_event()


def test_growth_reaches_the_writer_and_a_write_protected_host(lab: Lab) -> None:
    target = nvme_target(lab, "--volume", "v=ram:1MiB")
    disks = [Host(nvme_address(target), nqn).connect() for nqn in (HOST_NQN, OTHER_HOST_NQN)]
    events = [disk.request_event() for disk in disks]
    lab.run("resize", target.address, "2MiB")
    disks[0].write(MIB, DATA)
    for disk, event in zip(disks, events):
        assert disk.admin.wait(event).result == NAMESPACE_CHANGED
        disk.identify_all()
        assert (disk.size_bytes, disk.read(MIB, 512)) == (2 * MIB, DATA)


@pytest.mark.parametrize("changed, cause", [
    ("", "the volume was removed"),
    (ram("b", f'nqn = "{B}-renamed"'), "the volume no longer has that NQN"),
    (ram("b", f'nqn = "{B}"', f'hosts = ["{OTHER_HOST_NQN}"]'), "the volume no longer lists it"),
], ids=["removed", "nqn", "hosts"])
def test_a_reload_of_one_volume_ends_only_its_controllers(
    lab: Lab, changed: str, cause: str
) -> None:
    target = Configured(lab, "target", LISTEN + ram("a", f'nqn = "{A}"') + ram("b", f'nqn = "{B}"'))
    host = Host(nvme_address(target.process))
    spared, ended = host.connect(A), host.connect(B)
    target.file.write_text(LISTEN + ram("a", f'nqn = "{A}"', f'hosts = ["{HOST_NQN}"]') + changed)
    lab.run("reload", "--force", target.process.pid)
    ended.wait_until_closed()
    target.process.wait_for_log(f"ended the session of {HOST_NQN} on volume b: {cause}")
    assert blamed(try_connect(host, B)) == SUBSYSTEM
    spared.write(0, DATA)


def test_a_reload_of_keys_and_rights_ends_only_the_controllers_that_lose_by_it(lab: Lab) -> None:
    def settings(writers: list[str], readers: list[str], hosts: list[str]) -> str:
        return LISTEN + "insecure = true\n" + keys(lab, *writers, *readers) + ram(
            "a", f'nqn = "{A}"', "shared = true", f"writers = {writers}", f"readers = {readers}",
            f"hosts = {hosts}")

    def connect(name: str) -> Controller:
        return Host(address, authenticate=Chap(Secrets.of(lab, name))).connect(A)

    target = Configured(lab, "target", LISTEN + ram(
        "a", f'nqn = "{A}"', "shared = true", f"hosts = {[HOST_NQN, OTHER_HOST_NQN]}"))
    address = nvme_address(target.process)
    unlisted, listed = (Host(address, nqn).connect(A) for nqn in (HOST_NQN, OTHER_HOST_NQN))
    discovery = Host(address).connect(wire.DISCOVERY_NQN)
    target.reload(settings(["kept", "demoted", "dropped"], ["reader"], [OTHER_HOST_NQN]))
    unlisted.wait_until_closed()
    discovery.wait_until_closed()

    assert [entry.nqn for entry in listed.host.discover()] == [A]
    kept, demoted, dropped, reader = map(connect, ("kept", "demoted", "dropped", "reader"))
    target.reload(settings(["kept"], ["reader", "demoted"], [OTHER_HOST_NQN]))
    demoted.wait_until_fenced()
    dropped.wait_until_closed()
    listed.write(0, DATA)
    target.reload(settings(["kept"], ["reader", "demoted"], [f"{HOST_NQN}-absent"]))
    listed.wait_until_closed()
    kept.write(512, DATA)
    assert reader.read(0, 1024) == 2 * DATA
    assert connect("demoted").write_protected


def test_a_host_that_sends_no_keep_alive_loses_its_session(lab: Lab) -> None:
    target = nvme_target(lab, "--volume", f"a=ram:1MiB,nqn={A}")
    Controller(Host(nvme_address(target)), A, keep_alive_ms=100).wait_until_closed()
    target.wait_for_log("it has sent no keep-alive for 0.2 s")


def test_a_stop_ends_every_kind_of_connection(lab: Lab) -> None:
    target = nvme_target(lab, "--volume", f"a=file:a.img,size=1MiB,nqn={A}")
    host = Host(nvme_address(target))
    controllers = [host.connect(io_queues=2), host.connect(wire.DISCOVERY_NQN),
                   Controller(replace(host, nqn=OTHER_HOST_NQN), A)]
    silent = host.open()
    controllers[0].write(0, DATA)
    assert target.stop() == 0
    for controller in controllers:
        controller.wait_until_closed()
    silent.wait_until_closed()
    assert lab.path("a.img").read_bytes().startswith(DATA)
