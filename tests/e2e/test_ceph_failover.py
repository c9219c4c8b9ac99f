"""Two targets on one RBD image: who may write, and failing over from one to the other."""

import hashlib
import json
import struct
from datetime import UTC, datetime, timedelta

import pytest
from ceph_rig import Image, cluster_fixture  # noqa: F401
from harness import MIB, ROOT, eventually, require_program
from test_one_writer import MINE, Machine, boot

pytestmark = pytest.mark.slow

# Ceph's own throttle keeps a target's writes waiting inside it, so a pause always catches some.
HOLDS_WRITES = "--rbd_qos_write_iops_limit=100"
SEED = 7


def start_writer(lab, *targets, flags=("--seconds=600",)):
    """A verifying writer, once the first target has taken it in."""
    attaches = targets[0].log().count("for writing")
    writer = lab.spawn(
        *("bench", ",".join(target.address for target in targets), "--json", "--overwrite"),
        *("--verify", "--seed", SEED, "--pattern=randwrite", *flags),
    )
    targets[0].wait_for_log("for writing", attaches + 1)
    return writer


def await_writes(image):
    before = image.export()
    assert eventually(lambda: image.export() != before)


def assert_ends_well(writer):
    report = json.loads(writer.output())
    assert writer.wait() == 0
    assert report["errors"] == report["verify"]["mismatches"] == 0
    assert report["verify"]["checked_bytes"] > 0


def write_in_rounds(lab, image, *targets):
    """Writes all of a 1 MiB image 16 times, in order."""
    writer = lab.spawn(
        *("bench", ",".join(target.address for target in targets), "--json", "--overwrite"),
        *("--verify", "--seed", SEED, "--pattern=write", f"--operations={16 * 256}"),
    )
    assert eventually(lambda: any(image.export()))
    return writer


def assert_holds_the_last_round(image):
    """A stamp's generation counts its block's writes, so a stale or lost write stands out."""
    content = image.export()
    (last,) = struct.unpack_from("<Q", content, 16)
    for at in range(0, MIB, 512):
        assert struct.unpack_from("<8sQQQ", content, at) == (b"fbstamp1", at, last, SEED)


def test_a_writer_outlives_its_killed_target(ceph, lab):
    image = ceph.image(size="1M")
    # With no more rights than the manual asks for.
    rights = ("mon", "profile rbd", "osd", "profile rbd pool=rbd")
    ceph.run("ceph", "auth", "get-or-create", "client.gw", *rights, "-o", lab.path("gw.keyring"))
    active = image.target(lab, ceph_args=HOLDS_WRITES)
    standby = image.target(lab, options=",user=gw,keyring=gw.keyring")
    writer = write_in_rounds(lab, image, active, standby)
    (owner,) = image.lock_owners()
    active.kill()
    assert_ends_well(writer)
    assert "for writing, generation 1" in standby.log()
    assert ceph.blocklist()[owner] > datetime.now(UTC) + timedelta(days=4 * 365)
    assert_holds_the_last_round(image)


def test_a_paused_target_is_fenced_while_its_writer_goes_on(ceph, lab):
    image = ceph.image(size="1M")
    active, standby = image.target(lab, ceph_args=HOLDS_WRITES), image.target(lab)
    writer = write_in_rounds(lab, image, active, standby)
    active.pause()
    standby.wait_for_log("for writing, generation 1")
    active.resume()
    assert_ends_well(writer)
    active.wait_for_log("reopened volume v")
    assert_holds_the_last_round(image)


@pytest.mark.parametrize("blocklisted", [True, False], ids=["fenced", "control"])
def test_only_the_blocklist_keeps_a_resumed_target_s_old_writes_out(ceph, lab, blocklisted):
    image = ceph.image(size="1M")
    active, standby = image.target(lab, ceph_args=HOLDS_WRITES), image.target(lab)
    writer = write_in_rounds(lab, image, active, standby)
    (owner,) = image.lock_owners()
    active.pause()
    assert_ends_well(writer)
    assert_holds_the_last_round(image)
    written = image.export()
    if not blocklisted:
        ceph.run("ceph", "osd", "blocklist", "rm", owner)
        # The OSD cannot serve a new client before it knows of that.
        image.export()
    active.resume()
    if blocklisted:
        active.wait_for_log("reopened volume v")
        assert image.export() == written
    else:
        assert eventually(lambda: image.export() != written)


