"""What each [[disk]] of a bridge can set for itself, at the start and by a reload."""

import pytest
from harness import MIB, Lab, eventually
from vhost_guest import F_RO, FLUSH, GET_ID, IOERR, OK, READ, UNANSWERED, Guest, Ring

BLOCK = 4096


def disk(name: str, *lines: str, volume: str = "v") -> str:
    return "\n".join(["[[disk]]", f'socket = "{name}.sock"', f'address = "shm:t.sock/{volume}"',
                      *lines, ""])


class Disks:
    """A target with the volumes v and w, and a bridge that runs from a file."""

    def __init__(self, lab: Lab, text: str) -> None:
        self.lab = lab
        self.image = lab.random_file("v.img", MIB)
        lab.random_file("w.img", MIB)
        self.start_target()
        lab.path("bridge.toml").write_text(text)
        self.bridge = lab.bridge("--config", "bridge.toml")

    def start_target(self) -> None:
        self.target = self.lab.target("--listen", "shm:t.sock", "--volume", "v=file:v.img",
                                      "--volume", "w=file:w.img")

    def reload(self, text: str) -> str:
        self.lab.path("bridge.toml").write_text(text)
        return str(self.lab.run("reload", self.bridge.pid).stdout)

    def guest(self, name: str) -> tuple[Guest, Ring]:
        guest = Guest(self.lab.path(f"{name}.sock"), tracks=True)
        return guest, guest.ring()


def serial_of(ring: Ring) -> bytes:
    room = ring.ram.room(20)
    assert ring.request(GET_ID, 0, room) == OK
    return ring.ram.read(room).rstrip(b"\0")


def test_a_read_only_disk_reads_beside_the_writer_and_never_takes_the_claim(lab):
    disks = Disks(lab, "force = true\n" + disk("reader", "read-only = true")
                  + disk("writer", "force = false"))
    reader, reader_ring = disks.guest("reader")
    assert reader.offered & F_RO
    assert reader_ring.write(0, b"r" * BLOCK) == IOERR

    writer, writer_ring = disks.guest("writer")
    assert not writer.offered & F_RO
    assert writer_ring.write(0, b"w" * BLOCK) == OK
    assert reader_ring.read(0, BLOCK) == b"w" * BLOCK
    assert reader_ring.request(FLUSH) == OK
    assert reader_ring.write(0, b"r" * BLOCK) == IOERR
    assert disks.image.read_bytes()[:BLOCK] == b"w" * BLOCK
    assert disks.target.log().count("for writing") == 1


def test_a_disk_has_its_own_serial_number_and_the_default_is_the_released_one(lab):
    disks = Disks(lab, disk("own", 'serial = "db-0123456789abcdefg"') + disk("plain", volume="w"))
    assert serial_of(disks.guest("own")[1]) == b"db-0123456789abcdefg"
    # Guests mount by it. It is the top 48 bits of the address's FNV-1a hash.
    digest = 0xCBF29CE484222325
    for byte in b"shm:t.sock/w":
        digest = (digest ^ byte) * 0x100000001B3 % (1 << 64)
    assert serial_of(disks.guest("plain")[1]) == b"fb-vol-%012x" % (digest >> 16)


@pytest.mark.parametrize("text", [
    disk("hasty", "io-timeout = 0.3") + disk("patient", volume="w"),
    "io-timeout = 0.3\n" + disk("hasty") + disk("patient", "io-timeout = 0", volume="w"),
], ids=["own_limit", "own_patience"])
def test_each_disk_waits_for_a_lost_target_as_long_as_it_was_told_to(lab, text):
    disks = Disks(lab, text)
    hasty, patient = disks.guest("hasty")[1], disks.guest("patient")[1]
    for ring in (hasty, patient):
        assert ring.write(0, bytes(BLOCK)) == OK
    disks.target.kill()
    status = patient.begin(READ, 0, patient.ram.room(BLOCK))
    for _ in range(2):
        assert hasty.request(READ, 0, hasty.ram.room(BLOCK)) == IOERR
    assert patient.ram.read(status)[0] == UNANSWERED
    disks.start_target()
    patient.wait()
    assert patient.ram.read(status)[0] == OK


def test_only_the_disk_that_has_force_takes_its_volume_over(lab):
    disks = Disks(lab, disk("v") + disk("w", volume="w") + disk("forceful", "force = true")
                  + disk("polite", volume="w"))
    holders = {name: disks.guest(name)[1] for name in "vw"}
    for ring in holders.values():
        assert ring.write(0, bytes(BLOCK)) == OK
    assert disks.guest("polite")[1].write(0, bytes(BLOCK)) == IOERR
    assert disks.guest("forceful")[1].write(0, bytes(BLOCK)) == OK
    assert holders["v"].write(0, bytes(BLOCK)) == IOERR
    assert holders["w"].write(0, bytes(BLOCK)) == OK


def test_a_reload_changes_a_disk_for_its_next_client_and_says_so(lab):
    disks = Disks(lab, disk("a", 'serial = "before"'))
    guest, ring = disks.guest("a")
    changed = disk("a", 'serial = "after"', "read-only = true", "io-timeout = 0.3")
    answer = disks.reload(changed + disk("new", 'serial = "added"', volume="w"))
    assert "a.sock (read-only and serial and io-timeout from its next client on)" in answer
    assert serial_of(ring) == b"before" and ring.write(0, bytes(BLOCK)) == OK
    assert serial_of(disks.guest("new")[1]) == b"added"

    guest.close()
    guest, ring = disks.guest("a")
    assert guest.offered & F_RO and serial_of(ring) == b"after"
    disks.target.kill()
    assert ring.request(READ, 0, ring.ram.room(BLOCK)) == IOERR


def test_force_that_a_reload_turns_on_takes_the_volume_once(lab):
    disks = Disks(lab, disk("holder") + disk("taker"))
    first, ring = disks.guest("holder")
    assert ring.write(0, bytes(BLOCK)) == OK
    forced = disk("holder") + disk("taker", "force = true")
    disks.reload(forced)
    taker, taker_ring = disks.guest("taker")
    assert taker_ring.write(0, bytes(BLOCK)) == OK
    for guest in (first, taker):
        guest.close()
    assert eventually(lambda: disks.bridge.log().count("has detached") == 2)

    _, ring = disks.guest("holder")
    assert eventually(lambda: ring.write(0, bytes(BLOCK)) == OK)
    disks.reload(forced + 'serial = "another"\n')
    assert disks.guest("taker")[1].write(0, bytes(BLOCK)) == IOERR
    assert ring.write(0, bytes(BLOCK)) == OK


@pytest.mark.parametrize("lines, words", [
    (['serial = "123456789012345678901"'], "at most 20 ASCII characters"),
    (['serial = "a b"'], "no space"),
    (['serial = "\u00e9"'], "ASCII"),
    (['serial = ""'], "it is empty"),
    (['read-only = "yes"'], "true or false"),
    (["io-timeout = -1"], "io-timeout: '-1' is not"),
    (["read-only = true", "force = true"], "remove force or read-only"),
])
def test_a_wrong_setting_of_a_disk_is_refused_with_the_right_form(lab, lines, words):
    lab.path("bridge.toml").write_text(disk("a", *lines), encoding="utf-8")
    assert words in lab.run("bridge", "--config", "bridge.toml", "--check", status=2).stderr
