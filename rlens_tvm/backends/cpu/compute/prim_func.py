"""Reads an unscheduled PrimFunc as stages. Only index expressions count, and no name does."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, te, tirx

from rlens_tvm.backends.built import short_hash
from rlens_tvm.backends.cpu.compute.tir_block import TYPES, BlockReader, Opaque, is_literal
from rlens_tvm.ir import expressions as ex
from rlens_tvm.ir.dtypes import DType
from rlens_tvm.ir.stages import Stage, Unscheduled, running
from rlens_tvm.ir.tensor import MAX_RANK, MAX_TENSORS, Tensor
from rlens_tvm.ops.compute import Compute
from rlens_tvm.support.errors import InputError, as_bad_input, quote

_MOST_ELEMENTS = 2**31 - 1


def is_operator(given: object) -> bool:
    if isinstance(given, Sequence | tvm_ffi.Array):
        return any(isinstance(each, te.Tensor) for each in given)
    return isinstance(given, tirx.PrimFunc | tvm.IRModule | te.Tensor)


def as_function(given: Any) -> Any:
    """The PrimFunc of TE tensors, or the only function of a module."""
    if isinstance(given, tvm.IRModule):
        if len(functions := list(given.functions.values())) != 1:
            raise InputError(f"the module has {len(functions)} functions, not one")
        if not isinstance(given := functions[0], tirx.PrimFunc):
            raise InputError("a Relax module goes to tvm.compile, with rlens_tvm.relax_pipeline()")
    if isinstance(given, tirx.PrimFunc):
        return given
    is_list = isinstance(given, Sequence | tvm_ffi.Array)
    if not is_list or not all(isinstance(each, te.Tensor) for each in given):
        raise InputError("give a PrimFunc, or a list of TE tensors: the inputs, then the outputs")
    pending, seen = [tensor.op for tensor in given], set()
    while pending:
        seen.add(op := pending.pop())
        pending += {tensor.op for tensor in op.input_tensors} - seen
        for body in op.body if isinstance(op, te.ComputeOp) else ():
            if isinstance(body, tirx.Reduce) and not is_literal(body.condition, 1):
                raise InputError(
                    f"TVM drops the `where` of {quote(op.name)}; use if_then_else in its term"
                )
    try:
        return te.create_prim_func(list(given))
    except (RuntimeError, TypeError, ValueError) as error:
        said = str(error).strip().rpartition("\n")[2]
        raise InputError(
            f"TVM makes no function of those tensors; is an input missing? {said:.300}"
        ) from None


def read_compute(function: Any, name: str = "") -> Compute:
    with as_bad_input("cannot read the operator", Opaque):
        reader = _Reader(function)
    tensors, stages = reader.parameters, reader.stages()
    written = {tensor for stage in stages for tensor in stage.writes}
    is_output = [tensor in written for tensor in tensors]
    if not any(is_output) or is_output != sorted(is_output):
        raise InputError("an operator's buffers must be its inputs, and then one or more outputs")
    made = set(tensors) - written
    for stage in stages:
        for tensor in (tensor for tensor in stage.reads if tensor not in made):
            raise InputError(f"{quote(tensor.name)} is read before it is written")
        made.update(stage.writes)
    # It leaves out names, so that equal layers of a model are one workload.
    numbers = dict[str, int]()
    content = re.sub(
        r"Tensor\(name=('(\\.|[^'])*'|\"(\\.|[^\"])*\")",
        lambda found: str(numbers.setdefault(found[1], len(numbers))),
        repr((tensors, stages)),
    )
    fingerprint = short_hash(content)
    shapes = ("x".join(map(str, tensor.shape)) or "1" for tensor in tensors)
    return Compute(
        name or f"compute:{','.join(shapes):.80}#{fingerprint}", fingerprint, tensors, stages
    )


def _touched(statement: Any) -> tuple[list[Any], set[Any]]:
    """The buffers that it mentions, and those that it may write."""
    seen: dict[Any, None] = {}
    written = set()

    def note(node: Any) -> None:
        if isinstance(node, tirx.BufferStore):
            written.add(node.buffer)
        elif isinstance(node, s_tir.SBlock):
            written.update(region.source for region in node.writes)
        elif isinstance(node, tvm.ir.Var) and tirx.is_buffer_var(node):
            seen[node] = None

    tvm_ffi.structural_walk(statement, [(tvm_ffi.Object, note)])
    return list(seen), written


class _Reader:
    def __init__(self, function: Any) -> None:
        self._function, self._names = function, Counter[str]()
        body, self._inner = function.body, list[Any]()
        root = body.block if isinstance(body, s_tir.SBlockRealize) else None
        if root and not (root.iter_vars or root.match_buffers):
            body, self._inner = root.body, list(root.alloc_buffers)
        self._statements = list(tirx.stmt_list(body))
        if not 1 <= len(function.params) <= MAX_TENSORS:
            raise Opaque(f"it has {len(function.params)} buffers, and the limit is {MAX_TENSORS}")
        self._tensors = {buffer: self._tensor(buffer) for buffer in function.params}
        self.parameters = tuple(self._tensors.values())
        for tensor in (tensor for tensor in self.parameters if len(tensor.shape) > MAX_RANK):
            raise Opaque(f"{quote(tensor.name)} has over {MAX_RANK} axes")

    def _tensor(self, buffer: Any) -> Tensor:
        if not tirx.is_buffer_var(buffer):
            raise Opaque(f"its argument {quote(buffer.name)} is not a buffer")
        kind, name = buffer.ty, quote(buffer.name)
        if str(kind.dtype) not in TYPES:
            raise Opaque(f"{name} is {kind.dtype}, and not one of {', '.join(TYPES)}")
        if not all(isinstance(n, tirx.IntImm) for n in kind.shape) or len(kind.strides):
            raise Opaque(f"{name} must have a fixed shape, and no strides of its own")
        if not 0 < math.prod(shape := tuple(map(int, kind.shape))) <= _MOST_ELEMENTS:
            raise Opaque(f"{name} must have from 1 to {_MOST_ELEMENTS:,} elements")
        self._names[own := str(buffer.name)] += 1
        return Tensor(own + "'" * (self._names[own] - 1), shape, DType(str(kind.dtype)))

    def stages(self) -> tuple[Stage | Unscheduled, ...]:
        try:
            self._tensors |= {buffer: self._tensor(buffer) for buffer in self._inner}
            writers = Counter(buffer for own in self._statements for buffer in _touched(own)[1])
            for buffer in (b for b, count in writers.items() if count > 1 and b in self._tensors):
                raise Opaque(f"several loops write {quote(buffer.name)}")
            if not all(isinstance(s, tirx.For | s_tir.SBlockRealize) for s in self._statements):
                raise Opaque("its body is not a list of loop nests")
        except Opaque as reason:
            self._tensors = dict(zip(self._function.params, self.parameters, strict=True))
            return (self._unscheduled(self._function.body, str(reason)),)
        stages = list[Stage | Unscheduled]()
        for statement in self._statements:
            try:
                stages += _apart(BlockReader(self._tensors).read(statement))
            except Opaque as reason:
                root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", statement))
                stages.append(self._unscheduled(root, str(reason)))
        return tuple(stages)

    def _unscheduled(self, body: Any, reason: str) -> Unscheduled:
        mentioned, written = _touched(body)
        buffers = sorted(
            (b for b in self._tensors if b in set(mentioned)), key=written.__contains__
        )
        if len(buffers) > MAX_TENSORS:
            raise InputError(f"a stage is left to TVM and has over {MAX_TENSORS} buffers: {reason}")
        if re.search(r"call_c?packed", body.script()):
            raise InputError("a stage calls into TVM's runtime, which a kernel does without")
        function = tirx.PrimFunc(buffers, body, attrs=self._function.attrs)
        reads = tuple(self._tensors[buffer] for buffer in buffers if buffer not in written)
        writes = tuple(self._tensors[buffer] for buffer in buffers if buffer in written)
        name = ", ".join(tensor.name for tensor in writes)
        return Unscheduled(name, reason, tvm.ir.save_json(function), reads, writes)


def _apart(stage: Stage) -> list[Stage]:
    """Partial results that have nothing to do with each other, as a sum and a sum of squares."""
    each = [
        stage._replace(
            places=(place,),
            values=(first := running(0, own.dtype),),
            starts=(start,),
            steps=(ex.replaced(step, {own: first}),),
        )
        for place, own, start, step in zip(
            stage.places, stage.values, stage.starts, stage.steps, strict=False
        )
        if ex.found("running", step) == [own]
    ]
    return each if len(each) == len(stage.places) else [stage]
