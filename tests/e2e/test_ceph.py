"""RBD volumes on a real cluster: opening, requests, snapshots, growth, and a cluster that hangs."""

import os
import socket
from pathlib import Path

import pytest
from ceph_rig import Image, cluster_fixture, require_plugin  # noqa: F401
from harness import BUILD, MIB, eventually, skip_required
from test_local_disks import BLOCK, guest_on, reconnect
from test_one_writer import MINE, Machine, boot
from vhost_guest import IOERR, OK
from volume_rig import assert_goes_on

pytestmark = pytest.mark.slow


def content_of(lab, address):
    return lab.run("copy", address, "-", text=False).stdout


def size_of(lab, address):
    return lab.json("info", address)["size_bytes"]


def test_every_request_gives_what_it_does_on_the_other_kinds_of_volume(ceph, lab):
    if not (BUILD / "volume_test").exists():
        skip_required("volume_test is not built")
    env = ceph.env | {"FARBLOCK_TEST_POOL": "rbd"}
    done = lab.run_program(BUILD / "volume_test", "--gtest_filter=*/rbd", env=env, status=None)
    assert done.returncode == 0, done.stdout
    assert "OK ] On/AnyVolume.zeroes_a_range_and_leaves_its_neighbours/rbd" in done.stdout


def test_ceph_s_libraries_are_loaded_only_for_an_rbd_volume(ceph, lab):
    def maps(target):
        return Path(f"/proc/{target.pid}/maps").read_text()

    assert "librados" not in maps(lab.target("--volume", "v=ram:1MiB"))
    image = ceph.image()
    assert "librados" in maps(image.target(lab))
    lab.env["FARBLOCK_PLUGIN_DIR"] = str(lab.folder)
    assert "install librbd-dev" in image.refusal(lab)


def test_a_user_with_profile_rbd_writes_in_a_namespace_and_a_snapshot_stays(ceph, lab):
    ceph.run("rbd", "namespace", "create", "rbd/team")
    image = ceph.image(folder="rbd/team")
    rights = ("mon", "profile rbd", "osd", "profile rbd pool=rbd namespace=team")
    ceph.run("ceph", "auth", "get-or-create", "client.team", *rights, "-o", lab.path("clé, 1"))
    lab.path("my $ceph.conf").write_text(ceph.conf.read_text())
    options = ",conf=my $ceph.conf,user=team,keyring=clé,, 1"
    env = {"CEPH_CONF": str(lab.path("none"))}
    target = lab.target("--volume", f"v=rbd:{image.name}{options}", env=env)
    old, new = lab.random_file("old", 8 * MIB), lab.random_file("new", 8 * MIB, seed=2)
    lab.run("copy", old, target.address)
    image.rbd("snap create", "--snap", "then")
    lab.run("copy", new, target.address)
    assert image.export() == new.read_bytes()
    assert not image.lock_owners()

    snapshot = Image(ceph, f"{image.name}@then").target(lab, options=options)
    assert lab.json("info", snapshot.address)["read_only"]
    assert content_of(lab, snapshot.address) == old.read_bytes()
    assert "read-only" in lab.run("copy", new, snapshot.address, status=1).stderr
    assert "read-only" in lab.run("resize", snapshot.address, "16M", status=1).stderr
    assert "may not use it" in ceph.image().refusal(lab, options)


def test_what_cannot_be_opened_is_named_with_the_remedy(ceph, lab):
    image = ceph.image()
    ceph.run("ceph-authtool", "-C", lab.path("wrong"), "--gen-key", "--name", "client.admin")
    lab.path("damaged.conf").write_text("[global\n")
    for name, options, words in [
        ("nowhere/i", "", "there is no pool nowhere"),
        ("rbd/nothing", "", "there is no such image"),
        (f"{image.name}@never", "", "no such image or snapshot"),
        (image.name, ",conf=absent.conf", "cannot read absent.conf"),
        (image.name, ",conf=damaged.conf", "cannot read Ceph's configuration file"),
        (image.name, ",keyring=wrong", "Ceph refuses client.admin"),
        (image.name, ",user=nobody", "client.nobody"),
        (ceph.image(size="0").name, "", "less than one block"),
    ]:
        refusal = Image(ceph, name).refusal(lab, options)
        assert words in refusal and f"rbd:{name}" in refusal
    image.rbd("config image set", "rbd_cache", "true")
    assert "its image sets rbd_cache to true" in image.refusal(lab)


def test_an_image_that_cannot_fence_is_served_only_without_a_claim(ceph, lab):
    journaled = ceph.image("--image-feature", "exclusive-lock,journaling")
    assert "rbd feature disable IMAGE journaling" in journaled.refusal(lab)
    image = ceph.image("--image-feature", "layering")
    assert "rbd feature enable IMAGE exclusive-lock" in image.refusal(lab)
    source = lab.random_file("source", 8 * MIB)
    lab.run("copy", source, image.target(lab, options=",shared").address)
    assert content_of(lab, image.target(lab, options=",read-only").address) == source.read_bytes()


