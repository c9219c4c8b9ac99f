"""The settings for NVMe hosts: --listen nvme+..., nqn= and hosts=."""

import pytest
from harness import MIB, Lab
from nvme_host import HOST_NQN, OTHER_HOST_NQN, Host, nvme_address, nvme_target

NQN = "nqn.2026-12.org.example:vm"
LISTEN = ("--listen", "nvme+tcp://127.0.0.1")
TABLE = 'listen = "nvme+tcp://127.0.0.1"\n[[volume]]\nname = "v"\nram = "1M"\n'


def refusal(lab: Lab, *arguments: str) -> str:
    (line,) = lab.run(*arguments, status=2).stderr.splitlines()
    return str(line)


def test_the_listeners_need_no_port_and_a_volume_can_have_an_nqn(lab: Lab) -> None:
    lab.random_file("vm.img", MIB)
    lab.run("target", "--check", *LISTEN, "--listen", "nvme+rdma://192.0.2.1", "--insecure",
            "--volume", f"vm=file:vm.img,nqn={NQN}")
    network = lab.own_network()
    target = lab.target(*LISTEN, "--volume", f"vm=file:vm.img,nqn={NQN}", prefix=network)
    assert target.addresses == ["nvme+tcp://127.0.0.1:4420"]
    listed = lab.run("list", "NVMe+TCP://localhost", prefix=network).stdout
    assert listed == f"nvme connect -t tcp -a 127.0.0.1 -s 4420 -n {NQN}\n"


@pytest.mark.parametrize("address", ["nvme+tcp://0.0.0.0", "nvme+tcp://[::]:5000",
                                     "nvme+tcp://192.0.2.1", "nvme+rdma://127.0.0.1"])
def test_an_exposed_listener_needs_a_key_or_insecure(lab: Lab, address: str) -> None:
    check = ("target", "--check", "--listen", address)
    assert f"other machines can reach {address}, and there is no key" in refusal(lab, *check)
    lab.run(*check, "--insecure")
    lab.run(*check, *lab.key("a"))


@pytest.mark.parametrize("address", ["nvme://h", "nvme+fc://h", "nvme+tcp:h", "nvme+tcp://",
                                     "nvme+tcp://h:70000", "nvme+tcp://h/vm", "nvmf://h"])
def test_a_wrong_listener_gets_the_right_form(lab: Lab, address: str) -> None:
    assert "nvme+tcp://HOST" in refusal(lab, "target", "--check", "--listen", address)


@pytest.mark.parametrize(("options", "words"), [
    ("nqn=", "cannot be empty"),
    ("nqn=vm", "as in nqn.2026-01.com.example:disk1"),
    ("nqn=nqn.2014-08.org.nvmexpress.discovery", "reserved for discovery"),
    (f"nqn={NQN}{'x' * 200}", "at most 223 bytes"),
    (f"nqn={NQN},nqn={NQN}2", "give nqn once"),
    ("hosts=", "write hosts=NQN+NQN"),
    (f"hosts={HOST_NQN}+", "write hosts=NQN+NQN"),
    (f"hosts={HOST_NQN},{OTHER_HOST_NQN}", "hosts=NQN+NQN"),
    (f"hosts={HOST_NQN} {OTHER_HOST_NQN}", "cannot contain a space"),
    ("hosts=192.0.2.7", "nvme show-hostnqn"),
])
def test_a_wrong_option_is_explained(lab: Lab, options: str, words: str) -> None:
    assert words in refusal(lab, "target", "--check", *LISTEN, "--volume", f"v=ram:1M,{options}")


