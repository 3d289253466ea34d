"""The notebooks, in a real Jupyter kernel at a small budget."""

import re

import nbformat
import pytest
from nbclient import NotebookClient
from support import ROOT

import rlens_tvm

pytestmark = pytest.mark.long

SMALL = {
    "1-tune-a-matmul": "BUDGET = 2",
    "2-register-cliff": "TRIALS, STEPS, SECONDS = 2, [0, 2], 1",
    "3-train-a-policy": "ITERATIONS, BATCH, TRIALS, TRAINING, JUDGED = 2, 4, 2, [(7, 2)], [(8, 2)]",
    "4-float16": "BUDGET, ROUNDS = 1, 2",
    "5-a-real-program": f"""BUDGET = 2
PROGRAM = dict(name="demo", dir="{ROOT}/tests/demo", build="make", run="./bench sample.txt")""",
    "6-a-tvm-operator": "BUDGET = 1",
}
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def shown(notebook):
    """The kinds of output of each cell."""
    return [
        {kind for output in cell.outputs for kind in output.get("data", [output.get("name")])}
        for cell in code_cells(notebook)
    ]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_on_the_public_api_and_shows_what_is_committed(path, tmp_path):
    notebook = nbformat.read(path, 4)
    committed, source = shown(notebook), "\n".join(cell.source for cell in code_cells(notebook))
    assert set(re.findall(r"rlens_tvm\.(\w+)", source)) <= {*rlens_tvm.__all__, "devices"}
    assert "from rlens_tvm" not in source
    (parameters,) = (
        cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())
    )
    parameters.source = SMALL[path.stem]
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    # A slow machine may add a warning, such as matplotlib's about its font cache.
    assert [kinds - {"stderr"} for kinds in shown(notebook)] == committed
    assert not list(tmp_path.iterdir())
