"""Reads a .pt2 file as data.

torch's loader unpickles weights, constants and example inputs, loads compiled code, and evaluates
some of the graph's text as Python. So it is given a copy with only the records that a graph of
tensors needs, each of which has been found to hold no code.
"""

import ast
import dataclasses
import io
import json
import re
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch._export.serde import schema, serialize
from torch.export import ExportedProgram
from torch.utils import _pytree
from torch.utils._sympy import functions

from rlens_tvm.support.errors import InputError, quote

_ARITHMETIC = (
    *(ast.Expression, ast.Call, ast.keyword, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop, ast.Load, ast.IfExp, ast.List),
)
_SYMBOL = r"[a-z]{1,3}\d+"
_OF_FORMULAS = {
    name
    for name, value in (vars(sympy) | vars(functions)).items()
    if isinstance(value, type) and issubclass(value, sympy.Basic)
} | {"true", "false", "oo", "int_oo", "ExprCondPair", "OpaqueUnaryFn_sqrt"}
_OF_GUARDS = r"L|math|torch|inf|nan|abs|min|max|round|int|float|IsNonOverlappingAndDenseIndicator"
_GUARD_ATTRIBUTES = (
    r"size|stride|storage_offset|_?sym_\w+|ceil|floor|trunc|sqrt|pow|log2?|exp|inf|nan|isnan"
)
# Those that are not overloads of torch's operators.
_OTHER_TARGETS = (
    r"_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|[lr]shift|and_|or_|eq|ne"
    r"|[lg][te])|math\.(trunc|ceil|floor)|torch\._?sym_\w+|torch\._functorch\.predispatch\.\w+"
    r"|torch\.ops\.higher_order\.(wrap_with_set_grad_enabled|wrap_with_autocast|cond|while_loop"
    r"|map_impl|scan|associative_scan|flex_attention|invoke_subgraph|auto_functionalized(_v2)?)"
)
# They reach files or Python objects, and a node of constants is run as it is imported.
_OUTREACHING = r"torch\.ops\.(aten\.(from_file|save)|debugprims|export)\..*"


class _Code(Exception):
    """Its message says what the file holds."""


def load(path: Path) -> ExportedProgram:
    try:
        with tempfile.TemporaryFile() as copy, warnings.catch_warnings(action="ignore"):
            with zipfile.ZipFile(path) as archive, zipfile.ZipFile(copy, "w") as checked:
                _copy_data(archive, checked)
            copy.seek(0)
            return torch.export.load(copy)
    except _Code as code:
        raise InputError(f"{quote(path)} is refused, since it could run code: {code}") from None
    except Exception as error:
        raise InputError(f"cannot read {quote(path)} as a torch.export file: {error}") from None


def _copy_data(archive: zipfile.ZipFile, copy: zipfile.ZipFile) -> None:
    checks = list[Any]()
    for name in dict.fromkeys(archive.namelist()):
        for pattern in (p for p in _RECORDS if re.fullmatch(rf"([^/]+/)?({p})", name)):
            checks.append(check := _RECORDS[pattern])
            if check:
                check(content := archive.read(name))
                copy.writestr(name, content)
            else:
                with archive.open(name) as source, copy.open(name, "w", force_zip64=True) as to:
                    shutil.copyfileobj(source, to)
    if _check_graph not in checks:  # torch would say it with two pages of traceback
        raise ValueError("it holds no exported program")


def _check_pickle(content: bytes) -> None:
    try:
        held = torch.load(io.BytesIO(content), "cpu", weights_only=True) if content else ()
    except Exception:
        raise _Code(
            "it holds a pickle of more than tensors. Export a model that takes plain tensors, "
            "or give export_cpp the program itself"
        ) from None
    for keys, _ in _pytree.tree_leaves_with_path(held):  # they are pasted into the guards
        _require(not re.search(r'["\\]', text := _pytree.keystr(keys)), text)


def _check_payloads(content: bytes) -> None:
    for name, payload in json.loads(content)["config"].items():
        if payload["use_pickle"] or not re.fullmatch(r"(weight|tensor)_\d+", payload["path_name"]):
            raise _Code(f"{quote(name)} is a pickle, and not a plain tensor")


def _check_graph(content: bytes) -> None:
    program = serialize._dict_to_dataclass(schema.ExportedProgram, json.loads(content))
    for field, text in _texts(program, "", False):
        _require(_FIELDS.get(field, _is_quotable)(text), text)


