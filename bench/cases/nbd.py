"""fio through nbdkit, on our plugin and on nbdkit's own for files. Nothing is pinned."""

import json
import math

import ours
from model import IOPS, Case, Goal, Sample, throughput
from ours import Load
from rig import Rig, Unavailable, need

PEER = "nbdkit's file plugin"


def fio_through_nbdkit(rig: Rig, load: Load, *plugin: object) -> Sample:
    socket, pid_file = rig.scratch / "nbd.sock", rig.scratch / "nbdkit.pid"
    nbdkit = rig.start([need("nbdkit", "nbdkit"), "-f", "-U", socket, "-P", pid_file, *plugin])
    nbdkit.wait_until(pid_file.exists)
    report = rig.scratch / "fio.json"
    done = rig.run([
        need("fio", "fio"), "--name=nbd", "--ioengine=nbd", f"--uri=nbd+unix://?socket={socket}",
        f"--rw={load.pattern}", f"--bs={load.io_bytes}", f"--iodepth={load.depth}", "--norandommap",
        "--time_based", f"--runtime={math.ceil(rig.seconds * 1000)}ms", "--output-format=json",
        f"--output={report}"])
    side = json.loads(report.read_text())["jobs"][0][load.pattern.removeprefix("rand")]
    return throughput(side["iops"], load.io_bytes, load.depth, done.cpu_seconds, side["total_ios"])


def case(name: str, title: str, load: Load) -> Case:
    def on_our_plugin(rig: Rig) -> Sample:
        plugin = rig.build / "nbdkit-farblock-plugin.so"
        if not plugin.exists():
            raise Unavailable(f"{plugin} is missing; install nbdkit-plugin-dev and build it")
        target = ours.start_target(rig, "shm", f"file:{rig.data_file()}")
        return fio_through_nbdkit(rig, load, plugin, target.address)

    return Case(name, f"fio through nbdkit, shm, file on tmpfs, {title}", on_our_plugin,
                {PEER: lambda rig: fio_through_nbdkit(rig, load, "file", rig.data_file())},
                [Goal(IOPS, PEER, at_least=0.7)])


CASES = [
    case("nbd-read", "4 KiB random read, depth 32", Load()),
    case("nbd-write", "4 KiB random write, depth 32", Load("randwrite")),
    case("nbd-large", "1 MiB random read, depth 4", Load(io_bytes=2**20, depth=4)),
]
