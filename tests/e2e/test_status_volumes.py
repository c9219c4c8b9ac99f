"""What status and the metrics say of one volume, of its space, and of a key's rotation."""

import os
import re

from harness import MIB, PATIENCE, eventually
from test_metrics import scrape
from vhost_guest import OK, Guest


def status(lab, *arguments, **options):
    return lab.run("status", *arguments, "--timeout", PATIENCE, **options)


def test_status_is_narrowed_to_a_volume_and_the_disks_on_it(lab):
    target = lab.target("--volume", "a=ram:1MiB", "--volume", "ab=ram:1MiB")
    lab.target("--listen", "shm:other.sock", "--volume", "c=ram:1MiB")
    lab.bridge("--disk", f"one.sock={target.address}/a", "--disk", f"two.sock={target.address}/ab")

    def headings(name):
        return re.findall(r"^(?:  (?:volume|disk) (\S+):|(target|bridge) )",
                          status(lab, name).stdout, re.M)

    assert headings("a") == [("", "target"), ("a", ""), ("", "bridge"), ("one.sock", "")]
    assert headings("two.sock") == [("", "bridge"), ("two.sock", "")]
    ours, bridge = lab.json("status", f"{target.address}/ab")["daemons"]
    assert [volume["name"] for volume in ours["volumes"]] == ["ab"]
    assert [disk["socket"] for disk in bridge["disks"]] == ["two.sock"]
    refused = status(lab, "b\nc", status=1)
    assert "has a volume or disk 'b" in refused.stderr and refused.stderr.count("\n") == 1


def test_used_space_follows_the_writes(lab):
    target = lab.target("--volume", "v=file:v.img,size=64MiB", "--metrics", 0)
    assert scrape(target)['used_bytes{volume="v"}'] < MIB
    lab.run("copy", lab.random_file("data", 4 * MIB), f"{target.address}/v")

    (volume,) = lab.json("status")["daemons"][0]["volumes"]
    assert 4 * MIB <= volume["used_bytes"] == lab.path("v.img").stat().st_blocks * 512
    filesystem = os.statvfs(lab.folder)
    assert 0 < volume["free_bytes"] < filesystem.f_blocks * filesystem.f_frsize
    assert scrape(target)['used_bytes{volume="v"}'] == volume["used_bytes"]
    assert re.search(r"space     4[.\d]* MiB used, .* free\n", status(lab).stdout)


def test_status_shows_who_uses_the_old_key_in_whatever_order_the_keys_are_given(lab):
    old, new, other = lab.key("old"), lab.key("new"), lab.key("other")
    os.utime(lab.path("old.key"), (1, 1))
    target = lab.target("--key-file", "host=new.key", "--key-file", "host=old.key", *other,
                        "--volume", "v=ram:1MiB,shared", "--metrics", 0)
    guests = {}
    for name, key in {"late": old, "early": new, "apart": other}.items():
        lab.bridge("--disk", f"{name}.sock={target.address}/v", *key)
        guests[name] = Guest(lab.path(f"{name}.sock"))
        assert guests[name].ring().write(0, bytes(512)) == OK

    (daemon,) = [each for each in lab.json("status")["daemons"] if each["kind"] == "target"]
    keys = [(key["name"], os.path.basename(key["file"]), key["old"],
             [(user["initiator"].split("-")[-1], user["volume"]) for user in key["users"]])
            for key in daemon["rotating_keys"]]
    assert keys == [("host", "old.key", True, [("late.sock", "v")]),
                    ("host", "new.key", False, [("early.sock", "v")])]
    sessions = daemon["volumes"][0]["sessions"]
    assert [session["uses_old_key"] for session in sessions] == [True, False, False]
    assert re.search(r"key host, old \(.*old.key\): 1 session\n +used by +\S*late.sock, on v, from",
                     status(lab).stdout)
    assert scrape(target)['old_key_sessions{key="host"}'] == 1

    guests["late"].close()
    assert eventually(lambda: scrape(target)['old_key_sessions{key="host"}'] == 0)
