"""A Ceph pool on a real cluster: commands, snapshots under writers, kills, and holes."""

import json
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from ceph_pool_rig import OBJECT, Counter, Namespace
from ceph_rig import cluster_fixture  # noqa: F401
from harness import KIB, MIB, eventually, free_port, require_program, skip_required
from pages import NBDKIT_PLUGIN

pytestmark = pytest.mark.slow

# A client with this shows signs of life often enough for a short watch timeout.
TICKS = "--objecter_tick_interval=0.2"


@pytest.fixture(name="space")
def space_fixture(ceph, lab):
    space = Namespace(ceph, lab)
    yield space
    space.close()


def test_clones_share_data_and_outlive_their_origin_whose_space_goes_with_the_last(space, lab):
    data = lab.random_file("data", 2 * OBJECT).read_bytes()
    pool = space.target("--volume", "ram=ram:8MiB", options=space.user("rbd"))
    lab.run("copy", "data", pool.at("ram"))
    assert pool.do("create", "base", "--from", "ram")["changed"]
    assert pool.do("snapshot", "base", "golden")["read_only"]
    assert not pool.do("snapshot", "base", "golden")["changed"]
    lab.run("copy", lab.random_file("later", MIB, seed=2), pool.at("base"))
    before = space.stored("rbd_data.")
    clones = [f"vm{number}" for number in range(20)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda name: pool.do("create", name, "--from", "golden"), clones))
    assert pool.do("create", "large", "--from", "golden", "--size", "12MiB")["origin"] == "golden"
    assert space.stored("rbd_data.") == before and len(space.snapshots("base")) == 1
    assert pool.volumes()["vm0"]["used_bytes"] == len(data)
    assert "read-only" in lab.run("copy", "data", pool.at("golden"), status=1).stderr

    lab.run("copy", "later", pool.at("vm0"))
    with ThreadPoolExecutor(4) as threads:
        deleted = threads.map(lambda name: pool.do("delete", name), ("base", "golden", *clones[2:]))
        assert all(answer["changed"] for answer in deleted)
    assert not pool.do("delete", "base")["changed"]
    pool.do("create", "base", "--size", "1MiB")
    assert pool.volumes().keys() == {"ram", "base", "vm0", "vm1", "large"}
    assert pool.content("base") == bytes(MIB)
    assert pool.content("vm0") == lab.path("later").read_bytes() + data[MIB:]
    assert space.content("vm1") == data and space.content("large") == data + bytes(OBJECT)
    for name in ("base", "vm0", "vm1", "large"):
        pool.do("delete", name)
    assert eventually(space.is_empty), space.stored()


def test_a_chain_of_clones_is_cut_after_sixteen_parents(space):
    space.create("v0", MIB, features=space.module.RBD_FEATURE_LAYERING)
    space.write("v0", 0, b"first")
    # Opening each link to take its snapshot would be slow.
    snapshot = struct.pack("<I1sQ", 1, b"s", space.objects.create_self_managed_snap())
    for number in range(15):
        image_id = space.objects.read(f"rbd_id.v{number}")[4:].decode()
        space.objects.execute(f"rbd_header.{image_id}", "rbd", "snapshot_add", snapshot)
        space.rbd.clone(space.objects, f"v{number}", "s", space.objects, f"v{number + 1}")
    pool = space.target()
    pool.do("create", "v16", "--from", "v15")
    pool.do("snapshot", "v15", "cut")
    with space.open("v16", read_only=True) as last, space.open("cut", read_only=True) as cut:
        assert last.read(0, 5) == cut.read(0, 5) == b"first"
        assert last.overlap() == MIB and cut.overlap() == 0


def test_settings_hold_on_every_target_and_pass_to_no_clone(space, lab):
    admin, alice, bob = (lab.key(name) for name in ("admin", "alice", "bob"))
    first, second = (space.target(*admin, *alice, *bob, options=",managers=admin") for _ in "12")
    first.do("create", "vm", "--size", "1MiB", "--writers", "alice", "--block-size", 4096, *admin)
    assert second.do("info", "vm", *alice)["block_size_bytes"] == 4096
    lab.run("copy", lab.random_file("data", MIB), second.at("vm"), *alice)
    first.do("create", "other", "--from", "vm", "--writers", "bob", *admin)
    with space.open("other") as image:
        (key, _), = image.metadata_list()
        assert key == f"farblock.settings.{image.id()}"
    with space.open("vm") as image:
        image.copy(space.objects, "copied")
        key = f"farblock.settings.{image.id()}"
        assert second.volumes(*alice).keys() == {"vm"} and second.volumes(*bob).keys() == {"other"}
        assert second.volumes(*admin).keys() == {"vm", "other", "copied"}
        image.metadata_set(key, 'readers = ["bob"]')
        assert second.volumes(*bob).keys() == {"vm", "other"} and not second.volumes(*alice)
        image.metadata_set(key, "readers = [")
    assert "settings are damaged" in first.refusal("create", "x", "--from", "vm", *admin)
    assert "use no @" in first.refusal("create", "a@b", "--size", "1MiB", *admin, status=2)


