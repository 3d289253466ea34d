"""What the two importers share in cutting a model to the user's selection."""

from collections.abc import Collection, Sequence

from rlens_tvm.models.graph import Node, Selection, new_input
from rlens_tvm.support.errors import InputError, quote, suggest


def require_names(selection: Selection, known: Collection[str]) -> None:
    for name in (*selection.inputs, *selection.outputs, *selection.shapes):
        if name not in known:
            raise InputError(f"the model has no tensor named {quote(name)}{suggest(name, known)}")


def fixed_shape(name: str, declared: Sequence[int | str] | None, selection: Selection) -> list[int]:
    """`declared` has text for a size that the model leaves open, and is None if it says nothing."""
    given, shown = selection.shapes.get(name), "x".join(map(str, declared or "?"))
    if given is None and (declared is None or any(isinstance(size, str) for size in declared)):
        example = "x".join(str(size) if isinstance(size, int) else "1" for size in declared or [1])
        raise InputError(
            f"the input {quote(name)} has the shape {quote(shown)}, which is not fixed; "
            f"set it with --shape {quote(f'{name}={example}')}"
        )
    if given is not None and declared is not None:
        fixed = (want in (have, str(want)) for want, have in zip(declared, given, strict=False))
        if len(given) != len(declared) or not all(fixed):
            raise InputError(f"--shape does not fit {quote(name)}, which is {quote(shown)}")
    return [int(size) for size in given or declared or ()]


def float_input(name: str, dtype: str, shape: Sequence[int]) -> Node:
    if dtype != "float32":
        raise InputError(
            f"the input {quote(name)} is {dtype}, and models are compiled in float32; "
            "--input can start from a later tensor"
        )
    return new_input(quote(name), shape)
