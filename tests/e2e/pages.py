"""The code blocks of the pages in docs/, and a shell that runs them as a reader would."""

import os
import re
from collections.abc import Mapping

from harness import BUILD, PATIENCE, ROOT, Lab, Process

COMPILER = (os.environ.get("CXX", "c++"), "-std=c++20", f"-I{ROOT}/include")
NBDKIT_PLUGIN = BUILD / "nbdkit-farblock-plugin.so"


def blocks(page: str, heading: str, language: str = "sh") -> list[str]:
    """Those between `heading` and the next heading."""
    text = (ROOT / "docs" / page).read_text()
    parts = re.findall(r"^```(\w*)\n(.*?)^```$|^#+ ([^\n]*)", text, re.M | re.S)
    found, current = [], ""
    for kind, code, title in parts:
        current = title or current
        if current == heading and kind == language:
            found.append(code)
    assert found, f"{page} has no {language} block under {heading!r}"
    return found


def block(page: str, heading: str, language: str = "sh") -> str:
    (only,) = blocks(page, heading, language)
    return only


def run_cpp(lab: Lab, code: str) -> str:
    """Builds a program with no warning allowed, runs it, and returns what it printed."""
    lab.path("page.cpp").write_text(code)
    lab.run_program(
        *(*COMPILER, "-O2", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "page.cpp"),
        *("-o", "page", f"-L{BUILD}", f"-Wl,-rpath,{BUILD}", "-lfarblock"),
        timeout=300,
    )
    return lab.run_program("./page").stdout


def commands(script: str) -> list[str]:
    return script.replace("\\\n", "").splitlines()


def replaced(text: str, replacements: Mapping[str, object]) -> str:
    for old, new in replacements.items():
        text = text.replace(old, str(new))
    return text


def without_space(listing: str) -> str:
    """What `farblock list` printed, without the figures that depend on the machine."""
    table, gap, rest = listing.partition("\n\n")
    start, end = table.index("SIZE") + len("SIZE"), table.index("FREE") + len("FREE")
    table = "\n".join(line[:start] + line[end:] for line in table.split("\n"))
    return table + gap + re.sub(r"has .* used and .* free", "has space", rest)


class Reader:
    """Runs a page's commands in a lab, with its example hosts and sizes replaced."""

    def __init__(self, lab: Lab, replacements: Mapping[str, object]) -> None:
        self._lab = lab
        # The plugin is not installed, so nbdkit needs its path.
        self._replacements = dict(replacements)
        self._replacements[" farblock address="] = f" '{NBDKIT_PLUGIN}' address="
        self._env = {"PATH": f"{BUILD}:{lab.env['PATH']}:/usr/sbin:/sbin"}

    def run(self, script: str, timeout: float = PATIENCE) -> str:
        """Runs a script, which must succeed, and returns its standard output."""
        script = replaced(script, self._replacements)
        done = self._lab.run_program("sh", "-ec", script, env=self._env, timeout=timeout)
        return str(done.stdout)

    def start(self, script: str) -> Process:
        """The same for a script that ends with a daemon and `&`. Returns once that is ready."""
        *first, last = commands(replaced(script, self._replacements))
        assert last.endswith(" &")
        script = "\n".join([*first, f"exec {last.removesuffix(' &')} >&3"])
        daemon = self._lab.spawn_program("sh", "-ec", f"exec 3>&1 >&2\n{script}", env=self._env)
        daemon.wait_until_ready()
        return daemon
