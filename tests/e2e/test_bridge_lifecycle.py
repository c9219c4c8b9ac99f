"""Clients, claims, bridges and targets that come and go."""

import os
import re
import select
import signal
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from bridge_rig import IMAGE_BYTES, Rig
from harness import MIB, PATIENCE, Lab, eventually
from vhost_guest import FLUSH, IOERR, OK, READ, UNANSWERED, WRITE, Guest, Message

BLOCK = b"x" * 512


def test_the_next_client_follows_at_once_and_a_second_is_refused(lab: Lab) -> None:
    rig = Rig(lab)

    def resources() -> list[int]:
        return [len(os.listdir(f"/proc/{rig.bridge.pid}/{what}")) for what in ("fd", "task")]

    def come_and_go(count: int) -> None:
        left = rig.bridge.log().count("has detached")
        for _ in range(count):
            guest = Guest(rig.socket, tracks=True)
            assert guest.ring().write(0, BLOCK) == OK
            guest.close()
        rig.bridge.wait_for_log("has detached", left + count)

    come_and_go(1)
    before = resources()
    come_and_go(10)
    assert eventually(lambda: all(now <= then for now, then in zip(resources(), before)))
    assert eventually(lambda: "memfd:guest" not in Path(f"/proc/{rig.bridge.pid}/maps").read_text())

    first = Guest(rig.socket)
    ring = first.ring()
    with pytest.raises(ConnectionResetError):
        Guest(rig.socket)
    rig.bridge.wait_for_log("one client at a time")
    assert ring.read(0, 512) == BLOCK


