"""Late writes, takeovers, and targets that come back with less than they had."""

import contextlib
import os
import uuid

import pytest
from fault_rig import Client, Network, Volume
from harness import KIB, MIB, Argument, Lab, eventually
from scenario_rig import TRANSPORTS, HoldingProxy, Target, listen_address
from vhost_guest import FLUSH, IOERR, OK, READ, UNANSWERED, Guest, Message

A, B = b"A" * 4096, b"B" * 4096
FILE = ("--volume", "v=file:v.img,size=16MiB")

each_transport = pytest.mark.parametrize("transport", TRANSPORTS)
each_route = pytest.mark.parametrize("bridged", [False, True], ids=["direct", "bridged"])


def stored(lab: Lab) -> bytes:
    with lab.path("v.img").open("rb") as image:
        return image.read(len(A))


# Only on tcp does all of a connection pass through the address that it was made to.
@each_route
def test_a_write_that_was_held_in_a_proxy_never_lands_after_a_later_one(
    lab: Lab, bridged: bool
) -> None:
    target = lab.target(*FILE)
    with contextlib.closing(HoldingProxy(target.address, marker=A)) as proxy:
        if bridged:
            lab.bridge("--disk", f"v.sock={proxy.address}")
            ring = Guest(lab.path("v.sock"), tracks=True).ring()
        for block in (A, B):
            if bridged:
                assert ring.write(0, block) == OK
            else:
                lab.path("block").write_bytes(block)
                lab.run("copy", "block", proxy.address)
            assert proxy.held and stored(lab) == block
        proxy.release()
        assert stored(lab) == B


@pytest.mark.slow
@each_transport
@each_route
def test_a_writer_that_was_cut_off_and_replaced_is_refused_after_a_restart(
    lab: Lab, transport: str, bridged: bool
) -> None:
    network = None if transport == "shm" else Network(lab)
    prefix = network.prefix if network else ()
    volume = Volume(lab, "v", 4 * KIB)
    listen = [listen_address(transport, 7420), "shm:rival.sock"]
    target = Target(lab, listen, *volume.flags, prefix=prefix)
    if bridged:
        initiator = lab.bridge("--disk", f"v.sock={target.address}", prefix=prefix)
    loser = Client(lab, volume, "vhost:v.sock" if bridged else target.address,
                   "--io-timeout", 0, prefix=prefix)
    if not bridged:
        initiator = loser.process
    loser.await_progress()

    if network:
        network.drop("ip protocol tcp")
    else:  # Nothing can cut shared memory, but a writer that is paused is as silent.
        initiator.pause()
    image = lab.random_file("rival.img", volume.size_bytes)
    lab.run("copy", "--force", image, "shm:rival.sock")
    target.restart()
    if network:
        network.heal()
    else:
        initiator.resume()

    initiator.wait_for_log("has taken volume v over")
    assert loser.process.wait() == 1
    assert volume.path.read_bytes() == image.read_bytes()


@pytest.mark.slow
@each_transport
def test_a_read_that_was_given_up_leaves_its_buffer_alone_and_work_resumes(
    lab: Lab, transport: str
) -> None:
    target = lab.target("--listen", listen_address(transport), *FILE)
    bridge = lab.bridge("--disk", f"v.sock={target.address}", "--io-timeout", 1)
    guest = Guest(lab.path("v.sock"), tracks=True)
    ring, room = guest.ring(), guest.ram.room(256 * KIB)
    # On a loaded machine any request may take a second. The flush ends the access to the memory.
    assert eventually(lambda: ring.write(0, A) == OK and ring.request(FLUSH) == OK)
    target.pause()
    assert ring.request(READ, 0, room) == IOERR
    bridge.wait_for_log("timed out after 1 s")
    guest.stop(ring)
    guest.must(Message.RESET_DEVICE)

    target.resume()
    guest.set_features(guest.features)
    again = guest.ring()
    assert eventually(lambda: again.write(0, B) == OK)
    assert (stored(lab), guest.ram.read(room)) == (B, bytes([UNANSWERED]) * room.size)


def after_a_reboot(lab: Lab) -> list[Argument]:
    """A prefix under which the host seems to have restarted."""
    lab.path("boot_id").write_text(f"{uuid.uuid4()}\n")
    return lab.own_mounts("mount --bind boot_id /proc/sys/kernel/random/boot_id")


@each_transport
@pytest.mark.parametrize("kills_bridge", [False, True], ids=["bridge-lives", "bridge-killed"])
def test_a_guests_flush_fails_once_after_the_targets_host_has_restarted(
    lab: Lab, transport: str, kills_bridge: bool
) -> None:
    target = Target(lab, [listen_address(transport)], *FILE)
    disk = ("--disk", f"v.sock={target.address}")
    bridge = lab.bridge(*disk)
    guest = Guest(lab.path("v.sock"), tracks=True)
    ring = guest.ring()
    assert ring.write(0, A) == OK
    if kills_bridge:
        bridge.kill()
    target.prefix = after_a_reboot(lab)
    target.restart()
    if kills_bridge:
        bridge = lab.bridge(*disk)
        guest.connect()
        guest.start(ring, ring.used_index())
    assert [ring.request(FLUSH), ring.write(0, B), ring.request(FLUSH)] == [IOERR, OK, OK]
    assert "host restarted" in bridge.log()


