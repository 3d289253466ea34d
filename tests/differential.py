"""Compares the torch back end and export with eager torch, on drawn programs.

python tests/differential.py FIRST_SEED COUNT
"""

import copy
import itertools
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from contextlib import closing
from functools import cache
from unittest import mock

import torch
from drawing import Drawer
from torch._dynamo.exc import TorchRuntimeError
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from rlens_tvm import InputError
from rlens_tvm.backends.base import TargetRequest
from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.cpu.targets import offline_target
from rlens_tvm.config.options import Options
from rlens_tvm.models.codegen.library import Choices, build_program
from rlens_tvm.models.codegen.loaded import LoadedModel
from rlens_tvm.models.compiler import read_model
from rlens_tvm.models.dynamo import backend
from rlens_tvm.models.passes.planner import plan
from rlens_tvm.search.records import best_known

aten = torch.ops.aten


class Rounding(TorchDispatchMode):
    """Rounds every new result a little differently, with less room at both ends of the range."""

    def __init__(self, lean):
        super().__init__()
        self.lean = lean  # -1, 0 or 1: where an error goes that chance might not show

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.overloadpacket in (aten.gelu, aten.mish):
            # Their tails cancel or underflow, so a zero and a tiny number of either sign are alike.
            tail = result + 2e-7 * self.lean if self.lean else result * (result < -1e-6)
            result.copy_(tail.where(args[0] < 0, result))
        if op.overloadpacket is aten._scaled_dot_product_flash_attention_for_cpu:
            # It takes a row of NaN scores for a masked one, as torch's plain attention does not.
            named = dict(zip(("dropout_p", "is_causal"), args[3:], strict=False)) | (kwargs or {})
            plain, _ = aten._scaled_dot_product_attention_math(*args[:3], **named, enable_gqa=True)
            result[0].masked_fill_(plain.isnan() & (result[0] == 0), torch.nan)
        if op.overloadpacket is aten.prod and result.is_floating_point() and self.lean:
            # In float32 it may overflow or vanish on its way, depending on the order.
            result.copy_(op(args[0].double(), *args[1:], **(kwargs or {}) | {"dtype": None}))
        if op.overloadpacket is aten.native_layer_norm and self.lean:  # and so may its squares
            wide = tree_map_only(torch.Tensor, torch.Tensor.double, args)
            result[0].copy_(op(*wide, **kwargs or {})[0])
        if op.is_view or op._schema.is_mutable:
            return result
        return tree_map_only(torch.Tensor, self.shake, result)

    def shake(self, x):
        if not x.is_floating_point():
            return x
        factor = (1 + 3e-7 * torch.randn(x.shape)) * (x.abs() > 1e-37)
        return x.clone().mul_(factor.where(x.abs() < 1e37, torch.inf))


def planted(shape):
    """Normal values, with some of what a fast or rewritten operator may mishandle."""
    x, (kind, *_) = torch.randn(shape), torch.randperm(6).tolist()
    if kind == 0:
        return x * 10 ** torch.randint(-4, 5, [*shape[:-1], 1]).float()
    if kind == 1:
        return x.masked_fill(torch.rand(shape) < 0.7, 0)
    x.view(-1)[torch.randint(x.numel(), [2])] = (1e6, torch.nan, torch.inf, -torch.inf)[kind - 2]
    return x


def call(function, module, inputs, shared):
    """All that a caller can see afterwards: the results, the inputs and the weights."""
    given = [x.clone() for x in inputs]
    given[1] = given[0].view_as(given[0]) if shared else given[1]
    return [*function(*given), *given, *module.parameters(), *module.buffers()]


def leeway(module, inputs, shared):
    """What eager torch gives, and how far rounding alone moves each element of it."""
    twins = [copy.deepcopy(module) for _ in range(6)]
    want = call(module, module, inputs, shared)
    runs = []
    for twin, lean in zip(twins, itertools.cycle((-1, 0, 1))):
        with Rounding(lean):
            runs.append(call(twin, twin, inputs, shared))
    moved = [
        torch.stack([distance(other, tensor) for other in others]).amax(0)
        for tensor, *others in zip(want, *runs, strict=True)
    ]
    return want, moved


def distance(a, b):
    same = (a == b) | (a.isnan() & b.isnan())
    return (a.double() - b.double()).abs().nan_to_num(torch.inf).where(~same, 0)


