"""Configuration files: what they can say, their errors, and --check."""

import re

import pytest
from harness import KIB, MIB, ROOT, Lab

TARGET = """\
listen = ["shm:t.sock", "tcp://127.0.0.1:0"]
key-file = ["ma clé.key"]
socket-mode = 0o640

[[volume]]
name = "small"
ram = "64 kib"
block-size = 4096
read-only = true
readers = "ma clé"

[[volume]]
name = "große"
file = "disques/my disk, née a.img"
size = "2MIB"
direct = false
writers = ["ma clé"]
"""

BRIDGE = """\
io-timeout = 2.5
log-level = "INFO"

[[disk]]
socket = "disques/vm.sock"
address = ["shm:down.sock/große", "shm:t.sock/große"]
key-file = "ma clé.key"
"""


def files_of(lab: Lab) -> set[str]:
    return {str(path) for path in lab.folder.rglob("*")}


def write_both(lab: Lab, encoding: str = "utf-8", newline: str = "\n") -> None:
    lab.path("été/disques").mkdir(parents=True)
    lab.key("été/ma clé")
    for name, text in (("target", TARGET), ("bridge", BRIDGE)):
        lab.path(f"été/{name}.toml").write_text(text, encoding, newline=newline)


@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_both_daemons_run_from_files_whose_paths_are_relative_to_them(lab, encoding, newline):
    write_both(lab, encoding, newline)
    target = lab.target("--config", "été/target.toml")
    bridge = lab.bridge("--config", "été/bridge.toml")
    assert (target.address, bridge.address) == ("shm:été/t.sock", "vhost:été/disques/vm.sock")
    assert lab.path("été/t.sock").stat().st_mode & 0o777 == 0o640
    assert "I/O timeout 2.5 s" in bridge.log()
    small = lab.json("info", f"{target.addresses[1]}/small", *lab.key("été/ma clé"))
    keys = ("size_bytes", "block_size_bytes", "read_only")
    assert [small[key] for key in keys] == [64 * KIB, 4096, True]
    lab.run("copy", lab.random_file("image", 2 * MIB), bridge.address)
    image = lab.path("été/disques/my disk, née a.img")
    assert image.read_bytes() == lab.path("image").read_bytes()


def test_check_creates_nothing_and_works_beside_the_running_daemon(lab):
    write_both(lab)
    before = files_of(lab)
    checks = [(name, "--config", f"été/{name}.toml", "--check") for name in ("target", "bridge")]
    for check in (*checks, ("bridge", "--storage-server", "shm:t.sock", "--check")):
        assert lab.run(*check).stdout == "the settings are valid\n"
    assert files_of(lab) == before
    lab.target("--config", "été/target.toml")
    lab.run(*checks[0])


@pytest.mark.parametrize(
    "volume", ['file = "absent.img"', 'file = "absent/a.img"\nsize = "1M"', 'file = "."']
)
def test_check_finds_a_volume_that_could_not_be_opened(lab, volume):
    lab.path("t.toml").write_text(f'\n[[volume]]\nname = "vm"\n{volume}\n')
    done = lab.run("target", "--config", "t.toml", "--check", status=1)
    assert "t.toml:2: volume vm: " in done.stderr


@pytest.mark.parametrize("daemon", ["target", "bridge"])
def test_the_packaged_examples_are_valid_also_with_their_comments_taken_up(lab, daemon):
    path = ROOT / f"packaging/{daemon}.toml"
    lab.run(daemon, "--config", path, "--check")
    lab.key("host1")
    text = re.sub(r"^listen.*", "", path.read_text(), flags=re.M).replace("/var/lib/farblock/", "")
    lab.path("pool").mkdir()
    fuller = re.sub(r"^# (?=\[|[\w-]+ = )", "", text, flags=re.M)
    assert "\nkey-file" in fuller
    lab.path("fuller.toml").write_text(fuller)
    lab.run(daemon, "--config", "fuller.toml", "--check")


