"""Runs the PTX that NVRTC makes, in NumPy, with every thread of a grid in step.

It stops at what a GPU would refuse or get wrong by chance: a misaligned or stray address, a race on
shared memory, a barrier that some threads miss. It also counts bank conflicts and wasted sectors.
"""

import operator
import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from interpreter.memory import Fault, Memory, Shared, conflicts, sectors
from interpreter.tensors import TensorInstructions

_KINDS = {"b": "u", "u": "u", "s": "i", "f": "f"}
_PLAIN = {
    **{"add": np.add, "sub": np.subtract, "neg": np.negative, "abs": np.abs, "mov": np.copy},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"min": np.fmin, "max": np.fmax, "ex2": np.exp2, "rcp": np.reciprocal, "rem": np.fmod},
    "copysign": lambda sign, x: np.copysign(x, sign),
}
_COMPARISONS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_BARRIERS = ["bar", "sync"], ["barrier", "sync"]
_DONE = 1 << 30


class Instruction(NamedTuple):
    guard: str
    words: list[str]
    operands: list[str]


def number_type(word):
    if word == "pred":
        return np.dtype(bool)
    found = re.fullmatch(r"([busf])(8|16|32|64)", word)
    return found and np.dtype(f"{_KINDS[found[1]]}{int(found[2]) // 8}")


def parse(ptx, name):
    """A kernel's instructions, and the places of its labels."""
    text = re.sub(r"//.*", "", ptx).partition(f".entry {name}(")[2].partition(".entry ")[0]
    code, labels = [], {}
    for line in re.sub(r"(\$\w+):", r"\1:;", text.partition("{")[2]).split(";"):
        line = line.strip("{} \t\n") if line.count("{") != line.count("}") else line.strip()
        line = line.lstrip("{} \t\n")
        if line.endswith(":"):
            labels[line[:-1]] = len(code)
        elif line and not line.startswith("."):
            guard, name, rest = re.fullmatch(r"(?:@(\S+)\s+)?([\w.:]+)(.*)", line, re.S).groups()
            rest += "}" * (rest.count("{") - rest.count("}"))
            operands = re.findall(r"\{[^}]*\}|[^,\s]+", rest)
            code.append(Instruction(guard, name.split("."), operands))
    return code, labels


