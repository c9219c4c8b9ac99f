"""What users' programs depend on: --help, JSON, metrics and exported symbols."""

import os
import re
from collections.abc import Iterator
from typing import Any

import pytest
from golden import assert_golden
from harness import BUILD, MIB, Lab, Process, require_program, skip_required
from test_metrics import fetch
from vhost_guest import FLUSH, IOERR, OK, Guest

JSON_TYPES = {dict: "object", list: "array", str: "string", int: "integer", float: "number",
              bool: "boolean", type(None): "null"}


def help_pages(lab: Lab, *command: str) -> Iterator[tuple[str, str]]:
    """The name and the help of a command, and of all commands below it."""
    page = lab.run(*command, "--help").stdout
    yield " ".join(command), page
    for name in re.findall(r"^  (\w[\w-]*) ", page.partition("\nCommands:")[2], re.M):
        yield from help_pages(lab, *command, name)


def test_help(lab: Lab) -> None:
    lines = []
    for command, page in help_pages(lab):
        # Versions of CLI11 differ in their empty lines.
        lines += [f"== farblock {command}".strip(), *filter(None, page.splitlines()), ""]
    assert_golden("help", lines[:-1])


def shape(document: Any) -> list[str]:
    """One line for each path, with its types. The elements of an array share a path."""
    types: dict[str, set[str]] = {}

    def visit(path: str, value: Any) -> None:
        types.setdefault(path, set()).add(JSON_TYPES[type(value)])
        if isinstance(value, dict):
            for name, member in value.items():
                visit(f"{path}.{name}", member)
        elif isinstance(value, list):
            for element in value:
                visit(f"{path}[]", element)

    visit("$", document)
    return [f"{path}: {' or '.join(sorted(types[path]))}" for path in sorted(types)]


@pytest.fixture
def daemons(lab: Lab) -> Iterator[tuple[Process, Process]]:
    """A target and a bridge, each with one disk that has seen I/O and errors, and one idle.

    The bridge also has a local disk.
    """
    flags = (*lab.key("a"), "--metrics", 0, "--cpu", min(os.sched_getaffinity(0)))
    target = lab.target("--volume", "used=file:used.img,size=1MiB", "--volume", "idle=ram:1MiB",
                        *flags)
    bridge = lab.bridge("--disk", f"used.sock={target.address}/used",
                        "--disk", f"idle.sock={target.address}/idle",
                        "--disk", "local.sock=file:local.img,size=1MiB", *flags)
    lab.run("info", target.address, *lab.key("wrong"), status=1)
    target.wait_for_log("key is not one of")
    ring = Guest(lab.path("used.sock")).ring()
    for _ in range(100):  # Only some requests are timed.
        ring.read(0, 512)
    assert ring.write(0, bytes(512)) == ring.request(FLUSH) == OK
    assert ring.write(MIB, bytes(512)) == IOERR
    local = Guest(lab.path("local.sock")).ring()
    assert local.write(0, bytes(512)) == OK
    yield target, bridge  # The guests stay connected meanwhile.


def test_json(lab: Lab, daemons: tuple[Process, Process]) -> None:
    target, bridge = daemons
    key, idle = lab.key("a"), f"{target.address}/idle"
    status = lab.json("status")
    perf = lab.daemon("perf", "server", "--listen", "shm:perf.sock").address
    nvme = lab.target("--listen", "tcp://127.0.0.1:0", "--listen", "nvme+tcp://127.0.0.1:0")
    lab.path("pool").mkdir()
    pool = lab.target("--pool", "dir:pool").address
    documents = {
        "status": status,
        "nvme-secrets": lab.json("nvme-secrets", "nqn.2026-01.org.example:host", *key),
        "list": lab.json("list", target.address, *key),
        "list, with an NVMe listener": lab.json("list", nvme.address),
        "list nvme+tcp:": lab.json("list", nvme.addresses[1]),
        "create": lab.json("create", f"{pool}/v", "--size", MIB),
        "snapshot": lab.json("snapshot", f"{pool}/v", "s"),
        "list, with a pool": lab.json("list", pool),
        "delete": lab.json("delete", f"{pool}/s"),
        "info": lab.json("info", idle, *key),
        "info vhost:": lab.json("info", bridge.addresses[1]),
        "bench": lab.json("bench", idle, *key, "--operations", 10),
        "bench --verify --rate": lab.json("bench", f"{target.address}/used", *key, "--force",
                                          "--overwrite", "--verify", "--pattern", "randrw",
                                          "--rate", 1000, "--operations", 50),
        "doctor tcp": lab.json("doctor", "tcp"),
        "doctor rdma, with no plug-in": lab.json(
            "doctor", "rdma", env={"FARBLOCK_PLUGIN_DIR": str(lab.folder)}, status=1),
        "perf client": lab.json("perf", "client", perf, "--operation", "send", "--size", 8,
                                "--iterations", 5),
        "perf soak": lab.json("perf", "soak", perf, "--iterations", 20),
    }
    for command, page in help_pages(lab):
        assert "--json" not in page or command in documents or f"{command} tcp" in documents
    assert_golden("json", [line for command, document in documents.items()
                           for line in (f"== {command}", *shape(document))])


def test_metrics(daemons: tuple[Process, Process]) -> None:
    lines = []
    for daemon in daemons:
        for line in fetch(daemon)[1].decode().splitlines():
            sample = re.sub(r'version="[^"]*"', 'version="..."', line.rpartition(" ")[0])
            if line.startswith("#"):
                lines.append(line)
            elif not re.search(r'(volume|disk)="idle|^(?!.*(serving|syncs)).*disk="local', line):
                lines.append(sample)
    assert_golden("metrics", lines)


def test_exported_symbols(lab: Lab) -> None:
    def symbols(library: str, *flags: str) -> list[str]:
        if not (BUILD / library).exists():
            skip_required(f"{library} was not built")
        listing = lab.run_program(require_program("nm"), "-D", "--defined-only", *flags,
                                  BUILD / library).stdout
        # Weak symbols are copies of inline functions, and depend on the optimisation.
        return sorted(set(re.findall(r"^\w+ [TDBR] (.*)", listing, re.M)))

    lines = ["== libfarblock.so", *symbols("libfarblock.so", "--demangle")]
    for plugin in ("libfarblock-rbd.so", "libfarblock-ucx.so", "libfarblock-verbs.so",
                   "nbdkit-farblock-plugin.so"):
        # A plug-in is used only through its C symbols.
        lines += [f"== {plugin}", *(name for name in symbols(plugin) if not name.startswith("_"))]
    assert_golden("symbols", lines)
