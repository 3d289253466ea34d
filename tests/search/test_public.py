"""Whatever a released main offered is still there. formats/public-1.json is what `surface` gave."""

import inspect
import json

import pytest
import torch
import typer
from support import ROOT

import rlens_tvm
from rlens_tvm.cli.command import _group
from rlens_tvm.cli.main import COMMANDS


def surface(command):
    """A line for each public name, attribute, parameter and flag, with its place and default."""
    lines = list(rlens_tvm.__all__)
    for name in rlens_tvm.__all__:
        value = getattr(rlens_tvm, name)
        members = {name: value}
        if inspect.isclass(value):
            own = (n for n in dir(value) if n[0] != "_" and not hasattr(list, n))
            members |= {f"{name}.{n}": getattr(value, n) for n in own if not hasattr(Exception, n)}
            lines += members
        for path, member in members.items():
            is_plain = inspect.isclass(member) and not issubclass(member, Exception | list)
            if inspect.isfunction(member) or (is_plain and name != "Kernel"):
                lines += parameters(path, member)
    return {*lines, *flags("rlens-tvm", command)}


def parameters(path, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        where = "keyword" if each.kind == each.KEYWORD_ONLY else place
        default = "required" if each.default is each.empty else repr(each.default)
        if each.name[0] != "_":
            yield f"{path}({each.name}) {where} {default}"


def flags(path, command):
    yield path
    for each in command.params:
        kind = "flag" if getattr(each, "is_flag", False) else "many" if each.multiple else "one"
        default = "required" if each.required else each.default
        yield from (f"{path} {name} {kind} {default}" for name in each.opts + each.secondary_opts)
    for name, inner in getattr(command, "commands", {}).items():
        yield from flags(f"{path} {name}", inner)


def test_the_released_names_parameters_and_flags_hold():
    released = json.loads((ROOT / "tests/formats/public-1.json").read_text())
    today = surface(typer.main.get_command(_group(COMMANDS)))
    today |= {line.replace("many ['llvm']", "one llvm") for line in today}  # it may now be repeated
    stems = {line.rsplit(" ", 1)[0] for line in today}
    now_optional = {line for line in released if line.removesuffix(" required") in stems}
    assert set(released) - today - now_optional == set()
    # A new parameter that is required would break a released call too.
    added = {line.replace(" -o ", " --out ") for line in today} - set(released)
    assert [line for line in added if line.endswith("required") and "(self)" not in line] == []


SPEC = "matmul:M=8,N=8,K=8"
CALLS = {
    "autotune": lambda x: rlens_tvm.autotune(x),
    "autotune, in a list": lambda x: rlens_tvm.autotune([SPEC, x]),
    "autotune's out": lambda x: rlens_tvm.autotune(SPEC, out=[x]),
    "export_cpp": lambda x: rlens_tvm.export_cpp(x, out="out"),
    "export_cpp's out": lambda x: rlens_tvm.export_cpp(torch.nn.ReLU(), out=x),
    "export_cpp's class": lambda x: rlens_tvm.export_cpp("m.onnx", cpp_class=x, out="out"),
    "export_cpp's inputs": lambda x: rlens_tvm.export_cpp(
        torch.nn.ReLU(), example_inputs=x, out="out"
    ),
    "load": lambda x: rlens_tvm.load(x),
    "load's threads": lambda x: rlens_tvm.load(ROOT / "tests/formats/model-1", threads=[x]),
    "load_trials": lambda x: rlens_tvm.load_trials(x),
    "make_env": lambda x: rlens_tvm.make_env(x),
    "make_env's reward": lambda x: rlens_tvm.make_env(SPEC, x),
    "measure": lambda x: rlens_tvm.measure(x),
    "measure's hints": lambda x: rlens_tvm.measure(SPEC, hints=x),
    "predict_pressure": lambda x: rlens_tvm.predict_pressure(x, "gemm"),
    "predict_pressure's schedules": lambda x: rlens_tvm.predict_pressure(SPEC, x),
    "predict_pressure's target": lambda x: rlens_tvm.predict_pressure(SPEC, "gemm", target=x),
    "train_policy": lambda x: rlens_tvm.train_policy(x),
    "TorchOps": lambda x: rlens_tvm.TorchOps(budget=[x]),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_argument_of_the_wrong_kind_is_bad_input(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for value in (42, 0, 1.5, b"m.onnx", object(), "a\0.onnx"):
        with pytest.raises(rlens_tvm.InputError):
            CALLS[name](value)
    assert not list(tmp_path.iterdir())
