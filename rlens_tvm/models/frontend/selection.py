"""What the two importers share: the user's choice of a model's part, and of its sizes."""

import ast
import keyword
import operator
import re
import shlex
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any, Self

from rlens_tvm.config.options import Options
from rlens_tvm.ir.dtypes import DType
from rlens_tvm.ir.spec import MAX_LENGTH, whole_number
from rlens_tvm.models.graph.nodes import SET_SIZE, Node, new_input
from rlens_tvm.models.graph.refusals import Unsupported
from rlens_tvm.models.graph.sizes import Dim, Extent, Shape, at, bounds, largest
from rlens_tvm.models.graph.torch_types import CARRIED, WHAT_IS_CARRIED, type_name
from rlens_tvm.support.errors import InputError, quote, suggest

MAX_DIMS = 8
UNNAMED = "?"
Declared = Sequence[int | str]  # text is the name of an open size, or a formula of such names
_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}


@dataclass(frozen=True)
class Selection:
    """Which part of a model to take, by the names of its tensors, and its inputs' sizes."""

    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    dims: dict[str, tuple[int, int] | str] = field(default_factory=dict)  # a range, or a formula

    @classmethod
    def of(cls, options: Options) -> Self:
        dims = dict(map(_dim, options.dim))
        if len(dims) < len(options.dim):
            raise InputError("--dim names one size twice")
        return cls(options.input, options.output, dict(map(_shape, options.shape)), dims)

    def likely_ties(self) -> list[tuple[str, str]]:
        """Each size that varies, as another or a sum of two. Those whose ranges fit come first."""
        ranges = {name: ends for name, ends in self.dims.items() if not isinstance(ends, str)}
        terms = {name: ends for name, ends in ranges.items() if name.isidentifier()} | {"1": (1, 1)}
        fits = {}
        for name, (low, high) in ranges.items():
            others = [term for term in terms if term != name]
            for parts in (*combinations(others, 2), *combinations(others[:-1], 1)):
                least, most = (sum(terms[part][end] for part in parts) for end in (0, 1))
                if low <= least < most and least < high:
                    fits[name, "+".join(parts)] = abs(high - most) + least - low
        return sorted(fits, key=lambda tie: (fits[tie], "total" not in tie[0].lower()))


def _split(flag: str, text: str, example: str) -> tuple[str, str]:
    name, equals, value = text.rpartition("=")
    if not equals or len(text) > MAX_LENGTH:
        raise InputError(f"{flag} must be like {example}, not {quote(text)}")
    return name.strip(), value.strip()


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, sizes = _split("--shape", text, "input=1x3x224x224")
    parts = sizes.lower().replace(",", "x").replace("×", "x").split("x")
    return name, tuple(whole_number("a size in --shape", size.strip()) for size in parts)


def _dim(text: str) -> tuple[str, tuple[int, int] | str]:
    name, value = _split("--dim", text, "batch_size=1..8")
    if _names_in(value):
        return name, value
    ends = [whole_number(f"--dim {quote(name)}", end.strip(), 0) for end in value.split("..", 1)]
    if not max(1, ends[0]) <= ends[-1]:
        raise InputError(f"--dim {quote(text)} must rise, and reach at least 1")
    return name, (ends[0], ends[-1])


def _names_in(formula: str) -> list[str]:
    return re.findall(r"\b[^\W\d]\w*", formula)


def require_names(selection: Selection, known: Collection[str]) -> None:
    for name in (*selection.inputs, *selection.outputs, *selection.shapes):
        if name not in known:
            raise InputError(f"the model has no tensor named {quote(name)}{suggest(name, known)}")