def test_the_manual_s_examples_are_valid(lab):
    page = (ROOT / "docs/configuration.md").read_text()
    examples = re.findall(r"```toml\n(# (target|bridge)\.toml\n.*?)```", page, flags=re.S)
    assert {daemon for _, daemon in examples} == {"target", "bridge"}
    for text, daemon in examples:
        for name in re.findall(r"([\w-]+)\.key", text):
            lab.key(name)
        lab.path("example.toml").write_text(text)
        lab.run(daemon, "--config", "example.toml", "--check")


@pytest.mark.parametrize("daemon", ["target", "bridge"])
def test_every_flag_is_a_key(lab, daemon):
    flags = set(re.findall(r"^  (?:-\w,)?--([\w-]+)", lab.run(daemon, "--help").stdout, re.M))
    assert len(flags) > 15
    for flag in flags - {"help", "config", "check"}:
        lab.path("a.toml").write_text(f"{flag} = {{}}\n")
        done = lab.run(daemon, "--config", "a.toml", "--check", status=2)
        assert f"a.toml:1: {flag}: " in done.stderr


def test_a_flag_replaces_the_key_of_its_name(lab):
    lab.path("t.toml").write_text('listen = ["shm:a.sock", "shm:b.sock"]\nvolume = "v=ram:3M"\n')
    target = lab.target("--config", "t.toml", "--listen", "shm:c.sock")
    assert target.addresses == ["shm:c.sock"]
    assert lab.json("info", "shm:c.sock/v")["size_bytes"] == 3 * MIB


def test_every_duration_may_have_a_unit(lab):
    lab.path("b.toml").write_text('io-timeout = "30s"\ncontrol-timeout = "1500ms"\n'
                                  '[[disk]]\nsocket = "a.sock"\naddress = "shm:t.sock"\n'
                                  '[[disk]]\nsocket = "b.sock"\naddress = "shm:t.sock"\n'
                                  'io-timeout = "1h"\n')
    log = lab.bridge("--config", "b.toml", "--stop-timeout", "2min").log()
    assert "control 1.5 s, stop 120 s" in log
    limits = re.findall(r"disk (\w)\.sock: .* I/O timeout (\d+) s", log)
    assert limits == [("a", "30"), ("b", "3600")]


@pytest.mark.parametrize("daemon, typed, meant", [
    ("target", "--lisen", "--listen"), ("bridge", "--iotimeout", "--io-timeout"),
    ("bridge", "--colour", None),
])
def test_a_mistyped_flag_gets_the_nearest_one_unless_that_is_far_off(lab, daemon, typed, meant):
    refusal = lab.run(daemon, typed, "1", status=2).stderr
    assert re.findall("nearest valid one is '(.*?)'", refusal) == ([meant] if meant else [])


VOLUME = '[[volume]]\nname = "v"\n'
DISK = '[[disk]]\nsocket = "v.sock"\n'


