"""What other Ceph clients do to a served image: rollbacks, writes, resizes and broken locks."""

import json
import struct
from datetime import UTC, datetime, timedelta

import pytest
from ceph_rig import Cluster, Image, cluster_fixture  # noqa: F401
from harness import MIB, Lab, eventually, free_port
from pages import block, replaced
from vhost_guest import FLUSH, GET_ID, IOERR, OK, READ, Guest

pytestmark = pytest.mark.slow

BLOCK = 4096
# The second half of an image of 8 MiB is an object of its own.
SECOND_OBJECT = 4 * MIB


class Served:
    """A guest that has written "old" to an image. Its target can be started again."""

    def __init__(self, lab: Lab, image: Image, options: str = "") -> None:
        self.lab, self.image, self.options = lab, image, options
        self.listen = f"tcp://127.0.0.1:{free_port()}"
        self.start_target()
        self.bridge = lab.bridge("--disk", f"vm.sock={self.listen}/v")
        self.ring = Guest(lab.path("vm.sock"), tracks=True).ring()
        assert self.write(b"old") == OK

    def start_target(self) -> None:
        # It shows signs of life often enough for a short watch timeout.
        self.target = self.image.target(self.lab, "--listen", self.listen, options=self.options,
                                        ceph_args="--objecter_tick_interval=0.2")

    def write(self, word: bytes, offset: int = 0) -> int:
        return self.ring.write(offset, word.ljust(BLOCK)) or self.ring.request(FLUSH)

    def assert_guest_is_out(self, cause: str) -> None:
        before = self.image.export()
        assert self.write(b"late") == IOERR
        assert self.ring.request(READ, 0, self.ring.ram.room(BLOCK)) == IOERR
        assert cause in self.bridge.log()
        assert self.image.export() == before

    def assert_takes_a_new_writer(self) -> None:
        source = self.lab.random_file("source", MIB)
        self.lab.run("copy", "--force", source, self.target.address)
        assert self.image.export().startswith(source.read_bytes())


def gateway_user(ceph: Cluster, lab: Lab, profile: str = "rbd") -> str:
    """The options for a user that has no more than that profile."""
    rights = ("mon", "profile rbd", "osd", f"profile {profile} pool=rbd")
    ceph.run("ceph", "auth", "get-or-create", f"client.{profile}", *rights, "-o", lab.path("ring"))
    return f",user={profile},keyring=ring"


def is_fenced_for_years(ceph: Cluster, address: str) -> bool:
    return ceph.blocklist()[address] > datetime.now(UTC) + timedelta(days=4 * 365)


def break_lock(image: Image) -> str:
    """As librbd does to an owner that is silent; that owner's address."""
    (lock,) = image.locks()
    image.rbd("lock rm", lock["id"], lock["locker"])
    return str(lock["address"])


def test_a_guest_does_not_go_on_with_an_image_that_was_rolled_back_while_it_was_away(ceph, lab):
    image = ceph.image()
    served = Served(lab, image)
    image.rbd("snap create", "--snap", "backup")
    assert served.write(b"new") == OK
    assert served.target.stop() == 0
    image.rbd("snap rollback", "--snap", "backup")
    served.start_target()
    served.assert_guest_is_out("rolled the image back")
    served.assert_takes_a_new_writer()


@pytest.mark.parametrize("change", ["nothing", "rollback", "write"])
def test_a_change_shows_on_an_image_of_which_only_a_sample_is_looked_at(ceph, lab, change):
    image = ceph.image(size="4G")
    served = Served(lab, image)
    image.rbd("snap create", "--snap", "backup")
    assert served.write(b"new") == OK
    assert served.target.stop() == 0
    if change == "rollback":
        image.rbd("snap rollback", "--snap", "backup")
    elif change == "write":
        outside_the_sample = struct.pack("<QQ", 129 * 4 * MIB, BLOCK) + b"x" * BLOCK
        lab.path("diff").write_bytes(b"rbd diff v1\nw" + outside_the_sample + b"e")
        ceph.run("rbd", "import-diff", lab.path("diff"), image.name)
    served.start_target()
    assert served.write(b"late") == (OK if change == "nothing" else IOERR)
    assert ("or written to it" in served.bridge.log()) == (change != "nothing")


def test_snapshots_and_growth_while_the_target_is_stopped_are_only_a_pause(ceph, lab):
    image = ceph.image()
    served = Served(lab, image)
    image.rbd("snap create", "--snap", "first")
    assert served.write(b"new") == OK
    # While the guest has the image, nobody can roll it back.
    image.rbd("snap rollback", "--snap", "first", status=30)
    assert served.target.stop() == 0
    image.rbd("snap rm", "--snap", "first")
    image.rbd("snap create", "--snap", "second")
    image.rbd("resize", "--size", "12M")
    assert image.export().startswith(b"new")
    served.start_target()
    assert served.write(b"later") == OK


def test_a_lock_that_another_client_has_broken_is_fenced_for_good(ceph, lab):
    image = ceph.image()
    ceph.run("sh", "-ec", replaced(block("ceph.md", "The Ceph user"),
                                   {"pool=vms": "pool=rbd", "/etc/ceph": lab.folder}))
    served = Served(lab, image, ",user=farblock,keyring=ceph.client.farblock.keyring")
    served.target.kill()
    address = break_lock(image)
    assert not is_fenced_for_years(ceph, address)
    served.start_target()
    served.assert_guest_is_out("has broken the lock")
    served.assert_takes_a_new_writer()
    assert is_fenced_for_years(ceph, address)


