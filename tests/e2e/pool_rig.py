"""A target with a pool of any kind, and the commands that tests give it."""

from typing import Any

from harness import Argument, Lab, Process


class PoolTarget:
    def __init__(self, lab: Lab, process: Process) -> None:
        self.lab, self.process = lab, process

    def at(self, name: str) -> str:
        return f"{self.process.address}/{name}"

    def do(self, command: str, name: str, *flags: Argument) -> Any:
        """Runs a command that must succeed; its JSON."""
        return self.lab.json(command, self.at(name), *flags)

    def refusal(self, command: str, name: str, *flags: Argument, status: int = 1) -> str:
        return str(self.lab.run(command, self.at(name), *flags, status=status).stderr)

    def volumes(self, *flags: Argument) -> dict[str, Any]:
        listed = self.lab.json("list", self.process.address, *flags)
        return {volume["name"]: volume for volume in listed["volumes"]}

    def content(self, name: str, *flags: Argument) -> bytes:
        return bytes(self.lab.run("copy", self.at(name), "-", *flags, text=False).stdout)
