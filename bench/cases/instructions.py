"""The user-space instructions of an I/O over RDMA, counted by callgrind on soft-RoCE.

    bench/run 'verbs-*'          # rdma://
    bench/run 'nvme-rdma-*'      # nvme+rdma://, with Linux as the host

The counted daemon shares one emulated core with its peers and the device, and has the lowest
real-time priority. So it runs only when they have done all they can: it finds work at each poll,
and its batches do not depend on timing. Its worker is counted from the exchange of a client's key,
or of its buffer's name if no key is needed, until that client leaves. That leaves out the set-up.
For NVMe it is counted from the host's last admin command until it disconnects.

One boot of a guest for each daemon serves all cases and rounds, and takes about 90 seconds.
"""

import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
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
NVME_CONNECTION = "farblock::target::nvmf::rdma::RdmaConnection::"
SENDS = (f"{LINK}send(", "farblock::net::rdma::ServerChannel::post(")
POLLERS = (f"{WORKER}poll(", "farblock::net::rdma::(anonymous namespace)::ServerWorker::poll(")


@dataclass(frozen=True)
class Load:
    name: str
    pattern: str
    depth: int
    operations: int


LOADS = [Load("read", "randread", 32, 3200), Load("write", "randwrite", 32, 3200),
         Load("read-depth-1", "randread", 1, 500), Load("write-depth-1", "randwrite", 1, 500)]

# A script's arguments are the program, the daemon to count, and for each load its client's flags.
PRELUDE = f"""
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
        --dump-before='{NVME_CONNECTION}on_other_command*' \\
        --dump-before='{NVME_CONNECTION}abort()' \\
        --dump-before='{LINK}close()' --dump-before='farblock::os::Loop::forget*' \\
        "$farblock" "$@" --log-level debug
}}
"""

SCRIPT = PRELUDE + """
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

NVME_SCRIPT = PRELUDE + """
modprobe nvme-rdma
nqn=nqn.2026-01.org.example:v
start counted counted target --listen "nvme+rdma://$GUEST_RDMA_ADDR" --insecure \\
    --volume "v=ram:16MiB,nqn=$nqn"
left=0
for flags; do
    echo "transport=rdma,traddr=$GUEST_RDMA_ADDR,nqn=$nqn,nr_io_queues=1,keep_alive_tmo=600" \\
        >/dev/nvme-fabrics
    until [ -b /dev/nvme*n1 ]; do sleep 0.2; done
    fio --name=load --filename="$(echo /dev/nvme*n1)" --direct=1 --ioengine=libaio --bs=4k \\
        --norandommap $flags >/dev/null
    echo 1 >"$(echo /sys/class/nvme/*/delete_controller)"
    until [ "$(grep -c 'has ended: queue=0' counted.log)" -gt $left ]; do
        kill -0 $!
        sleep 0.2
    done
    left=$((left + 1))
done
"""


@dataclass
class Profile:
    """One dump of callgrind's. What the C and C++ libraries do is charged to their caller."""

    costs: Counter[Metric] = field(default_factory=Counter)
    sends: int = 0  # Messages, or for NVMe chains.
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
                if now["cfn"].startswith(SENDS):
                    profile.sends += int(calls.split()[0])
                elif now["cfn"].startswith(POLLERS):
                    profile.polls += int(calls.split()[0])
                if part_of(now.pop("cob", now["ob"]), now["cfn"]):
                    continue
            if part:
                profile.costs[part] += int(cost[1])
    return profile


def read_loads(folder: Path, min_sends: float,
               marker: str) -> tuple[list[Profile], list[Counter[str]]]:
    """For each load its profile, and the counters of its line in the log, which has `marker`."""
    # Named profile.PART-THREAD.
    dumps = sorted(folder.glob("profile.*"), key=lambda path: int(path.suffix[1:].split("-")[0]))
    profiles = [profile for profile in map(read_profile, dumps) if profile.sends > min_sends]
    log = (folder / "counted.log").read_text()
    totals = [Counter({name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", line)})
              for line in log.splitlines() if marker in line]
    if not len(profiles) == len(totals) == len(LOADS):
        raise Failed(f"the daemon left {len(profiles)} profiles and {len(totals)} lines of "
                     f"counters for {len(LOADS)} loads; is the build stripped?\n{log}")
    return profiles, totals


def read_samples(folder: Path, daemon: str) -> dict[Load, Sample]:
    profiles, totals = read_loads(folder, min(load.operations for load in LOADS) / 2, "doorbells=")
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


def read_nvme_samples(folder: Path) -> dict[Load, Sample]:
    profiles, totals = read_loads(folder, 20, "has ended: queue=1")
    samples: dict[Load, Sample] = {}
    for load, profile, total in zip(LOADS, profiles, totals):
        # All commands but Connect. A few of them are reads that look for partitions.
        operations = total["commands"] - 1
        costs = {part: profile.costs[part] / operations for part in (VERBS, DRIVER, REST)}
        counts = {metric: total[name] / operations for name, metric in COUNTERS.items()
                  if name != "copied_bytes"}
        samples[load] = {ALL: sum(costs.values()), **costs, **counts,
                         POLLS: profile.polls / operations}
    return samples


@contextmanager
def guest_results(rig: Rig, script: str, daemon: str, loads: list[str]) -> Iterator[Path]:
    """Runs the script, and gives the folder in which it has worked."""
    need("valgrind", "valgrind")
    need("qemu-system-x86_64", "qemu-system-x86")
    # The guest has a /dev/shm of its own, which would hide the rig's folder.
    with tempfile.TemporaryDirectory(prefix="farblock-bench-") as folder:
        rig.run(["env", "-C", folder, ROOT / "scripts/guest-run", "--timeout", 290, "--",
                 "taskset", "-c", 0, "chrt", "--fifo", 2, "sh", "-ec", script, "sh", rig.farblock,
                 daemon, *loads])
        yield Path(folder)


@cache
def count_in_guest(rig: Rig, daemon: str) -> dict[Load, Sample]:
    loads = [f"--pattern {load.pattern} --depth {load.depth} --operations {load.operations}"
             for load in LOADS]
    with guest_results(rig, SCRIPT, daemon, loads) as folder:
        return read_samples(folder, daemon)


@cache
def count_nvme_in_guest(rig: Rig) -> dict[Load, Sample]:
    need("fio", "fio")
    loads = [f"--rw={load.pattern} --iodepth={load.depth} --io_size={4096 * load.operations}"
             for load in LOADS]
    with guest_results(rig, NVME_SCRIPT, "target", loads) as folder:
        return read_nvme_samples(folder)


def nvme_target(load: Load) -> Measure:
    return lambda rig: count_nvme_in_guest(rig)[load]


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
CASES += [
    Case(f"nvme-rdma-{load.name}",
         f"a target's counts for each I/O on soft-RoCE, RAM, 4 KiB {load.pattern}, "
         f"depth {load.depth}", nvme_target(load), {}, [], on_request=True)
    for load in LOADS
]