def test_a_blocklisted_target_ends_its_sessions_and_then_serves_again(ceph, lab):
    image = ceph.image(size="1M")
    target = image.target(lab)
    reader = lab.spawn("bench", target.address, "--depth=1", "--seconds=600")
    target.wait_for_log("for reading")
    writer = start_writer(lab, target)
    ceph.run("ceph", "osd", "blocklist", "add", *image.lock_owners())
    target.wait_for_log("for writing, generation 1", 2)
    target.wait_for_log("for reading", 2)
    before, _, _ = target.log().partition("reopened volume v")
    assert "blocklisted" in before and before.count("ended the session") == 2
    await_writes(image)
    assert reader.running() and writer.running()


def test_a_second_writer_is_refused_until_it_forces_and_the_loser_stays_out(ceph, lab):
    image = ceph.image(size="1M")
    first, second = image.target(lab), image.target(lab)
    loser = start_writer(lab, first, second)
    holder = first.log().split("attached ")[1].split(" (")[0]
    source = lab.random_file("source", MIB)
    owners = image.lock_owners()
    for target in (second, first):
        refusal = lab.run("copy", source, target.address, status=1).stderr
        assert f"being written by {holder};" in refusal and "--force" in refusal
    lab.run("copy", "--allow-inconsistent", second.address, "a-reader-needs-no-claim")
    assert loser.running() and image.lock_owners() == owners

    # Stopped, so that it comes back to a volume that is free again.
    loser.pause()
    lab.run("copy", "--force", source, second.address)
    first.wait_for_log("reopened volume v")
    loser.resume()
    assert loser.wait() == 1 and "has taken the volume over" in loser.log()
    assert image.export() == source.read_bytes()
    assert not image.lock_owners()


def test_a_paused_guest_keeps_its_claim_on_every_target_and_migrates_between_them(ceph, lab):
    image = ceph.image()
    targets = image.target(lab), image.target(lab)
    for number, target in enumerate(targets):
        lab.bridge("--disk", f"{number}.sock={target.address}")
    foreign = lab.random_file("foreign", MIB)
    machine = boot(lab.path("0.sock"))
    machine.pause()
    for target in targets:
        assert "0.sock" in lab.run("copy", foreign, target.address, status=1).stderr
    machine.resume()
    machine.work()

    machine.pause()
    migrated = Machine(lab.path("1.sock"), machine)
    migrated.resume()
    assert migrated.rings[0].read(0, 512) == MINE
    migrated.work()
    targets[0].wait_for_log("reopened volume v")
    assert "1.sock" in lab.run("copy", foreign, targets[0].address, status=1).stderr


def test_a_dead_writer_s_claim_lapses_with_or_without_its_target(ceph, lab):
    image = ceph.image(size="1M")
    with ceph.watch_timeout(4):
        first = image.target(lab, ceph_args="--objecter_tick_interval=0.2")
    second = image.target(lab)
    source = lab.random_file("source", MIB)

    def can_write(target):
        return lab.run("copy", source, target.address, status=None).returncode == 0

    start_writer(lab, first).kill()
    assert eventually(lambda: can_write(second))
    assert "reopened" not in first.log()

    writer = start_writer(lab, first)
    first.kill()
    writer.kill()
    assert eventually(lambda: can_write(second))
    assert image.export() == source.read_bytes()


def test_another_ceph_client_s_lock_is_respected_both_ways(ceph, lab):
    image = ceph.image(size="1M")
    target = image.target(lab)
    load = ("--io-type=write", "--io-threads=1", "--io-total=1T", "--rbd_cache=false")
    stranger = lab.spawn_program("rbd", "bench", image.name, *load, env=ceph.env)
    assert eventually(image.lock_owners)
    source = lab.random_file("source", MIB)
    refusal = lab.run("copy", source, target.address, status=1).stderr
    assert f"the Ceph client at {image.lock_owners()[0]} has the image's lock" in refusal

    writer = start_writer(lab, target, flags=("--seconds=600", "--force"))
    assert stranger.wait() != 0
    owners = image.lock_owners()
    assert lab.run_program("rbd", "bench", image.name, *load, env=ceph.env, status=None).returncode
    assert writer.running() and image.lock_owners() == owners


