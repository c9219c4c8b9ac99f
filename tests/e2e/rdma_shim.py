"""Inside scripts/guest-run: runs programs under tests/verbs/card_shim.cpp, and reads its list."""

from __future__ import annotations

from harness import BUILD, Lab


class Shim:
    def __init__(self, lab: Lab, name: str, card: str = "", stale: int = 0) -> None:
        self.path = lab.path(f"{name}.calls")
        self.env = {
            "LD_PRELOAD": str(BUILD / "libverbs_card_shim.so"),
            "FARBLOCK_TEST_CALLS": str(self.path),
            "FARBLOCK_TEST_CARD": card,
            "FARBLOCK_TEST_STALE": str(stale),
        }

    def calls(self, kind: str) -> list[dict[str, int]]:
        """The fields of each call of this kind so far."""
        lines = [line.split() for line in self.path.read_text().splitlines()]
        return [
            {name: int(value) for name, value in (word.split("=") for word in words[1:])}
            for words in lines
            if words[0] == kind
        ]
