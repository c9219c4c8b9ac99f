"""Programs that fork, misuse a disk or run out of descriptors; see tests/disk_library."""

import signal

import pytest
from harness import BUILD, Lab, skip_required

USER = BUILD / "disk_user"
# A child lacks its parent's threads, so LeakSanitizer would report what only they point to.
AFTER_FORK = {"ASAN_OPTIONS": "detect_leaks=0"}
TRANSPORTS = ["tcp", "shm", "ucx", "vhost"]


def serve(lab: Lab, transport: str) -> str:
    """The address of a new volume."""
    if transport == "ucx" and not (BUILD / "libfarblock-ucx.so").exists():
        skip_required("the ucx plug-in was not built")
    listen = {
        "shm": ("--listen", "shm:t.sock"),
        "ucx": ("--listen", "ucx://127.0.0.1:0", "--insecure"),
    }.get(transport, ())
    address = lab.target(*listen, "--volume", "v=ram:1MiB").address
    if transport == "vhost":
        return lab.bridge("--storage-server", address, "--vhost", "v.sock").address
    return address


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("case", ["both-read", "child-exits"])
def test_a_child_gets_errors_and_its_parent_is_unharmed(
    lab: Lab, case: str, transport: str
) -> None:
    lab.run_program(USER, case, serve(lab, transport), env=AFTER_FORK)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_child_that_goes_on_alone_opens_its_own_disk(lab: Lab, transport: str) -> None:
    done = lab.run_program(USER, "child-goes-on", serve(lab, transport), env=AFTER_FORK)
    wanted = "child of fork()" if transport == "ucx" else "the child has its own disk"
    assert wanted in done.stdout, done.stderr


@pytest.mark.parametrize("transport", ["tcp", "shm"])
@pytest.mark.no_asan(reason="ASan's allocator can stay locked in the child")
def test_a_child_opens_a_disk_whatever_other_threads_were_doing(lab: Lab, transport: str) -> None:
    lab.run_program(USER, "fork-among-opens", serve(lab, transport))


@pytest.mark.parametrize(("transport", "for_calls"), [("tcp", 3), ("shm", 4)])
def test_200_disks_take_two_threads_and_few_descriptors_and_give_all_back(
    lab: Lab, transport: str, for_calls: int
) -> None:
    counts = lab.run_program(USER, "count-200-disks", serve(lab, transport)).stdout.split()
    assert [int(count) for count in counts] == [6 + 200, for_calls * 200]


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("drop-registered-memory", "a Buffer of registered memory was destroyed while a request"),
        ("use-moved-disk", "a Disk was used after it had been moved from"),
        ("use-moved-queue", "a Queue was used after it had been moved from"),
        ("share-a-queue", "a Queue was used by two threads at once"),
    ],
    ids=["memory", "disk", "queue", "threads"],
)
def test_an_abort_names_the_misuse(lab: Lab, case: str, words: str, transport: str) -> None:
    done = lab.run_program(USER, case, serve(lab, transport), status=-signal.SIGABRT)
    assert f"farblock: misuse: {words}" in done.stderr


@pytest.mark.parametrize("transport", ["tcp", "shm"])
@pytest.mark.no_asan(reason="UBSan needs a free descriptor to check a virtual call")
def test_too_many_disks_for_512_descriptors_name_the_limit(lab: Lab, transport: str) -> None:
    assert "ulimit -n" in lab.run_program(USER, "open-200-disks", serve(lab, transport)).stdout


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.no_asan(reason="UBSan needs a free descriptor to check a virtual call")
def test_each_step_that_lacks_a_descriptor_says_so_at_once(lab: Lab, transport: str) -> None:
    errors = lab.run_program(USER, "raise-the-limit", serve(lab, transport)).stdout.splitlines()
    assert len(errors) > 5
    assert [error for error in errors if "ulimit -n" not in error] == []
