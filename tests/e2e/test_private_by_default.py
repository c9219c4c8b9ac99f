"""What other local users and core files get of a volume with default settings: nothing."""

from __future__ import annotations

import os
import resource
import shutil
import signal
import struct
from pathlib import Path

import pytest
from harness import BUILD, FARBLOCK, MIB, Argument, Lab, Process, require_program, skip_required
from vhost_guest import OK, Guest, Region

SERVICE, OTHER = 54321, 54322
REFUSAL = "admits only its own user and root"


class Users:
    """Runs a copy of the program, which all can reach, as any user."""

    def __init__(self, lab: Lab) -> None:
        if os.geteuid() != 0:
            skip_required("only root can act as other users")
        lab.folder.chmod(0o755)
        self.lab = lab
        self.program = Path(shutil.copy(FARBLOCK, lab.folder))
        if (BUILD / "libfarblock-ucx.so").exists():
            shutil.copy(BUILD / "libfarblock-ucx.so", lab.folder)

    def command(self, user: int) -> list[Argument]:
        ids = (f"--reuid={user}", f"--regid={user}", "--clear-groups")
        return [require_program("setpriv"), *ids, self.program]

    def target(self, *arguments: Argument, prefix: tuple[Argument, ...] = ()) -> Process:
        target = self.lab.spawn_program(*prefix, *self.command(SERVICE), "target", *arguments)
        target.wait_until_ready()
        return target

    def refusal(self, user: int, address: str, *flags: str) -> str:
        """Empty if the user gets in."""
        done = self.lab.run_program(*self.command(user), "info", address, *flags, status=None)
        assert (done.returncode == 0) == ("KiB" in done.stdout)
        return "" if done.returncode == 0 else str(done.stderr)


def check_admission(users: Users, address: str) -> None:
    assert users.refusal(SERVICE, address) == users.refusal(0, address) == ""
    refusal = users.refusal(OTHER, address)
    assert REFUSAL in refusal and f"user {OTHER}" in refusal and "--insecure" in refusal


