"""The C API: the suites of tests/capi that need a target, the header's ABI, and the examples."""

import os
import re

import pytest
from c_header import CODE, CONSTANTS, FUNCTIONS, STRUCTS, TYPEDEFS
from fabric_lab import listen_address, on_every_provider, serve
from golden import assert_golden
from harness import BUILD, ROOT, Lab, require_program
from pages import block

SUITES = BUILD / "capi_test"
STRICT = ("-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Wshadow", "-Werror",
          f"-I{ROOT}/include")
CC = (os.environ.get("CC", "cc"), "-std=c11", "-Wstrict-prototypes", *STRICT)
LIBRARY = (f"-L{BUILD}", f"-Wl,-rpath,{BUILD}", "-lfarblock")
links_by_hand = pytest.mark.no_asan(reason="its program is not linked with the sanitizer")


def run_main(lab: Lab, statements: list[str], *flags: str) -> list[str]:
    """Builds a main() of these statements with no warning allowed; the lines that it prints."""
    lab.path("main.c").write_text("\n".join(
        ["#include <farblock/farblock.h>", "#include <stdio.h>", "int main(void) {", *statements,
         "}\n"]))
    lab.run_program(*CC, "main.c", "-o", "main", *flags)
    return str(lab.run_program("./main").stdout).splitlines()


def test_disks_buffers_and_queues(lab: Lab) -> None:
    target = lab.target("--listen", "tcp://127.0.0.1:0", "--listen", "shm:t.sock",
                        "--volume", "v=ram:1MiB")
    assert len(target.addresses) == 2
    for address in target.addresses:
        assert lab.run_program(SUITES, "disks", address).stdout == "passed\n"


def test_volume_management(lab: Lab) -> None:
    lab.path("pool").mkdir()
    target = lab.target("--pool", "dir:pool,managers=manager", *lab.key("manager"),
                        *lab.key("reader"))
    assert lab.run_program(SUITES, "volumes", target.address).stdout == "passed\n"
    settings = lab.path("pool/.farblock/base").read_text()
    assert "5000" in settings and str(7 << 20) in settings


def test_the_suites_call_every_function() -> None:
    assert len(FUNCTIONS) == len(re.findall(r"^(?!typedef|#| ).*\(", CODE, re.M)) > 100
    code = "".join(path.read_text() for path in (ROOT / "tests/capi").glob("*.c"))
    assert [each.name for each in FUNCTIONS if f"{each.name}(" not in code] == []


def test_the_library_exports_just_the_headers_functions_with_their_version(lab: Lab) -> None:
    listing = lab.run_program(require_program("nm"), "-D", "--defined-only",
                              BUILD / "libfarblock.so").stdout
    exported = set(re.findall(r"^\w+ [^A] (?!_Z)(\S+)", listing, re.M))
    assert exported == {f"{each.name}@@FARBLOCK_C_1" for each in FUNCTIONS}


def test_the_abi(lab: Lab) -> None:
    statements = [f'printf("{name} = %lld\\n", (long long){name});' for name in CONSTANTS]
    for name, members in STRUCTS.items():
        kind = "can grow" if "struct_size" in members else "is fixed"
        statements.append(f'printf("struct {name} {kind}: %zu bytes\\n", sizeof({name}));')
        statements += [f'printf("  %zu: {declaration}\\n", offsetof({name}, {member}));'
                       for member, declaration in members.items()]
    # Padding would hide a newer caller's members.
    layouts = run_main(lab, statements, "-Wpadded")
    assert_golden("c-abi", [*layouts, *TYPEDEFS, *(each.prototype for each in FUNCTIONS)])


@links_by_hand
def test_every_function_survives_null_arguments(lab: Lab) -> None:
    failures = {"farblock_status": "FARBLOCK_INVALID_ARGUMENT", "int": "-1"}
    statements, wanted = [], []
    for each in FUNCTIONS:
        call = f"{each.name}({', '.join('0' * each.arity)})"
        if each.returns == "void":
            statements.append(f"{call};")
        elif "*" in each.parameters:
            statements.append(f"if ({call} == {failures.get(each.returns, 0)}) "
                              "puts(farblock_last_error());")
            wanted.append(each.name)
    messages = run_main(lab, statements, *LIBRARY)
    assert [message.partition(": `")[0] for message in messages] == wanted


@pytest.mark.parametrize("standard", ["c++11", "c++20"])
def test_the_header_is_also_cpp_with_no_warning(lab: Lab, standard: str) -> None:
    growing = [name for name, members in STRUCTS.items() if "struct_size" in members]
    lab.path("use.cpp").write_text("#include <farblock/farblock.h>\n" + "".join(
        f"{name} a_{name} = FARBLOCK_INIT({name});\n" for name in growing))
    lab.run_program(os.environ.get("CXX", "c++"), f"-std={standard}", *STRICT, "-Wold-style-cast",
                    "-fsyntax-only", "use.cpp")


def test_the_disk_example_reads_back_what_it_wrote(lab: Lab) -> None:
    target = lab.target("--volume", "v=file:image,size=1MiB", *lab.key("a"))
    example = BUILD / "examples/c/disk"
    assert "key" in lab.run_program(example, target.address, status=1).stderr
    printed = lab.run_program(example, target.address, "a.key").stdout
    assert printed == "1048576 bytes over tcp\nwrote 16 pages, and read them back\n"
    assert lab.path("image").read_bytes()[15 * 4096:].startswith(b"page 15\0")


@on_every_provider
def test_the_fabric_examples_clients_get_slots_of_their_own(lab: Lab, provider: str) -> None:
    example = BUILD / "examples/c/fabric"
    server = serve(lab, example, "server", listen_address(provider), 2)
    for words, slot in ((("hello", "from", "plain"), 0), (("C",), 3)):
        printed = lab.run_program(example, "client", server.address, *words).stdout
        assert printed == f"wrote {len(words)} words from slot {slot}\n"
    assert server.output() == "hello\nfrom\nplain\nC\n"


@links_by_hand
def test_the_pages_programs_build_with_no_warning_and_run(lab: Lab) -> None:
    target = lab.target("--volume", "scratch=ram:1MiB")
    for heading in ("A first program", "A server on several threads"):
        code = block("c.md", heading, "c")
        lab.path("page.c").write_text(code.replace("tcp://127.0.0.1:7420", target.address))
        lab.run_program(*CC, "page.c", "-o", "page", *LIBRARY)
        assert lab.run_program("./page").stdout == "hello\n"
