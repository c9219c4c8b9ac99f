"""farblock on a Debian that has nothing else: from the package, under systemd, a clone and pip.

The next Debian builds the clone too, and runs its quick tests. The clone is of the last commit.
Needs root and Debian's mirror.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest
from harness import BUILD, DISK_FOLDER, ROOT, Lab, require_program, skip_required

pytestmark = pytest.mark.clean

LONG = 1800
INSTALL = "apt-get install -y -qq --no-install-recommends"
# Leaves a target behind, which ends with the system's command.
SERVE = """rm -f ready; mkfifo ready
    {} target --listen shm:t.sock --volume v=ram:1M >ready &
    read -r _ <ready"""
DONE = "The image came back unchanged"

# The folder becomes the root of the mount namespace. After a plain chroot, the kernel would let
# the tests inside make no namespaces of their own.
ENTER = """
mount --bind "$0" "$0"
cd "$0"
mount --rbind /dev dev
mount --rbind /sys sys
mount -t proc proc proc
mount --move . /
exec chroot . "$@"
"""

FETCHING_PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(outside C CXX)
include(FetchContent)
FetchContent_Declare(farblock GIT_REPOSITORY file:///srv/farblock.git GIT_TAG origin/HEAD)
FetchContent_MakeAvailable(farblock)
add_executable(blocking blocking.cpp)
target_link_libraries(blocking PRIVATE farblock::farblock)
add_executable(disk disk.c)
target_link_libraries(disk PRIVATE farblock::farblock)
"""


class System:
    """A Debian root with an ordinary user, `user`, and our repository in /srv/farblock.git."""

    def __init__(self, lab: Lab, root: Path) -> None:
        self.lab = lab
        self.root = root

    def run(
        self, script: str, user: str = "root", status: int = 0
    ) -> subprocess.CompletedProcess[str]:
        return self.lab.run_program(
            *("unshare", "--mount", "--pid", "--fork", "sh", "-ec", ENTER, self.root),
            *("su", "--login", user, "-c"),
            f"set -e; export DEBIAN_FRONTEND=noninteractive; {script}",
            status=status,
            timeout=LONG,
        )

    def install_package(self) -> None:
        self.lab.run_program(ROOT / "scripts/package", BUILD, self.root / "srv", timeout=LONG)
        self.run(f"{INSTALL} /srv/farblock_*.deb")


@contextmanager
def new_system(release: str) -> Iterator[System]:
    """FARBLOCK_DEBIAN_ROOTS can name a folder that has a debootstrap root for each release."""
    if os.geteuid() != 0:
        skip_required("debootstrap needs root")
    with Lab(DISK_FOLDER) as lab:
        root = lab.path("root")
        if made_before := os.environ.get("FARBLOCK_DEBIAN_ROOTS"):
            lab.run_program("cp", "-a", Path(made_before, release), root, timeout=LONG)
        else:
            debootstrap = require_program("debootstrap")
            lab.run_program(debootstrap, "--variant=minbase", release, root, timeout=LONG)
        lab.run_program("git", "clone", "--bare", "--no-local", ROOT, root / "srv/farblock.git")
        made = System(lab, root)
        made.run("useradd -m user; chown -R user /srv/farblock.git; apt-get update")
        yield made


@pytest.fixture(scope="module")
def base() -> Iterator[Path]:
    with new_system("bookworm") as made:
        yield made.root


@pytest.fixture
def system(base: Path) -> Iterator[System]:
    with Lab(DISK_FOLDER) as lab:
        lab.run_program("cp", "-a", base, "root", timeout=LONG)
        yield System(lab, lab.path("root"))


def test_the_package_runs_the_main_job_for_an_ordinary_user_and_goes_away(system: System) -> None:
    system.install_package()
    source = system.root / "srv/source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns("build", ".*"))
    assert DONE in system.run("/srv/source/scripts/demo --installed", "user").stdout

    for flags, needed in (
        ("--listen ucx://127.0.0.1:0 --volume v=ram:1M", "libucx0"),
        ("--volume v=rbd:pool/image", "librbd1"),
    ):
        assert needed in system.run(f"farblock target {flags}", "user", status=1).stderr

    system.run(f"{INSTALL} nbdkit")
    assert "name=farblock" in system.run("nbdkit farblock --dump-plugin", "user").stdout

    system.run(f"{INSTALL} gcc libc6-dev pkgconf man-db")
    said = system.run(f"""{SERVE.format("farblock")}
        cc /srv/source/examples/c/disk.c -o disk $(pkg-config --cflags --libs farblock)
        ./disk shm:t.sock/v; man farblock_disk_open""", "user").stdout
    assert "read them back" in said and "SYNOPSIS" in said

    # As root, who leaves Python's caches in the package's folder.
    system.run(f"{INSTALL} python3")
    said = system.run(f"""{SERVE.format("farblock")}
        python3 /srv/source/tests/e2e/python_installed.py shm:t.sock/v tcp""").stdout
    assert "/usr/lib/python3/dist-packages/farblock\n" in said

    system.run("apt-get purge -y farblock")
    assert system.run("find /etc /usr -name '*farblock*'").stdout == ""


