"""The declarations of farblock.h, for tests that must cover every one of them."""

import re
from dataclasses import dataclass

from harness import ROOT

TEXT = (ROOT / "include/farblock/farblock.h").read_text()
CODE = re.sub(r"//.*", "", TEXT)


def one_line(code: str) -> str:
    return " ".join(code.split()).replace("( ", "(")


@dataclass(frozen=True)
class Function:
    name: str
    returns: str
    parameters: str

    @property
    def prototype(self) -> str:
        return f"{self.returns} {self.name}({self.parameters});"

    @property
    def arity(self) -> int:
        return 0 if self.parameters == "void" else self.parameters.count(",") + 1


def functions_in(code: str) -> list[Function]:
    found = re.findall(r"^(?!typedef)(\w[\w* ]*) (farblock_\w+)\(([^;]*)\);", code, re.M)
    return [Function(name, returns, one_line(inside)) for returns, name, inside in found]


def members(body: str) -> dict[str, str]:
    """Each member's name, and its declaration."""
    found = {}
    for declaration in map(one_line, body.split(";")[:-1]):
        name = re.search(r"\(\*(\w+)\)|(\w+)(?:\[\w+\])?$", declaration)
        assert name
        found[name[1] or name[2]] = declaration
    return found


FUNCTIONS = functions_in(CODE)
STRUCTS = {name: members(body)
           for name, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", CODE, re.S)}
TYPEDEFS = [one_line(line) for line in re.findall(r"^typedef (?!struct)[^;]*;", CODE, re.M)]
CONSTANTS = [*re.findall(r"^#define (\w+) \w", CODE, re.M),
             *(value.split()[0] for body in re.findall(r"^enum \{(.*?)\}", CODE, re.M | re.S)
               for value in body.split(",") if value.strip())]
