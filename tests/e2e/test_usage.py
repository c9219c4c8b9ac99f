"""The program as a whole: help, version, and one line with status 2 for wrong usage."""

import re

import pytest
from harness import Lab

# Nothing listens there, so a command that got past its flags would end with status 1.
DISK = "vhost:none.sock"


def test_version(lab: Lab) -> None:
    assert re.fullmatch(r"farblock \d+\.\d+\.\d+\n", lab.run("--version").stdout)


def test_every_listed_command_has_help(lab: Lab) -> None:
    commands = re.findall(r"^  (\w[\w-]*) ", lab.run("--help").stdout.split("Commands:")[1], re.M)
    assert {"info", "copy", "bench"} <= set(commands)
    for command in commands:
        assert f"Usage: farblock {command} " in lab.run(command, "--help").stdout


def test_output_that_cannot_be_written_is_a_failure(lab: Lab) -> None:
    with open("/dev/full", "wb") as full:
        assert "standard output" in lab.run("--version", stdout=full, status=1).stderr


@pytest.mark.parametrize("arguments, words", [
    ("", "copy|bench"),
    ("cpy a b", "unknown command 'cpy'; the nearest valid one is 'copy'"),
    ("--bogus", "unknown flag '--bogus'; usage"),
    ("info", "ADDRESS is missing; usage: farblock info ADDRESS"),
    (f"info {DISK} more", "unexpected argument 'more'"),
    (f"info {DISK} bench", "unexpected argument 'bench'"),
    (f"info {DISK} --jsn", "unknown flag '--jsn'; the nearest valid one is '--json'"),
    (f"info {DISK} -json", "the nearest valid one is '--json'"),
    (f"info --keyfile=k {DISK}", "the nearest valid one is '--key-file'"),
    (f"info {DISK} --size 1", "unknown flag '--size'; usage"),
    (f"bench {DISK} --task-cuont 1", "the nearest valid one is '--task-count'"),
    ("target --lisen shm:t.sock", "the nearest valid one is '--listen'"),
    (f"info {DISK} --control-timeout 5sek", "500ms, 30s or 2m"),
    (f"info {DISK} --json=no", "--json takes no value"),
    ("target --cpu 0,1", "--cpu 2 --cpu 3"),
    (f"info {DISK} --control-timeout 0", "seconds above zero"),
    (f"info {DISK} --service-level 16", "from 0 to 15"),
    (f"info {DISK} --traffic-class 256", "from 0 to 255"),
    ("info disk.img", "tcp://HOST"),
    ("info ftp://127.0.0.1/v", "tcp://HOST"),
    ("info tcp://127.0.0.1:99999/v", "tcp://HOST"),
    ("info vhost:", "vhost:SOCKET"),
    ("copy a", "usage: farblock copy SOURCE DESTINATION"),
    ("copy a ftp://127.0.0.1/v", "tcp://HOST"),
    (f"bench {DISK} --depth", "--depth"),
    (f"bench {DISK} --depth 0", "from 1 to 65536"),
    (f"bench {DISK} --depth -1", "from 1 to 65536"),
    (f"bench {DISK} --depth 1x", "from 1 to 65536"),
    (f"bench {DISK} --depth 1 --task-count 2", "give it once"),
    (f"bench {DISK} --operations 99999999999999999999", "not a whole number"),
    (f"bench {DISK} --io-size 4KB", "4KiB"),
    (f"bench {DISK} --io-size 0", "from 512 bytes"),
    (f"bench {DISK} --seconds nan", "such as 5"),
    (f"bench {DISK} --seconds 1e30", "such as 5"),
    (f"bench {DISK} --io-timeout -1", "such as 5"),
    (f"bench {DISK} --pattern random", "read, write, randread, randwrite, randrw"),
    (f"bench {DISK} --cpu 9999", "9999"),
    (f"bench {DISK} --depth 4 --batch-size 5", "1 to 4"),
    (f"bench {DISK} --io-size 4k --blocks-per-io 1", "not both"),
    (f"bench {DISK} --pattern read --execution-strategy read_throughput_test", "not both"),
    (f"bench {DISK} --operations 1 --run-limit-operation-count 1", "not both"),
    (f"bench {DISK} --command-channel-name c", "not both"),
    ("bench --command-channel-name a/b", "no slash"),
    (f"bench {DISK} --execution-strategy read_only_data_validity_test", "--storage-plain-content"),
])
def test_wrong_usage_gets_one_helpful_line(lab: Lab, arguments: str, words: str) -> None:
    done = lab.run(*arguments.split(), status=2)
    assert done.stdout == ""
    assert done.stderr.count("\n") == 1
    assert words in done.stderr


@pytest.mark.parametrize("arguments", [("info", ""), ("bench", DISK, "--depth", "1\n2")])
def test_empty_and_unprintable_values_get_one_line(lab: Lab, arguments: tuple[str, ...]) -> None:
    assert lab.run(*arguments, status=2).stderr.count("\n") == 1


def test_an_error_stays_one_line_of_text_whatever_a_path_holds(lab: Lab) -> None:
    said = lab.run("copy", "é\n\udcff", DISK, status=1).stderr
    assert said.count("\n") == 1 and "é\\x0a\\xff" in said
