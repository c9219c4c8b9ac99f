"""NVMe hosts on a target with keys, and the command that prints their secrets."""

import hmac
import shlex
import signal
from collections.abc import Callable
from dataclasses import replace

import nvme_wire as wire
import pytest
from harness import Lab, Process, eventually, require_program
from nvme_host import (HOST_NQN, OTHER_HOST_NQN, Closed, Controller, Failed, Host, fails_with,
                       nvme_address, nvme_target)
from nvme_keys import (FAILED, GROUPS, HASHES, INCORRECT_PAYLOAD, NULL_GROUP, Chap, Refused,
                       Secrets, Tls, decode)
from nvme_wire import Status
from test_metrics import fetch

A, B = "nqn.2026-01.org.example:a", "nqn.2026-01.org.example:b"
DATA = bytes(range(256)) * 2
METHODS = pytest.mark.parametrize("method", ["chap", "tls"])
WRONG_SECRET = "belongs to none of the target's keys"


def keyed_target(lab: Lab, env: dict[str, str] | None = None) -> Process:
    """Key a writes volume A. Key b writes B, and so does not see A. Key r reads A."""
    return nvme_target(lab, *lab.key("a"), *lab.key("b"), *lab.key("r"), "--metrics", 0,
                       "--volume", f"a=ram:1MiB,nqn={A},writers=a,readers=r",
                       "--volume", f"b=ram:1MiB,nqn={B},writers=b", env=env)


def host_with(target: Process, method: str, secrets: Secrets) -> Host:
    host = Host(nvme_address(target), secrets.host_nqn)
    if method == "tls":
        return replace(host, secure=Tls(secrets))
    return replace(host, authenticate=Chap(secrets))


def test_the_secrets_are_derived_as_the_manual_says(lab: Lab) -> None:
    secrets = Secrets.of(lab, "a")
    extracted = hmac.digest(bytes(32), bytes.fromhex(lab.path("a.key").read_text()), "sha256")
    root = hmac.digest(extracted, b"farblock 1 nvme\x01", "sha256")
    for label, text in (("host", secrets.dhchap_secret), ("controller", secrets.dhchap_ctrl_secret),
                        ("tls", secrets.tls_key)):
        assert decode(text) == hmac.digest(root, f"{label} {HOST_NQN}\x01".encode(), "sha256")


def test_the_printed_commands_hold_the_secrets_and_quote_the_name(lab: Lab) -> None:
    nqn = "nqn.2026-01.org.example:$(it's)"
    secrets = Secrets.of(lab, "a", nqn)
    text = lab.run("nvme-secrets", nqn, *lab.key("a")).stdout
    words = shlex.split(text.replace("\\\n", ""), comments=True)
    following = dict(zip(words, words[1:]))
    assert secrets == Secrets(*(following[flag] for flag in (
        "-q", "--keydata", "--dhchap-secret", "--dhchap-ctrl-secret")))


def test_the_name_can_come_from_a_file(lab: Lab) -> None:
    command = ("nvme-secrets", *lab.key("a"))
    expected = lab.run(*command, HOST_NQN).stdout
    for text in (f"{HOST_NQN}\n", f"\ufeff {HOST_NQN}\r\n\n"):
        lab.path("hostnqn").write_text(text)
        assert lab.run(*command, "--host-file", "hostnqn").stdout == expected
    assert lab.run(*command, "--host-file", "-", input=HOST_NQN).stdout == expected


def test_a_mistake_prints_no_secret(lab: Lab) -> None:
    key = lab.key("a")
    lab.path("two").write_text(f"{HOST_NQN}\n{OTHER_HOST_NQN}\n")
    for arguments, status, words in (
        ([HOST_NQN], 2, "--key-file"),
        ([*key], 2, "either the host's NQN or --host-file"),
        ([*key, HOST_NQN, "--host-file", "two"], 2, "either"),
        ([*key, "/etc/nvme/hostnqn"], 2, "that file with --host-file"),
        ([*key, "nqn." + "x" * 220], 2, "at most 223 bytes"),
        ([*key, "--host-file", "two"], 2, "two is not a copy"),
        ([*key, "--host-file", "a.key"], 2, "a.key is not a copy"),
        ([*key, "--host-file", "/dev/zero"], 2, "is not a copy"),
        ([*key, "--host-file", "missing"], 1, "cannot read missing"),
    ):
        done = lab.run("nvme-secrets", *arguments, status=status)
        assert words in done.stderr and not done.stdout
        assert lab.path("a.key").read_text()[:16] not in done.stderr


