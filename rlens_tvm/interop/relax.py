"""A Relax pipeline whose fused functions are our kernels."""

import logging
from collections import Counter
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx
from tvm.relax import transform
from tvm.relax.backend.cpu_generic import pipeline as stock

from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.cpu.compute.prim_func import read_compute
from rlens_tvm.backends.cpu.targets import offline_target
from rlens_tvm.backends.targets import parse_cpu_target
from rlens_tvm.config.entries import Entry
from rlens_tvm.config.options import SEARCH, Options, TuneOptions, takes
from rlens_tvm.interop import tvm_module
from rlens_tvm.ops.compute import Compute
from rlens_tvm.policy.policies import Policies
from rlens_tvm.search.chosen import COLD_BYTES, ChosenKernel, tune_layers
from rlens_tvm.search.records import best_known
from rlens_tvm.support.errors import InputError, WorkerError

_Use = tuple[Any, tuple[int, ...]]  # a function, and which of its arguments are constants
_FOR_CPUS = "relax_pipeline builds for CPUs"
_NHWC = {
    f"relax.nn.{name}": ["NHWC", weights]
    for name, weights in (("conv2d", "OIHW"), ("conv2d_transpose", "IOHW"))
}


@takes(TuneOptions, f"{SEARCH} trials out", target="")
def relax_pipeline(*, quiet: bool = False, options: Options) -> Any:
    """A `relax_pipeline` for `tvm.compile`. It takes the keywords of `autotune`.

    `budget` is for the whole module. With 0 only the store is used, and no device is needed.
    """
    if options.key[1:]:
        raise InputError("a module is for one kind of device; give one key")
    if options.tracker and options.budget == 0:
        raise InputError(
            "budget=0 asks no device; name the CPU with the target, and give no tracker"
        )

    def run(module: Any, _: Any) -> Any:
        machine = tvm.target.Target.current() or tvm.target.Target("llvm")
        own = options.model_copy(update={"target": options.target or str(machine)})
        parse_cpu_target(own.target, _FOR_CPUS)
        with machine:
            module = _with_kernels(tvm.transform.Sequential(_fusing(machine))(module), own, quiet)
            last = stock.dataflow_lower_passes(machine) + stock.finalize_passes(machine)
            return tvm.transform.Sequential(last)(module)

    return tvm.transform.module_pass(run, opt_level=0, name="rlens_tvm")


def _fusing(machine: Any) -> list[Any]:
    """Convolutions keep channels last, and batch norm becomes arithmetic that can join them."""
    return [
        *stock.library_dispatch_passes(machine),
        transform.DecomposeOpsForInference(),
        transform.CanonicalizeBindings(),
        transform.ConvertLayout(_NHWC),
        *stock.legalize_passes(machine),
        transform.RewriteDataflowReshape(),
    ]


@relax.expr_functor.mutator
class _Calls(relax.PyExprMutator):  # type: ignore[misc]
    """Shows `change` each call of a tensor function, as the function and its arguments."""

    def __init__(self, module: Any, change: Any) -> None:
        super().__init__(module)
        self._module, self._change = module, change

    def visit_call_(self, call: Any) -> Any:
        call = self.visit_expr_post_order(call)
        is_plain = call.op == tvm.ir.Op.get("relax.call_tir") and len(call.args) == 2
        if not is_plain or not isinstance(self._module[call.args[0]], tirx.PrimFunc):
            return call
        changed = self._change(call, call.args[0], list(call.args[1].fields))
        return call if changed is None else changed

    def apply(self) -> Any:
        for name, function in self._module.functions_items():
            if isinstance(function, relax.Function):
                self.builder_.update_func(name, self.visit_expr(function))
        return self.builder_.get()


def _fixed(arguments: list[Any]) -> tuple[int, ...]:
    return tuple(n for n, own in enumerate(arguments) if isinstance(own, tvm.ir.GenericConst))


def _with_kernels(module: Any, options: Options, quiet: bool) -> Any:
    calls = Counter[_Use]()
    _Calls(module, lambda _, name, given: calls.update([(name, _fixed(given))])).apply()
    computes, repeats = _read(module, calls, options), Counter[Compute]()
    for use, compute in computes.items():
        repeats[compute] += calls[use]
    kernels = _build(repeats, options, quiet) if computes else {}
    entries: dict[str, tvm_module.Entry] = {}

    def as_ours(call: Any, name: Any, given: list[Any]) -> Any:
        if (compute := computes.get((name, _fixed(given)))) is None or compute not in kernels:
            return None
        kernel, ports = kernels[compute], (compute.tensors, compute.outputs)
        packed = compute.fixed if kernel.layout.packed_bytes else ()
        symbol = f"rlens_{list(kernels).index(compute)}_{kernel.layout.run}"
        entries[symbol] = tvm_module.Entry(
            kernel.code, kernel.layout, kernel.target, options.threads, *ports, packed
        )
        arguments = [own for n, own in enumerate(given) if n not in packed]
        if packed:
            arrays = {n: np.ascontiguousarray(given[n].value.numpy()) for n in packed}
            arguments.append(
                relax.const(kernel.pack({n: x.ctypes.data for n, x in arrays.items()}))
            )
        (result,) = call.ty_args
        types = list(result.fields) if isinstance(result, tvm.ir.TupleType) else result
        return relax.call_dps_packed(symbol, relax.Tuple(arguments), types)

    module = transform.DeadCodeElimination()(_Calls(module, as_ours).apply())
    # With no function of its own left, TVM would export its part for this machine, not the target.
    module["rlens_keep"] = tirx.PrimFunc([], tirx.Evaluate(0)).with_attr(
        "global_symbol", "rlens_keep"
    )
    others = list(module.attrs.get("external_mods", [])) if module.attrs else []
    ours = [tvm_module.static_library(entries)] if entries else []
    return module.with_attr("external_mods", others + ours)


def _leave(name: object, reason: Exception) -> None:
    logging.getLogger(__name__).warning("%s keeps TVM's lowering: %s", name, reason)


def _build(repeats: Counter[Compute], options: Options, quiet: bool) -> dict[Compute, ChosenKernel]:
    request, policy = (
        parse_cpu_target(options.target, _FOR_CPUS),
        Policies(options.policy).checkpoint,
    )
    if options.budget != 0:
        layers = [Entry(own, model="the module", repeats=count) for own, count in repeats.items()]
        request = tune_layers(layers, options, quiet)
    kernels = {}
    with closing(Builder(options.timeout)) as builder:
        target = offline_target(request, builder.llc)
        for compute in repeats:
            try:
                choice = best_known(builder, compute, target, options)
                kernels[compute] = ChosenKernel(compute, choice, builder, "relax", policy)
            except WorkerError as error:
                _leave(compute, error)
    return kernels


def _read(module: Any, calls: Counter[_Use], options: Options) -> dict[_Use, Compute]:
    """What each call computes, if we can take it."""
    found, alike = {}, dict[str, Compute]()
    for name, fixed in calls:
        try:
            compute = read_compute(module[name])
            if len(compute.unscheduled) == len(compute.stages):
                raise InputError(compute.unscheduled[0].reason)
        except InputError as error:
            _leave(name.name_hint, error)
            continue
        own = replace(compute, fixed=fixed, threads=options.threads, winograd=options.winograd)
        found[name, fixed] = alike.setdefault(str(own), own)
    weights = sum(calls[key] * c.tensors[n].nbytes for key, c in found.items() for n in c.fixed)
    return {key: replace(c, cold=c.const and weights > COLD_BYTES) for key, c in found.items()}
