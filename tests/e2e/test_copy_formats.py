"""`farblock copy` refuses what is not a raw disk, and names a command that converts it."""

import base64
import struct
import zlib
from pathlib import Path

import pytest
from harness import KIB, MIB, Lab, require_program

NAME = "-bob's disk:1,$(touch oops)"


def check_refusal(lab: Lab, name: str, kind: str, raw: bytes) -> None:
    error = lab.run("copy", "--", name, "out.img", status=1).stderr
    assert f"format {kind};" in error and not lab.path("out.img").exists()
    lab.run_program("bash", "-ec", error.split("convert it with: ")[1])
    converted = lab.path("disk.raw").read_bytes()
    # A VHD is rounded up to whole cylinders.
    assert converted == raw.ljust(len(converted), b"\0") and not lab.path("oops").exists()
    lab.run("copy", "--raw", "--", name, "out.img")
    assert lab.path("out.img").read_bytes() == lab.path(name).read_bytes()


def convert(lab: Lab, kind: str, *options: str) -> Path:
    lab.random_file("in.img", MIB)
    lab.run_program(require_program("qemu-img"), "convert", "-O", kind, *options, "in.img", "image")
    return lab.path("image")


@pytest.mark.parametrize("kind, subformat", [
    ("qcow", ""), ("qcow2", ""), ("qed", ""), ("vdi", ""), ("vhdx", ""), ("parallels", ""),
    ("vpc", "dynamic"), ("vpc", "fixed"), ("vmdk", "monolithicSparse"), ("vmdk", "monolithicFlat"),
    ("vmdk", "streamOptimized"),
])
def test_an_image_made_by_qemu_img(lab: Lab, kind: str, subformat: str) -> None:
    convert(lab, kind, *(["-o", f"subformat={subformat}"] if subformat else [])).rename(
        lab.path(NAME))
    check_refusal(lab, NAME, kind, lab.path("in.img").read_bytes())


def test_a_vmdk_descriptor_with_another_comment(lab: Lab) -> None:
    image = convert(lab, "vmdk", "-o", "subformat=monolithicFlat")
    image.write_text(image.read_text().replace("# Disk DescriptorFile", "# Edited\n "))
    check_refusal(lab, "image", "vmdk", lab.path("in.img").read_bytes())


def test_luks_1_is_an_image_and_luks_2_is_a_guests_own_disk(lab: Lab) -> None:
    lab.path("PASSPHRASE_FILE").write_text("secret")
    for version in (1, 2):
        with lab.path(f"luks,{version}").open("wb") as file:
            file.truncate(17 * MIB)
        lab.run_program(require_program("cryptsetup"), "luksFormat", "-q", "--disable-locks",
                        f"--type=luks{version}", "--pbkdf=pbkdf2", "--pbkdf-force-iterations=1000",
                        f"luks,{version}", "PASSPHRASE_FILE")
    lab.random_file("in.img", 15 * MIB)
    lab.run_program(require_program("qemu-img"), "convert", "-n", "in.img",
                    "--object", "secret,id=k,file=PASSPHRASE_FILE", "--target-image-opts",
                    "driver=luks,key-secret=k,file.filename=luks,,1")
    check_refusal(lab, "luks,1", "luks", lab.path("in.img").read_bytes())
    lab.run("copy", "luks,2", "out.img")


# qemu-img reads the next three formats but cannot write them. That it converts these files to the
# right bytes shows that they are real ones.

def bochs(raw: bytes) -> bytes:
    header = struct.pack("<32s16s16sIIIIIIQ", b"Bochs Virtual HD Image", b"Redolog", b"Growing",
                         0x20000, 512, 128, 512, len(raw), 0, len(raw))
    return header.ljust(512, b"\0") + bytes(4) + b"\xff" * (508 + 512) + raw


def cloop(raw: bytes) -> bytes:
    script = (b"#!/bin/sh\n#V2.0 Format\n"
              b"modprobe cloop file=$0 && mount -r -t iso9660 /dev/cloop $1\n")
    block = zlib.compress(raw)
    return struct.pack(">128sIIQQ", script, len(raw), 1, 152, 152 + len(block)) + block


def dmg(raw: bytes) -> bytes:
    block, sectors = zlib.compress(raw), len(raw) // 512
    table = struct.pack(">4sIQQQ168xI", b"mish", 1, 0, sectors, 0, 1)
    table += struct.pack(">IIQQQQ", 0x80000005, 0, 0, sectors, 0, len(block))
    index = b"<plist><data>" + base64.b64encode(table) + b"</data></plist>"
    footer = struct.pack(">4sII204xQQ260xQ12x", b"koly", 4, 512, len(block), len(index), sectors)
    return block + index + footer


@pytest.mark.parametrize("kind", ["bochs", "cloop", "dmg"])
def test_an_image_that_qemu_img_only_reads(lab: Lab, kind: str) -> None:
    raw = lab.random_file("in.img", 64 * KIB).read_bytes()
    lab.path("image").write_bytes({"bochs": bochs, "cloop": cloop, "dmg": dmg}[kind](raw))
    check_refusal(lab, "image", kind, raw)


@pytest.mark.parametrize("kind, command", [
    ("gzip", "gzip"), ("bzip2", "bzip2"), ("xz", "xz"), ("lzma", "xz --format=lzma"),
    ("zstd", "zstd"), ("zstd", "pzstd"), ("lz4", "lz4"), ("lz4", "lz4 -l"), ("lzip", "lzip"),
    ("lzop", "lzop"), ("compress", "compress -f"), ("zip", "zip"),
    ("7z", "7zr a -si made.7z >&2; cat made.7z"),
])
def test_a_compressed_file(lab: Lab, kind: str, command: str) -> None:
    require_program(command.split()[0])
    raw = lab.random_file("in.img", 64 * KIB).read_bytes()
    made = lab.run_program("sh", "-ec", command, input=raw, text=False)
    lab.path(NAME).write_bytes(made.stdout)
    check_refusal(lab, NAME, kind, raw)


def test_the_command_is_one_line_and_overwrites_nothing(lab: Lab) -> None:
    name = "two\nlines'; touch oops; '"
    convert(lab, "qcow2").rename(lab.path(name))
    check_refusal(lab, name, "qcow2", lab.path("in.img").read_bytes())
    assert lab.run("copy", name, "other.img", status=1).stderr.endswith(" disk-2.raw\n")


def test_a_pipe_is_judged_by_its_header_and_by_its_footer(lab: Lab) -> None:
    old = lab.random_file("v.img", 2 * MIB, seed=2).read_bytes()
    target = lab.target("--volume", "v=file:v.img")
    image = convert(lab, "qcow2").read_bytes()
    error = lab.run("copy", "-", target.address, "--force", input=image, text=False,
                    status=1).stderr
    assert b"qcow2" in error and "attached" not in target.log()
    error = lab.run("copy", "-", target.address, input=image, text=False, status=1).stderr
    assert b"nothing was written" in error and lab.path("v.img").read_bytes() == old
    image = convert(lab, "vpc", "-o", "subformat=fixed").read_bytes()
    assert b"vpc" in lab.run("copy", "-", "out.img", input=image, text=False, status=1).stderr
    assert not lab.path("out.img").exists()


def test_a_volumes_own_content_is_never_refused(lab: Lab) -> None:
    image = convert(lab, "qcow2").read_bytes()
    address = lab.target("--volume", "v=ram:2MiB").address
    lab.run("copy", "--raw", "image", address)
    assert lab.run("copy", address, "out.img").stderr == ""
    assert lab.path("out.img").read_bytes() == image.ljust(2 * MIB, b"\0")
