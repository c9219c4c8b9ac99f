"""A keyed tcp port as OpenSSL's own client and server see it, with keys derived as the docs say."""

import hmac
import secrets
from pathlib import Path

import pytest
from harness import Lab, eventually, free_port, require_program


def derive(key_file: Path, purpose: str) -> bytes:
    """HKDF-SHA-256 (RFC 5869) with no salt."""
    extracted = hmac.digest(bytes(32), bytes.fromhex(key_file.read_text()), "sha256")
    return hmac.digest(extracted, f"farblock 1 {purpose}\x01".encode(), "sha256")


def identity(key_file: Path) -> str:
    nonce = secrets.token_hex(32)
    return nonce + hmac.digest(derive(key_file, "tls identity"), nonce.encode(), "sha256").hex()


@pytest.fixture
def key(lab: Lab) -> Path:
    lab.run("keygen", lab.path("a.key"))
    return lab.path("a.key")


def test_only_tls_1_3_with_the_key_gets_a_greeting(lab: Lab, key: Path) -> None:
    target = lab.daemon(
        "target", "--listen", "tcp://127.0.0.1:0", "--volume", "v=ram:1MiB", "--key-file", key
    )
    place = target.address.split("/")[2]

    def talk(*flags: str) -> str:
        # The line is not the protocol's, so the target says its own and hangs up.
        script = 'echo hello | "$@" -ign_eof 2>&1'
        client = [require_program("openssl"), "s_client", "-connect", place, *flags]
        return lab.run_program("sh", "-c", script, "sh", *client, status=None).stdout

    psk = derive(key, "tls psk").hex()
    said = talk("-psk", psk, "-psk_identity", identity(key), "-allow_no_dhe_kex")
    for words in ("TLSv1.3, Cipher is TLS_AES_128_GCM_SHA256", "farblock/1"):
        assert words in said
    # A key exchange took place. OpenSSL 3.5 reports its hybrid one in other words.
    assert "Temp Key" in said or "group: X25519MLKEM768" in said
    assert "New Session Ticket" not in said

    for flags in (
        ["-tls1_3"],
        ["-psk", psk, "-psk_identity", identity(key), "-tls1_2"],
        ["-psk", secrets.token_hex(32), "-psk_identity", identity(key)],
    ):
        said = talk(*flags)
        assert "alert" in said and "farblock/1" not in said


@pytest.mark.parametrize(
    ("version", "words"), [("-tls1_3", "certificate"), ("-tls1_2", "TLS handshake failed")]
)
def test_a_client_takes_no_certificate_for_the_key(
    lab: Lab, key: Path, version: str, words: str
) -> None:
    openssl = require_program("openssl")
    files = [lab.path("server.pem"), lab.path("server.key")]
    lab.run_program(openssl, "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=target",
                    "-out", files[0], "-keyout", files[1])
    port = free_port()
    lab.spawn_program(openssl, "s_server", "-accept", f"127.0.0.1:{port}", "-www", version,
                      "-cert", files[0], "-key", files[1])
    errors: list[str] = []

    def answered() -> bool:
        done = lab.run("info", f"tcp://127.0.0.1:{port}", "--key-file", key, status=1)
        errors.append(done.stderr)
        return "nothing listens" not in errors[-1]

    assert eventually(answered)
    assert words in errors[-1]