def test_the_units_serve_under_systemd_with_rdma(system: System) -> None:
    system.install_package()
    system.run(f"{INSTALL} systemd librdmacm1 ibverbs-providers")
    verified = system.run("systemd-analyze verify --man=no farblock-{target,bridge}.service")
    assert verified.stderr == ""
    shutil.copy(ROOT / "tests/e2e/systemd_guest.sh", system.root / "srv")
    work = system.lab.path("work")
    work.mkdir()
    guest = system.lab.run_program(
        *("env", "-C", work, ROOT / "scripts/guest-run", "--"),
        *("bash", system.root / "srv/systemd_guest.sh", "boot", system.root),
        timeout=LONG,
    )
    assert guest.stdout.splitlines()[-1] == "passed", guest.stdout


def test_a_clone_runs_the_main_job_and_another_project_can_fetch_the_library(
    system: System,
) -> None:
    system.run(f"{INSTALL} git")
    system.run("git clone file:///srv/farblock.git", "user")
    asked = re.search(r"apt-get update.*", system.run("farblock/scripts/demo", "user", 1).stderr)
    assert asked
    system.run(asked[0])
    assert DONE in system.run("farblock/scripts/demo", "user").stdout

    (system.root / "srv/CMakeLists.txt").write_text(FETCHING_PROJECT)
    system.run(
        f"""mkdir outside; cd outside
        cp /srv/CMakeLists.txt ../farblock/examples/disk/blocking.cpp .
        cp ../farblock/examples/c/disk.c .
        cmake -B build -G Ninja; cmake --build build
        test -z "$(ninja -C build -t deps | grep -E '/include/(nvme|isa-l)/')"
        test -z "$(grep -E '^(NVME|ISAL|Python)_' build/CMakeCache.txt)"
        test ! -e build/_deps/farblock-build/farblock
        {SERVE.format("../farblock/build/release/farblock")}
        build/blocking shm:t.sock/v hello
        build/disk shm:t.sock/v""",
        "user",
    )


def test_pip_says_what_to_install_and_then_builds_from_a_git_url(system: System) -> None:
    system.run(f"{INSTALL} git python3-venv python3-setuptools python3-wheel")
    system.run("python3 -m venv --system-site-packages venv", "user")
    install = "venv/bin/pip install --no-index --no-build-isolation git+file:///srv/farblock.git"
    asked = re.search(r"apt-get install (.*)", system.run(install, "user", 1).stderr)
    assert asked
    system.run(f"{INSTALL} {asked[1]} libibverbs-dev librdmacm-dev")
    system.run(install, "user")

    system.install_package()  # For the target.
    shutil.copy(ROOT / "tests/e2e/python_installed.py", system.root / "srv")
    said = system.run(f"""{SERVE.format("farblock")}
        venv/bin/python /srv/python_installed.py shm:t.sock/v tcp rdma""", "user").stdout
    assert re.findall(r"(\S+)/(libfarblock\S+)", said) == [
        ("/home/user/venv/lib/python3.11/site-packages/farblock/.libs", name)
        for name in ("libfarblock-verbs.so", "libfarblock.so.1")]


def test_debian_13_builds_a_clone_and_passes_the_quick_tests() -> None:
    with new_system("trixie") as system:
        # The tests start Ceph and the like themselves, so no package may start its service.
        policy = system.root / "usr/sbin/policy-rc.d"
        policy.write_text("#!/bin/sh\nexit 101\n")
        policy.chmod(0o755)
        system.run(f"{INSTALL} git; chown -R root /srv/farblock.git")
        system.run("git clone file:///srv/farblock.git /srv/farblock")
        system.run("/srv/farblock/scripts/test --quick >&2")
