"""The client of a TVM RPC tracker."""

import json
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, NamedTuple

from rlens_tvm.farm.rpc.secret import CHALLENGE, TRACKER, SecretError, answer_challenge
from rlens_tvm.farm.rpc.wire import Address, Wire
from rlens_tvm.support.errors import FarmError, cause

ANSWER_SECONDS = 5.0
_MAGIC = 0x2F271
_REQUEST, _SUMMARY = 4, 6


class TrackerAway(FarmError):
    pass


class Grant(NamedTuple):
    """The right to one session on one server."""

    address: Address
    match_key: str


class Listing(NamedTuple):
    """What the tracker knows of one key."""

    servers: dict[Address, str]  # "rlens" or "stock"
    free: int = 0
    waiting: int = 0
    told: Mapping[Address, Any] = MappingProxyType({})  # what our servers say of themselves


class Tracker:
    """It connects when it needs to, so it can be used again after `TrackerAway` or `close`."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._wire: Wire | None = None
        self.is_queued = False
        # Only those who know it can join a closed tracker, so an open server there is an impostor.
        self._secret = address.secret

    def listings(self) -> dict[str, Listing]:
        """Not to be called while a request is open."""
        with self._talking() as wire:
            _send(wire, [_SUMMARY])
            summary = _receive(wire)
            found, told = dict[str, Listing](), dict[Address, Any]()
            for server in summary["server_info"]:
                key = server["key"].partition(":")[2]
                queue = summary["queue_info"].get(key, {"free": 0, "pending": 0})
                listing = found.setdefault(key, Listing({}, queue["free"], queue["pending"], told))
                host, port = server.get("addr") or ("unknown", len(listing.servers))
                told[address := Address(host, port)] = server.get("device")
                listing.servers[address] = server.get("server", "stock")
            return found

    def request(self, key: str, seconds: float) -> Grant | None:
        """With no grant in time, it keeps its place in the queue until the next call or `close`."""
        with self._talking() as wire:
            if not self.is_queued:
                _send(wire, [_REQUEST, key, "", 1])
            self.is_queued = not wire.is_readable(seconds)
            if self.is_queued:
                return None
            wire.allow(ANSWER_SECONDS)
            host, port, match_key = _receive(wire)
            return Grant(Address(host, int(port), self._secret), match_key)

    def close(self) -> None:
        if self._wire is not None:
            self._wire.close()
        self._wire, self.is_queued = None, False

    @contextmanager
    def _talking(self) -> Iterator[Wire]:
        try:
            if self._wire is None:
                self._wire = Wire(self.address, ANSWER_SECONDS)
                self._wire.send(struct.pack("<i", _MAGIC))
                if (answer := self._wire.receive_number()) == CHALLENGE:
                    self._secret = answer_challenge(self._wire, self._secret, TRACKER)
                    self._wire.send(struct.pack("<i", _MAGIC))
                    answer = self._wire.receive_number()
                if answer != _MAGIC:
                    raise ConnectionError("something else is on that port")
            self._wire.allow(ANSWER_SECONDS)
            yield self._wire
        except SecretError as error:
            self.close()
            raise TrackerAway(f"the tracker at {self.address} {error}") from None
        except (OSError, ValueError, LookupError, TypeError) as error:
            self.close()
            raise TrackerAway(f"no tracker answers at {self.address}: {cause(error)}") from None


def _send(wire: Wire, message: list[Any]) -> None:
    text = json.dumps(message).encode()
    wire.send(struct.pack("<i", len(text)) + text)


def _receive(wire: Wire) -> Any:
    _status, value = json.loads(wire.receive(wire.receive_number()))
    return value