@each_transport
@pytest.mark.parametrize("reboots", [False, True], ids=["process", "host"])
def test_a_copy_fails_if_the_targets_host_restarts_and_not_if_only_its_process_does(
    lab: Lab, transport: str, reboots: bool
) -> None:
    target = Target(lab, [listen_address(transport)], *FILE)
    os.mkfifo(lab.path("pipe"))
    copy = lab.spawn("copy", "pipe", target.address)
    image = A * (12 * MIB // len(A))
    with lab.path("pipe").open("wb") as pipe:
        pipe.write(image)  # More than the copy can hold, so some of it has been acknowledged.
        if reboots:
            target.prefix = after_a_reboot(lab)
        target.restart()
    assert (copy.wait(), "writes may be lost" in copy.log()) == (int(reboots), reboots)
    assert lab.path("v.img").read_bytes().startswith(image)


@each_transport
def test_a_guest_gets_errors_from_a_ram_volume_that_came_back_empty(
    lab: Lab, transport: str
) -> None:
    target = Target(lab, [listen_address(transport)], "--volume", "v=ram:1MiB")
    bridge = lab.bridge("--disk", f"v.sock={target.address}")
    ring = Guest(lab.path("v.sock"), tracks=True).ring()
    assert ring.write(0, A) == OK
    target.restart()
    assert [ring.request(READ, 0, ring.ram.room(512)), ring.write(0, B)] == [IOERR, IOERR]
    assert "not the one that was open" in bridge.log()
    assert "restart the client to use it" in bridge.log()


each_front_end = pytest.mark.parametrize("tracks", [False, True], ids=["plain", "tracking"])


@pytest.mark.slow
@each_front_end
@pytest.mark.parametrize("reboots", [False, True], ids=["process", "host"])
def test_a_flush_stays_honest_after_a_stop_that_gave_up_on_the_target(
    lab: Lab, tracks: bool, reboots: bool
) -> None:
    target = Target(lab, [listen_address("tcp")], *FILE)
    bridge = lab.bridge("--disk", f"v.sock={target.address}", "--stop-timeout", 1)
    guest = Guest(lab.path("v.sock"), tracks=tracks)
    ring = guest.ring()
    assert ring.write(0, A) == OK
    target.process.kill()
    position = guest.stop(ring)
    bridge.wait_for_log("may not be durable")
    if reboots:
        target.prefix = after_a_reboot(lab)
    target.start()
    guest.start(ring, position)
    assert [ring.request(FLUSH), ring.request(FLUSH)] == [IOERR if reboots else OK, OK]


@pytest.mark.slow
@each_front_end
def test_a_new_ram_volume_is_not_resumed_after_a_stop_that_gave_up_on_the_target(
    lab: Lab, tracks: bool
) -> None:
    target = Target(lab, [listen_address("tcp")], "--volume", "v=ram:1MiB")
    bridge = lab.bridge("--disk", f"v.sock={target.address}", "--stop-timeout", 1)
    guest = Guest(lab.path("v.sock"), tracks=tracks)
    ring = guest.ring()
    assert ring.write(0, A) == OK
    target.process.kill()
    position = guest.stop(ring)
    target.start()
    guest.start(ring, position)
    assert [ring.request(READ, 0, ring.ram.room(512)), ring.write(0, B)] == [IOERR, IOERR]
    assert "not the one that was open" in bridge.log()


@pytest.mark.parametrize("is_told", [False, True], ids=["cut_off", "told"])
def test_a_guest_that_lost_its_volume_stays_out_after_its_bridge_restarts(
    lab: Lab, is_told: bool
) -> None:
    target = Target(lab, [listen_address("tcp")], *FILE)
    disk = ("--disk", f"v.sock={target.address}")
    bridge = lab.bridge(*disk)
    guest = Guest(lab.path("v.sock"), tracks=True)
    ring = guest.ring()
    assert [ring.write(0, A), ring.request(FLUSH)] == [OK, OK]
    lab.path("block").write_bytes(B)
    if not is_told:
        target.process.kill()
        bridge.wait_for_log("trying again")
        assert bridge.stop() == 0
        target.start()
    lab.run("copy", "--force", "block", target.address)
    if is_told:
        bridge.wait_for_log("has taken volume v over")
        assert bridge.stop() == 0
    lab.bridge(*disk)
    guest.connect()
    guest.start(ring, ring.used_index())
    assert ring.write(0, A) == IOERR
    assert stored(lab) == B
