"""What an operator sees of NVMe hosts: list, the log, status, metrics and reload."""

import re
import resource
import shlex
import socket
import struct
from dataclasses import replace

import pytest
from harness import MIB, PATIENCE, Lab, Process, eventually, free_port, require_program
from nvme_host import (HOST_NQN, OTHER_HOST_NQN, Controller, Failed, Host, fails_with, nvme_address,
                       nvme_target)
from nvme_keys import Chap, Secrets
from nvme_wire import Status
from pages import Reader, block, blocks, replaced, without_space
from test_config_reload import Configured, volume
from test_metrics import scrape

NQN = "nqn.2026-12.org.example:vm"
OTHER_NQN = "nqn.2026-12.org.example:other"
RAM = 'ram = "1M"'
LISTEN = 'listen = ["tcp://127.0.0.1:0", "nvme+tcp://127.0.0.1:0"]\n'


def commands_in(text: str) -> list[str]:
    return re.findall(r"nvme connect -t .*", text)


def offers(lab: Lab, *arguments: str, **options) -> list:
    return [each["nvme"] for each in lab.json("list", *arguments, **options)["volumes"]]


def volumes_in_status(lab: Lab) -> list:
    (daemon,) = lab.json("status")["daemons"]
    return list(daemon["volumes"])


def test_list_status_and_the_log_give_the_same_working_command(lab: Lab) -> None:
    target = nvme_target(lab, "--volume", "v=ram:1MiB")
    (command,) = commands_in(target.log())
    for arguments in (("list", target.address), ("list", f"{target.address}/v"),
                      ("list", nvme_address(target)), ("status",)):
        assert commands_in(lab.run(*arguments).stdout) == [command]
    words = shlex.split(command)
    flags = dict(zip(words[2::2], words[3::2]))
    offer = {"nqn": flags["-n"], "addresses": [nvme_address(target)], "connect": [command],
             "needs_secrets": False}
    assert offers(lab, target.address) == offers(lab, nvme_address(target)) == [offer]
    assert volumes_in_status(lab)[0]["nvme"] == offer
    assert "attached" not in target.log() and "warning" not in target.log()
    host = Host(f"nvme+{flags['-t']}://{flags['-a']}:{flags['-s']}")
    assert host.connect(flags["-n"]).size_bytes == MIB


def test_a_shell_takes_any_nqn_in_the_command_as_one_word(lab: Lab) -> None:
    nqn = f"{NQN}';$(>made)`>made`\"\\*"
    target = nvme_target(lab, "--volume", f"v=ram:1MiB,nqn={nqn}")
    for text in (target.log(), *(lab.run("list", each).stdout for each in target.addresses)):
        (command,) = commands_in(text)
        words = lab.run_program("sh", "-c", f'nvme() {{ printf "%s\\n" "$@"; }}; {command}').stdout
        assert words.splitlines()[-2:] == ["-n", nqn]
    assert not lab.path("made").exists()


def test_many_volumes_are_listed_with_every_listener(lab: Lab) -> None:
    nqns = {f"v{index}": f"{NQN}{index:0190}" for index in range(40)}
    target = nvme_target(lab, "--listen", "nvme+tcp://127.0.0.2:0",
                         *(f"--volume={name}=ram:4k,nqn={nqn}" for name, nqn in nqns.items()))
    expected = [(nqns[name], target.addresses[1:]) for name in sorted(nqns)]
    for address in target.addresses[:2]:
        assert [(each["nqn"], each["addresses"]) for each in offers(lab, address)] == expected
    assert [each["nqn"] for each in offers(lab, f"{target.address}/v9")] == [nqns["v9"]]


def test_a_wildcard_is_given_as_an_address_that_hosts_can_use(lab: Lab) -> None:
    network, ip = lab.own_network(), require_program("ip")
    lab.run_program(*network, "sh", "-ec", f"""
        {ip} link add name near type veth peer name far
        {ip} address add 192.0.2.1/24 dev near; {ip} address add 198.51.100.1/24 dev near
        {ip} link set near up; {ip} link set far up""")
    show = (*network, ip, "link", "show", "near")
    assert eventually(lambda: "state UP" in lab.run_program(*show).stdout)
    target = lab.target("--listen", "tcp://0.0.0.0", "--listen", "nvme+tcp://0.0.0.0", "--insecure",
                        "--listen", "shm:t.sock", prefix=network)
    assert nvme_address(target) == "nvme+tcp://192.0.2.1:4420"
    assert "-a 192.0.2.1 -s 4420" in commands_in(target.log())[0]
    for asked, given in (("shm:t.sock", "192.0.2.1"), ("tcp://127.0.0.1", "192.0.2.1"),
                         ("tcp://198.51.100.1", "198.51.100.1"),
                         ("nvme+tcp://198.51.100.1", "198.51.100.1")):
        assert offers(lab, asked, prefix=network)[0]["addresses"] == [f"nvme+tcp://{given}:4420"]