@pytest.mark.parametrize("daemon, text, line, words", [
    ("target", '\nlisen = "shm:t"', 2, "unknown key 'lisen'; the nearest valid one is 'listen'"),
    ("target", 'LOG_LEVEL = "info"', 1, "'log-level'"),
    ("target", 'key = "a.key"', 1, "'key-file'"),
    ("target", '[[volumes]]\nname = "v"', 1, "'volume'"),
    ("target", VOLUME + 'ram = "1M"\nreadonly = true', 4, "'read-only'"),
    ("target", VOLUME + 'path = "a.img"', 3, "unknown key 'path'; the nearest valid one is 'file'"),
    ("target", VOLUME + 'device = "/dev/sdq"', 3, "the nearest valid one is 'file'"),
    ("target", VOLUME + 'colour = "red"', 3, "'colour'; this table's keys are name, ram, file"),
    ("target", 'colour = "red"', 1, "'colour'; above the first [[table]], the keys are the flags"),
    ("target", VOLUME + 'ram = "1M"\nlisten = "shm:t"', 4, "above the first [[table]]"),
    ("target", '[volume.vm]\nram = "1M"', 1, "[[volume]]"),
    ("target", 'listen = [\n"shm:t",\n"7420"]', 3, "tcp://HOST"),
    ("target", '\nlisten = "tcp://192.0.2.1"', 2, 'key-file = "PATH"'),
    ("target", 'insecure = "false"', 1, "true or false"),
    ("target", 'log-level = ["info", "debug"]', 1, "one value"),
    ("target", "device = true", 1, 'device = "DEVICE"'),
    ("target", 'device = "a\\u0000b"', 1, "NUL"),
    ("target", "cpu = [0, -1]", 1, "whole number"),
    ("target", "cpu = [[0]]", 1, "a list of those"),
    ("target", "socket-mode = 0660", 1, "in quotes"),
    ("target", "\nlisten = shm:t", 2, "in quotes"),
    ("target", "listen = \u201cshm:t\u201d", 1, "curly"),
    ("target", 'listen = "shm:t"\nlisten = "shm:u"', 2, "with a list"),
    ("target", "[volume]\n[volume]", 2, "in double brackets"),
    ("target", "cpu = 0\rcpu = 1", 1, "CRLF"),
    ("target", 'device = ""', 1, "it is empty"),
    ("target", "\ufeff\n", 1, "the file is empty"),
    ("target", "listen: shm", 1, "KEY = VALUE"),
    ("target", "a." * 100_000 + "a = 1", 1, "dots"),
    ("target", "a = " + "[" * 100_000, 1, "depth"),
    ("target", VOLUME, 1, "exactly one of ram, file and rbd"),
    ("target", VOLUME + 'ram = "1M"\nfile = "a"', 4, "exactly one"),
    ("target", '[[volume]]\nram = "1M"', 1, "no name"),
    ("target", VOLUME + 'ram = "1GB"', 3, "1GiB"),
    ("target", VOLUME + 'ram = "1M"\nshared = true\nblock-size = 1000', 5, "power of two"),
    ("target", VOLUME + 'direct = true\nram = "1M"', 3, "file:"),
    ("target", VOLUME + 'file = "~/a.img"', 1, "not expanded"),
    ("target", VOLUME + 'ram = "1M"\nwriters = []', 4, "lists nobody"),
    ("target", "\n" + VOLUME + 'ram = "1M"\nwriters = ["bob"]', 2, "no key has that name"),
    ("target", 2 * (VOLUME + 'ram = "1M"\n'), 4, "two volumes are named v"),
    ("bridge", "iotimeout = 1", 1, "'io-timeout'"),
    ("bridge", 'io-timeout = "soon"', 1, "30s"),
    ("bridge", '[[disk]]\npath = "v.sock"', 2, "the nearest valid one is 'socket'"),
    ("bridge", DISK, 1, "add address"),
    ("bridge", DISK + 'addresses = ["shm:t"]', 3, "'address'"),
    ("bridge", DISK + 'address = ["shm:t",\n"tcp://127.0.0.1"]', 4, "share a transport"),
    ("bridge", 2 * (DISK + 'address = "shm:t"\n'), 5, "two disks"),
], ids=lambda value: str(value)[:24])
def test_an_error_gives_the_file_the_line_and_the_remedy(lab, daemon, text, line, words):
    lab.path("a.toml").write_text(text)
    done = lab.run(daemon, "--config", "a.toml", "--check", status=2)
    assert done.stderr.startswith(f"farblock {daemon}: a.toml:{line}: ") and words in done.stderr
    assert done.stdout == "" and done.stderr.count("\n") == 1


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "latin-1"])
def test_another_encoding_is_named_as_the_fault(lab, encoding):
    lab.path("a.toml").write_text('listen = "shm:été"\n', encoding)
    refusal = lab.run("target", "--config", "a.toml", "--check", status=2).stderr
    assert "a.toml:1: " in refusal and "as UTF-8" in refusal


def test_what_is_no_file_of_settings_is_refused(lab):
    assert "cannot open absent" in lab.run("target", "--config", "absent", status=1).stderr
    assert "directory" in lab.run("target", "--config", ".", status=None).stderr
    assert "over 4 MiB" in lab.run("target", "--config", "/dev/zero", status=2).stderr
