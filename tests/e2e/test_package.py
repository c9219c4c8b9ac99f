"""What the Debian package holds, checked with Debian's own tools."""

import gzip
import re
from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import BUILD, ROOT, Lab, require_program

pytestmark = pytest.mark.slow

UNITS = ["farblock-target.service", "farblock-bridge.service"]


@pytest.fixture(scope="module")
def package() -> Iterator[Path]:
    with Lab() as lab:
        made = lab.run_program(ROOT / "scripts/package", BUILD, lab.folder, timeout=300)
        yield Path(made.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def root(package: Path) -> Iterator[Path]:
    """The package, unpacked."""
    with Lab() as lab:
        lab.run_program("dpkg-deb", "-x", package, "root")
        yield lab.path("root")


def commands(lab: Lab, *command: str) -> Iterator[tuple[tuple[str, ...], str]]:
    """Every command of the program, with its help."""
    text = lab.run(*command, "--help").stdout
    yield command, text
    listed = re.search(r"^Commands:\n(.*?)(?:\n\n|\Z)", text, re.M | re.S)
    for name in re.findall(r"^  (\w[\w-]*)", listed[1], re.M) if listed else []:
        yield from commands(lab, *command, name)


def test_it_holds_every_part(root: Path) -> None:
    for pattern in (
        "usr/bin/farblock",
        "usr/lib/**/libfarblock.so.1",
        "usr/lib/**/farblock/libfarblock-verbs.so",
        "usr/lib/**/farblock/libfarblock-ucx.so",
        "usr/lib/**/farblock/libfarblock-rbd.so",
        "usr/lib/*/nbdkit/plugins/nbdkit-farblock-plugin.so",
        "usr/include/farblock/disk.h",
        "usr/include/farblock/farblock.h",
        "usr/lib/python3/dist-packages/farblock/_native.*.so",
        "usr/lib/python3/dist-packages/farblock/py.typed",
        "usr/share/man/man1/farblock.1.gz",
        "usr/share/man/man3/farblock_disk_open.3.gz",
        "usr/share/man/man5/farblock.toml.5.gz",
        "usr/share/bash-completion/completions/farblock",
        "etc/farblock/target.toml",
        "etc/farblock/bridge.toml",
        *(f"lib/systemd/system/{unit}" for unit in UNITS),
    ):
        assert list(root.glob(pattern)), pattern
    assert all(path.exists() for path in root.rglob("*")), "a link leads nowhere"


def test_ucx_ceph_nbdkit_and_python_are_optional(lab: Lab, package: Path) -> None:
    def field(name: str) -> str:
        return str(lab.run_program("dpkg-deb", "-f", package, name).stdout)

    assert "libssl3" in field("Depends") and "libisal2" in field("Depends")
    assert "libnvme" not in field("Depends")
    for optional in ("libucx0", "librbd1", "nbdkit", "python3 (>= 3.", "python3 (<< 3."):
        assert optional in field("Suggests")
        assert optional not in field("Depends") + field("Recommends")


def test_other_packages_can_depend_on_the_library_by_its_soname(lab: Lab, package: Path) -> None:
    assert lab.run_program("dpkg-deb", "-I", package, "shlibs").stdout.startswith("libfarblock 1 ")


def test_the_units_pass_systemd_s_checks(lab: Lab, root: Path) -> None:
    analyze = require_program("systemd-analyze")
    for unit in UNITS:
        text = (root / "lib/systemd/system" / unit).read_text()
        # systemd looks for the program only where it would be installed.
        lab.path(unit).write_text(re.sub(r"=farblock (?=\w)", f"={root}/usr/bin/farblock ", text))
        checked = lab.run_program(analyze, "verify", "--man=no", f"./{unit}")
        assert "farblock" not in checked.stdout + checked.stderr
        lab.run_program(analyze, "security", "--offline=yes", "--threshold=25", f"./{unit}")


def test_the_manual_has_every_command_and_flag_and_no_other(lab: Lab, root: Path) -> None:
    page = gzip.decompress((root / "usr/share/man/man1/farblock.1.gz").read_bytes()).decode()
    page = re.sub(r"\\f[BIRP]|\\&", "", page).replace("\\-", "-")
    flags: set[str] = set()
    for command, text in commands(lab):
        assert " ".join(command) in page
        for names in re.findall(r"^  (-\S+)", text, re.M):
            flags.update(re.findall(r"--[\w-]+", names))
    assert set(re.findall(r"--[a-z][\w-]*", page)) == flags


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("ta", ["target"]),
        ("bridge --bu", ["--busy-poll"]),
        ("perf se", ["server"]),
        ("target --vol", ["--volume"]),
        ("bench shm:t.sock --pattern rand", ["randread", "randwrite", "randrw"]),
        ("bench shm:t.sock --ra", ["--rate"]),
        ("copy --allow", ["--allow-inconsistent"]),
        ("reload --fo", ["--force"]),
        ("target --busy", ["--busy-poll"]),
        ("copy some", []),
    ],
)
def test_the_shell_completes(lab: Lab, root: Path, typed: str, offered: list[str]) -> None:
    script = f"""source {root}/usr/share/bash-completion/completions/farblock
        COMP_WORDS=({root}/usr/bin/farblock {typed}) COMP_CWORD={len(typed.split())}
        _farblock
        echo "${{COMPREPLY[@]}}" """
    assert lab.run_program("bash", "-c", script).stdout.split() == offered