def test_a_volume_whose_nqn_is_taken_gets_no_command(lab: Lab) -> None:
    lab.random_file("base.img", MIB)
    target = nvme_target(lab, *(f"--volume={name}=file:base.img,read-only" for name in "ab"))
    assert len(commands_in(target.log())) == 1
    assert [each is None for each in offers(lab, target.address)] == [False, True]


def test_with_keys_the_commands_come_with_a_hint_and_only_for_the_keys_volumes(lab: Lab) -> None:
    target = nvme_target(lab, *lab.key("a"), *lab.key("b"),
                         "--volume", f"a=ram:1M,writers=a,nqn={NQN}",
                         "--volume", f"b=ram:1M,writers=b,nqn={OTHER_NQN}")
    listed = lab.run("list", target.address, *lab.key("a")).stdout
    assert NQN in listed and OTHER_NQN not in listed
    for text in (listed, target.log(), lab.run("status").stdout):
        assert "`farblock nvme-secrets`" in text
    assert offers(lab, target.address, *lab.key("a"))[0]["needs_secrets"]
    assert "asks for a key" in lab.run("list", nvme_address(target), status=1).stderr
    with_key = lab.run("list", nvme_address(target), *lab.key("a"), status=2).stderr
    assert "nvme discover -t tcp -a 127.0.0.1" in with_key


def test_discovery_lists_what_the_named_host_may_use(lab: Lab) -> None:
    target = nvme_target(lab, "--volume", f"v=ram:1M,nqn={NQN},hosts={HOST_NQN}")
    assert offers(lab, nvme_address(target), "--host-nqn", HOST_NQN)[0]["nqn"] == NQN
    assert offers(lab, nvme_address(target), "--host-nqn", OTHER_HOST_NQN) == []
    assert "leave it out" in lab.run("list", target.address, "--host-nqn", NQN, status=2).stderr


def test_a_listing_that_cannot_work_says_what_to_do(lab: Lab) -> None:
    target = nvme_target(lab, "--volume", "v=ram:1M")
    assert "write tcp://" in lab.run("list", f"nvme+{target.address}", status=1).stderr
    assert "--listen nvme+tcp://" in lab.run("list", f"nvme+tcp://127.0.0.1:{free_port()}",
                                             status=1).stderr
    assert "nvme discover -t rdma" in lab.run("list", "nvme+rdma://127.0.0.1:1", status=2).stderr


IC_RESPONSE = struct.pack("<4BI4xI112x", 1, 0, 128, 0, 128, 4096)


@pytest.mark.parametrize(("answer", "words"), [
    (b"", "did not answer within"),
    (b"HTTP/1.1 400 Bad Request\r\n", "does not answer as an NVMe/TCP controller"),
    (IC_RESPONSE + struct.pack("<4BI", 5, 0, 24, 0, 8), "does not answer as"),
    (IC_RESPONSE + struct.pack("<4BIHHII4x", 7, 4, 24, 200, 24, 1, 0, 0, 4), "does not answer as"),
], ids=["silent", "other_protocol", "short_response", "data_outside_its_pdu"])
def test_discovery_survives_a_faulty_target(lab: Lab, answer: bytes, words: str) -> None:
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(PATIENCE)
        listing = lab.spawn("list", f"nvme+tcp://127.0.0.1:{server.getsockname()[1]}",
                            "--control-timeout", PATIENCE if answer else 0.2)
        with server.accept()[0] as connection:
            connection.sendall(answer)
            assert listing.wait() == 1
    assert words in listing.log()


