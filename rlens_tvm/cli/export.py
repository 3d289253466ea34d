"""python -m rlens_tvm.export"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rlens_tvm.cli.running import Json, print_json, with_flags
from rlens_tvm.tuning.options import EXPORT, ExportOptions, Options


@with_flags(ExportOptions, EXPORT)
def export(
    model: Annotated[Path, Argument(help="A .onnx or .pt2 file, or a tuned kernel's folder.")],
    cpp_class: Annotated[str, Option(metavar="NS::NAME", help="The class to generate.")],
    out: Annotated[Path, Option(metavar="DIR", help="For the header and the library.")],
    as_json: Json = False,
    *,
    options: Options,
) -> int:
    """Make a model or a tuned kernel into a C++ class and a static library."""
    from rlens_tvm.tuning.suite import models_among

    models_among([model])
    from rlens_tvm.models.exporting import export_with
    from rlens_tvm.views.tables import print_export

    export = export_with(options, model, cpp_class, out)
    if as_json:
        print_json(export.to_json())
    else:
        print_export(export)
    return 0
