"""The user-space instructions of an I/O over rdma://, counted by callgrind on soft-RoCE.

    bench/run 'verbs-*'

The counted daemon shares one emulated core with its peers and the device, and has the lowest
real-time priority. So it runs only when they have done all they can: it finds work at each poll,
and its batches do not depend on timing. Its worker is counted from the exchange of a client's key,
or of its buffer's name if no key is needed, until that client leaves. That leaves out the set-up.

One boot of a guest for each daemon serves all cases and rounds, and takes about 90 seconds.
"""

import re
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from model import Case, Measure, Metric, Sample
from rig import ROOT, Failed, Rig, need

VERBS = Metric("verbs")
DRIVER = Metric("rdma-core")
FABRIC = Metric("fabric")
REST = Metric("the rest")
ALL = Metric("instructions")
POLLS = Metric("polls")
# By their names in a daemon's log.
COUNTERS = {"work_requests": Metric("work requests"), "doorbells": Metric("doorbells"),
            "signalled": Metric("signalled"), "copied_bytes": Metric("bytes copied")}
DAEMONS = ("target", "bridge")
LINK = "farblock::fabric::verbs::VerbsLink::"
WORKER = "farblock::fabric::verbs::VerbsWorker::"


@dataclass(frozen=True)
class Load:
    name: str
    pattern: str
    depth: int
    operations: int


LOADS = [Load("read", "randread", 32, 3200), Load("write", "randwrite", 32, 3200),
         Load("read-depth-1", "randread", 1, 500), Load("write-depth-1", "randwrite", 1, 500)]

# Its arguments are the program, the daemon to count, and for each load the flags of its client.
SCRIPT = f"""
farblock=$1 daemon=$2
shift 2
# Valgrind would spend many seconds on the C library's debugging information.
[ ! -d /usr/lib/debug ] || mount -t tmpfs none /usr/lib/debug
echo -1 >/proc/sys/kernel/sched_rt_runtime_us
chrt --fifo --pid 3 "$(grep -lx ksoftirqd/0 /proc/[0-9]*/comm | cut -d/ -f3)"
export XDG_RUNTIME_DIR=/dev/shm XDG_STATE_HOME=/dev/shm

start() {{
    name=$1
    shift
    mkfifo "/dev/shm/$name"
    "$@" --cpu 0 >"/dev/shm/$name" 2>"$name.log" &
    read -r _ address <"/dev/shm/$name" || {{ cat "$name.log"; exit 1; }}
}}
counted() {{
    exec chrt --fifo 1 valgrind --quiet --tool=callgrind --callgrind-out-file=profile \\
        --compress-strings=no --separate-threads=yes \\
        --zero-before='{LINK}import_region*' --zero-before='{LINK}export_region*' \\
        --zero-before='farblock::fabric::RemoteRegion::parse*' \\
        --zero-before='farblock::initiator::native::RegionBindings::bind*' \\
        --dump-before='{LINK}close()' --dump-before='farblock::os::Loop::forget*' \\
        "$farblock" "$@" --log-level debug
}}

target="target --listen rdma://$GUEST_RDMA_ADDR:0 --insecure --volume v=ram:4MiB"
if [ "$daemon" = target ]; then
    start counted counted $target
else
    start peer "$farblock" $target
    start counted counted bridge --storage-server "$address" --vhost /dev/shm/v.sock \\
        --fixed-memory --control-timeout 60
fi
left=0
for flags; do
    "$farblock" bench "$address" $flags --seconds 100 --control-timeout 60 >/dev/null
    # The daemon logs its counters when it has seen the client leave.
    until [ "$(grep -c doorbells= counted.log)" -gt $left ]; do kill -0 $!; sleep 0.2; done
    left=$((left + 1))
done
"""


@dataclass
class Profile:
    """One dump of callgrind's. What the C and C++ libraries do is charged to their caller."""

    costs: Counter[Metric] = field(default_factory=Counter)
    sends: int = 0
    polls: int = 0


