"""Keys and volumes for the packaged service, which does not run as root."""

import os
import shutil

import pytest
from harness import FARBLOCK, MIB, ROOT, Argument, Lab, require_program, skip_required
from pages import block, commands

SERVICE_ID = 61234
KEYGEN, CHOWN, CHECK = commands(block("install.md", "A key for the service"))


class Host:
    """A mount namespace whose /etc has the package's user and files, and little else."""

    def __init__(self, lab: Lab) -> None:
        if os.geteuid() != 0:
            skip_required("only root can be two users")
        self.lab = lab
        lab.folder.chmod(0o755)
        etc = lab.path("etc")
        (etc / "farblock").mkdir(parents=True)
        (etc / "passwd").write_text(f"farblock:x:{SERVICE_ID}:{SERVICE_ID}::/:/bin/false\n")
        (etc / "group").write_text(f"farblock:x:{SERVICE_ID}:\n")
        self.config = etc / "farblock/target.toml"
        text = (ROOT / "packaging/target.toml").read_text()
        self.config.write_text(text.replace("# key-file", "key-file").replace(":7420", ":0"))
        # The service's user may be unable to enter the build folder.
        shutil.copy(FARBLOCK, lab.path("farblock"))
        self.inside: list[Argument] = [
            require_program("unshare"), "--mount", "sh", "-ec",
            'mount --bind etc /etc; PATH=$PWD:$PATH; exec "$@"', "-"]

    def sudo(self, command: str, status: int = 0) -> str:
        done = self.lab.run_program(*self.inside, *command.split()[1:], status=status)
        return str(done.stdout + done.stderr)


def test_the_manual_s_steps_give_the_service_a_key_and_the_check_tells_if_they_do_not(lab):
    host = Host(lab)
    host.sudo(KEYGEN)
    refusal = host.sudo(CHECK, status=1)
    assert "host1.key" in refusal and "chown farblock:" in refusal
    host.sudo(CHOWN)
    assert "valid for the service's user farblock" in host.sudo(CHECK)

    for folder in ("service-run", "service-state"):
        lab.path(folder).mkdir(mode=0o700)
        os.chown(lab.path(folder), SERVICE_ID, SERVICE_ID)
    as_service = (require_program("setpriv"), "--reuid=farblock", "--regid=farblock",
                  "--init-groups")
    target = lab.spawn_program(
        *host.inside, *as_service, *CHECK.split()[1:-1],
        env={"RUNTIME_DIRECTORY": str(lab.path("service-run")),
             "STATE_DIRECTORY": str(lab.path("service-state"))})
    target.wait_until_ready()
    key = ("--key-file", "etc/farblock/host1.key")
    assert lab.json("info", target.address, *key)["size_bytes"] == 64 * MIB


def test_the_check_finds_a_volume_that_only_root_can_write(lab):
    host = Host(lab)
    image = lab.random_file("vm.img", MIB)
    host.config.write_text(f'[[volume]]\nname = "vm"\nfile = "{image}"\n')
    assert "vm.img" in host.sudo(CHECK, status=1)
    os.chown(image, SERVICE_ID, SERVICE_ID)
    host.sudo(CHECK)


@pytest.mark.parametrize("how", ["credential", "elsewhere"])
def test_a_key_stays_root_s_if_systemd_hands_it_over_or_the_file_is_not_the_service_s(lab, how):
    host = Host(lab)
    host.sudo(KEYGEN)
    if how == "credential":
        host.config.write_text('key-file = "$CREDENTIALS_DIRECTORY/host1.key"\n')
        check = CHECK.replace("sudo", "sudo env CREDENTIALS_DIRECTORY=/etc/farblock")
    else:
        lab.path("own.toml").write_text('key-file = "/etc/farblock/host1.key"\n')
        check = CHECK.replace("/etc/farblock/target.toml", "own.toml")
    assert host.sudo(check) == "the settings are valid\n"
