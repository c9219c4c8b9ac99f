"""For tests of faults: a client whose progress can be seen, and a network that can be cut."""

import json
import signal
from collections.abc import Sequence

from harness import Argument, Lab, eventually, require_program, skip_required

QUEUES = 2
DEPTH = 8
BLOCKS_PER_QUEUE = 64
STAMP_BYTES = 32


class Volume:
    """A file volume, in which the stamps of `bench --verify` show how far a client has got."""

    def __init__(self, lab: Lab, name: str, io_bytes: int) -> None:
        self.name = name
        self.io_bytes = io_bytes
        self.size_bytes = QUEUES * BLOCKS_PER_QUEUE * io_bytes
        self.path = lab.path(f"{name}.img")
        self.flags = ("--volume", f"{name}=file:{self.path},size={self.size_bytes}")

    def stamps(self) -> list[bytes]:
        found = []
        with self.path.open("rb", buffering=0) as file:
            for offset in range(0, self.size_bytes, self.io_bytes):
                file.seek(offset)
                found.append(file.read(STAMP_BYTES))
        return found

    def progressed_since(self, before: list[bytes]) -> bool:
        """Whether each queue has rewritten more of its blocks than old requests can explain."""
        changed = [old != new for old, new in zip(before, self.stamps())]
        return all(sum(changed[first:first + BLOCKS_PER_QUEUE]) > 4 * DEPTH
                   for first in range(0, len(changed), BLOCKS_PER_QUEUE))


class Client:
    """A `bench --verify` that reads and writes a volume until it is told to finish."""

    def __init__(self, lab: Lab, volume: Volume, address: str, *flags: Argument,
                 prefix: Sequence[Argument] = ()) -> None:
        self.volume = volume
        self.process = lab.spawn(
            "bench", address, "--verify", "--overwrite", "--json", "--pattern", "randrw",
            "--io-size", volume.io_bytes, "--queues", QUEUES, "--depth", DEPTH,
            "--seconds", 10**6, *flags, prefix=prefix)

    def await_progress(self) -> None:
        before = self.volume.stamps()
        assert eventually(
            lambda: self.volume.progressed_since(before) or not self.process.running()
        ), f"the client of {self.volume.name} hangs"
        assert self.process.running(), self.process.log()

    def finish(self) -> None:
        """Ends it. No request may have failed, and no read may have been wrong."""
        self.process.send(signal.SIGINT)
        report = json.loads(self.process.output())
        assert (report["errors"], report["verify"]["mismatches"]) == (0, 0), self.process.log()
        assert report["verify"]["checked_bytes"] > 0


class Network:
    """A network namespace with only a loopback. A command runs in it after `prefix`."""

    def __init__(self, lab: Lab) -> None:
        self._lab = lab
        self._nft = require_program("nft")
        self.prefix: Sequence[Argument] = lab.own_network()
        probe = lab.run_program(*self.prefix, self._nft, "add table ip faults", status=None)
        if probe.returncode != 0:
            skip_required(f"nftables does not work in a network namespace: {probe.stderr}")
        self._change("add chain ip faults cut { type filter hook input priority 0; }")

    def drop(self, match: str) -> None:
        """Packets vanish as they arrive, so their sender learns nothing."""
        self._change(f"add rule ip faults cut {match} drop")

    def heal(self) -> None:
        self._change("flush chain ip faults cut")

    def _change(self, commands: str) -> None:
        self._lab.run_program(*self.prefix, self._nft, commands)
