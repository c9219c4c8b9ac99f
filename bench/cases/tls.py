"""What a key costs: TLS on tcp, and nothing on shm."""

import json
import re

import ours
from model import BANDWIDTH, IOPS, Case, Goal, Measure, Sample, throughput
from ours import Load
from rig import Failed, Rig, need

MIB = 2**20
RECORD_BYTES = 16384
LARGE = Load(io_bytes=MIB, depth=4)


def ram(transport: str, load: Load, keyed: bool) -> Measure:
    def measure(rig: Rig) -> Sample:
        key: list[object] = []
        if keyed:
            key = ["--key-file", rig.scratch / "bench.key"]
            rig.run([rig.farblock, "keygen", key[1]])
        listen = f"shm:{rig.scratch}/target.sock" if transport == "shm" else "tcp://127.0.0.1:0"
        target = rig.start([rig.farblock, "target", "--listen", listen, "--cpu", rig.server_cpu,
                            "--volume", f"v=ram:{rig.size_bytes}", *key])
        address = target.wait_for_line("ready").split()[1]
        rig.run([rig.farblock, "copy", rig.data_file(), address, *key])
        bench = [rig.farblock, "bench", address, "--pattern", load.pattern, "--depth", load.depth,
                 "--io-size", load.io_bytes, "--json", *key]
        done = rig.run([*bench, "--seconds", rig.seconds, "--cpu", rig.client_cpu])
        rig.run([*bench, "--seconds", 0.2, "--storage-plain-content", rig.data_file()])
        ours.verify(rig, address, load, *key)
        report = json.loads(done.output)
        return throughput(report["iops"], load.io_bytes, load.depth, done.cpu_seconds,
                          report["operations"])

    return measure


def cipher(rig: Rig) -> Sample:
    output = rig.run([need("openssl", "openssl"), "speed", "-mr", "-elapsed", "-seconds", 1,
                      "-bytes", RECORD_BYTES, "-evp", "aes-128-gcm"], rig.server_cpu).output
    found = re.search(r"^\+F:.*:([\d.]+)$", output, re.MULTILINE)
    if not found:
        raise Failed(f"openssl speed printed no rate:\n{output}")
    return {BANDWIDTH: float(found[1]) / MIB}


def plain_then_cipher(rig: Rig) -> Sample:
    """The rate if each byte took as long as on plain tcp, and then as long as in the cipher."""
    encrypting = cipher(rig)[BANDWIDTH]
    plain = ram("tcp", LARGE, keyed=False)(rig)[BANDWIDTH]
    return {BANDWIDTH: 1 / (1 / plain + 1 / encrypting)}


CASES = [
    Case("tls-read", "tcp with TLS, RAM, 4 KiB random read, depth 32", ram("tcp", Load(), True),
         {"no key": ram("tcp", Load(), False)}, [Goal(IOPS, "no key", at_least=0.5)]),
    Case("tls-large", "tcp with TLS, RAM, 1 MiB random read, depth 4", ram("tcp", LARGE, True),
         {"no key, plus the cipher": plain_then_cipher},
         [Goal(BANDWIDTH, "no key, plus the cipher", at_least=0.8)]),
    Case("shm-keyed", "shm with a key, RAM, 4 KiB random read, depth 32", ram("shm", Load(), True),
         {"no key": ram("shm", Load(), False)}, [Goal(IOPS, "no key", at_least=0.95)]),
]