def part_of(file: str, function: str) -> Metric | None:
    """None for another library."""
    name = Path(file).name
    if name == "libfarblock-verbs.so":
        return VERBS
    if name == "farblock":
        return FABRIC if function.startswith("farblock::fabric::") else REST
    return DRIVER if re.match(r"lib(ibverbs|rdmacm|rxe)", name) else None


def read_profile(path: Path) -> Profile:
    profile = Profile()
    now: dict[str, str] = {}
    for line in path.read_text().splitlines():
        if named := re.match(r"(ob|fn|cob|cfn|calls)=(.*)", line):
            now[named[1]] = named[2]
        elif cost := re.fullmatch(r"[-+*\d]\S* (\d+)", line):
            part = part_of(now["ob"], now["fn"])
            if calls := now.pop("calls", None):
                if now["cfn"].startswith(f"{LINK}send("):
                    profile.sends += int(calls.split()[0])
                elif now["cfn"].startswith(f"{WORKER}poll("):
                    profile.polls += int(calls.split()[0])
                if part_of(now.pop("cob", now["ob"]), now["cfn"]):
                    continue
            if part:
                profile.costs[part] += int(cost[1])
    return profile


def read_samples(folder: Path, daemon: str) -> dict[Load, Sample]:
    # Named profile.PART-THREAD.
    dumps = sorted(folder.glob("profile.*"), key=lambda path: int(path.suffix[1:].split("-")[0]))
    least = min(load.operations for load in LOADS)
    profiles = [profile for profile in map(read_profile, dumps) if profile.sends > least / 2]
    log = (folder / "counted.log").read_text()
    totals = [Counter({name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", line)})
              for line in log.splitlines() if "doorbells=" in line]
    if not len(profiles) == len(totals) == len(LOADS):
        raise Failed(f"the {daemon} left {len(profiles)} profiles and {len(totals)} lines of "
                     f"counters for {len(LOADS)} loads; is the build stripped?\n{log}")
    samples: dict[Load, Sample] = {}
    before: Counter[str] = Counter()
    for load, profile, after in zip(LOADS, profiles, totals):
        # Each end sends one message for each I/O.
        costs = {part: profile.costs[part] / profile.sends
                 for part in (VERBS, DRIVER, FABRIC, REST)}
        counts = {metric: (after[name] - before[name]) / load.operations
                  for name, metric in COUNTERS.items()}
        samples[load] = {ALL: sum(costs.values()), **costs, **counts,
                         POLLS: profile.polls / profile.sends}
        if daemon == "target":  # A bridge starts from zero for each client.
            before = after
    return samples


@cache
def count_in_guest(rig: Rig, daemon: str) -> dict[Load, Sample]:
    need("valgrind", "valgrind")
    need("qemu-system-x86_64", "qemu-system-x86")
    loads = [f"--pattern {load.pattern} --depth {load.depth} --operations {load.operations}"
             for load in LOADS]
    # The guest has a /dev/shm of its own, which would hide the rig's folder.
    with tempfile.TemporaryDirectory(prefix="farblock-bench-") as folder:
        rig.run(["env", "-C", folder, ROOT / "scripts/guest-run", "--timeout", 290, "--",
                 "taskset", "-c", 0, "chrt", "--fifo", 2, "sh", "-ec", SCRIPT, "sh", rig.farblock,
                 daemon, *loads])
        return read_samples(Path(folder), daemon)


def sum_of(load: Load, *daemons: str) -> Measure:
    def measure(rig: Rig) -> Sample:
        samples = [count_in_guest(rig, daemon)[load] for daemon in daemons]
        return {metric: sum(sample[metric] for sample in samples) for metric in samples[0]}

    return measure


CASES = [
    Case(f"verbs-{load.name}",
         f"counts for each I/O on soft-RoCE, RAM, 4 KiB {load.pattern}, depth {load.depth}",
         sum_of(load, *DAEMONS), {daemon: sum_of(load, daemon) for daemon in DAEMONS}, [],
         on_request=True)
    for load in LOADS
]