def test_no_writer_gets_in_while_the_last_target_has_only_a_short_blocklist_entry(ceph, lab):
    image = ceph.image()
    served = Served(lab, image, gateway_user(ceph, lab))
    served.bridge.pause()
    served.target.kill()
    served.bridge.kill()
    address = break_lock(image)
    served.start_target()
    copy = ("copy", "--force", lab.random_file("source", MIB), served.target.address)
    remedy = f"ceph osd blocklist rm {address}"
    assert remedy in lab.run(*copy, status=1).stderr
    assert image.export().startswith(b"old")
    ceph.run(*remedy.split())
    lab.run(*copy)
    assert is_fenced_for_years(ceph, address)


def test_a_resize_through_another_target_fences_a_dead_one_and_keeps_its_guest(ceph, lab):
    image = ceph.image()
    options = gateway_user(ceph, lab)
    with ceph.watch_timeout(3):
        served = Served(lab, image, options)
    (address,) = image.lock_owners()
    served.target.kill()
    assert eventually(lambda: address not in image.rbd("status"))
    lab.run("resize", image.target(lab, options=options).address, "12M")
    assert is_fenced_for_years(ceph, address)
    served.start_target()
    assert served.write(b"later") == OK


def test_a_reader_on_a_fenced_target_sees_what_the_new_writer_wrote(ceph, lab):
    image = ceph.image()
    served = Served(lab, image)
    lab.bridge("--disk", f"reader.sock={served.listen}/v")
    reader = Guest(lab.path("reader.sock")).ring()
    assert reader.read(SECOND_OBJECT, BLOCK) == bytes(BLOCK)
    lab.bridge("--disk", f"winner.sock={image.target(lab).address}", "--force")
    # Paused, so that the read reaches it before it has heard of its fate.
    served.target.pause()
    winner = Guest(lab.path("winner.sock"), tracks=True).ring()
    assert winner.write(SECOND_OBJECT, b"w" * BLOCK) == OK
    room = reader.ram.room(BLOCK)
    status = reader.begin(READ, SECOND_OBJECT, room)
    # The bridge answers this itself, once it has sent the read on.
    assert reader.request(GET_ID, 0, reader.ram.room(20)) == OK
    served.target.resume()
    reader.wait()
    assert (reader.ram.read(status)[0], reader.ram.read(room)) == (OK, b"w" * BLOCK)


def test_a_guest_does_not_go_on_with_an_image_that_was_shrunk_and_grown_again(ceph, lab):
    image = ceph.image()
    served = Served(lab, image)
    assert served.write(b"far", SECOND_OBJECT) == OK
    image.rbd("resize", "--size", "4M", "--allow-shrink")
    served.target.wait_for_log("reopened volume v")
    refusal = lab.run("copy", lab.random_file("source", MIB), served.target.address, status=1)
    assert "has been shrunk" in refusal.stderr
    served.bridge.wait_for_log("has been shrunk")
    image.rbd("resize", "--size", "8M")
    served.assert_guest_is_out("has been shrunk")


def test_the_record_of_a_shrink_keeps_out_a_guest_that_has_not_seen_it(ceph, lab):
    image = ceph.image()
    served = Served(lab, image)
    served.bridge.pause()
    image.rbd("resize", "--size", "4M", "--allow-shrink")
    served.target.wait_for_log("reopened volume v")
    image.rbd("resize", "--size", "8M")
    served.target.stop()
    served.start_target()
    served.bridge.resume()
    served.assert_guest_is_out("shrunk under this writer")
    served.assert_takes_a_new_writer()


def test_a_clone_does_not_inherit_the_claim_and_its_writer_disturbs_no_one(ceph, lab):
    image = ceph.image()
    served = Served(lab, image)
    image.rbd("snap create", "--snap", "base")
    image.rbd("snap protect", "--snap", "base")
    clone = Image(ceph, f"{image.name}-clone")
    ceph.run("rbd", "clone", f"{image.name}@base", clone.name)
    assert "held" in clone.rbd("image-meta get", "farblock.claim")
    lab.run("copy", lab.random_file("source", MIB), clone.target(lab).address)
    assert image.lock_owners()[0] not in ceph.blocklist()
    assert served.write(b"later") == OK


def test_a_reader_that_may_not_watch_follows_growth_and_gets_no_zeros_after_a_removal(ceph, lab):
    image = Image(ceph, "rbd/imported")
    source = lab.random_file("source", MIB)
    ceph.run("rbd", "import", source, image.name)
    target = image.target(lab, options=gateway_user(ceph, lab, "rbd-read-only") + ",read-only")
    image.rbd("resize", "--size", "12M")

    def size() -> int | None:
        done = lab.run("info", target.address, "--json", status=None)
        return json.loads(done.stdout)["size_bytes"] if done.returncode == 0 else None

    assert eventually(lambda: size() == 12 * MIB)
    bridge = lab.bridge("--disk", f"reader.sock={target.address}")
    reader = Guest(lab.path("reader.sock")).ring()
    assert reader.read(0, BLOCK) == source.read_bytes()[:BLOCK]
    assert reader.read(SECOND_OBJECT, BLOCK) == bytes(BLOCK)
    # Paused, so that the read reaches it before it has looked at the image again.
    target.pause()
    image.rbd("rm")
    reader.begin(READ, 0, reader.ram.room(BLOCK))
    assert reader.request(GET_ID, 0, reader.ram.room(20)) == OK
    answered = reader.used_index()
    target.resume()
    target.wait_for_log("removed or renamed")
    assert size() is None
    bridge.wait_for_log("trying again")
    assert reader.used_index() == answered


def test_a_silent_standby_does_not_keep_a_target_from_stopping(ceph, lab):
    image = ceph.image()
    served = Served(lab, image)
    image.target(lab).pause()
    assert served.target.stop() == 0
    assert not image.lock_owners()
    served.start_target()
    assert served.write(b"later") == OK
