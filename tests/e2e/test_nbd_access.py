"""Who gets at a volume through nbdkit. Every port here is in a network namespace of its own."""

import os

import pytest
from harness import Argument, Lab, require_program, skip_required
from pages import NBDKIT_PLUGIN
from test_nbd import ADDRESS, SIZE, lab_fixture, pytestmark, serve, start_nbdkit  # noqa: F401

SIZE_OF = ("nbdinfo", "--size")
ON_A_PORT = ("-p", "10809")  # With --run, a newer nbdkit's default is a Unix socket.


def on_network(lab: Lab, *words: Argument, run: str, status: int = 0) -> str:
    """Runs nbdkit and, as its command, `run`; all that they printed."""
    done = lab.run_program(*lab.own_network(), "nbdkit", "--run", run, NBDKIT_PLUGIN, ADDRESS,
                           *words, status=status)
    return str(done.stdout + done.stderr)


def as_other_user(lab: Lab) -> list[Argument]:
    if os.geteuid() != 0:
        skip_required("only root can act as another user")
    lab.folder.chmod(0o755)
    return [require_program("setpriv"), "--reuid=54321", "--regid=54321", "--clear-groups"]


def make_certificates(lab: Lab) -> None:
    """`server` and `client` are signed by one authority; `guest` only trusts it."""
    lab.run_program("sh", "-ec", f"""
        new="{require_program('openssl')} req -x509 -nodes -newkey ec -pkeyopt group:P-256"
        $new -subj /CN=ca -keyout ca-key.pem -out ca-cert.pem
        for side in server client guest; do mkdir $side; cp ca-cert.pem $side; done
        for side in server client; do
            $new -subj /CN=localhost -CA ca-cert.pem -CAkey ca-key.pem \
                -addext basicConstraints=CA:FALSE \
                -keyout $side/$side-key.pem -out $side/$side-cert.pem
        done""")


def size_over_tls(credentials: str) -> str:
    return ("qemu-img info --image-opts driver=nbd,host=localhost,tls-creds=t "
            f"--object {credentials},id=t,endpoint=client")


@pytest.mark.parametrize("flags", [
    "", "-p 10810", "-i 127.0.0.1", "-e -U", "--exportn --unix=x", "insecure=false",
    "--tls=on --tls-psk=keys.psk", "--tls=require --tls-psk=keys.psk --tls=off",
    "--tls=require --tls-certificates=server",
])
def test_a_port_that_is_open_to_anyone_is_refused(lab, flags):
    serve(lab)
    lab.path("keys.psk").write_text(f"qemu:{'5a' * 32}\n")
    if "certificates" in flags:
        make_certificates(lab)
    said = on_network(lab, *flags.split(), run="touch ran", status=1)
    assert "-U SOCKET" in said and "insecure=true" in said and not lab.path("ran").exists()


@pytest.mark.parametrize("flags", ["insecure=true", "-rU -", "-U-", "--un=-", "--unix -"])
def test_a_unix_socket_in_any_spelling_or_the_users_word_is_enough(lab, flags):
    serve(lab)
    assert str(SIZE) in on_network(lab, *flags.split(), run='nbdinfo --size "$uri"')


def test_a_port_with_a_pre_shared_key_serves_only_its_holder(lab):
    serve(lab)
    lab.path("keys.psk").write_text(f"qemu:{'5a' * 32}\n")
    flags = (*ON_A_PORT, "--tls=require", "--tls-psk=keys.psk")
    assert str(SIZE) in on_network(lab, *flags, run=size_over_tls("tls-creds-psk,dir=."))
    assert "TLS" in on_network(lab, *flags, run="qemu-img info nbd://localhost", status=1)


def test_a_port_that_verifies_certificates_serves_only_their_holders(lab):
    serve(lab)
    make_certificates(lab)
    flags = (*ON_A_PORT, "--tls=require", "--tls-certificates=server", "--tls-verify-peer")
    assert str(SIZE) in on_network(lab, *flags, run=size_over_tls("tls-creds-x509,dir=client"))
    said = on_network(lab, *flags, run=size_over_tls("tls-creds-x509,dir=guest"), status=1)
    assert "gnutls_handshake" in said


def test_the_socket_is_for_its_owner_until_its_mode_is_changed(lab):
    other = as_other_user(lab)
    serve(lab)
    start_nbdkit(lab)
    command = (*other, *SIZE_OF, "nbd+unix://?socket=nbd.sock")
    assert "Permission denied" in lab.run_program(*command, status=1).stderr
    lab.path("nbd.sock").chmod(0o666)
    lab.run_program(*command)


def test_a_socket_from_systemd_serves_no_other_user_whatever_its_mode(lab):
    other = as_other_user(lab)
    serve(lab)
    nbdkit = lab.spawn_program(require_program("systemd-socket-activate"), "-l",
                               lab.path("nbd.sock"), "nbdkit", NBDKIT_PLUGIN, ADDRESS)
    nbdkit.wait_for_log("Listening")
    lab.path("nbd.sock").chmod(0o666)
    lab.run_program(*SIZE_OF, "nbd+unix://?socket=nbd.sock")
    lab.run_program(*other, *SIZE_OF, "nbd+unix://?socket=nbd.sock", status=1)
    nbdkit.wait_for_log("refused user 54321")


def test_a_port_from_systemd_is_refused(lab):
    serve(lab)
    network = lab.own_network()
    nbdkit = lab.spawn_program(*network, require_program("systemd-socket-activate"), "-l",
                               "127.0.0.1:10809", "nbdkit", NBDKIT_PLUGIN, ADDRESS)
    nbdkit.wait_for_log("Listening")
    lab.run_program(*network, *SIZE_OF, "nbd://127.0.0.1", status=1)
    assert nbdkit.wait() == 1 and "-U SOCKET" in nbdkit.log()


def test_a_client_may_start_its_own_nbdkit(lab):
    serve(lab)
    lab.run_program("nbdcopy", "--", "[", "nbdkit", NBDKIT_PLUGIN, ADDRESS, "]", "copy")
    assert lab.path("copy").read_bytes() == lab.path("v.img").read_bytes()
    greeting = lab.run_program("nbdkit", "-s", NBDKIT_PLUGIN, ADDRESS, input=b"", text=False,
                               status=None).stdout
    assert greeting.startswith(b"NBDMAGIC")