def test_an_image_made_anew_under_the_same_name_is_another_volume(ceph, lab):
    image = ceph.image(size="1M")
    old = image.target(lab)
    ceph.run("rbd", "rename", image.name, f"{image.name}-old")
    image.rbd("create", "--size", "1M")
    writer = start_writer(lab, old, image.target(lab), flags=("--seconds=600", "--io-timeout=2"))
    ceph.run("ceph", "osd", "blocklist", "add", *Image(ceph, f"{image.name}-old").lock_owners())
    old.wait_for_log("another image has taken its name")
    assert writer.wait() == 1
    assert not any(image.export())


def test_a_record_that_cannot_be_read_admits_no_writer(ceph, lab):
    image = ceph.image(size="1M")
    copy = ("copy", lab.random_file("source", MIB), image.target(lab).address)
    for record, words in (("1 many", "rbd image-meta remove"), ("2 1 free", "upgrade farblock")):
        image.rbd("image-meta set", "farblock.claim", record)
        assert words in lab.run(*copy, status=1).stderr
    image.rbd("image-meta remove", "farblock.claim")
    lab.run(*copy)


GUEST = """
set -ex
mkfs.ext4 -q /dev/vda
mkdir /run/disk
mount /dev/vda /run/disk
cp source /run/disk/copy
until [ -e enough ]; do
    fio --name=verified --filename=/run/disk/load --size=2M --rw=randwrite --bsrange=512-16k \
        --ioengine=libaio --direct=1 --iodepth=32 --verify=crc32c --verify_fatal=1 \
        --verify_state_save=0 --minimal
    echo >>rounds
done
sha256sum </run/disk/load >load.sum
fstrim /run/disk
umount /run/disk
dd if=/dev/vda bs=1M iflag=direct | sha256sum >disk.sum
"""


@pytest.mark.guest
def test_a_guest_lives_through_a_pause_and_then_a_kill_of_its_active_target(ceph, lab):
    for program in ("qemu-system-x86_64", "fio"):
        require_program(program)
    image = ceph.image(size="16M")
    source = lab.random_file("source", 1234567)
    first, second = (image.target(lab, ceph_args=HOLDS_WRITES) for _ in range(2))
    bridge = lab.bridge("--disk", f"vm.sock={first.address},{second.address}")
    qemu = "-chardev socket,id=disk,path=vm.sock -device vhost-user-blk-pci,chardev=disk"
    guest = lab.spawn_program(
        ROOT / "scripts/guest-run",
        *[part for word in qemu.split() for part in ("--qemu-arg", word)],
        *("--", "sh", "-c", GUEST),
    )
    rounds = lab.path("rounds")
    rounds.touch()

    def await_a_round_and_more_writes():
        done = rounds.stat().st_size
        assert eventually(lambda: rounds.stat().st_size > done or not guest.running(), 600)
        await_writes(image)

    await_a_round_and_more_writes()
    first.pause()
    second.wait_for_log("for writing")
    await_a_round_and_more_writes()
    first.resume()
    first.wait_for_log("reopened volume v")
    await_a_round_and_more_writes()
    second.kill()
    lab.path("enough").touch()
    assert guest.wait(600) == 0

    assert bridge.log().count(" instead") == 2 and "failed" not in bridge.log()
    lab.path("vm.img").write_bytes(image.export())
    lab.run_program(require_program("e2fsck"), "-fn", "vm.img")
    for name in ("copy", "load"):
        lab.run_program(require_program("debugfs"), "-R", f"dump /{name} {name}", "vm.img")
    assert lab.path("copy").read_bytes() == source.read_bytes()
    for name, seen in (("load", "load.sum"), ("vm.img", "disk.sum")):
        digest = hashlib.sha256(lab.path(name).read_bytes()).hexdigest()
        assert lab.path(seen).read_text().split()[0] == digest
