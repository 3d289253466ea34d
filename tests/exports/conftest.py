import pytest
import torch
from models import (
    IMAGE,
    export,
    node,
    onnx_file,
    small_cnn,
    weights,
)


@pytest.fixture(scope="module")
def cnn(tmp_path_factory):
    """A folder with the same model as two classes, and the model's answer."""
    folder, model = tmp_path_factory.mktemp("cnn"), small_cnn()
    program = torch.export.export(model, (IMAGE,))
    export(model, folder)
    export(program, folder, "Twin")
    return folder, model(IMAGE).detach().numpy().ravel()


@pytest.fixture
def dense(tmp_path):
    nodes = [node("MatMul", "x,w", "h"), node("Softmax", "h", "y")]
    return onnx_file(tmp_path / "m.onnx", nodes, {"x": [24, 64]}, {"w": weights(64, 48)})
