"""A pool's volumes for NVMe hosts."""

import os
from dataclasses import replace

import nvme_wire as wire
from folder_rig import FolderTarget
from harness import MIB, free_port
from nvme_host import OTHER_HOST_NQN, Controller, Host, fails_with, nvme_address
from nvme_keys import Chap, Secrets
from nvme_wire import Status

DISCOVERY_CHANGED = 0x70F002
DATA = b"data" * 128


def listeners(port: int = 0) -> list[str]:
    return ["--listen", "tcp://127.0.0.1:0", "--listen", f"nvme+tcp://127.0.0.1:{port}"]


def nqn_of(pool: FolderTarget, name: str, *flags: str) -> str:
    return str(pool.volumes(*flags)[name]["nvme"]["nqn"])


def test_a_new_volume_is_announced_and_served_at_once_and_a_deleted_one_is_gone(lab):
    pool = FolderTarget(lab, *listeners())
    host = Host(nvme_address(pool.process))
    discovery = host.connect(wire.DISCOVERY_NQN)

    def announced_by(*command: str | int) -> set[str]:
        event = discovery.request_event()
        pool.do(*command)
        assert discovery.admin.wait(event).result == DISCOVERY_CHANGED
        return {entry.nqn for entry in discovery.discovery_log() if entry.subsystem_type == 2}

    (nqn,) = announced_by("create", "v", "--size", MIB)
    assert nqn == nqn_of(pool, "v") == pool.status()["volumes"][0]["nvme"]["nqn"]
    disk = host.connect(nqn)
    disk.write(0, DATA)
    (of_snapshot,) = announced_by("snapshot", "v", "s") - {nqn}
    (of_clone,) = announced_by("create", "c", "--from", "s") - {nqn, of_snapshot}
    snapshot, clone = host.connect(of_snapshot), host.connect(of_clone)
    assert snapshot.write_protected and snapshot.read(0, 512) == clone.read(0, 512) == DATA
    with fails_with(Status.WRITE_PROTECTED):
        snapshot.write(0, DATA)
    clone.write(0, bytes(512))
    assert len({each.namespace[104:120] for each in (disk, snapshot, clone)}) == 3

    assert "is in use by" in pool.refusal("delete", "v", "--force")
    for each in (disk, snapshot, clone):
        each.shut_down()
    assert announced_by("delete", "v") == {of_snapshot, of_clone}
    assert nqn not in announced_by("create", "v", "--size", MIB)
    with fails_with(Status.CONNECT_INVALID_PARAMETERS):
        host.connect(nqn)
    for name in "vsc":
        pool.do("delete", name)
    assert [path.name[:5] for path in lab.state_folder.iterdir()] == ["pool-"]


def test_the_nqn_and_the_claim_outlast_a_restart_and_a_restored_file_is_a_new_disk(lab):
    pool = FolderTarget(lab, *listeners(free_port()))
    pool.do("create", "v", "--size", MIB)
    host = Host(nvme_address(pool.process))
    disk = host.connect()
    disk.write(0, DATA)
    pool.process.kill()
    pool.start()
    assert replace(host, nqn=OTHER_HOST_NQN).connect(disk.subsystem).write_protected
    again = host.connect(disk.subsystem)
    assert again.namespace[104:120] == disk.namespace[104:120] and not again.write_protected
    again.flush()

    assert pool.process.stop() == 0
    lab.random_file("pool/v", MIB)
    pool.start()
    # As Linux reconnects: it has its I/O queue before it looks at the namespace.
    stale = Controller(host, disk.subsystem)
    stale.enable()
    stale.identity = stale.identify(1)
    stale.add_queue()
    with fails_with(Status.INVALID_NAMESPACE):
        stale.write(0, DATA)


def test_a_volume_that_another_target_has_made_is_found_by_its_nqn(lab):
    first, second = FolderTarget(lab, *listeners()), FolderTarget(lab, *listeners())
    first.do("create", "v", "--size", MIB)
    disk = Host(nvme_address(second.process)).connect(nqn_of(first, "v"))
    disk.write(0, DATA)
    disk.shut_down()
    # It is still open, and must not be served any more.
    os.unlink(lab.path("pool/v"))
    with fails_with(Status.CONNECT_INVALID_PARAMETERS):
        disk.host.connect(disk.subsystem)


def test_hosts_get_the_rights_of_their_keys_and_lose_them_with_an_edit(lab):
    admin = lab.key("admin")
    pool = FolderTarget(lab, *listeners(), *admin, *lab.key("a"), *lab.key("b"), "--insecure",
                        options=",managers=admin")
    pool.do("create", "v", "--size", MIB, "--writers", "a", "--readers", "b", *admin)
    pool.do("create", "w", "--size", MIB, "--writers", "b", "--hosts", OTHER_HOST_NQN, *admin)
    v, w = (nqn_of(pool, name, *admin) for name in "vw")
    address = nvme_address(pool.process)
    a, b, manager = (Host(address, authenticate=Chap(Secrets.of(lab, key)))
                     for key in ("a", "b", "admin"))
    listed = Host(address, OTHER_HOST_NQN)
    assert [{entry.nqn for entry in host.discover()} for host in (a, b, manager, listed)] == [
        {v}, {v, w}, set(), {w}]
    with fails_with(Status.CONNECT_INVALID_PARAMETERS):
        a.connect(w)
    listed.connect(w).write(0, DATA)
    writer, reader = a.connect(v), b.connect(v)
    assert reader.write_protected and not writer.write_protected

    settings = pool.settings("v")
    settings.write_text(settings.read_text().replace('"b"', '"admin"'))
    pool.volumes(*admin)  # It reads the folder again.
    reader.wait_until_fenced()
    writer.write(0, DATA)
