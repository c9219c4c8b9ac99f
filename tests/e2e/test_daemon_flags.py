"""The effect of each flag of `farblock target` and `farblock bridge`."""

import os
import socket
import time

import pytest
from harness import KIB, MIB, eventually

RAM = ("--volume", "v=ram:1MiB")
SERVER = ("--storage-server", "shm:t.sock/v")
LAST_CPU = max(os.sched_getaffinity(0))


def port_of(daemon):
    return int(daemon.address.rpartition(":")[2])


def pinned_threads(daemon):
    """The core of each thread that may run on only one."""
    masks = []
    for task in daemon.threads():
        try:
            masks.append(os.sched_getaffinity(int(task.name)))
        except ProcessLookupError:
            continue
    return sorted(min(mask) for mask in masks if len(mask) == 1)


def test_a_target_serves_each_volume_on_each_listener(lab):
    target = lab.target(
        *("--listen", "tcp://127.0.0.1:0", "--listen", "shm:t.sock"),
        *("--volume", "small=ram:64k,block-size=4k,read-only"),
        *("--volume", "große=file:my disk,, née a.img,size=2MiB"),
    )
    assert port_of(target) != 0 and target.addresses[1] == "shm:t.sock"
    assert lab.path("my disk, née a.img").stat().st_size == 2 * MIB
    for address in target.addresses:
        small, large = (lab.json("info", f"{address}/{name}") for name in ("small", "große"))
        keys = ("size_bytes", "block_size_bytes", "read_only")
        assert [small[key] for key in keys] == [64 * KIB, 4096, True]
        assert [large[key] for key in keys] == [2 * MIB, 512, False]


@pytest.mark.parametrize(
    "flags, size_bytes, block_bytes",
    [
        ((), 128 * 4096, 4096),
        (("--block-count", 10), 10 * 4096, 4096),
        (("--block-size", 512), 128 * 512, 512),
        (("--block-count", 3, "--block-size", "64k"), 3 * 65536, 65536),
    ],
)
def test_with_no_volume_a_target_serves_blocks_of_ram(lab, flags, size_bytes, block_bytes):
    info = lab.json("info", lab.target(*flags).address)
    assert (info["size_bytes"], info["block_size_bytes"]) == (size_bytes, block_bytes)


@pytest.mark.parametrize("flags", [(), ("--volume", "v=ram:512k")])
def test_binary_content_is_the_first_content_and_its_file_never_changes(lab, flags):
    content = lab.random_file("content", 100_000).read_bytes()
    target = lab.target("--binary-content", "content", *flags)
    lab.run("copy", target.address, "out")
    assert lab.path("out").read_bytes() == content.ljust(512 * KIB, b"\0")
    lab.run("copy", lab.random_file("other", 4096, seed=2), target.address)
    assert target.stop() == 0
    assert lab.path("content").read_bytes() == content


def test_binary_content_that_does_not_fit_or_exist_is_refused(lab):
    lab.random_file("content", 512 * KIB + 1)
    flags = ("target", "--listen", "shm:t.sock", "--binary-content")
    assert "longer than the volume's 524288" in lab.run(*flags, "content", status=1).stderr
    assert "cannot open absent" in lab.run(*flags, "absent", status=1).stderr


def test_listen_port_takes_every_address(lab):
    network = lab.own_network()
    target = lab.target("--listen-port", 0, "--insecure", prefix=network)
    assert "(asked for tcp://[::]:0)" in target.log() or "tcp://0.0.0.0:0)" in target.log()
    for host in ("127.0.0.1", "127.0.0.2"):
        info = lab.json("info", f"tcp://{host}:{port_of(target)}", prefix=network)
        assert info["size_bytes"] == 512 * KIB


def test_the_three_doca_command_lines_work_together(lab):
    lab.random_file("content", 64 * 512)
    network = lab.own_network()
    target = lab.target(
        *("--listen-port", 0, "--cpu", LAST_CPU, "--binary-content", "content"),
        *("--block-count", 64, "--block-size", 512, "--insecure"),
        prefix=network,
    )
    bridge = lab.bridge(
        *("--storage-server", f"127.0.0.1:{port_of(target)}", "--cpu", LAST_CPU, "-r", "3b:00.0"),
        prefix=network,
    )
    assert bridge.address == f"vhost:{lab.runtime_folder}/doca_storage_comch"
    assert "warning: --representor 3b:00.0 has no effect" in bridge.log()
    result = lab.json(
        *("bench", "--execution-strategy", "read_only_data_validity_test"),
        *("--storage-plain-content", "content"),
    )
    assert result["errors"] == 0 and result["verify"]["checked_bytes"] == 64 * 512


def test_command_channel_name_is_a_socket_in_the_runtime_folder(lab):
    lab.bridge("--storage-server", lab.target().address, "--command-channel-name", "mine")
    assert (lab.runtime_folder / "mine").is_socket()
    result = lab.json("bench", "--command-channel-name", "mine", "--operations", 10)
    assert result["operations"] == 10


