"""Compares a text with its file in tests/golden, whose README.md says how to update one."""

import difflib
import os
from collections.abc import Iterable

import pytest
from harness import ROOT


def assert_golden(name: str, lines: Iterable[str]) -> None:
    path = ROOT / "tests/golden" / f"{name}.txt"
    text = "".join(f"{line}\n" for line in lines)
    if os.environ.get("FARBLOCK_UPDATE_GOLDEN") == name:
        path.write_text(text)
    expected = path.read_text()
    if text != expected:
        changes = difflib.unified_diff(expected.splitlines(True), text.splitlines(True),
                                       f"tests/golden/{name}.txt", "this build")
        pytest.fail(f"{''.join(changes)}\nIf this change is intended, run the test with "
                    f"FARBLOCK_UPDATE_GOLDEN={name}", pytrace=False)
