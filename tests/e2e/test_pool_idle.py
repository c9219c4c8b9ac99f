"""A pool's volumes are open only while they are used, and lose nothing by being closed."""

import os
import resource
import struct
from typing import Any

import pytest
from folder_rig import FolderTarget
from harness import MIB, Lab, Process, eventually
from raw_initiator import QUERY, Connection
from vhost_guest import FLUSH, IOERR, Guest, Ring
from volume_rig import assert_gets_errors, assert_goes_on


def descriptors(target: Process) -> int:
    return len(os.listdir(f"/proc/{target.pid}/fd"))


def threads(target: Process) -> int:
    return len(os.listdir(f"/proc/{target.pid}/task"))


def states(pool: FolderTarget) -> dict[str, Any]:
    return {volume["name"]: volume for volume in pool.status()["volumes"]}


def identity_or_refusal(client: Connection, name: str) -> int | str:
    reply = client.step(QUERY, text=name.encode())[16:]
    (status,) = struct.unpack_from("<H", reply, 2)
    return reply[16:].decode() if status else int(struct.unpack_from("<Q", reply, 24)[0])


def guests_on(lab: Lab, pool: FolderTarget, *names: str) -> tuple[Process, dict[str, Ring]]:
    """Makes the volumes, and one bridge with a guest that has written for each."""
    for name in names:
        pool.do("create", name, "--size", MIB)
    disks = [word for name in names for word in ("--disk", f"{name}.sock={pool.at(name)}")]
    # Out of the sight of `status`, which would wait for it while it is paused.
    lab.path("bridge").mkdir(mode=0o700)
    bridge = lab.bridge(*disks, env={"XDG_RUNTIME_DIR": str(lab.path("bridge"))})
    guests = {name: Guest(lab.path(f"{name}.sock"), tracks=True).ring() for name in names}
    for guest in guests.values():
        assert_goes_on(guest)
    return bridge, guests


def test_closed_volumes_cost_nothing_and_their_guests_go_on_unless_they_were_changed(lab):
    pool = FolderTarget(lab, "--listen", "shm:t.sock")
    bridge, guests = guests_on(lab, pool, "same", "restored", "remade")
    pool.do("create", "plain", "--size", MIB)
    bridge.pause()
    pool.process.kill()
    pool.start()
    assert not any(volume["open"] for volume in states(pool).values())
    before = descriptors(pool.process), threads(pool.process)

    data = lab.random_file("data", MIB)
    lab.run("copy", data, pool.at("plain"))
    lab.run("resize", pool.at("plain"), 2 * MIB)
    for name in guests:
        pool.do("info", name)
    assert eventually(lambda: not pool.open_files())
    assert eventually(lambda: descriptors(pool.process) <= before[0]
                      and threads(pool.process) <= before[1])
    closed = states(pool)
    assert not any(volume["open"] for volume in closed.values())
    assert (closed["plain"]["io"]["written_bytes"], closed["plain"]["size_bytes"]) == (MIB, 2 * MIB)
    assert closed["same"]["state"] == "serving" and not closed["same"]["claim"]["connected"]

    lab.random_file("pool/restored", MIB)
    assert "may come back" in pool.refusal("delete", "remade")
    pool.do("delete", "remade", "--force")
    pool.do("create", "remade", "--size", MIB)
    bridge.resume()
    assert_goes_on(guests["same"])
    assert_gets_errors(guests["restored"])
    assert_gets_errors(guests["remade"])
    assert lab.path("pool/remade").read_bytes() == bytes(MIB)
    assert "is in use by" in pool.refusal("delete", "same", "--force")

    bridge.kill()
    assert eventually(lambda: not any(volume["sessions"] for volume in states(pool).values()))
    for name in (*guests, "plain"):
        pool.do("delete", name, "--force")
    assert [path.name[:5] for path in lab.state_folder.iterdir()] == ["pool-"]


def test_a_file_that_is_deleted_under_a_guest_can_be_saved_after_the_guest_has_left(lab):
    pool = FolderTarget(lab)
    bridge, guests = guests_on(lab, pool, "v")
    data = lab.path("pool/v").read_bytes()
    lab.path("pool/v").unlink()
    assert guests["v"].request(FLUSH) == IOERR
    bridge.kill()
    assert eventually(lambda: not states(pool)["v"]["sessions"])
    assert "v" in pool.volumes() and states(pool)["v"]["state"] == "failed"
    lab.run("copy", pool.at("v"), "saved")
    assert lab.path("saved").read_bytes() == data
    assert "only the target has its data" in pool.refusal("delete", "v")
    assert pool.do("delete", "v", "--force")["changed"]
    assert not pool.volumes() and "deleted volume v, with force" in pool.process.log()


def test_a_failed_opening_is_told_to_its_client_and_logged_once(lab):
    pool = FolderTarget(lab)
    for name in ("v", "other"):
        pool.do("create", name, "--size", MIB)

    def query(name: str) -> int | str:
        return identity_or_refusal(Connection(pool.process, 1), name)

    identity = query("v")
    pool.restart()
    (state_file,) = lab.state_folder.glob(f"*{identity:016x}")
    state = state_file.read_bytes()
    state_file.write_bytes(b"damaged")
    for _ in range(3):
        assert "volume v cannot be opened: the state file" in str(query("v"))
    assert pool.process.log().count("cannot open volume v") == 1
    failed = states(pool)["v"]
    assert failed["state"] == "failed" and "damaged" in failed["error"]
    assert isinstance(query("other"), int)
    state_file.write_bytes(state)
    assert query("v") == identity and states(pool)["v"]["state"] == "serving"


@pytest.mark.no_asan(reason="UBSan needs a free descriptor to check a virtual call")
def test_a_lack_of_descriptors_at_any_step_of_an_opening_leaves_the_volume_the_same(lab):
    pool = FolderTarget(lab)
    pool.do("create", "v", "--size", MIB)
    identity = identity_or_refusal(Connection(pool.process, 1), "v")
    pool.restart()
    client = Connection(pool.process, 1)
    assert "no volume" in str(identity_or_refusal(client, "absent"))
    _, most = resource.prlimit(pool.process.pid, resource.RLIMIT_NOFILE)
    refusals = []
    for limit in range(descriptors(pool.process) - 1, 1000):
        resource.prlimit(pool.process.pid, resource.RLIMIT_NOFILE, (limit, most))
        if isinstance(answer := identity_or_refusal(client, "v"), int):
            break
        refusals.append(answer)
    resource.prlimit(pool.process.pid, resource.RLIMIT_NOFILE, (most, most))
    assert answer == identity
    assert any("cannot be opened" in each and "ulimit -n" in each for each in refusals), refusals
    pool.restart()
    assert identity_or_refusal(Connection(pool.process, 1), "v") == identity
