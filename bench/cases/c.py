"""The C API against the C++ API, on shm, where a call's own cost shows most."""

import ours
from model import IOPS, Case, Goal, Measure, Sample
from rig import Rig


def through(language: str, kind: str, size_bytes: int) -> Measure:
    def measure(rig: Rig) -> Sample:
        address = f"shm:{rig.scratch}/c.sock"
        if kind == "disk":
            address = ours.start_target(rig, "shm", f"file:{rig.data_file()}").address
        command = [rig.program("c_api"), language, kind, address, size_bytes, rig.seconds]
        return {IOPS: float(rig.run(command, rig.client_cpu).output)}

    return measure


def case(name: str, title: str, kind: str, size_bytes: int) -> Case:
    return Case(f"c-{name}", f"C against C++, shm, {title}", through("c", kind, size_bytes),
                {"C++": through("c++", kind, size_bytes)}, [Goal(IOPS, "C++", at_least=0.9)])


CASES = [
    case("disk", "a queue's 4 KiB random reads, depth 32", "disk", 4096),
    case("write", "writes of 8 bytes", "write", 8),
    case("message", "active messages of 8 bytes", "message", 8),
    case("fetch-add", "fetch-and-add", "fetch-add", 8),
    case("batch", "batches of 64 reads of 4 KiB", "batch", 4096),
]
