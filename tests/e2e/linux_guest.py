"""Linux on a Machine, with a shell on a serial port.

All its files are in its initramfs: QEMU cannot migrate the shared folders of scripts/guest-run.
"""

import re
from pathlib import Path

from harness import ROOT, Argument, Lab, require_program
from qemu_machine import Machine, connect

# In seconds, for a boot or a command.
GUEST_PATIENCE = 300
END = "@@ "

INIT = f"""#!/bin/busybox sh
/bin/busybox --install -s /bin
export PATH=/usr/sbin:/usr/bin:/bin
mkdir -p /dev /proc /sys /mnt /tmp
mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sys /sys
for module in $(cat /modules); do insmod $module; done
exec </dev/ttyS1 >/dev/ttyS1 2>&1
stty raw -echo
echo "{END}0"
while read -r line; do
    (set -e; eval "$line") </dev/null
    printf '\\n{END}%d\\n' $?
done
"""

# Without init_on_alloc the processor leaves alone a page that is about to be read into.
KERNEL_FLAGS = ("console=ttyS0 loglevel=5 oops=panic panic=-1 mitigations=off cryptomgr.notests "
                "init_on_alloc=0")


def make_boot_files(lab: Lab, programs: tuple[str, ...] = (),
                    modules: tuple[str, ...] = ()) -> None:
    """vmlinuz, and an initramfs with BusyBox, these programs of the host, and these modules."""
    cache = Path(lab.run_program(ROOT / "scripts/guest-run", "--kernel-folder",
                                 timeout=600).stdout.strip())
    lab.path("vmlinuz").symlink_to(cache / "vmlinuz")
    (release,) = (cache / "lib/modules").iterdir()
    needed = lab.run_program(require_program("modprobe"), "-d", cache, "-S", release.name,
                             "--show-depends", "-a", "virtio_pci", "virtio_blk", *modules).stdout
    in_order = list(dict.fromkeys(re.findall(r"^insmod (\S+)", needed, re.M)))

    files = {"/bin/busybox": require_program("busybox")}
    files |= {f"/lib/modules/{Path(path).name}": path for path in in_order}
    for program in programs:
        files[f"/usr/bin/{program}"] = require_program(program)
        libraries = lab.run_program("ldd", require_program(program)).stdout
        files |= {path: path for path in re.findall(r"(/\S+) \(0x", libraries)}
    root = lab.path("root")
    for inside, outside in files.items():
        link = root / inside.lstrip("/")
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(outside)
    (root / "modules").write_text(" ".join(f"/lib/modules/{Path(path).name}" for path in in_order))
    (root / "init").write_text(INIT)
    (root / "init").chmod(0o755)
    lab.run_program("sh", "-ec", 'cd root; find . | "$0" -o -L -H newc -R 0:0 >../initramfs',
                    require_program("cpio"))


class Linux(Machine):
    """Call wait_for_boot() before run(), unless it is the destination of a migration."""

    def __init__(self, lab: Lab, name: str, cpus: int, *flags: Argument) -> None:
        self.console = lab.path(f"{name}.console")
        super().__init__(
            lab, name, "-smp", cpus, "-cpu", "max", "-kernel", "vmlinuz", "-initrd", "initramfs",
            "-append", KERNEL_FLAGS, "-serial", f"file:{self.console}",
            "-serial", f"unix:{name}.shell,server=on,wait=off", "-S", "-no-reboot",
            *flags, memory_mib=384)
        self._shell = connect(lab, f"{name}.shell", self.process, GUEST_PATIENCE)
        self.ask("cont")

    def wait_for_boot(self) -> None:
        self._answer("the boot")

    def run(self, script: str) -> str:
        """Runs one line of shell, which must succeed; its output."""
        print(script, file=self._shell, flush=True)
        return self._answer(script)

    def reboot(self) -> None:
        self.ask("set-action", reboot="reset")
        self.run("reboot -f")  # The answer comes from the next boot.
        self.ask("set-action", reboot="shutdown")

    def _answer(self, what: str) -> str:
        text = ""
        while not (line := self._shell.readline()).startswith(END):
            assert line, f"QEMU ended during {what}:\n{text}{self.process.log()}"
            text += line
        assert line == f"{END}0\n", f"{what}:\n{text}"
        return text.strip()
