"""Writes the wheel, the source archive, and the metadata that both hold."""

from __future__ import annotations

import base64
import hashlib
import io
import re
import shutil
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ["CHANGELOG.md", "CMakeLists.txt", "LICENSE", "README.md", "pyproject.toml",
           "cmake", "include", "packaging/pip", "python", "src"]

_PROJECT = r'project\(farblock\s+VERSION ([\d.]+)[^)]*DESCRIPTION "([^"]*)"'
VERSION, SUMMARY = re.findall(_PROJECT, (ROOT / "CMakeLists.txt").read_text("utf-8"))[0]
NAME = f"farblock-{VERSION}"

METADATA = f"""\
Metadata-Version: 2.2
Name: farblock
Version: {VERSION}
Summary: {SUMMARY}
License: Apache-2.0
Requires-Python: >=3.9
Classifier: Operating System :: POSIX :: Linux
Classifier: Programming Language :: Python :: Implementation :: CPython
Classifier: Typing :: Typed
Description-Content-Type: text/markdown

{(ROOT / "README.md").read_text("utf-8")}""".encode()


def _tag() -> str:
    """For example cp311-cp311-linux_x86_64."""
    python = "cp{}{}".format(*sys.version_info[:2])
    return f"{python}-{python}{sys.abiflags}-{re.sub('[-.]', '_', sysconfig.get_platform())}"


def write_metadata(folder: Path) -> Path:
    info = folder / f"{NAME}.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_bytes(METADATA)
    (info / "WHEEL").write_text(
        f"Wheel-Version: 1.0\nGenerator: farblock\nRoot-Is-Purelib: false\nTag: {_tag()}\n")
    shutil.copy(ROOT / "LICENSE", info)
    return info


def write_wheel(content: Path, folder: Path) -> Path:
    """Packs the folder `content`, and changes it."""
    # A wheel cannot hold links, and the loader asks for a library by its link's name.
    for link in [path for path in content.rglob("*") if path.is_symlink()]:
        link.resolve().replace(link)
    files = sorted(content.rglob("*"))
    info = write_metadata(content)
    files += sorted(info.iterdir())

    wheel = folder / f"{NAME}-{_tag()}.whl"
    record = ""
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for file in filter(Path.is_file, files):
            name, data = file.relative_to(content), file.read_bytes()
            digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
            record += f"{name},sha256={digest},{len(data)}\n"
            archive.write(file, name)
        archive.writestr(f"{info.name}/RECORD", f"{record}{info.name}/RECORD,,\n")
    return wheel


def _source_entry(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    if Path(entry.name).name.startswith((".", "__pycache__")):
        return None
    entry.uid = entry.gid = 0
    entry.uname = entry.gname = ""
    return entry


def write_sdist(folder: Path) -> Path:
    sdist = folder / f"{NAME}.tar.gz"
    with tarfile.open(sdist, "w:gz") as archive:
        for name in SOURCES:
            archive.add(ROOT / name, f"{NAME}/{name}", filter=_source_entry)
        entry = tarfile.TarInfo(f"{NAME}/PKG-INFO")
        entry.size = len(METADATA)
        archive.addfile(entry, io.BytesIO(METADATA))
    return sdist