def test_what_another_client_needs_is_not_deleted(space, lab):
    first, second = space.target(), space.target()
    space.create("vm", Counter.SIZE)
    space.create("kept")
    with space.open("kept") as image:
        image.create_snap("monday")
    space.create("open")
    Counter(lab, second.at("vm")).step()
    with space.open("open"), ThreadPoolExecutor() as threads:
        refusals = threads.map(lambda v: first.refusal("delete", v, "--force"), ("vm", "open"))
        assert "'monday'" in first.refusal("delete", "kept")
        assert all("open on another target or in another Ceph client" in each for each in refusals)
    assert space.images() == {"vm", "kept", "open"}
    assert first.do("delete", "open")["changed"]


def test_targets_that_run_the_same_command_at_once_make_one_volume(space):
    targets = [space.target(), space.target()]
    space.create("base")
    space.write("base", 0, b"base")
    with ThreadPoolExecutor() as threads:
        for command in (("snapshot", "base", "s"), ("create", "v", "--size", "1MiB")):
            answers = threads.map(lambda target, words=command: target.do(*words), targets)
            assert sorted(answer["changed"] for answer in answers) == [False, True]
    assert space.content("s").startswith(b"base")
    assert eventually(lambda: space.images() == {"base", "s", "v"})
    assert eventually(lambda: len(space.snapshots("base")) == 1)


@pytest.mark.parametrize("shared", [False, True])
def test_a_snapshot_is_one_moment_of_writers_on_any_target(space, lab, shared):
    first, second = space.target(), space.target()
    first.do("create", "vm", "--size", Counter.SIZE, *(["--shared"] if shared else []))
    counter = Counter(lab, first.at("vm"), *([second.at("vm")] if shared else []))
    with counter.running():
        for name, target in (("here", first), ("there", second)):
            earliest = counter.acknowledged
            target.do("snapshot", "vm", name)
            latest = counter.acknowledged + 1
            assert eventually(lambda: counter.acknowledged > latest + Counter.SLOTS)
            assert earliest <= Counter.moment(space.content(name)) <= latest
            assert latest <= Counter.moment(target.content("vm"))
    assert eventually(lambda: len(space.snapshots("vm")) == 2)
    with space.open("vm") as image:
        # Only librbd can stop the writes of another program, and only with the lock.
        if shared:
            assert "exclusive-lock" in second.refusal("snapshot", "vm", "third")
            return
        with counter.running():
            second.do("snapshot", "vm", "third")
        assert latest <= Counter.moment(space.content("third"))
        for snapshot in image.list_snaps():
            with space.open("vm", snapshot=snapshot["name"]) as then:
                assert then.flags() == 0


def test_a_writer_goes_on_after_snapshots_that_were_taken_while_its_target_was_away(space, lab):
    listen = ("--listen", f"tcp://127.0.0.1:{free_port()}")
    other = space.target()
    other.do("create", "vm", "--size", Counter.SIZE)
    target = space.target(*listen)
    counter = Counter(lab, target.at("vm"))
    for _ in range(Counter.SLOTS):
        counter.step()
    assert target.process.stop() == 0
    other.do("snapshot", "vm", "stopped")
    other.do("delete", "stopped")
    assert "may come back" in other.refusal("delete", "vm")
    with space.ceph.watch_timeout(2):
        target = space.target(*listen, ceph_args=TICKS)
        counter.step()
    target.process.kill()
    other.do("snapshot", "vm", "killed")
    assert Counter.moment(space.content("killed")) == counter.acknowledged
    space.target(*listen)
    counter.step()


def test_a_kill_leaves_each_volume_whole_or_absent_and_another_target_cleans_up(space, lab):
    data = lab.random_file("data", 2 * OBJECT).read_bytes()
    survivor = space.target()
    commands = {
        "copied": lambda name: ("create", name, "--from", "file"),
        "snapshot": lambda name: ("snapshot", f"{name}-base", name),
        "deleted": lambda name: ("delete", name),
    }
    victims = [(f"{kind}{part}", command, part / 3)
               for kind, command in commands.items() for part in (3, 1, 2)]
    for name, _, _ in victims:
        if not name.startswith("copied"):
            space.create(f"{name}-base")
            space.write(f"{name}-base", 0, data)
        if name.startswith("deleted"):
            survivor.do("create", name, "--from", f"{name}-base")
            survivor.do("delete", f"{name}-base")
    with space.ceph.watch_timeout(2):
        for name, command, part in victims:
            victim = space.target("--volume", "file=file:data,read-only", ceph_args=TICKS)
            verb, volume, *flags = command(name)
            start, client = time.monotonic(), lab.spawn(verb, victim.at(volume), *flags)
            # The first of each kind runs to its end, and says how long the others will take.
            if part == 1:
                client.wait()
                duration = time.monotonic() - start
            else:
                time.sleep(duration * part)
            victim.process.kill()

    whole = survivor.volumes().keys()
    assert all(space.content(name) == data for name in whole)
    for name in whole:
        survivor.do("delete", name)
    assert eventually(lambda: not survivor.volumes() and space.is_empty()), space.stored()