@pytest.mark.parametrize("host", ["tcp://127.0.0.1", "tcp://127.0.0.2", "tcp://[::1]"])
def test_a_keyless_target_on_loopback_admits_only_its_own_user_and_root(
    lab: Lab, host: str
) -> None:
    users = Users(lab)
    target = users.target("--listen", f"{host}:0")
    check_admission(users, target.address)
    if host == "tcp://127.0.0.1":
        check_admission(users, target.address.replace("127.0.0.1", "[::ffff:127.0.0.1]"))


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]"])
def test_without_sock_diag_the_user_is_found_in_proc_and_with_neither_nobody_gets_in(
    lab: Lab, host: str
) -> None:
    users = Users(lab)
    # strace cannot fail socket() for one family only, but the question to sock_diag is 72 bytes
    # long and is the first thing that a worker sends.
    strace = (require_program("strace"), "-fo", "/dev/null", "-e", "trace=sendto", "-e")
    no_diag = (*strace, "inject=sendto:error=EPERM:when=1")
    flags = ("--listen", f"tcp://{host}:0", "--cpu", min(os.sched_getaffinity(0)))
    assert f"user {OTHER}" in users.refusal(OTHER, users.target(*flags, prefix=no_diag).address)
    assert users.refusal(SERVICE, users.target(*flags, prefix=no_diag).address) == ""
    hide_proc = ("unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /proc && exec "$@"', "-")
    blind = users.target(*flags, prefix=(*no_diag, *hide_proc))
    assert "cannot tell which user" in users.refusal(SERVICE, blind.address)


def test_a_key_or_insecure_lets_others_in_and_a_reload_puts_them_out(lab: Lab) -> None:
    users = Users(lab)
    settings = 'listen = ["tcp://127.0.0.1:0"]\n{}\n[[volume]]\nname = "v"\nram = "512KiB"\n'
    lab.path("t.toml").write_text(settings.format("insecure = true"))
    target = users.target("--config", "t.toml")
    assert users.refusal(OTHER, target.address) == ""
    bench = ("bench", target.address, "--seconds", 600, "--depth", 1, "--io-timeout", 1)
    other = lab.spawn_program(*users.command(OTHER), *bench)
    target.wait_for_log(f"-{other.pid}-")
    lab.path("t.toml").write_text(settings.format(""))
    target.send(signal.SIGHUP)
    assert other.wait() == 1 and REFUSAL in other.log()

    for user in (SERVICE, OTHER):
        os.chown(shutil.copy(lab.path(lab.key("k")[1]), lab.path(f"{user}.key")), user, user)
    keyed = users.target("--listen", "tcp://127.0.0.1:0", "--key-file", f"{SERVICE}.key")
    assert users.refusal(OTHER, keyed.address, "--key-file", f"{OTHER}.key") == ""


def test_a_client_does_not_talk_to_another_user_s_abstract_socket(lab: Lab) -> None:
    users = Users(lab)
    target = users.target("--listen", f"shm:@{lab.folder.name}")
    assert users.refusal(SERVICE, target.address) == users.refusal(0, target.address) == ""
    assert f"belongs to user {SERVICE}" in users.refusal(OTHER, target.address)


def test_what_the_daemons_create_is_for_their_user_alone_whatever_the_umask(lab: Lab) -> None:
    no_umask = ("sh", "-c", 'umask 0 && exec "$@"', "-")
    volume = ("--volume", "v=file:v.img,size=1MiB")
    target = lab.target("--listen", "shm:t.sock", *volume, prefix=no_umask)
    lab.bridge("--disk", f"v.sock={target.address}", prefix=no_umask)
    lab.run("keygen", "k.key", prefix=no_umask)
    assert Guest(lab.path("v.sock"), tracks=True).ring().write(0, bytes(512)) == OK
    made = [lab.path(name) for name in ("t.sock", "v.sock", "v.img", "k.key")]
    for folder in (lab.runtime_folder, lab.state_folder):
        assert any(folder.iterdir())
        made += [folder, *folder.iterdir()]
    assert [path for path in made if path.stat().st_mode & 0o077] == []


def test_a_ram_volume_s_own_pages_are_lent_to_no_other_user(lab: Lab) -> None:
    """Whoever holds a spliced page sees later writes to it, also after being disconnected."""
    users, trace = Users(lab), lab.path("trace")
    strace = (require_program("strace"), "-fo", trace, "-e", "trace=vmsplice")
    flags = ("--listen", "tcp://127.0.0.1:0", "--insecure", "--volume", "v=ram:1MiB")
    target = users.target(*flags, prefix=strace)
    for user, spliced in ((OTHER, False), (SERVICE, True)):
        reads = ("bench", target.address, "--io-size", "256KiB", "--operations", 8)
        lab.run_program(*users.command(user), *reads)
        assert ("vmsplice(" in trace.read_text()) == spliced


def abort_and_take_core(lab: Lab, process: Process) -> bytes:
    resource.prlimit(process.pid, resource.RLIMIT_CORE, (1024 * MIB, 1024 * MIB))
    process.send(signal.SIGABRT)
    ended = os.waitid(os.P_PID, process.pid, os.WEXITED)
    process.popen.returncode = 0  # The lab would take it for a crash.
    assert ended and ended.si_code == os.CLD_DUMPED
    (core,) = lab.folder.glob("core*")
    content = core.read_bytes()
    core.unlink()
    return content


def memory_in(core: bytes) -> bytes:
    """Its PT_LOAD segments, without the notes that hold the registers and the mappings' names."""
    (table,), (count,) = struct.unpack_from("Q", core, 32), struct.unpack_from("H", core, 56)
    segments = list(struct.iter_unpack("I4xQ16xQ16x", core[table : table + 56 * count]))
    loads = [core[at : at + size] for kind, at, size in segments if kind == 1]
    assert loads
    return b"".join(loads)


@pytest.mark.parametrize("listen", ["shm:t.sock", "tcp://127.0.0.1:0"])
def test_core_files_hold_no_memory(lab: Lab, listen: str) -> None:
    pattern = Path("/proc/sys/kernel/core_pattern").read_text()
    lab.random_file("image", 8 * MIB)
    target = lab.target("--listen", listen, "--volume", "v=file:image", *lab.key("k"))
    bridge = lab.bridge("--disk", f"v.sock={target.address}", *lab.key("k"))
    guest = Guest(lab.path("v.sock"), ram=Region(MIB, 256 * MIB))
    ring, secret = guest.ring(), os.urandom(4096)
    for size in (512, 4096, MIB):
        assert ring.write(0, (secret * 256)[:size]) == OK
        assert ring.read(0, size) == (secret * 256)[:size]
    allocated = os.fstat(guest.ram.fd).st_blocks
    for daemon in (bridge, target):
        assert int(Path(f"/proc/{daemon.pid}/coredump_filter").read_text(), 16) == 0x10
        if not pattern.startswith("core") or "/" in pattern:
            continue  # This machine puts its core files out of our reach.
        core = abort_and_take_core(lab, daemon)
        assert core.startswith(b"\x7fELF") and len(core) < 2 * MIB
        # A vector register holds up to 64 bytes of the last copy.
        assert not any(secret[at : at + 512] in core for at in range(0, 4096, 512))
        # That name is on the stack and the heap.
        assert lab.env["XDG_STATE_HOME"].encode() not in memory_in(core)
    assert os.fstat(guest.ram.fd).st_blocks == allocated
