"""Uses the installed Python package: PROGRAM ADDRESS_OF_A_VOLUME SCHEME...

It prints the package's version and folder, and each part of farblock that was loaded.
"""

import os
import sys
from pathlib import Path

import farblock
from farblock import fabric

with farblock.Disk.open(sys.argv[1], writable=True) as disk:
    page = os.urandom(4096)
    disk.write(0, page)
    assert disk.read(0, len(page)) == page

for scheme in sys.argv[2:]:
    try:
        fabric.Domain.open(scheme).close()
    except farblock.Error as error:
        # With no device it fails, but not before its plug-in is loaded.
        assert scheme == "rdma", error

package = Path(farblock.__file__).parent
assert (package / "py.typed").exists() and (package / "_native.pyi").exists()
print(farblock.__version__, package, sep="\n")
mapped = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
print(*sorted(path for path in mapped if "/libfarblock" in path), sep="\n")
