"""Proves a shared secret both ways, by challenge and response with HMAC-SHA256.

docs/formats.md has the messages, and native/server/secret.c the server's half.
"""

import codecs
import hmac
import logging
import os
import secrets
import stat
import sys
import tempfile
from contextlib import nullcontext, suppress
from pathlib import Path

from rlens_tvm.farm.rpc.wire import Wire
from rlens_tvm.support.errors import InputError, as_bad_input, quote

VARIABLE = "RLENS_SECRET_FILE"
CHALLENGE, ACCEPTED, REFUSED = 0x524C01, 0x524C02, 0x524C03
SIZE = 32  # of a nonce, and of a proof
TRACKER = "tracker"  # in place of a server's address
SHORTEST, LONGEST = 16, 1024


class SecretError(ConnectionError):
    pass


def read_secret(path: str | Path | None) -> bytes | None:
    """The one that was given: in that file, or else in the one that the environment names."""
    if path is None and not (path := os.environ.get(VARIABLE)):
        return None
    return _read(path, "--secret-file")


def own_secret() -> bytes:
    return _read(own_secret_file(), "your secret")


def own_secret_file() -> Path:
    """The user's own, for commands that are given none. It is made if it is not there."""
    config = os.environ.get("XDG_CONFIG_HOME", "")
    path = Path(config if os.path.isabs(config) else os.path.expanduser("~/.config"))
    path /= "rlens_tvm/secret"
    if not path.is_absolute():
        raise InputError("this user has no home for a secret; set XDG_CONFIG_HOME")
    try:
        if not os.path.lexists(path):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # of mode 600
                print(secrets.token_hex(SIZE), file=draft, flush=True)
                os.fsync(draft)
                # A link appears whole, and never replaces that of a command that came first.
                with suppress(FileExistsError):
                    os.link(draft.name, path)
    except OSError as error:
        problem = f"cannot make your secret {quote(path)}: {error.strerror}"
        raise InputError(f"{problem}; set XDG_CONFIG_HOME, or give a --secret-file") from None
    return path


def _read(path: str | Path, what: str) -> bytes:
    """A dash is standard input."""
    with (
        as_bad_input(f"cannot read {what} {quote(path)}"),
        nullcontext(sys.stdin.buffer) if str(path) == "-" else open(path, "rb") as file,
    ):
        content, mode = file.read(LONGEST + 1), os.fstat(file.fileno()).st_mode
    secret = content.removeprefix(codecs.BOM_UTF8).strip()
    if len(secret) < SHORTEST or len(content) > LONGEST:
        raise InputError(
            f"{what} {quote(path)} must hold {SHORTEST} to {LONGEST} bytes, "
            "as from `openssl rand -hex 32`"
        )
    if stat.S_ISREG(mode) and mode & stat.S_IROTH:
        logging.getLogger(__name__).warning("every user can read %s; chmod 600 it", quote(path))
    return secret


def proofs(secret: bytes, nonces: bytes, place: str) -> tuple[bytes, bytes]:
    """The caller's and the listener's.

    They name the place that was called, so an impostor cannot pass them on to a real server.
    """
    caller, listener = (
        hmac.digest(secret, role + nonces + place.encode(), "sha256") for role in (b"C", b"L")
    )
    return caller, listener


def answer_challenge(wire: Wire, secret: bytes | None, place: str) -> bytes:
    """The caller's half, once it has read CHALLENGE. Gives the secret that both have proved."""
    theirs, ours = wire.receive(SIZE), secrets.token_bytes(SIZE)
    try:
        secret = secret or own_secret()
    except InputError as error:
        raise SecretError(f"wants a secret: {error}") from None
    proof, expected = proofs(secret, theirs + ours, place)
    wire.send(ours + proof)
    if wire.receive_number() != ACCEPTED:
        elsewhere = ", and behind NAT give the server its --advertise" * (place != TRACKER)
        raise SecretError(f"refused our secret; give both the same --secret-file{elsewhere}")
    if not hmac.compare_digest(wire.receive(SIZE), expected):
        raise SecretError("could not prove that it knows the secret; it may be an impostor")
    return secret