@METHODS
def test_a_key_gives_its_rights_and_hides_the_other_volumes(lab: Lab, method: str) -> None:
    target = keyed_target(lab)
    writer = host_with(target, method, Secrets.of(lab, "a"))
    (entry,) = writer.discover()
    # Its transport requirements and security type make `nvme connect-all` go on with TLS.
    assert (entry.nqn, entry.raw[3] & 3, entry.raw[768]) == (
        (A, 1, 2) if method == "tls" else (A, 0, 0))
    disk = writer.connect(A, io_queues=2)
    disk.write(0, DATA * 512)

    reader = host_with(target, method, Secrets.of(lab, "r", OTHER_HOST_NQN)).connect(A)
    assert reader.write_protected and reader.read(0, 512 * 512) == DATA * 512

    outcomes = []
    for nqn in (B, "nqn.2026-01.org.example:nothing"):
        with pytest.raises((Failed, Closed)) as caught:
            writer.connect(nqn)
        outcomes.append(str(caught.value))
    assert outcomes[0] == outcomes[1]


@METHODS
def test_a_secret_is_good_only_for_its_key_and_its_host(lab: Lab, method: str) -> None:
    target = keyed_target(lab)
    stolen = replace(Secrets.of(lab, "a"), host_nqn=OTHER_HOST_NQN)
    for secrets in (Secrets.of(lab, "unknown"), stolen):
        with pytest.raises(Closed if method == "tls" else Refused):
            host_with(target, method, secrets).connect(A)
    target.wait_for_log(WRONG_SECRET)
    assert eventually(lambda: 'cause="access_denied"} 2' in fetch(target)[1].decode())


@METHODS
def test_an_io_queue_needs_its_controllers_key(lab: Lab, method: str) -> None:
    target = keyed_target(lab)
    disk = host_with(target, method, Secrets.of(lab, "a")).connect(A, io_queues=0)
    disk.set_feature(0x07, 0x30003)
    for intruder in (host_with(target, method, Secrets.of(lab, "r")), Host(nvme_address(target))):
        with pytest.raises((Failed, Closed)):
            queue = intruder.open(A)
            queue.connect(2, disk.id)
            queue.run(disk.read_command(0, 512))
    disk.add_queue()
    disk.write(0, DATA)


def test_nothing_is_served_before_the_proof(lab: Lab) -> None:
    target = keyed_target(lab)
    for nqn, advice in ((A, "or if it has them"), (wire.DISCOVERY_NQN, "only with the TLS key")):
        with Controller(Host(nvme_address(target)), nqn) as controller:
            with fails_with(Status.AUTHENTICATION_REQUIRED):
                controller.get_property(wire.CAP)
        target.wait_for_log(advice)


def test_chap_works_with_every_hash_and_group(lab: Lab) -> None:
    host, secrets = Host(nvme_address(keyed_target(lab))), Secrets.of(lab, "a")
    for group in (NULL_GROUP, *GROUPS):
        for hash_id in HASHES:
            chap = Chap(secrets, both_ways=hash_id != 2, hashes=(hash_id,), groups=(group,))
            assert [entry.nqn for entry in replace(host, authenticate=chap).discover()] == [A]


