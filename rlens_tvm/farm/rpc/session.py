"""The part of TVM's RPC protocol that we need: calls with text, bytes and remote handles."""

import io
import struct
from typing import Any, NamedTuple

from rlens_tvm.farm.rpc.secret import CHALLENGE, SecretError, answer_challenge
from rlens_tvm.farm.rpc.tracker import Grant
from rlens_tvm.farm.rpc.wire import Wire

PROTOCOL = "0.8.0"
OLDEST_TVM = "0.25"
GREETING_SECONDS = 5.0
ANSWER_SECONDS = 10.0
SLOWEST_UPLOAD = 50_000  # bytes a second

_MAGIC, _MISMATCH = 0xFF271, 0xFF273
_INIT, _CALL, _RETURN, _EXCEPTION, _GET_GLOBAL = 2, 3, 4, 5, 9
_NONE, _INT, _BOOL, _HANDLE, _TEXT, _BYTES, _MODULE = 0, 1, 2, 4, 8, 9, 73


class StaleGrant(ConnectionError):
    """The server has registered again since the tracker gave out its key."""


class RemoteError(OSError):
    pass


class OtherRuntime(RemoteError):
    def __str__(self) -> str:
        return (
            f"runs another TVM runtime: {self.args[0]}. This host needs TVM {OLDEST_TVM} or later "
            f"(RPC protocol {PROTOCOL}); upgrade it there, or serve from `devices bundle`"
        )


class Module(NamedTuple):
    handle: int


class Session:
    """The server ends it after `seconds`. Whatever goes wrong is an OSError."""

    def __init__(self, grant: Grant, seconds: float) -> None:
        self._functions: dict[str, int] = {}
        self._wire = wire = Wire(grant.address, GREETING_SECONDS)
        try:
            greeting = f"client:{grant.match_key} -timeout={seconds:.0f}".encode()
            wire.send(struct.pack("<2i", _MAGIC, len(greeting)) + greeting)
            address, answer = grant.address, wire.receive_number()
            if answer == CHALLENGE:
                answer_challenge(wire, address.secret, f"{address.host}:{address.port}")
                answer = wire.receive_number()
            elif answer == _MAGIC and address.secret:
                raise SecretError("has no secret to prove; give its server the --secret-file too")
            if answer == _MISMATCH:
                raise StaleGrant("it did not know the tracker's match key")
            if answer != _MAGIC:
                raise ConnectionError("something other than a TVM RPC server is on that port")
            wire.receive(wire.receive_number())
            try:
                self._exchange(_INIT, _sized(PROTOCOL.encode()) + _encode())
            except RemoteError as error:
                raise OtherRuntime(*error.args) from None
        except BaseException as error:
            wire.close(linger=isinstance(error, SecretError))
            raise

    def call(self, function: str | int, *arguments: str | bytes | bool | Module) -> Any:
        """Calls a global function by name, or any function by its handle."""
        if isinstance(function, str):
            if function not in self._functions:
                (handle,) = self._exchange(_GET_GLOBAL, _encode(function))
                if not handle:
                    raise OtherRuntime(f"it has no {function}")
                self._functions[function] = handle
            function = self._functions[function]
        return self._exchange(_CALL, struct.pack("<Q", function) + _encode(*arguments))[-1]

    def ping(self) -> None:
        self.call("tvm.rpc.server.workpath", "ping")

    def close(self, linger: float = 0.0) -> None:
        self._wire.close(linger)

    def _exchange(self, code: int, body: bytes) -> list[Any]:
        self._wire.allow(ANSWER_SECONDS + len(body) / SLOWEST_UPLOAD)
        self._wire.send(_sized(struct.pack("<i", code) + body))
        packet = io.BytesIO(self._wire.receive(self._wire.receive_number("<Q")))
        try:
            code, count = struct.unpack("<2i", packet.read(8))
            values = [_decode(packet) for _ in range(count)]
        except struct.error:
            # Before its FFI was rewritten, TVM spoke the same version with other type codes.
            raise OtherRuntime("its values have the type codes of TVM 0.20 and older") from None
        if code == _EXCEPTION and values:
            raise RemoteError(str(values[0]).strip().rpartition("\n")[2])
        if code != _RETURN or not values:
            raise ConnectionError("it does not speak TVM's protocol")
        return values


def _sized(content: bytes) -> bytes:
    return struct.pack("<Q", len(content)) + content


def _encode(*values: str | bytes | bool | Module) -> bytes:
    parts = [struct.pack("<i", len(values))]
    for value in values:
        match value:
            case str():
                parts += [struct.pack("<i", _TEXT), _sized(value.encode())]
            case bytes():
                parts += [struct.pack("<i", _BYTES), _sized(value)]
            case bool():
                parts.append(struct.pack("<iq", _BOOL, value))
            case Module(handle):
                parts.append(struct.pack("<iQ", _MODULE, handle))
    return b"".join(parts)


def _decode(packet: io.BytesIO) -> int | str | None:
    (kind,) = struct.unpack("<i", packet.read(4))
    if kind == _NONE:
        return None
    (number,) = struct.unpack("<Q", packet.read(8))
    if kind in (_INT, _BOOL, _HANDLE):
        return int(number)
    if kind != _TEXT:
        raise struct.error
    return packet.read(min(number, 1 << 30)).decode(errors="replace")