def assert_same_values(got, want, moved):
    for number, (ours, theirs, slack) in enumerate(zip(got, want, moved, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"tensor {number}"
        sizes = theirs.double().abs().nan_to_num(0, 0, 0)
        allowed = 1e-4 * sizes + 1e-5 * (1 + sizes.median()) + 30 * slack
        wrong = distance(ours, theirs) > allowed
        assert not wrong.any(), f"tensor {number}: {ours[wrong][:4]}, not {theirs[wrong][:4]}"


def aliasing(tensors):
    """For each pair that shares memory, how they lie in it."""

    def form(x):
        return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]

    return {
        (m, n): (a.data_ptr() - b.data_ptr(), form(a), form(b))
        for (m, a), (n, b) in itertools.combinations(enumerate(tensors), 2)
        if a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
        and a.numel() * b.numel()  # an empty one has no address
    }


class Comparison:
    """It keeps one compiler for all programs, and compiles even stretches with no layer."""

    def __init__(self, builder, folder):
        self.counts, self.options = Counter(), Options(out=folder)
        self.builder, self.target = builder, offline_target(TargetRequest(), builder.llc)
        self.choose = cache(
            lambda kind: best_known(builder, kind.workload, self.target, self.options, kind.varying)
        )

    def load(self, graph):
        program = plan(graph)
        choices = Choices(self.target, {k.kind: self.choose(k.kind) for k in program.layers})
        self.counts.update(["libraries", *["libraries for a range"] * bool(graph.dims)])
        return LoadedModel(build_program(program, [choices], self.builder, "drawn"))

    @torch.no_grad()
    def compare(self, seed):
        drawer = Drawer(seed)
        module, shape = drawer.draw(), drawer.shape
        twin = copy.deepcopy(module)
        try:
            with warnings.catch_warnings(action="ignore"):
                self.exported(copy.deepcopy(module), shape)
                with mock.patch.object(backend, "_load", lambda *given: self.load(given[-1])):
                    self.compiled(module, shape, freeze=seed % 5 == 0)
                    if seed % 2:
                        self.resized(copy.deepcopy(twin), shape)
        except Exception as error:
            error.add_note(f"seed {seed}, inputs of {shape}:\n{module.source}")
            raise

    def compiled(self, module, shape, freeze):
        torch.compiler.reset()
        eager = copy.deepcopy(module)
        fast = torch.compile(module, backend="rlens_tvm", options={"freeze": freeze})
        for turn, make in enumerate((torch.zeros, torch.randn, torch.randn, torch.rand, planted)):
            inputs, shared = [make(shape), make(shape)], turn == 3
            try:
                want, moved = leeway(eager, inputs, shared)
            except (RuntimeError, IndexError):  # as when it writes to memory that it also reads
                break
            got = call(fast, module, inputs, shared)
            assert_same_values(got, want, moved)
            assert aliasing(got) == aliasing(want), (turn, aliasing(got), aliasing(want))
            self.counts["calls"] += 1
            count = len(got) - len(module.state_dict())
            for ours, theirs in zip(got[count:], want[count:], strict=True):
                if ours.is_floating_point() and not freeze:
                    ours.data.copy_(theirs.mul_(1.25))  # unseen by torch's version counter
            own = {x.untyped_storage().data_ptr() for x in got[count:]}
            for result in (x for x in got if x.untyped_storage().data_ptr() not in own):
                result.untyped_storage().fill_(1)

    def resized(self, module, shape):
        """Traced for sizes that vary, and called with each axis longer where eager torch allows."""
        torch.compiler.reset()
        eager, fast = (
            copy.deepcopy(module),
            torch.compile(module, backend="rlens_tvm", dynamic=True),
        )
        for axis in range(-1, len(shape)):
            inputs = [torch.randn([n + 6 * (a == axis) for a, n in enumerate(shape)]) for _ in "ab"]
            try:
                leeway(copy.deepcopy(eager), inputs, False)
            except (RuntimeError, IndexError, ValueError):
                continue
            want, moved = leeway(eager, inputs, False)
            assert_same_values(call(fast, module, inputs, False), want, moved)
            self.counts["resized calls"] += 1

    def exported(self, module, shape):
        try:
            graph = read_model(
                copy.deepcopy(module), self.options, [torch.zeros(shape) for _ in "ab"]
            )
            model = self.load(graph)
        except InputError:
            self.counts["refused by export"] += 1
            return
        self.counts["exported"] += 1
        for scale, make in [*((s, torch.randn) for s in (0, 1, 30)), *[(1, planted)] * 4]:
            inputs = [scale * make(shape) + 0.0 for _ in "ab"]  # and no minus zeros
            try:
                want, moved = leeway(module, inputs, False)
            except (RuntimeError, IndexError):  # an integer was divided by zero, or was no index
                continue
            count = len(graph.outputs)
            assert_same_values([*model(inputs), *inputs], want[: count + 2], moved[: count + 2])


def main(first, count):
    with closing(Builder()) as builder, tempfile.TemporaryDirectory() as folder:
        comparison = Comparison(builder, folder)
        for seed in range(first, first + count):
            try:
                comparison.compare(seed)
                comparison.counts["agreed"] += 1
            except TorchRuntimeError:  # before any back end is asked
                comparison.counts["untraceable by torch"] += 1
            except Exception as error:
                comparison.counts["failed"] += 1
                print(*traceback.format_exception(error, limit=-2), sep="", flush=True)
    print(dict(comparison.counts))
    return bool(comparison.counts["failed"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