def test_chap_refuses_a_public_value_of_small_order(lab: Lab) -> None:
    host, secrets = Host(nvme_address(keyed_target(lab))), Secrets.of(lab, "a")
    cases: list[tuple[Callable[[int], int], int]] = [
        (lambda _: 0, INCORRECT_PAYLOAD), (lambda _: 1, INCORRECT_PAYLOAD),
        (lambda prime: prime - 1, INCORRECT_PAYLOAD), (lambda prime: prime, INCORRECT_PAYLOAD),
        (lambda prime: prime + 1, INCORRECT_PAYLOAD), (lambda _: 4, FAILED)]
    for value, reason in cases:
        queue = host.open(A)
        queue.connect()
        with pytest.raises(Refused) as caught:
            Chap(secrets, public_value=value)(queue)
        assert caught.value.reason == reason
        queue.wait_until_closed()


def test_a_rotation_spares_the_host_that_has_proved_the_new_key(lab: Lab) -> None:
    old, new = Secrets.of(lab, "old"), Secrets.of(lab, "new")
    target = nvme_target(lab, "--key-file", "k=old.key", "--key-file", "k=new.key",
                         "--volume", f"a=ram:1MiB,nqn={A},shared")
    disk = host_with(target, "chap", old).connect(A)
    left_behind = [host_with(target, method, Secrets.of(lab, "old", f"{HOST_NQN}-{method}"))
                   .connect(A) for method in ("chap", "tls")]
    for queue in (disk.admin, disk.io):
        Chap(new)(queue)
        disk.write(0, DATA)
    old_key, new_key = lab.json("status")["daemons"][0]["rotating_keys"]
    assert [user["initiator"] for user in new_key["users"]] == [HOST_NQN]
    assert [user["initiator"] for user in old_key["users"]] == [f"{HOST_NQN}-chap",
                                                                f"{HOST_NQN}-tls"]

    lab.path("old.key").write_text(lab.path("new.key").read_text())
    target.send(signal.SIGHUP)
    for controller in left_behind:
        controller.io.wait_until_closed()
    assert disk.read(0, 512) == DATA
    assert host_with(target, "tls", Secrets.of(lab, "new", OTHER_HOST_NQN)).discover()


def test_tls_binds_the_names_of_the_connect_command(lab: Lab) -> None:
    host = host_with(keyed_target(lab), "tls", secrets := Secrets.of(lab, "a"))
    for liar in (replace(host, nqn=OTHER_HOST_NQN),
                 replace(host, secure=Tls(secrets, subsystem=wire.DISCOVERY_NQN))):
        with pytest.raises(Failed):
            Controller(liar, A)


def test_tls_survives_a_request_for_another_key_share(lab: Lab) -> None:
    lab.path("openssl.cnf").write_text(
        "openssl_conf=a\n[a]\nssl_conf=b\n[b]\nsystem_default=c\n[c]\nGroups=P-384\n")
    target = keyed_target(lab, env={"OPENSSL_CONF": "openssl.cnf"})
    host = Host(nvme_address(target), secure=Tls(Secrets.of(lab, "a"), version=0))
    assert host.connect(A).read(0, 512) == bytes(512)


def test_tls_is_1_3_with_a_key_exchange(lab: Lab) -> None:
    place = nvme_address(keyed_target(lab)).split("/")[2]
    client = [require_program("openssl"), "s_client", "-connect", place,
              *Tls(Secrets.of(lab, "a")).flags(A)]
    said = lab.run_program(*client, "-allow_no_dhe_kex").stdout
    assert "TLSv1.3, Cipher is TLS_AES_128_GCM_SHA256" in said
    assert "Temp Key" in said or "group: X25519MLKEM768" in said
    assert "alert" in lab.run_program(*client, "-tls1_2", status=1).stderr


def test_tls_at_the_wrong_place_is_explained(lab: Lab) -> None:
    target = nvme_target(lab, "--volume", f"a=ram:1MiB,nqn={A}")
    with pytest.raises(Closed):
        host_with(target, "tls", Secrets.of(lab, "a")).connect(A)
    target.wait_for_log("it wants TLS, but the target has no key")

    target = keyed_target(lab)
    native = nvme_address(target).removeprefix("nvme+")
    assert "such as NVMe/TCP" in lab.run("info", native, *lab.key("a"), status=1).stderr
    target.wait_for_log("a farblock client needs a tcp:// listener")