def _require(is_data: object, text: str) -> None:
    if not is_data:
        raise _Code(f"torch would take {quote(text)} as Python")


def _texts(value: Any, field: str, in_call: bool) -> Iterator[tuple[str, str]]:
    """Each with the name of its field. torch quotes a call's arguments, and runs no metadata."""
    if isinstance(value, str):
        if not (in_call and field in ("as_string", "as_strings")):
            yield field, value
    elif isinstance(value, list):
        for part in value:
            yield from _texts(part, field, in_call)
    elif isinstance(value, dict) and field != "metadata":
        yield from _texts([*value, *value.values()], "", in_call)
    elif dataclasses.is_dataclass(value):
        in_call = isinstance(value, schema.Node) or (in_call and field != "graph")
        for name, part in vars(value).items():
            yield from _texts(part, name, in_call)


def _is_quotable(text: str) -> bool:
    return text.isprintable() and not re.search(r"""['"\\]""", text)


def _is_name(text: str) -> bool:
    return text.isidentifier() or not text


def _is_operator(text: str) -> bool:
    if re.fullmatch(_OTHER_TARGETS, text):
        return True
    if re.fullmatch(_OUTREACHING, text) or not re.fullmatch(r"torch\.ops(\.\w+){3}", text):
        return False
    found: Any = torch.ops
    for name in text.split(".")[2:]:
        found = getattr(found, name, None)
    # torch's own error names an operator that it lacks.
    return found is None or isinstance(found, torch._ops.OpOverload)


def _is_arithmetic(text: str, allows: Callable[[ast.AST], object]) -> bool:
    parts = ast.walk(ast.parse(text, mode="eval"))
    is_one_line = text.isprintable() and not re.search(r'["\\#]', text)
    return is_one_line and all(isinstance(part, _ARITHMETIC) or allows(part) for part in parts)


def _in_formula(part: ast.AST) -> object:
    """Of a size. SymPy would evaluate any other string in its turn."""
    match part:
        case ast.Name(name):
            return name in _OF_FORMULAS or re.fullmatch(_SYMBOL, name)
        case ast.Constant(str(text)):
            return re.fullmatch(rf"{_SYMBOL}|[-+.e\d]+", text)
    return isinstance(part, ast.Constant)


def _in_guard(part: ast.AST) -> object:
    match part:
        case ast.Name(name):
            return re.fullmatch(_OF_GUARDS, name)
        case ast.Attribute(attr=name):
            return re.fullmatch(_GUARD_ATTRIBUTES, name)
    return isinstance(part, ast.Constant | ast.Subscript)


def _is_tree(text: str, is_key: Callable[[str], object]) -> bool:
    """Of arguments or results. torch imports any module that an enum or a defaultdict names."""

    def is_plain(value: Any) -> bool:
        if isinstance(value, dict):
            imports = value.keys() & {"__enum__", "default_factory_module"}
            return not imports and is_plain([*value, *value.values()])
        if isinstance(value, list):
            return all(map(is_plain, value))
        return not isinstance(value, str) or bool(is_key(value))

    def holds(tree: Any) -> bool:
        context = tree["context"]
        if isinstance(context, str) and tree["type"] != "collections.namedtuple":
            context = json.loads(context)
        return is_plain(context) and all(map(holds, tree["children_spec"]))

    return holds(json.loads(text)[1])


_FIELDS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(("name", "as_name", "forward_arg_names"), _is_name),
    **dict.fromkeys(("target", "as_operator"), _is_operator),
    "expr_str": lambda text: _is_arithmetic(text, _in_formula),
    "guards_code": lambda text: _is_arithmetic(text, _in_guard),
    # The keys of keyword arguments become the names of parameters.
    "in_spec": lambda text: _is_tree(text, re.compile(r"[\w ./:-]*").fullmatch),
    "out_spec": lambda text: _is_tree(text, lambda _: True),
}
# The records that are copied, with a check for those that are not just numbers. torch 2.7 and
# earlier wrote the `serialized` ones.
_RECORDS: dict[str, Callable[[bytes], None] | None] = {
    r"archive_format|archive_version|byteorder|(\.data/)?version": None,
    r"data/weights/weight_\d+|data/constants/tensor_\d+": None,
    r"data/(weights/model_weights|constants/model_constants)_config\.json": _check_payloads,
    r"data/(weights|constants|sample_inputs)/model\.pt": _check_pickle,
    r"serialized_(state_dict|constants|example_inputs)\.pt": _check_pickle,
    r"models/model\.json|serialized_exported_program\.json": _check_graph,
}