class Run(TensorInstructions):
    """One launch. `conflicts` and `sectors` are by instruction."""

    def __init__(self, ptx, name, launch, memory, arguments):
        self.code, self.labels = parse(ptx, name)
        blocks, threads, shared_bytes = launch
        self.width = -(-threads // 32) * 32
        self.block, self.thread = np.divmod(np.arange(blocks * self.width), self.width)
        self.everyone = np.ones(len(self.block), bool)
        self.values = {"%tid.x": self.thread, "%ctaid.x": self.block}
        self.values |= {f"[{name}_param_{n}]": at for n, at in enumerate(arguments)}
        self.values |= {"%ntid.x": threads, "%nctaid.x": blocks}
        self.values |= dict.fromkeys(re.findall(r"\.(?:shared|local) .* (\w+)\[", ptx), 0)
        self.stack = max(map(int, re.findall(r"\.local .*\[(\d+)\]", ptx)), default=0) + 15 & -16
        self.memories = {"global": memory, "local": Memory(self.stack * len(self.block))}
        self.memories["shared"] = self.shared = Shared(blocks, self.width, shared_bytes)
        self.visits, self.conflicts, self.copies = Counter(), Counter(), []
        self.sectors, self.needed_sectors = Counter(), Counter()
        self.groups = np.zeros(len(self.block), int)  # of copies, that each thread has closed
        self.places = np.where(self.thread < threads, 0, _DONE)
        with np.errstate(all="ignore"):
            while self.places.min() < _DONE:
                self._advance()

    @property
    def conflicts_in_loops(self):
        return sum(count for place, count in self.conflicts.items() if self.visits[place] > 1)

    @property
    def load_efficiency(self):
        """The share of the 32-byte sectors that loads touch which they would need if packed."""
        return self.needed_sectors.total() / self.sectors.total()

    def _advance(self):
        """The threads that are furthest behind go on, unless they must wait for others."""
        for place in np.unique(self.places[self.places < _DONE]):
            here = self.places == place
            if size := self._meeting(self.code[place]):
                is_block = self.code[place].words[:2] in _BARRIERS
                arrived = here | (self.places == _DONE) if is_block else here
                here = here & arrived.reshape(-1, size).all(1).repeat(size)
            if here.any():
                break
        else:
            raise Fault("threads wait for others that never come")
        self.active, is_everyone = here, here.all()
        stops = () if is_everyone else set(self.labels.values())
        while True:
            self.place, (guard, words, operands) = place, self.code[place]
            self.visits[place] += 1
            self.mask = None if is_everyone and not guard else here
            if guard:
                self.mask = here & self.get(guard, np.dtype(bool))
            place += 1
            if words[0] in ("bra", "ret"):
                self.places[here] = place
                self.places[self.on] = self.labels[operands[0]] if operands else _DONE
                return
            self.words = words
            self.types = [kind for kind in map(number_type, words[1:]) if kind is not None]
            if words[0] in _PLAIN and not operands[0].startswith("{") and "{" not in operands[1]:
                sources = (self.get(x, self.types[0]) for x in operands[1:])
                self.set(operands[0], _PLAIN[words[0]](*sources))
            else:
                getattr(self, f"_{words[0]}")(*operands)
            if not is_everyone and (place in stops or self._meeting(self.code[place])):
                self.places[here] = place
                return

    def _meeting(self, instruction):
        """How many threads must reach it together."""
        if instruction.words[:2] in _BARRIERS:
            return self.width
        return 32 * ("sync" in instruction.words)

    @property
    def on(self):
        return self.everyone if self.mask is None else self.mask

    def get(self, operand, kind):
        if operand.startswith("!"):
            return ~self.get(operand[1:], kind)
        if operand in self.values:
            value = self.values[operand]
        elif operand[:2] in ("0f", "0d"):
            value = int(operand[2:], 16)
        elif operand[0] in "-0123456789":
            value = int(operand.rstrip("U"), 0)
        else:  # a register that nothing has written
            value = 0xBAD0BAD0BAD0BAD0
        if isinstance(value, int):
            value = np.full(len(self.block), value % 2**64, np.uint64)
        if kind.kind == "b":
            return value.astype(bool, copy=False)
        return value.astype(f"u{kind.itemsize}", copy=False).view(kind)

    def set(self, name, value):
        """A register holds bits. A narrow signed value is extended, as `ld` and `cvt` do."""
        if value.dtype.kind == "i":
            value = value.astype(np.int64).view(np.uint64)
        elif value.dtype.kind == "f":
            value = value.view(f"u{value.itemsize}")
        if self.mask is not None:
            value = np.where(self.mask, value, self.get(name, value.dtype))
        self.values[name] = value

    def gather(self, operand, kind):
        """A vector of registers, with a row for each thread."""
        return np.stack([self.get(name, kind) for name in re.findall(r"[^{},\s]+", operand)], 1)

    def scatter(self, operand, values):
        for name, column in zip(re.findall(r"[^{},\s]+", operand), values.T, strict=True):
            self.set(name, np.ascontiguousarray(column))

    # Arithmetic

    def _mov(self, to, source):
        whole = self.types[0]
        part = np.dtype(f"u{whole.itemsize // ((to + source).count(',') + 1)}")
        if to.startswith("{"):
            self.scatter(to, self.gather(source, whole).view(part))
        else:
            self.scatter(to, self.gather(source, part).view(whole))

    def _mul(self, to, a, b, c="0"):
        kind = self.types[0]
        wide = np.dtype(f"{kind.kind}{min(8, 2 * kind.itemsize)}")
        x, y = (self.get(operand, kind) for operand in (a, b))
        if "hi" in self.words:
            exact = x.astype(object) * y.astype(object) if wide == kind else x.astype(wide) * y
            product = (exact >> 8 * kind.itemsize).astype(kind)
        else:
            product = x.astype(wide) * y if "wide" in self.words else x * y
        self.set(to, product if kind.kind == "f" else product + self.get(c, product.dtype))

    _mad = _mul

    def _fma(self, to, *operands):
        a, b, c = (self.get(x, self.types[0]).astype(np.float64) for x in operands)
        exact = a * b + c
        result = exact.astype(np.float32)
        if "rm" in self.words:
            result = np.where(result > exact, np.nextafter(result, np.float32(-np.inf)), result)
        self.set(to, result)

    def _div(self, to, a, b):
        x, y = (self.get(operand, self.types[0]) for operand in (a, b))
        self.set(to, x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y)

    def _shl(self, to, a, count):
        x, n = self.get(a, self.types[0]), self.get(count, np.dtype("u4")).clip(0, 64)
        self.set(
            to, (np.left_shift if self.words[0] == "shl" else np.right_shift)(x, n.astype(x.dtype))
        )

    _shr = _shl

    def _bfe(self, to, a, start, length):
        x = self.get(a, self.types[0])
        spare = 8 * x.itemsize - int(length)
        self.set(to, x << max(0, spare - int(start)) >> max(spare, int(start)))

    def _bfi(self, to, field, base, start, length):
        x, y = (self.get(operand, self.types[0]) for operand in (field, base))
        ones = x.dtype.type((2 ** int(length) - 1 << int(start)) % 256**x.itemsize)
        self.set(to, x << int(start) & ones | y & ~ones)

    def _prmt(self, to, a, b, choices):
        pool = self.gather(f"{a},{b}", word := np.dtype("u4")).view(np.uint8)
        nibbles = self.get(choices, word)[:, None] >> np.arange(0, 16, 4) & 15
        taken = np.take_along_axis(pool, nibbles & 7, 1)
        self.scatter(to, np.where(nibbles & 8, (taken >> 7) * 255, taken).view(word))

    def _dp4a(self, to, a, b, c):
        size = 1 + (self.words[0] == "dp2a")
        x = self.gather(a, self.types[0]).view(f"{self.types[0].kind}{size}").astype(np.int64)
        y = self.gather(b, self.types[1]).view(f"{self.types[1].kind}1")
        y = y[:, 2:] if "hi" in self.words else y[:, : x.shape[1]]
        self.set(to, (x * y).sum(1) + self.get(c, np.dtype("i4")))

    _dp2a = _dp4a

    def _setp(self, to, a, b):
        x, y, name = self.get(a, self.types[0]), self.get(b, self.types[0]), self.words[1]
        unordered = (x != x) | (y != y)
        if name in ("nan", "num"):
            return self.set(to, unordered == (name == "nan"))
        holds = getattr(operator, _COMPARISONS.get(name, name[:2]))(x, y)
        return self.set(to, np.where(unordered, len(name) == 3, holds))

    def _selp(self, to, a, b, test):
        pair = (self.get(operand, self.types[0]) for operand in (a, b))
        self.set(to, np.where(self.get(test, np.dtype(bool)), *pair))

    def _cvt(self, to, source):
        x = self.get(source, self.types[1])
        for mode, rounding in {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor}.items():
            x = rounding(x) if mode in self.words else x
        if "sat" in self.words:
            assert self.types[0].kind == "f"
            x = np.nan_to_num(x).clip(0, 1)
        self.set(to, x.astype(self.types[0]))

    # Memory. Every space starts at 0, and so a generic address is refused where it is used.

    def _cvta(self, to, source):
        self.set(to, self.get(source, self.types[0]))

    def address(self, operand, space):
        base, _, offset = operand.strip("[]").partition("+")
        at = self.get(base, np.dtype("i8" if space == "global" else "i4")) + int(offset or 0)
        return at.astype(np.int64)

    def access(self, space, at, size, data=None, who=None):
        """Reads or writes `size` bytes for each thread."""
        who = self.on if who is None else who
        if space == "shared":
            self.conflicts[self.place] += conflicts(at, size, who)
        elif space == "local":
            at = at + self.stack * np.arange(len(at))
        elif data is None:
            touched, needed = sectors(at, size, who)
            self.sectors[self.place] += touched
            self.needed_sectors[self.place] += needed
        if data is not None:
            return self.memories[space].write(at, data.view(np.uint8), who)
        return self.memories[space].read(at, size, who)

    @property
    def space(self):
        return next(word for word in self.words if word in self.memories)

    def _ld(self, to, source):
        kind = self.types[0]
        if "param" in self.words:
            return self.set(to, self.get(source, kind))
        size = kind.itemsize * (to.count(",") + 1)
        found = self.access(self.space, self.address(source, self.space), size)
        return self.scatter(
            to, found.view(kind) if kind.kind != "u" else found.view(kind).astype("u8")
        )

    def _st(self, to, source):
        data = self.gather(source, self.types[0])
        self.access(self.space, self.address(to, self.space), data[0].nbytes, data)

    def _red(self, to, source):
        assert self.words[1:] == ["global", "add", "u64"]
        cells, at = self.memories["global"].bytes.view(np.uint64), self.address(to, "global")
        np.add.at(cells, at[self.on] // 8, self.get(source, self.types[0])[self.on])

    def _cp(self, *operands):
        """A copy may land at any time until it is waited for, so it counts as written twice."""
        if "commit_group" in self.words:
            self.groups += self.on
        elif "wait_group" in self.words:
            for at, data, who, group in self.copies:
                due = who & self.on & (group < self.groups - int(operands[0]))
                if due.any():
                    self.shared.write(at, data, due)
                    who &= ~due
            self.copies = [copy for copy in self.copies if copy[2].any()]
        else:
            to, source, size, wanted = operands
            at, size = self.address(to, "shared"), int(size)
            count = self.get(wanted, np.dtype("u4"))
            assert np.isin(count[self.on], (0, size)).all()
            data = self.access(
                "global", self.address(source, "global"), size, who=self.on & (count > 0)
            )
            self.access("shared", at, size, np.full_like(data, 0xFF))
            self.copies.append((at, data, self.on.copy(), self.groups.copy()))

    def _bar(self, _):
        (self.shared.sync_warps if "warp" in self.words else self.shared.sync_blocks)(self.on)

    _barrier = _bar

    def _shfl(self, to, source, span, clamp, members):
        word = np.dtype("u4")
        assert ("bfly" in self.words, self.get(clamp, word)[self.on][0]) == (True, 31)
        partners = np.arange(len(self.block)) ^ self.get(span, word) & 31
        self.set(to.partition("|")[0], self.get(source, word)[partners])
