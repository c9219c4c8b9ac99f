"""Storage that really hangs: a frozen filesystem, under a target and under a local disk."""

from harness import PATIENCE, eventually, require_program
from test_limits import begin_write, local_status
from test_local_disks import guest_on
from vhost_guest import OK
from volume_rig import Host, Mounts, assert_goes_on, start_guest


def test_a_frozen_filesystem_shows_as_a_stall_until_it_thaws(lab):
    fsfreeze = require_program("fsfreeze")
    mounts = Mounts(lab)
    mounts.make("ext4")
    host = Host(lab, mounts, v="file:mnt/v.img,size=1M", other="ram:1M",
                unused="file:mnt/unused.img,size=1M")
    bridge = lab.bridge("--disk", "l.sock=file:mnt/l.img,size=1M", prefix=mounts.prefix)
    guests = [start_guest(lab), guest_on(lab, "l.sock")]
    for guest in guests:
        assert_goes_on(guest)
    daemons = {"v.img": host.target, "l.img": bridge}

    mounts.shell(f"{fsfreeze} --freeze mnt")
    try:
        results = [(guest, begin_write(guest, 4096)) for guest in guests for _ in range(20)]
        backup = lab.spawn("copy", "shm:t.sock/unused", "out.img", "--control-timeout", PATIENCE)
        host.target.wait_for_log("volume unused is stalled: a reader's snapshot has waited")
        assert "mnt/unused.img" in host.status("unused")["error"]
        for daemon in daemons.values():
            daemon.wait_for_log("is stalled: a write of 4096 bytes at offset 0 has waited")
        for image, shown in zip(daemons, (host.status(), local_status(lab, "l.sock"))):
            assert shown["state"] == "stalled" and f"mnt/{image}" in shown["error"]
            assert shown["in_flight"] >= 1 and shown["oldest_request_seconds"] >= 5
        assert host.status("other")["state"] == "serving"
    finally:
        mounts.shell(f"{fsfreeze} --unfreeze mnt")

    assert eventually(lambda: all(guest.ram.read(result)[0] == OK for guest, result in results))
    assert backup.wait() == 0
    for daemon, stalls in ((host.target, 2), (bridge, 1)):
        daemon.wait_for_log("has recovered after", stalls)
        assert daemon.log().count("is stalled") == stalls
    assert (host.status()["state"], host.status()["in_flight"]) == ("serving", 0)
