"""python -m rlens_tvm.export"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rlens_tvm.cli.command import Json, print_json, with_flags
from rlens_tvm.config.options import EXPORT, ExportOptions


@with_flags(ExportOptions, EXPORT, target=["llvm"])
def export(
    model: Annotated[Path, Argument(help="A .onnx or .pt2 file, or a tuned kernel's folder.")],
    out: Annotated[Path, Option("-o", "--out", metavar="DIR", help="For the library.")],
    cpp_class: Annotated[
        str | None, Option(metavar="NS::NAME", help="The class; named after the file by default.")
    ] = None,
    as_json: Json = False,
    *,
    options: ExportOptions,
) -> int:
    """Make a model or a tuned kernel into a library for C++ and Python."""
    from rlens_tvm.backends.targets import parse_target
    from rlens_tvm.config.suites import models_among

    models_among([model])
    for target in options.target:  # before torch, which is slow to load
        parse_target(target)
    from rlens_tvm.models.export import export_with
    from rlens_tvm.views.tables import print_export

    export = export_with(options, model, cpp_class, out)
    if as_json:
        print_json(export.to_json())
    else:
        print_export(export)
    return 0