def test_status_and_metrics_count_nvme_hosts(lab: Lab) -> None:
    target = nvme_target(lab, "--volume", f"v=ram:1MiB,nqn={NQN}", "--metrics", 0)
    host = Host(nvme_address(target))
    writer = host.connect(NQN, io_queues=2)
    reader = replace(host, nqn=OTHER_HOST_NQN).connect(NQN)
    writer.write(0, bytes(4096))
    writer.flush()
    writer.deallocate((0, 8192))
    reader.read(0, 1024)
    with fails_with(Status.WRITE_PROTECTED):
        reader.write(0, bytes(512))
    with pytest.raises(Failed):
        writer.read(MIB, 512)
    with pytest.raises(Failed):
        host.connect(OTHER_NQN)

    (shown,) = volumes_in_status(lab)
    assert (shown["claim"]["initiator"], shown["claim"]["connected"]) == (HOST_NQN, True)
    assert sorted((each["initiator"], each["transport"], each["read_only"], each["queues"])
                  for each in shown["sessions"]) == [(HOST_NQN, "nvme+tcp", False, 2),
                                                     (OTHER_HOST_NQN, "nvme+tcp", True, 1)]
    assert (shown["io"]["written_bytes"], shown["io"]["read_bytes"]) == (4096, 1024)
    assert shown["io"]["errors"] == {"read_only": 1, "out_of_range": 1}
    metrics = scrape(target)
    for operation in ("read", "write", "flush", "discard"):
        assert metrics[f'operations_total{{volume="v",operation="{operation}"}}'] == 1
    assert (metrics['sessions{volume="v"}'], metrics['claimed{volume="v"}']) == (2, 1)
    assert metrics['refusals_total{cause="not_found"}'] == 1
    assert eventually(lambda: scrape(target)["connections"] == 5)

    writer.close()
    writer = host.connect(NQN)
    assert scrape(target)['reconnects_total{volume="v"}'] == 1
    writer.shut_down()
    reader.shut_down()
    assert eventually(lambda: scrape(target)["connections"] == 0)
    assert scrape(target)['claimed{volume="v"}'] == 0


def test_a_hosts_name_stays_text_in_status(lab: Lab) -> None:
    target = nvme_target(lab, "--volume", "v=ram:1MiB")
    with Host(nvme_address(target), "nqn.\u202e\u009b31m\"\\").connect():
        assert lab.run("status").stdout.isascii() and target.log().isascii()


def test_a_reload_adds_renames_and_removes_volumes_of_nvme_hosts(lab: Lab) -> None:
    stays = volume("stays", RAM, f'nqn = "{NQN}"')
    daemon = Configured(lab, "target", LISTEN + stays)
    host = Host(nvme_address(daemon.process))
    undisturbed = host.connect(NQN)

    assert "added volume new" in daemon.reload(LISTEN + stays + volume("new"))
    default_nqn = commands_in(daemon.process.log())[-1].split()[-1]
    old = host.connect(default_nqn)
    old.write(0, b"x" * 512)

    renamed = volume("new", RAM, f'nqn = "{OTHER_NQN}"')
    assert "changed the NQN of new" in daemon.reload(LISTEN + stays + renamed)
    old.admin.wait_until_closed()
    logged = [command.split()[-1] for command in commands_in(daemon.process.log())]
    assert logged == [NQN, default_nqn, OTHER_NQN]
    assert [each["nvme"]["nqn"] for each in volumes_in_status(lab)] == [OTHER_NQN, NQN]
    new = host.connect(OTHER_NQN)
    assert new.read(0, 512) == b"x" * 512

    assert "would destroy the data" in daemon.reload(LISTEN + stays, status=1)
    lab.run("reload", "--force")
    new.admin.wait_until_closed()
    assert [each.nqn for each in host.discover()] == [NQN]
    undisturbed.write(0, bytes(512))


def test_a_reload_shuts_out_a_host_that_is_no_longer_listed(lab: Lab) -> None:
    def listing(*hosts: str) -> str:
        return LISTEN + volume("v", RAM, f'nqn = "{NQN}"', f"hosts = {list(hosts)}")

    daemon = Configured(lab, "target", listing(HOST_NQN, OTHER_HOST_NQN))
    host = Host(nvme_address(daemon.process))
    stays, leaves = host.connect(NQN), replace(host, nqn=OTHER_HOST_NQN).connect(NQN)
    assert "changed who may use v" in daemon.reload(listing(HOST_NQN))
    leaves.io.wait_until_closed()
    with pytest.raises(Failed):
        leaves.host.connect(NQN)
    stays.write(0, bytes(512))