def test_a_name_that_a_killed_command_has_half_taken_is_free(space):
    pool = space.target()
    for name, hidden in (("a", "draft"), ("b", "deleted")):
        hidden = f".farblock-{hidden}.1.0123456789abcdef.{name}"
        space.create(hidden)
        space.write(hidden, 0, b"old")
        space.objects.write_full(f"rbd_id.{name}", space.objects.read(f"rbd_id.{hidden}"))
        pool.do("create", name, "--size", "1MiB")
        assert space.content(name) == bytes(MIB)
    assert pool.volumes().keys() == {"a", "b"}
    assert eventually(lambda: space.images() == {"a", "b"})


def test_copy_leaves_no_snapshot_and_works_with_a_user_who_may_only_read(space, lab):
    space.create("vm")
    space.write("vm", 0, b"data")
    with space.open("vm") as image:
        # That of a target that was killed, and one that only looks like it.
        image.create_snap("farblock.1.0123456789abcdef")
        image.create_snap("farblock.1.mine")
    for options in (f"{space.user('rbd-read-only')},read-only", ""):
        volume = f"v=rbd:rbd/{space.name}/vm{options}"
        target = lab.target("--volume", volume, env=space.ceph.env)
        assert lab.run("copy", target.address, "-", text=False).stdout == space.content("vm")
    assert eventually(lambda: space.snapshots("vm") == ["farblock.1.mine"])


@pytest.mark.no_asan(reason="nbdkit is not built with it, so cannot load the plugin")
def test_extents_follow_parents_and_discards_with_and_without_an_object_map(space, lab):
    if not NBDKIT_PLUGIN.exists():
        skip_required("the nbdkit plugin was not built")
    pool = space.target()

    def data_of(name):
        run = ("--run", f'{require_program("nbdinfo")} --map --json "$uri"')
        nbdkit = (require_program("nbdkit"), "-r", "-U", "-", NBDKIT_PLUGIN, pool.at(name), *run)
        found = json.loads(lab.run_program(*nbdkit).stdout)
        return [(each["offset"], each["length"]) for each in found if each["type"] == 0]

    no_map = {"features": space.module.RBD_FEATURE_LAYERING}
    for name, size, options in (("huge", 1 << 40, {}), ("plain", 8 * OBJECT, no_map)):
        space.create(name, size, **options)
        for offset in (0, OBJECT, 2 * OBJECT, size - OBJECT):
            space.write(name, offset, b"p" * MIB)
        pool.do("create", f"{name}-clone", "--from", name)
        with space.open(name) as image:
            image.discard(0, OBJECT)
        with space.open(f"{name}-clone") as image:
            image.discard(OBJECT, OBJECT)
            image.discard(2 * OBJECT + 128 * KIB, OBJECT - 128 * KIB)
            image.write(b"c" * 100, 4 * OBJECT + 4096)
        last = (size - OBJECT, MIB)
        assert data_of(name) == [(OBJECT, MIB), (2 * OBJECT, MIB), last]
        assert data_of(f"{name}-clone") == [
            (0, MIB), (2 * OBJECT, 128 * KIB), (4 * OBJECT, 4608), last]

    assert pool.volumes()["plain"]["read_only"]
    space.create("striped", 8 * OBJECT, stripe_unit=64 * KIB, stripe_count=2)
    space.write("striped", 3 * OBJECT + 64 * KIB, b"s")
    assert data_of("striped") == [(2 * OBJECT, 2 * OBJECT)]


def test_a_silent_cluster_holds_up_neither_the_start_nor_the_stop(space, lab):
    space.create("vm")
    with space.ceph.paused():
        stopped, pool = (space.target(options=",open-timeout=0.3") for _ in "12")
        assert "timed out after 0.3 s" in stopped.refusal("create", "x", "--size", "1MiB")
        assert stopped.process.stop() == 0
    assert eventually(lambda: "vm" in lab.run("list", pool.process.address, status=None).stdout)
    for spec, words in (("rbd:none", "no pool none"), ("rbd:rbd/none", "no namespace none")):
        flags = ("--listen", "tcp://127.0.0.1:0", "--pool", spec)
        assert words in lab.run("target", *flags, env=space.ceph.env, status=1).stderr