class Dimensions:
    """The sizes of a model's inputs. `usual` are the ranges that the model itself gives."""

    def __init__(
        self,
        selection: Selection,
        declared: Mapping[str, Declared | None],
        usual: Mapping[str, tuple[int, int]] | None = None,
        tensors: Collection[str] = (),  # which may give their names to sizes that a run finds
    ) -> None:
        self._shapes, self._declared, self.dims = selection.shapes, declared, list[Dim]()
        self._given: dict[str, tuple[int, int] | str] = dict(usual or {})
        self._found: dict[Hashable, tuple[Extent, Node]] = {}
        for name in declared.keys() & self._shapes.keys():
            pairs = zip(declared[name] or (), self._shapes[name], strict=False)
            self._given |= {
                n: (size, size) for n, size in pairs if isinstance(n, str) and n != UNNAMED
            }
        texts = _texts(declared.values())
        names = {*texts, *(name for text in texts if _is_formula(text) for name in _names_in(text))}
        by_lower = {name.lower(): name for name in names - {UNNAMED}}
        for name, value in selection.dims.items():
            if not (
                own := name if name in names or name in tensors else by_lower.get(name.lower())
            ):
                hint = suggest(name, sorted(by_lower.values()))
                raise InputError(f"the model has no size named {quote(name)}{hint}")
            self._given[own] = value

    def shapes(self, names: Iterable[str]) -> dict[str, Shape]:
        """Of those inputs. Each dimension is then some input's size, so a call can find it."""
        names = list(names)
        shapes = {name: self._shape(name, names) for name in names}
        plain = {size for shape in shapes.values() for size in shape}
        for dim in (dim for dim in self.dims if dim.size not in plain):
            raise InputError(f"no input has {quote(dim.name)} itself as a size; fix it with --dim")
        return shapes

    def find(
        self, name: str, key: Hashable, count: Node, bound: Extent | None
    ) -> tuple[Extent, Node]:
        """A size that a run finds, and the node that sets it. Those with one `key` are one."""
        if key not in self._found:
            implied = None if bound is None else (0, largest(bound))
            if isinstance(ends := self._given.get(name, implied), str) or not ends:
                flag = shlex.quote(f"{name}=1..1024")
                raise Unsupported(
                    f"its size depends on values; give it a range, as in --dim {flag}"
                )
            room = ends[1] if bound is None else min(ends[1], at(bound, {}))
            example = min(room, max(ends[0], 1) + 1 + len(self.dims))
            self.dims.append(dim := Dim(name, len(self.dims), *ends, example, is_found=True))
            self._found[key] = dim.size, Node(SET_SIZE, count.value, (), (count,), {"dim": dim})
        return self._found[key]

    @property
    def setters(self) -> list[Node]:
        return [node for _, node in self._found.values()]

    def size(self, text: str, within: Collection[str] = ()) -> Extent:
        """Raises KeyError for a name that has no range."""
        if text in within:
            raise InputError(f"--dim defines {quote(text)} by itself")
        given = text if text not in self._given and _is_formula(text) else self._given[text]
        if isinstance(given, str):
            return self._formula(given, {*within, text})
        if given[0] == given[1]:
            return given[0]
        if not (dim := next((dim for dim in self.dims if dim.name == text), None)):
            if (number := len(self.dims)) == MAX_DIMS:
                raise InputError(f"at most {MAX_DIMS} sizes may vary")
            # Small, and unlike one another, so that a mix-up of two shows.
            example = min(given[1], max(given[0], 1) + 1 + number)
            self.dims.append(dim := Dim(text, number, *given, example))
        return dim.size

    def _formula(self, text: str, within: Collection[str]) -> Extent:
        def value(part: Any) -> Any:
            if isinstance(part, ast.BinOp):
                return _ARITHMETIC[type(part.op)](value(part.left), value(part.right))
            if isinstance(part, ast.Name):
                return self.size(part.id, within)
            return part.value

        if not _is_formula(text) and not text.isidentifier():
            raise InputError(f"--dim takes N, LO..HI, or a sum or product of names: {quote(text)}")
        size: Extent = value(ast.parse(text.strip(), mode="eval").body)
        if bounds(size)[0] < 0:
            raise InputError(f"the size {quote(text)} may be negative")
        return size

    def _shape(self, name: str, everyone: Sequence[str]) -> Shape:
        declared, given = self._declared[name], self._shapes.get(name)
        shown = quote("x".join(map(str, declared or UNNAMED)))
        if given is not None:
            fits = (
                isinstance(a, str) or a == b for a, b in zip(declared or (), given, strict=False)
            )
            if declared is not None and (len(given) != len(declared) or not all(fits)):
                raise InputError(f"--shape does not fit {quote(name)}, which is {shown}")
            return given
        try:
            open_sizes = [UNNAMED] if declared is None else declared
            return [self.size(size) if isinstance(size, str) else size for size in open_sizes]
        except KeyError:
            ones = "x".join("1" if isinstance(size, str) else str(size) for size in declared or [1])
            raise InputError(
                f"the input {quote(name)} has the shape {shown}, which is not fixed; "
                f"set it with --shape {quote(f'{name}={ones}')}{self._ranges_wanted(everyone)}"
            ) from None

    def _ranges_wanted(self, inputs: Sequence[str]) -> str:
        texts = _texts(self._declared[name] for name in inputs)
        formulas = (self._given.get(text, text) for text in texts)
        names = (
            name
            for text in formulas
            if isinstance(text, str)
            for name in (_names_in(text) if _is_formula(text) else [text])
        )
        wanted = [n for n in dict.fromkeys(names) if n not in self._given and n != UNNAMED]
        ranges = (f"{name}={'1..8' if 'batch' in name.lower() else '1..128'}" for name in wanted)
        flags = shlex.join(word for each in ranges for word in ("--dim", each))
        return f", or let it vary, as with {flags}" if flags else ""


def _texts(shapes: Iterable[Declared | None]) -> list[str]:
    return [size for shape in shapes for size in shape or () if isinstance(size, str)]


def _is_formula(text: str) -> bool:
    """Names and whole numbers, joined by +, - and *."""
    word = r"\s*(?:[A-Za-z_]\w*|0|[1-9][0-9]{0,8})\s*"
    if len(text) > 200 or not re.fullmatch(rf"{word}(?:[-+*]{word})+", text, re.ASCII):
        return False
    return not any(map(keyword.iskeyword, _names_in(text)))


def typed_input(name: str, dtype: str, shape: Shape) -> Node:
    if dtype not in map(type_name, CARRIED):
        raise Unsupported(
            f"it is {dtype}, and {WHAT_IS_CARRIED}; --input can start from a later tensor"
        )
    return new_input(quote(name), shape, DType(dtype))