def test_a_reload_gives_no_new_name_or_host_to_storage_that_it_does_not_replace(lab: Lab) -> None:
    daemon = Configured(lab, "target", LISTEN + volume("v", 'file = "old.img"', 'size = "1M"'))
    for option in (f'nqn = "{NQN}"', f'hosts = "{HOST_NQN}"'):
        wanted = LISTEN + volume("v", 'file = "new.img"', 'size = "1M"', option)
        assert "it is still file:old.img" in daemon.reload(wanted, status=1)


def test_a_new_listener_waits_for_a_restart(lab: Lab) -> None:
    daemon = Configured(lab, "target", 'listen = "tcp://127.0.0.1:0"\n' + volume("v"))
    answer = daemon.reload(LISTEN + volume("v", RAM, f'nqn = "{NQN}"'))
    assert "unchanged until a restart: listen" in answer
    assert offers(lab, daemon.process.address) == [None]


def test_a_volume_that_opens_late_gets_its_command_then(lab: Lab) -> None:
    image = lab.random_file("late.img", MIB)
    volumes = ("--volume", f"late=file:late.img,nqn={NQN}", "--volume", "v=ram:1M")
    assert nvme_target(lab, *volumes).stop() == 0
    image.rename(lab.path("away"))
    target = nvme_target(lab, *volumes)
    assert f"-n {NQN}" not in target.log()
    lab.path("away").rename(image)
    target.wait_for_log(f"-n {NQN}")


def start_as_on_the_page(lab: Lab, script: str) -> Process:
    return Reader(lab, {"192.0.2.1": "127.0.0.1:0"}).start(script)


def test_the_pages_commands_serve_list_and_grow_a_volume(lab: Lab) -> None:
    serve, listing = blocks("nvme.md", "1. Serve a volume")
    target = start_as_on_the_page(lab, serve)
    ours = {"192.0.2.1": "127.0.0.1", "4420": target.address.rpartition(":")[2]}
    reader = Reader(lab, {})
    shown = replaced(block("nvme.md", "1. Serve a volume", "text"), ours)
    assert without_space(reader.run(listing)) == without_space(shown)
    reader.run(blocks("nvme.md", "Growing a disk")[0])
    assert Host(target.address).connect().size_bytes == 40 * 1024 * MIB


def test_the_pages_commands_give_a_host_working_secrets(lab: Lab) -> None:
    serve, print_secrets = blocks("nvme.md", "Keys")
    target = start_as_on_the_page(lab, serve)
    reader = Reader(lab, {"ssh host1 cat /etc/nvme/hostnqn": f"echo {HOST_NQN}"})
    printed = reader.run(print_secrets)
    secrets = Secrets.of(lab, "host1")
    assert secrets.dhchap_secret in printed
    Host(target.address, authenticate=Chap(secrets)).connect().write(0, bytes(512))


def test_the_readmes_commands_print_a_connect_command(lab: Lab) -> None:
    serve, listing = blocks("../README.md", "Use")[4].splitlines()
    target = Reader(lab, {"127.0.0.1": "127.0.0.1:0"}).start(serve)
    assert commands_in(Reader(lab, {"nvme+tcp://127.0.0.1": target.address}).run(listing))


def test_systemd_accepts_the_pages_unit(lab: Lab) -> None:
    unit = block("nvme.md", "5. Mount it at every boot", "ini")
    lab.path("nvme-db.service").write_text(unit.replace("=nvme ", f"={require_program('nvme')} "))
    verify = (require_program("systemd-analyze"), "verify", "--man=no", "./nvme-db.service")
    assert "nvme-db" not in lab.run_program(*verify).stderr


@pytest.mark.slow
def test_nvme_hosts_count_against_the_limit_on_sessions(lab: Lab) -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    target = nvme_target(lab, "--volume", f"v=ram:1MiB,read-only,nqn={NQN}")
    hosts = [Host(nvme_address(target), f"{HOST_NQN}{index}") for index in range(4096 + 1)]
    admitted = [Controller(host, NQN) for host in hosts[:-1]]
    with pytest.raises(Failed):
        Controller(hosts[-1], NQN)
    assert "4096" in lab.run("info", target.address, status=1).stderr
    admitted.pop().close()
    assert eventually(lambda: lab.run("info", target.address, status=None).returncode == 0)