@pytest.mark.parametrize("daemon", [("target", "--listen", "shm:u.sock"), ("bridge", *SERVER)])
def test_each_cpu_flag_gives_one_pinned_worker(lab, daemon):
    cpus = sorted(os.sched_getaffinity(0))[-2:]
    if len(cpus) < 2:
        pytest.skip("pinning cannot be seen on one core")
    unpinned = lab.daemon(*daemon)
    assert pinned_threads(unpinned) == []
    assert f"workers: {min(len(os.sched_getaffinity(0)), 4)}, unpinned" in unpinned.log()
    assert unpinned.stop() == 0
    pinned = lab.daemon(*daemon, "--cpu", cpus[0], "--cpu", cpus[1])
    assert pinned_threads(pinned) == cpus
    assert f"workers: 2, pinned to cores {cpus[0]}, {cpus[1]}" in pinned.log()


def test_a_bridge_offers_each_disk_on_its_socket(lab):
    lab.target("--listen", "shm:t.sock", "--volume", "a=ram:1MiB", "--volume", "b=ram:2MiB")
    bridge = lab.bridge(
        *("--disk", "b.sock=shm:down.sock/b,shm:t.sock/b"),
        *("--storage-server", "shm:down.sock/a", "--storage-server", "shm:t.sock/a"),
        *("--vhost", "a.sock"),
    )
    assert bridge.addresses == ["vhost:a.sock", "vhost:b.sock"]
    assert [lab.json("info", disk)["size_bytes"] for disk in bridge.addresses] == [MIB, 2 * MIB]


def test_control_timeout_bounds_the_wait_for_a_silent_target(lab):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        bridge = lab.bridge("--disk", f"v.sock={address}", "--control-timeout", 0.2)
        lab.spawn("info", bridge.address)
        bridge.wait_for_log("within 0.2 s")


def test_io_timeout_fails_requests_that_otherwise_wait_for_the_target(lab):
    target = lab.target(*RAM)
    clients = []
    for name, flags in (("patient", ()), ("hasty", ("--io-timeout", 0.3))):
        bridge = lab.bridge("--disk", f"{name}.sock={target.address}", *flags)
        clients.append(lab.spawn("bench", bridge.address, "--seconds", 600, "--depth", 1))
    target.wait_for_log("attached bridge-", count=2)
    time.sleep(0.5)
    target.kill()
    assert clients[1].wait() == 1
    assert "timed out after 0.3 s" in bridge.log()
    assert clients[0].running()


def test_stop_timeout_ends_the_wait_for_a_paused_target(lab):
    target = lab.target(*RAM)
    bridge = lab.bridge("--disk", f"v.sock={target.address}", "--stop-timeout", 0.3)
    client = lab.spawn("bench", bridge.address, "--pattern", "write", "--seconds", 600)

    def has_written():
        served = [one for one in lab.json("status")["daemons"] if one["pid"] == target.pid]
        return served[0]["volumes"][0]["io"]["written_bytes"] > 0

    assert eventually(has_written)
    target.pause()
    client.kill()
    bridge.wait_for_log("waiting for 0.3 s (--stop-timeout)")


def test_force_takes_the_volume_from_its_writer(lab):
    target = lab.target(*RAM)
    writer = lab.spawn("bench", target.address, "--pattern", "write", "--seconds", 600)
    target.wait_for_log("attached")
    source = lab.random_file("source", 64 * KIB)
    polite = lab.bridge("--disk", f"polite.sock={target.address}")
    lab.run("copy", source, polite.address, "--io-timeout", 0.5, status=1)
    assert polite.stop() == 0 and writer.running()

    forceful = lab.bridge("--disk", f"forceful.sock={target.address}", "--force")
    lab.run("copy", source, forceful.address)
    assert writer.wait() == 1
    lab.run("copy", target.address, "out")
    assert lab.path("out").read_bytes().startswith(source.read_bytes())


def test_daemons_log_their_version_and_settings_unless_the_level_hides_them(lab):
    version = lab.run("--version").stdout.strip()
    rdma = ("--traffic-class", 106, "--service-level", 3, "--shared-receive-queue")
    target = lab.target(*RAM, *rdma)
    bridge = lab.bridge(*SERVER, "--vhost", "v.sock", "--stop-timeout", 7, *rdma)
    for daemon in (target, bridge):
        assert version in daemon.log()
        assert "traffic class 106, service level 3, shared receive queue" in daemon.log()
    assert "volume v: ram:1048576,block-size=512" in target.log()
    assert f"listening on {target.address}" in target.log()
    assert "control 5 s, stop 7 s" in bridge.log()
    assert "disk v.sock: shm:t.sock/v" in bridge.log()

    assert lab.target("--log-level", "warning").log() == ""
    assert lab.bridge(*SERVER, "-r", "x", "--log-level", "error").log() == ""


