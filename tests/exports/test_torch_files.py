"""A .pt2 file is data: nothing in it is run, and its ranges are kept."""

import io
import json
import pickle
import zipfile

import pytest
import torch
from models import Lambda, loaded
from torch import nn
from torch.export import Dim

from rlens_tvm import InputError
from rlens_tvm.config.options import Options
from rlens_tvm.models.compiler import read_model
from rlens_tvm.models.graph.nodes import evaluate

X = torch.randn(6, 4)
GRAPH, INPUTS = "models/model.json", "data/sample_inputs/model.pt"
WEIGHTS, CONSTANTS = (f"data/{kind}/model_{kind}_config.json" for kind in ("weights", "constants"))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.shift = nn.Linear(4, 4), torch.ones(4)

    def forward(self, target, *, mode):
        with torch.no_grad():
            y = torch.einsum("ij,jk->ik", target, self.linear.weight) + self.shift
        return {"user's": y[: len(mode)] if target.shape[0] < 50 else y}


@pytest.fixture(scope="module")
def saved():
    """The model, and its file's records."""
    sizes = {"target": {0: Dim.DYNAMIC(max=9)}, "mode": None}
    program = torch.export.export(model := Net(), (X,), {"mode": "on"}, dynamic_shapes=sizes)
    torch.export.save(program, file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        return model, {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def read(folder, records, prefix="m/"):
    with zipfile.ZipFile(folder / "m.pt2", "w") as archive:
        for name, content in records.items():
            archive.writestr(prefix + name, content)
    return read_model(folder / "m.pt2", Options())


class Touch:
    """Unpickling it creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def pickled(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def test_a_plain_file_is_read_without_its_compiled_code(saved, tmp_path):
    model, records = saved
    graph = read(tmp_path, records | {"data/aotinductor/model/model.so": b"not loaded"})
    got = evaluate([graph.outputs["user's"]], {graph.inputs["target"]: X}, {"target_0": 6})
    torch.testing.assert_close(got, [model(X, mode="on")["user's"]])


@pytest.mark.parametrize(
    ("record", "config"),
    [
        (INPUTS, None),
        ("data/weights/model.pt", None),
        ("data/constants/model.pt", None),
        ("data/weights/weight_0", WEIGHTS),
        ("data/constants/tensor_0", CONSTANTS),
        ("data/constants/opaque_obj_0", CONSTANTS),
        ("data/constants/custom_obj_0", CONSTANTS),
    ],
)
def test_a_pickle_is_refused(saved, tmp_path, record, config):
    is_object, touch = "_obj_" in record, Touch(tmp_path / "made")
    records = saved[1] | {record: pickle.dumps(touch) if is_object else pickled({"a": touch})}
    if config:
        payloads = json.loads(records[config])
        first = next(iter(payloads["config"].values()))
        first |= {"path_name": record.rpartition("/")[2], "use_pickle": True}
        records[config] = json.dumps(payloads)
    with pytest.raises(InputError, match=r"could run code.*pickle"):
        read(tmp_path, records)
    assert not touch.path.exists()


def test_the_older_layout_is_held_to_the_same(saved, tmp_path):
    (model, records), touch = saved, Touch(tmp_path / "made")
    version = json.loads(records[GRAPH])["schema_version"]
    older = {
        "version": f"{version['major']}.{version['minor']}",
        "serialized_exported_program.json": records[GRAPH],
        "serialized_state_dict.pt": pickled(dict(model.named_parameters())),
        "serialized_constants.pt": pickled({"shift": model.shift}),
        "serialized_example_inputs.pt": records[INPUTS],
    }
    assert list(read(tmp_path, older, "").outputs) == ["user's"]
    with pytest.raises(InputError, match="pickle"):
        read(tmp_path, older | {"serialized_constants.pt": pickled({"shift": touch})}, "")
    assert not touch.path.exists()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"expr_str": "', '"expr_str": "TOUCH and '),
        ('"guards_code": [', '"guards_code": ["TOUCH", '),
        ('"forward_arg_names": ["target", "mode"', '"forward_arg_names": ["target", "mode=TOUCH"'),
        ('"as_string": "on"', '"as_string": "\' + TOUCH + \'"'),
        (r"[\\\"mode\\\"]", r"[\\\"mode=TOUCH\\\"]"),
        (r"[\\\"user's\\\"]", r"[{\\\"__enum__\\\": 1}]"),
        ("torch.ops.aten.add.Tensor", "torch.save"),
        ("torch.ops.aten.add.Tensor", "torch.ops.aten.from_file.default"),
        ("torch.ops.aten.add.Tensor", "torch.ops.aten.add.op"),
    ],
)
def test_so_is_text_that_torch_would_run(saved, tmp_path, old, new):
    text, made = saved[1][GRAPH].decode(), tmp_path / "made"
    assert old in text
    changed = text.replace(old, new.replace("TOUCH", f"open('{made}', 'w')"))
    with pytest.raises(InputError, match=r"could run code.*as Python"):
        read(tmp_path, saved[1] | {GRAPH: changed})
    assert not made.exists()


def with_ranges(function, past, new):
    program = torch.export.export(
        Lambda(function), (X[:3].clone(), X), dynamic_shapes={"inputs": ({0: past}, {0: new})}
    )
    graph = read_model(program, Options())
    return graph, [(dim.low, dim.high) for dim in graph.dims]


def test_a_range_from_zero_is_kept(shop):
    graph, ranges = with_ranges(lambda p, x: torch.cat([p, x]), Dim("past", min=0, max=8), None)
    assert ranges == [(0, 8)]
    torch.testing.assert_close(loaded(shop, graph)([X[:0], X]), [X])


def test_a_range_starts_at_one_if_it_says_so_or_the_model_needs_that():
    def function(p, x):
        return torch.cat([p, x]) + x.amax(0)

    assert with_ranges(function, Dim("past", max=8), Dim("new", max=9))[1] == [(0, 8), (1, 9)]
    assert with_ranges(function, Dim("past", min=1, max=8), None)[1] == [(1, 8)]


def test_guards_that_cannot_be_tried_are_not_skipped():
    model, sizes = Lambda(lambda x: x + 1 if x.shape[0] != 4 else x), Dim.DYNAMIC(max=9)
    program = torch.export.export(model, (X,), dynamic_shapes={"inputs": ({0: sizes},)})
    with pytest.raises(InputError, match="does not hold at inputs_0_0=4"):
        read_model(program, Options())
    program.example_inputs = None
    with pytest.raises(InputError, match="lacks its example inputs"):
        read_model(program, Options())