def test_growth_from_any_side_reaches_every_target(ceph, lab):
    image = ceph.image()
    first, second = image.target(lab), image.target(lab)

    def all_have(size):
        return eventually(lambda: all(size_of(lab, t.address) == size for t in (first, second)))

    lab.run("resize", second.address, "12M")
    assert all_have(12 * MIB) and not image.lock_owners()
    writer = lab.spawn("bench", first.address, "--pattern=write", "--overwrite", "--seconds=600")
    first.wait_for_log("for writing")
    owners = image.lock_owners()
    for size, address in ((13, first.address), (14, second.address)):
        lab.run("resize", address, size * MIB)
        assert all_have(size * MIB)
    image.rbd("resize", "--size", "16M")
    assert all_have(16 * MIB)
    assert writer.running() and image.lock_owners() == owners
    writer.stop()
    source = lab.random_file("source", 16 * MIB)
    lab.run("copy", source, second.address)
    assert image.export() == source.read_bytes()

    assert "cannot shrink" in lab.run("resize", first.address, "8M", status=1).stderr
    image.rbd("resize", "--size", "8M", "--allow-shrink")
    first.wait_for_log("was shrunk")
    lab.run("copy", source, first.address, status=1)


def test_a_hung_cluster_holds_up_no_other_volume_and_no_shutdown(ceph, lab):
    image = ceph.image()
    # With so small a throttle, librbd's asynchronous calls block at once.
    target = image.target(
        *(lab, "--volume", "ram=ram:1MiB", "--cpu", min(os.sched_getaffinity(0))),
        ceph_args="--objecter_inflight_ops=4",
    )
    idle = ceph.image().target(lab)
    load = ("--pattern=randrw", "--overwrite", "--depth=128", "--seconds=600")
    lab.spawn("bench", f"{target.address}/v", *load)
    assert eventually(lambda: any(image.export()))
    with ceph.paused():
        ram = ("--pattern=randrw", "--verify", "--seconds=1")
        assert lab.json("bench", f"{target.address}/ram", *ram)["errors"] == 0
        assert idle.stop() == 0
        assert target.stop() == 1
        assert "kept requests from finishing" in target.log()


def test_a_ram_volume_works_while_the_open_of_an_rbd_volume_times_out(lab):
    require_plugin()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monitor = f"v2:127.0.0.1:{silent.getsockname()[1]}"
        lab.path("ceph.conf").write_text(
            f"[global]\nmon host = {monitor}\nauth client required = none\nkeyring = /dev/null\n"
        )
        volumes = ("v=rbd:rbd/i,conf=ceph.conf,open-timeout=0.5", "ram=ram:1MiB")
        target = lab.target(*(word for one in volumes for word in ("--volume", one)))
        target.wait_for_log("timed out after 0.5 s: no Ceph monitor answers")
        load = ("--pattern=randrw", "--verify", "--operations=1000")
        assert lab.json("bench", f"{target.address}/ram", *load)["errors"] == 0
        lab.run("info", f"{target.address}/v", status=1)
        assert target.stop() == 0


def test_a_volume_is_served_once_its_cluster_answers(ceph, lab):
    image = ceph.image()
    with ceph.paused():
        target = image.target(lab, "--volume", "ram=ram:1MiB", options=",open-timeout=0.5")
        target.wait_for_log("timed out after 0.5 s")
    assert eventually(lambda: lab.run("info", f"{target.address}/v", status=None).returncode == 0)


def test_two_bridges_on_one_image_have_one_writer_who_outlives_a_kill(ceph, lab):
    image = ceph.image()

    def start(name):
        return lab.bridge("--disk", f"{name}.sock=rbd:{image.name}", env=ceph.env)

    first, second = start("v"), start("w")
    guest = guest_on(lab)
    assert guest.write(0, BLOCK) == OK
    rival = guest_on(lab, "w.sock")
    assert rival.read(0, 4096) == BLOCK and rival.write(0, bytes(4096)) == IOERR
    second.wait_for_log("is being written by")

    first.kill()
    first = start("v")
    reconnect(guest)
    assert_goes_on(guest)
    lab.run("resize", "vhost:v.sock", "16M")
    assert eventually(lambda: guest.write(16 * MIB - 4096, BLOCK) == OK)
    assert first.stop() == second.stop() == 0
    content = image.export()
    assert content[:4096] == content[16 * MIB - 4096:] == BLOCK


def test_a_guest_migrates_between_two_bridges_that_open_its_image(ceph, lab):
    image = ceph.image()
    for name in ("source", "destination"):
        lab.bridge("--disk", f"{name}.sock=rbd:{image.name}", env=ceph.env)
    machine = boot(lab.path("source.sock"))
    machine.work()
    machine.pause()
    migrated = Machine(lab.path("destination.sock"), machine)
    migrated.resume()
    assert migrated.rings[0].read(0, 512) == MINE
    migrated.work()