@pytest.mark.parametrize(
    "daemon", [("target", "--listen", "shm:a.sock"), ("bridge", *SERVER, "--vhost", "a.sock")]
)
def test_sockets_are_for_their_owner_unless_a_mode_and_a_group_say_otherwise(lab, daemon):
    group = 4242 if os.geteuid() == 0 else max(os.getgid(), *os.getgroups())
    for flags, mode, owning_group in (
        ((), 0o600, os.getegid()),
        (("--socket-mode", "0660", "--socket-group", group), 0o660, group),
    ):
        process = lab.daemon(*daemon, *flags)
        status = lab.path("a.sock").stat()
        assert (status.st_mode & 0o777, status.st_gid) == (mode, owning_group)
        assert process.stop() == 0
    assert "no-such-group" in lab.run(*daemon, "--socket-group", "no-such-group", status=1).stderr


def test_tools_take_several_paths_to_one_volume(lab):
    lab.target("--listen", "shm:a,b.sock", *RAM)
    paths = "shm:down.sock/v,shm:a,,b.sock/v"
    assert lab.json("info", paths)["size_bytes"] == MIB
    lab.run("copy", lab.random_file("in", MIB), paths)
    lab.run("copy", paths, "out")
    assert lab.path("out").read_bytes() == lab.path("in").read_bytes()
    assert lab.json("bench", paths, "--verify", "--operations", 10)["operations"] == 10
    assert "share a transport" in lab.run("info", f"{paths},tcp://127.0.0.1:1", status=2).stderr


def test_a_device_that_is_not_there_is_an_error_and_not_a_fall_back_to_tcp(lab):
    done = lab.run("target", "--listen-port", 0, "--insecure", "--device", "absent0", status=1)
    assert done.stdout == "" and "rdma" in done.stderr.splitlines()[-1].lower()


@pytest.mark.parametrize(
    "arguments, words",
    [
        (("target", "--volume", "ram:1M"), "NAME=ram:SIZE"),
        (("target", "--volume", "file:a.img,size=1M"), "NAME=file:PATH"),
        (("target", "--volume", "v=disk:1"), "file:PATH"),
        (("target", "--volume", "v=ram:1M,fast"), "read-only"),
        (("target", "--volume", "v=ram:1M,writer=a"), "readers=KEY+KEY, writers=KEY+KEY, size="),
        (("target", "--volume", "v=ram:1M,two\nlines"), "read-only"),
        (("target", "--volume", "v=ram:1MB"), "4KiB"),
        (("target", "--volume", "a/b=ram:1M"), "no slash"),
        (("target", "--volume", "=ram:1M"), "cannot name a volume"),
        (("target", *RAM, "--volume", "v=file:new.img,size=1M"), "two volumes are named v"),
        (("target", "--volume", "v=file:new.img,size=1M", "--listen", "7420"), "tcp://HOST"),
        (("target", "--listen-port", 65536), "65535"),
        (("target", "--block-count", 0), "--block-count"),
        (("target", "--block-size", 1000), "power of two"),
        (("target", *RAM, "--block-size", 512), "NAME=ram:SIZE,block-size=SIZE"),
        (("target", "--volume", "v=file:a", "--binary-content", "a"), "exactly one ram:"),
        (("target", "--volume", "v=ram:1M,writers=a+"), "writers=alice+bob"),
        (("target", "--volume", "v=ram:1M,readers=a"), "no key has that name"),
        (("target", "--socket-mode", 999), "0660"),
        (("target", "--socket-mode", "0060"), "0660"),
        (("target", "--metrics", "here"), "PORT"),
        (("target", "--cpu", 99999), "choose from"),
        (("target", "--log-level", "loud"), "warning"),
        (("bridge",), "--storage-server ADDRESS --vhost SOCKET"),
        (("bridge", "--disk", "a.sock=shm:t.sock", "--vhost", "b"), "--storage-server is missing"),
        (("bridge", "--storage-server", "t.sock", "--vhost", "a.sock"), "tcp://HOST"),
        (("bridge", "--disk", "shm:t.sock"), "SOCKET=ADDRESS"),
        (("bridge", "--disk", "a=shm:t.sock", "--disk", "a=shm:u.sock"), "two disks"),
        (("bridge", "--disk", "a.sock=shm:t.sock,tcp://127.0.0.1:1"), "share a transport"),
        (("bridge", "--disk", "a.sock=vhost:b.sock"), "shm:"),
        (("bridge", *SERVER, "--vhost", "a", "--command-channel-name", "b"), "give one"),
        (("bridge", *SERVER, "--vhost", "vhost:a.sock"), "the socket's path alone"),
        (("bridge", *SERVER, "--command-channel-name", "../b"), "no slash"),
        (("bridge", *SERVER, "--vhost", "a", "--control-timeout", 0), "--control-timeout"),
        (("bridge", *SERVER, "--vhost", "a", "--service-level", 16), "15"),
        (("bridge", *SERVER, "--vhost", "a", "--cpu", 99999), "choose from"),
    ],
)
def test_wrong_usage_gets_one_line_with_the_right_form_and_touches_nothing(lab, arguments, words):
    done = lab.run(*arguments, status=2)
    assert done.stdout == "" and done.stderr.count("\n") == 1 and words in done.stderr
    assert [path for path in lab.folder.rglob("*") if not path.is_dir()] == []