@pytest.mark.parametrize(("text", "line", "words"), [
    (TABLE + 'nqn = "vm"', 5, "cannot be a volume's NQN"),
    (TABLE + f'nqn = ["{NQN}", "{NQN}2"]', 5, "takes one value"),
    (TABLE + "hosts = []", 5, "the list is empty"),
    (TABLE + f'hosts = "{HOST_NQN}+{OTHER_HOST_NQN}"', 5, 'hosts = ["NQN", "NQN"]'),
    (TABLE + f'host = "{HOST_NQN}"', 5, "the nearest valid one is 'hosts'"),
    (TABLE + f'nqn = "{NQN}"\n[[volume]]\nname = "w"\nram = "1M"\nnqn = "{NQN}"', 6,
     "v and w both have the NQN"),
    (TABLE.replace("nvme+", "") + f'nqn = "{NQN}"', 2, 'add "nvme+tcp://HOST" to listen'),
    (TABLE.replace("nvme+", "") + f'hosts = "{HOST_NQN}"', 2, "nothing listens for them"),
])
def test_a_mistake_in_a_file_has_its_line(lab: Lab, text: str, line: int, words: str) -> None:
    lab.path("t.toml").write_text(text)
    error = refusal(lab, "target", "--check", "--config", "t.toml")
    assert f"t.toml:{line}: " in error and words in error


def test_with_keys_a_list_of_hosts_needs_insecure(lab: Lab) -> None:
    check = ("target", "--check", *LISTEN, "--volume", f"v=ram:1M,hosts={HOST_NQN}", *lab.key("a"))
    assert "farblock nvme-secrets" in refusal(lab, *check)
    lab.run(*check, "--insecure")


def test_each_host_of_a_flags_list_gets_in(lab: Lab) -> None:
    target = nvme_target(lab, "--volume", f"v=ram:1M,hosts={HOST_NQN}+{OTHER_HOST_NQN},nqn={NQN}")
    for name, expected in ((HOST_NQN, [NQN]), (OTHER_HOST_NQN, [NQN]), (f"{HOST_NQN}3", [])):
        assert [each.nqn for each in Host(nvme_address(target), name).discover()] == expected


def test_a_ram_volume_with_an_nqn_gets_a_state_folder(lab: Lab) -> None:
    assert "state folder: " not in nvme_target(lab, "--volume", "v=ram:1M").log()
    assert "state folder: " in nvme_target(lab, "--volume", f"v=ram:1M,nqn={NQN}").log()


def test_blocks_larger_than_a_page_get_a_warning(lab: Lab) -> None:
    volumes = ("--volume", "large=ram:1M,block-size=8k", "--volume", "page=ram:1M,block-size=4k")
    log = nvme_target(lab, *volumes).log()
    assert "volume large has blocks of 8192 bytes" in log and "volume page has blocks" not in log
    assert "has blocks" not in lab.target(*volumes).log()


@pytest.mark.parametrize("command", [
    ("info", "{}"),
    ("bench", "{}/v"),
    ("resize", "{}/v", "1GiB"),
    ("copy", "{}/v", "out.raw"),
    ("copy", "/dev/null", "{}/v"),
    ("bridge", "--check", "--disk", "v.sock={}/v"),
    ("bridge", "--check", "--storage-server", "{}", "--vhost", "v.sock"),
])
def test_a_client_that_is_given_an_nvme_address_says_what_to_give(lab, command):
    error = refusal(lab, *(word.format("nvme+tcp://127.0.0.1:1") for word in command))
    assert "is for NVMe hosts" in error and "tcp://HOST/VOLUME" in error


def test_a_local_disk_takes_no_nqn(lab: Lab) -> None:
    error = refusal(lab, "bridge", "--check", "--disk", f"v.sock=ram:1M,nqn={NQN}")
    assert "is not a volume option" in error


def test_the_doctor_knows_the_nvme_transports(lab: Lab) -> None:
    assert lab.json("doctor", "nvme+tcp")["transports"]["nvme+tcp"]["works"]
    no_plugin = {"FARBLOCK_PLUGIN_DIR": str(lab.folder)}
    report = lab.run("doctor", "nvme+rdma", env=no_plugin, status=1).stdout
    assert report.startswith("nvme+rdma: cannot work: ")