def test_each_worker_reports_only_at_the_exit_and_no_payload_was_copied(lab: Lab) -> None:
    cpu = min(os.sched_getaffinity(0))
    rig = Rig(lab, "--cpu", cpu, "--cpu", cpu)
    guest = Guest(rig.socket)
    for index, count in enumerate((3, 5)):
        ring = guest.ring(index)
        for _ in range(count):
            assert ring.write(0, ring.read(0, MIB // 4)) == OK
    guest.close()
    rig.bridge.wait_for_log("has detached")
    assert "worker=" not in rig.bridge.log() + rig.target.log()
    assert rig.bridge.stop() == rig.target.stop() == 0
    assert rig.target.log().count("worker=0 ") == 1
    lines = re.findall(
        rf"worker=(\d) core={cpu} operations=(\d+) poll_hits=[1-9]\d* poll_misses=\d+"
        r" .* copied_bytes=(\d+)",
        rig.bridge.log(),
    )
    assert [line[:2] for line in lines] == [("0", "6"), ("1", "10")]
    assert all(int(line[2]) < 4096 for line in lines)


def test_a_client_waits_for_a_target_that_starts_later(lab: Lab) -> None:
    rig = Rig(lab, transport="tcp")
    rig.target.stop()
    rig.bridge.stop()
    rig.start_bridge()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(Guest, rig.socket)
        rig.bridge.wait_for_log("the client waits")
        assert not waiting.done()
        rig.start_target()
        assert waiting.result().ring().read(0, 512) == rig.content[:512]
    assert rig.bridge.log().count("trying again") == 1


def test_a_client_of_an_unknown_volume_is_turned_away_with_the_cause(lab: Lab) -> None:
    target = lab.target("--volume", "v=ram:1MiB")
    bridge = lab.bridge("--storage-server", f"{target.address}/absent", "--vhost", "v.sock")
    with pytest.raises(ConnectionResetError):
        Guest(lab.path("v.sock"))
    assert re.search("cannot serve .*absent", bridge.log())


def test_a_reader_takes_no_claim_and_a_second_writer_can_only_read(lab: Lab) -> None:
    rig = Rig(lab)
    other = rig.other_bridge("other.sock")
    late = Guest(lab.path("other.sock")).ring()
    assert late.read(0, 512) == rig.content[:512]

    machine = Guest(rig.socket, tracks=True)
    ring = machine.ring()
    assert late.write(0, BLOCK) == IOERR
    assert re.search(r"bridge-\w+-v\.sock", other.log())
    assert late.read(0, 512) == rig.content[:512]
    assert ring.write(512, BLOCK) == OK
    assert late.read(512, 512) == BLOCK


def test_a_writer_can_follow_another_bridges_client_at_once(lab: Lab) -> None:
    rig = Rig(lab)
    rig.other_bridge("other.sock")
    first, second = Guest(rig.socket), Guest(lab.path("other.sock")).ring()
    assert first.ring().write(0, bytes(512)) == OK
    status = second.begin(WRITE, 0, second.ram.put(BLOCK))
    time.sleep(0.05)
    first.close()
    second.wait()
    assert (second.ram.read(status), rig.stored(0, 512)) == (b"\0", BLOCK)


def test_a_direct_writer_can_follow_a_bridges_client_at_once(lab: Lab) -> None:
    rig = Rig(lab)
    first = Guest(rig.socket)
    assert first.ring().write(0, bytes(512)) == OK
    lab.path("block").write_bytes(BLOCK)
    second = lab.spawn("copy", "block", rig.address)
    rig.target.wait_for_log("is being written by")
    first.close()
    assert (second.wait(), rig.stored(0, 512)) == (0, BLOCK)


def test_a_writer_that_was_forced_out_stays_out_after_a_restart(lab: Lab) -> None:
    rig = Rig(lab)
    loser = Guest(rig.socket, tracks=True)
    ring = loser.ring()
    rig.other_bridge("other.sock", "--force")
    winner = Guest(lab.path("other.sock"))
    assert winner.ring().write(0, BLOCK) == OK
    winner.close()
    assert ring.write(0, bytes(512)) == IOERR
    rig.bridge.kill()
    rig.start_bridge()
    loser.connect()
    loser.start(ring, ring.used_index())
    assert ring.write(0, bytes(512)) == IOERR
    assert rig.stored(0, 512) == BLOCK


@pytest.mark.parametrize("transport", ["shm", "tcp", "ucx"])
def test_a_request_that_a_killed_bridge_had_taken_completes_once(lab: Lab, transport: str) -> None:
    rig = Rig(lab, transport=transport)
    guest = Guest(rig.socket, tracks=True)
    ring = guest.ring(start=1000)
    rig.target.pause()
    stalled = ring.begin(WRITE, 0, guest.ram.put(BLOCK))
    assert ring.request(99) != OK  # Answered by the bridge itself, so it overtakes the first.
    rig.bridge.kill()
    rig.target.resume()
    rig.start_bridge()
    guest.connect()
    guest.start(ring, ring.used_index())
    assert ring.wait() == (0, 1)
    assert guest.ram.read(stalled) == b"\0"
    assert ring.read(0, 512) == BLOCK
    assert ring.request(FLUSH) == OK
    assert (guest.stop(ring), ring.used_index()) == (1004, 1004)


def test_rings_longer_than_the_front_end_announced_keep_their_requests_too(lab: Lab) -> None:
    rig = Rig(lab)
    guest = Guest(rig.socket, tracks=True)  # It announces rings of 256.
    rings = [guest.ring(index, size) for index, size in enumerate((1024, 1024, 256, 512))]
    assert all(ring.request(FLUSH) == OK for ring in rings)
    rig.target.pause()
    for ring in rings:
        ring.free = ring.size - 3 - ring.index
        ring.begin(WRITE, 512 * ring.index, guest.ram.put(BLOCK))
        ring.free = 0
        assert ring.request(99) != OK
    rig.bridge.kill()
    rig.target.resume()
    rig.start_bridge()
    guest.connect()
    for ring in rings:
        guest.start(ring, ring.used_index())
        assert ring.wait() == (ring.size - 3 - ring.index, 1)
    assert [(guest.stop(ring), ring.used_index()) for ring in rings] == [(3, 3)] * 4
    assert rig.stored(0, 2048) == BLOCK * 4


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_guest_sees_only_a_pause_when_the_target_restarts(lab: Lab, transport: str) -> None:
    rig = Rig(lab, transport=transport)
    guest = Guest(rig.socket, tracks=True)
    ring = guest.ring()
    assert ring.write(0, BLOCK) == OK
    rig.target.kill()
    status = ring.begin(WRITE, 512, guest.ram.put(BLOCK))
    rig.start_target()
    ring.wait()
    assert (guest.ram.read(status), ring.request(FLUSH)) == (b"\0", OK)
    assert rig.stored(0, 1024) == BLOCK * 2


def test_a_stop_waits_for_its_requests_and_holds_up_no_other_disk(lab: Lab) -> None:
    slow, fast = (lab.target("--volume", "v=ram:1MiB") for _ in range(2))
    lab.bridge(
        *("--cpu", min(os.sched_getaffinity(0))),
        *("--disk", f"slow.sock={slow.address}", "--disk", f"fast.sock={fast.address}"),
    )
    guest = Guest(lab.path("slow.sock"))
    ring, room = guest.ring(), guest.ram.room(512)
    slow.pause()
    status = ring.begin(READ, 0, room)
    assert ring.request(99) != OK
    guest.begin_stop(ring)
    assert Guest(lab.path("fast.sock")).ring().write(0, BLOCK) == OK
    assert not select.select([guest.socket], [], [], 0.2)[0]
    slow.resume()
    guest.receive()
    assert (guest.ram.read(status), guest.ram.read(room)) == (b"\0", bytes(512))


@pytest.mark.parametrize("transport", ["shm", "tcp", "ucx"])
def test_after_the_stop_timeout_requests_fail_and_their_memory_is_left_alone(
    lab: Lab, transport: str
) -> None:
    rig = Rig(lab, "--stop-timeout", 1, transport=transport)
    guest = Guest(rig.socket, tracks=True)
    ring, room = guest.ring(), guest.ram.room(512)
    assert ring.read(0, 512) == rig.content[:512]
    time.sleep(0.1)  # So that it is not paused in mid-access, which the bridge would wait out.
    rig.target.pause()
    status = ring.begin(READ, 0, room)
    assert ring.request(99) != OK
    position = guest.stop(ring)
    ring.wait()
    assert guest.ram.read(status) == bytes([IOERR])
    assert "--stop-timeout" in rig.bridge.log()
    rig.target.resume()
    guest.start(ring, position)
    assert ring.write(0, BLOCK) == OK
    assert guest.ram.read(room) == bytes([UNANSWERED]) * 512


@pytest.mark.parametrize("tracks", [False, True], ids=["at_a_write", "at_the_start"])
def test_a_claim_that_waits_for_a_dead_target_does_not_hold_up_a_stop(
    lab: Lab, tracks: bool
) -> None:
    rig = Rig(lab, "--stop-timeout", 1)
    guest = Guest(rig.socket, tracks=tracks)
    rig.target.kill()
    rig.bridge.wait_for_log("trying again")
    ring = guest.ring()
    status = ring.begin(WRITE, 0, guest.ram.put(BLOCK))
    time.sleep(0.2)
    position = guest.stop(ring)
    # The write is either still on the ring, or was taken and has failed.
    assert (position, guest.ram.read(status)[0]) in ((0, UNANSWERED), (1, IOERR))
    rig.start_target()
    guest.start(ring, position)
    ring.wait()
    assert ring.write(512, BLOCK) == OK


def test_a_reader_is_not_given_another_volume_by_a_restarted_bridge(lab: Lab) -> None:
    rig = Rig(lab)
    guest = Guest(rig.socket, features=0, tracks=True)
    ring = guest.ring()
    rig.bridge.kill()
    rig.target.kill()
    rig.image.rename(lab.path("old"))
    lab.random_file("image", IMAGE_BYTES, seed=2)
    rig.start_target()
    rig.start_bridge()
    guest.connect()
    guest.start(ring, 0)
    assert [ring.request(READ, 0, guest.ram.room(512)) for _ in range(3)] == [IOERR] * 3
    assert rig.bridge.log().count("not the one that was open") == 1


def test_a_signal_drains_and_exits_and_a_paused_target_makes_that_a_failure(lab: Lab) -> None:
    rig = Rig(lab)
    guest = Guest(rig.socket, tracks=True)
    ring = guest.ring()
    for resumes in (True, False):
        rig.target.pause()
        status = ring.begin(WRITE, 0, guest.ram.put(BLOCK))
        assert ring.request(99) != OK
        rig.bridge.send(signal.SIGTERM)
        assert eventually(lambda: not rig.socket.exists())
        if not resumes:
            break
        rig.target.resume()
        assert rig.bridge.wait() == 0
        ring.wait()
        assert guest.ram.read(status) == b"\0"
        rig.start_bridge()
        guest.connect()
        guest.start(ring, ring.used_index())
    assert rig.bridge.wait() == 1
    assert "v.sock did not drain" in rig.bridge.log()


def test_a_front_end_that_overlooked_a_restart_is_hung_up_on_and_then_goes_on(lab: Lab) -> None:
    rig = Rig(lab)
    guest = Guest(rig.socket, tracks=True)
    ring = guest.ring()
    assert ring.write(0, BLOCK) == OK
    position = guest.stop(ring)
    rig.bridge.stop()
    rig.start_bridge()
    # As QEMU 8.2 resumes a guest: with no negotiation and no memory, but awaiting acknowledgements.
    guest.socket = socket.socket(socket.AF_UNIX)
    guest.socket.settimeout(PATIENCE)
    guest.socket.connect(str(rig.socket))
    assert guest.in_flight
    guest.send(Message.SET_FEATURES, struct.pack("Q", guest.features))
    guest.send(Message.SET_INFLIGHT_FD, *guest.in_flight)
    guest.start(ring, position)
    assert guest.hung_up()
    guest.connect()
    guest.start(ring, position)
    assert (ring.read(0, 512), ring.write(0, BLOCK)) == (BLOCK, OK)
