"""`torch.compile(model, backend="rlens_tvm")`, for inference on the CPU.

torch's AOTAutograd makes the graph functional, and puts back its mutations and aliases afterwards.
"""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch._functorch._aot_autograd.schemas import OutputType
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._guards import TracingContext

from rlens_tvm.config.options import Options, TuneOptions
from rlens_tvm.models.codegen.loaded import LoadedModel
from rlens_tvm.models.compiler import compile_program
from rlens_tvm.models.dynamo.partition import Loader, Untraceable, partition
from rlens_tvm.models.dynamo.symbolic import Symbolic
from rlens_tvm.models.frontend.torch import aliases
from rlens_tvm.models.graph.nodes import Graph
from rlens_tvm.models.passes.planner import plan
from rlens_tvm.search.budgets import FEWEST_SECONDS
from rlens_tvm.support.errors import InputError, quote, suggest

MOST_SHAPES = 8  # that stay compiled, of a graph that is compiled for each one
_OPTIONS = {"budget": 0, "db": None, "threads": 1, "winograd": True, "freeze": False}
# Whether each of torch's modes tunes every layer. The rest of their meaning is about CUDA graphs.
_MODES = dict.fromkeys(("default", "reduce-overhead"), False)
_MODES |= dict.fromkeys(("max-autotune", "max-autotune-no-cudagraphs"), True)
_PLAIN = Tensor, torch.nn.Parameter  # AOTAutograd takes a subclass apart into several arguments
_log = logging.getLogger(__name__)


class _Settings(TuneOptions):
    freeze: bool


def backend(
    module: fx.GraphModule,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str = "default",
) -> Callable[..., Any]:
    for name in (options or {}).keys() - _OPTIONS.keys():
        raise InputError(f"there is no option {quote(name)}{suggest(name, _OPTIONS)}")
    if mode not in _MODES:
        raise InputError(f"there is no mode {quote(mode)}{suggest(mode, _MODES)}")
    settings = _Settings.checked(**{**_OPTIONS, **(options or {})})
    tensors = [value for value in examples if isinstance(value, Tensor)]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return partial(_with_gradients, module)
    if aliases.changes_uneven_view(module):
        return module
    changed: list[int] = []
    viewed: list[int] = []  # the arguments of which it returns a view

    def compile_functional(graph: fx.GraphModule, fakes: Any) -> Callable[..., Any]:
        uses: Any = TracingContext.get().fw_metadata
        changed.extend(n for n, use in enumerate(uses.input_info) if use.mutates_data)
        viewed.extend(
            o.base_idx for o in uses.output_info if o.output_type is OutputType.alias_of_input
        )
        load = partial(_load, settings, _MODES[mode])
        return _Specialising(graph, Symbolic.of(graph, fakes), load, settings.freeze, changed)

    trace = aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(graph),  # if it turns gradients on itself
        inference_compiler=compile_functional,
        keep_inference_input_mutations=False,
    )
    try:
        with aliases.for_idle_dropouts(module):
            functional = trace(module, examples)
    except RestartAnalysis:  # torch's way to trace again
        raise
    except Exception as error:
        _log.warning("leaving a graph to torch, which cannot make it functional: %.200s", error)
        return module
    if not changed:
        return functional
    # Where sizes vary, torch may give a view of a changed argument the strides of a copy.
    if set(changed) & set(viewed) and any(isinstance(x, torch.SymInt) for x in examples):
        return module
    # torch's guards let inputs that share memory reach a graph that was traced for separate ones.
    if _overlap(examples, range(len(examples))) or any(type(t) not in _PLAIN for t in tensors):
        return module
    return lambda *given: (module if _overlap(given, changed) else functional)(*given)


def _with_gradients(module: fx.GraphModule, *arguments: Any) -> Any:
    warnings.warn("rlens_tvm is for inference: outside no_grad(), torch runs", stacklevel=2)
    return module(*arguments)


def _overlap(arguments: Sequence[Any], changed: Sequence[int]) -> bool:
    """Whether one of the `changed` arguments may share memory with any other."""
    memories = {
        n: value.untyped_storage()
        for n, value in enumerate(arguments)
        if isinstance(value, Tensor) and value.layout == torch.strided
    }
    spans = {n: (m.data_ptr(), m.data_ptr() + m.nbytes()) for n, m in memories.items()}
    return any(
        n != other and spans[n][0] < end and start < spans[n][1]
        for n in spans.keys() & changed
        for other, (start, end) in spans.items()
    )


class _Specialising:
    """Runs a functional graph, and compiles it for each new set of sizes and frozen weights."""

    _boxed_call = True  # AOTAutograd then passes the arguments as one list

    def __init__(
        self,
        graph: fx.GraphModule,
        symbolic: Symbolic | None,
        load: Loader,
        freeze: bool,
        changed: Sequence[int],
    ) -> None:
        self._graph, self._symbolic, self._load = graph, symbolic, load
        self._freeze, self._changed = freeze, set(changed)
        # By their addresses, as one graph serves every module of a class. The frozen weights are
        # kept, so that no other tensor comes to have one of those.
        self._built: dict[Any, tuple[dict[int, tuple[Tensor, int]], dict[Any, Any]]] = {}

    def __call__(self, arguments: list[Any]) -> Any:
        frozen = [n for n, a in enumerate(arguments) if self._freeze and self._may_freeze(n, a)]
        if (key := tuple(arguments[n].data_ptr() for n in frozen)) not in self._built:
            kept = {n: (arguments[n].detach(), _version(arguments[n])) for n in frozen}
            self._built[key] = kept, {}
        weights, by_sizes = self._built[key]
        # The promise was broken where torch can see it, so those weights are read from now on.
        if stale := {n for n, (_, was) in weights.items() if _version(arguments[n]) != was}:
            self._changed |= stale
            self._built.clear()
            return self(arguments)
        dims = self._symbolic.dims_for(arguments) if self._symbolic else {}
        forms = ((a.shape, _strides(a)) if isinstance(a, Tensor) else a for a in arguments)
        form = tuple(dims.values() or forms)
        by_sizes[form] = run = by_sizes.pop(form, None) or self._compile(arguments, frozen, dims)
        for old in list(by_sizes)[: -1 if dims else -MOST_SHAPES]:
            del by_sizes[old]
        return run(*arguments)

    def _may_freeze(self, number: int, value: Any) -> bool:
        """A module's parameter or buffer."""
        is_buffer = hasattr(value, "_dynamo_static_input_type")
        is_own = is_buffer or isinstance(value, torch.nn.Parameter)
        return is_own and number not in self._changed and value.layout == torch.strided

    def _compile(
        self, arguments: Sequence[Any], frozen: Sequence[int], dims: Any
    ) -> Callable[..., Any]:
        graph = self._symbolic.module if self._symbolic and dims else self._graph
        try:
            with torch.no_grad():
                return partition(graph, arguments, frozen, self._load, dims).forward
        except Untraceable as error:
            _log.warning("leaving a graph to torch: %s", error)
            return self._graph


def _strides(tensor: Tensor) -> tuple[int, ...]:
    return tensor.stride() if tensor.layout == torch.strided else ()


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _load(options: Options, tune_all: bool, graph: Graph) -> LoadedModel | None:
    if not (program := plan(graph, threads=options.threads)).layers:
        return None
    if tune_all:
        distinct = len({layer.workload for layer in program.layers})
        options = options.model_copy(update={"budget": FEWEST_SECONDS * distinct})
    library, _ = compile_program(program, options, "torch", quiet=True)
    return LoadedModel(library, options.threads)
