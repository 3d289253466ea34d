"""Small models, and ways to run what is exported from them."""

import subprocess

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper
from torch import nn

import rlens_tvm
from rlens_tvm.config.options import Options
from rlens_tvm.models.codegen.library import build_program
from rlens_tvm.models.codegen.loaded import LoadedModel
from rlens_tvm.models.compiler import choose
from rlens_tvm.models.passes.planner import plan

RANDOM = np.random.default_rng(0)


class Lambda(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


def block(channels, filters, size, *after, **options):
    conv = nn.Conv2d(channels, filters, size, padding=size // 2, bias=False, **options)
    norm = nn.BatchNorm2d(filters)
    for values in (norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var):
        values.uniform_(0.5, 1.5)
    return nn.Sequential(conv, norm, *after)


def small_cnn():
    """A ResNet's stem and block, a MobileNet's block, and a classifier. It takes 1x3x24x24."""
    torch.manual_seed(0)
    main = nn.Sequential(block(8, 8, 3, nn.ReLU()), block(8, 20, 1))
    inverted = nn.Sequential(
        block(20, 40, 1, nn.ReLU6()), block(40, 40, 3, nn.ReLU6(), groups=40), block(40, 20, 1)
    )
    return nn.Sequential(
        block(3, 8, 7, nn.ReLU(), nn.MaxPool2d(3, 2, 1), stride=2),
        Lambda(lambda main, side, x: torch.relu(main(x) + side(x)), main, block(8, 20, 1)),
        Lambda(lambda inverted, x: x + inverted(x), inverted),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(20, 10)),
    ).eval()


def weights(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def node(op, inputs, output, **attributes):
    return helper.make_node(op, inputs.split(","), output.split(","), name=f"{op}_1", **attributes)


def onnx_file(path, nodes, inputs, constants=None, opset=20, outputs=None):
    """`inputs` maps names to shapes, or to pairs of a type and a shape.

    The last node's outputs are the model's.
    """
    typed = {k: v if v and isinstance(v[0], type) else (np.float32, v) for k, v in inputs.items()}
    kinds = {k: (helper.np_dtype_to_tensor_dtype(np.dtype(t)), v) for k, (t, v) in typed.items()}
    for number, own in enumerate(nodes):  # ONNX Runtime takes no name twice
        own.name += f"_{number}" * any(own.name == other.name for other in nodes[:number])
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(name, *kind) for name, kind in kinds.items()],
        list(map(helper.make_empty_tensor_value_info, outputs or nodes[-1].output)),
        [numpy_helper.from_array(np.asarray(v), k) for k, v in (constants or {}).items()],
    )
    imports = [helper.make_opsetid("", opset)]
    onnx.save(helper.make_model(graph, opset_imports=imports, ir_version=9), path)
    return path


def onnx_answer(path, inputs):
    session = onnxruntime.InferenceSession(path)
    feeds = {value.name: x.numpy() for value, x in zip(session.get_inputs(), inputs, strict=True)}
    return list(map(torch.from_numpy, session.run(None, feeds)))


def loaded(shop, graph, threads=1, precision="float32"):
    program = plan(graph, precision)
    choices = choose(program, shop.target, shop.builder, Options(out=shop.folder))
    return LoadedModel(build_program(program, [choices], shop.builder, "test"), threads)


def build_app(folder, source, *classes, compiler=("g++", "-Wall", "-Wextra", "-Werror")):
    """Each class is in the subfolder of its own name."""
    includes = "".join(f'#include "{name}.h"\n' for name in classes)
    (folder / "app.cc").write_text(f"{includes}#include <cstdio>\n{source}")
    flags = [word for name in classes for word in (f"-I{name}", f"{name}/lib{name}.a")]
    command = [*compiler, "-std=c++17", "app.cc", *flags, "-pthread", "-o", "app"]
    subprocess.run(command, cwd=folder, check=True)
    return folder / "app"


def filter_through(command, values):
    """Runs a program that reads float32 values and writes others."""
    done = subprocess.run(command, input=np.asarray(values).tobytes(), capture_output=True)
    assert done.returncode == 0, (done.returncode, done.stderr)
    return np.frombuffer(done.stdout, np.float32)


FILTER = """int main() {
  demo::Net net;
  if (std::fread(net.arg0_data(), 4, net.kArg0Count, stdin) != net.kArg0Count) return 9;
  if (!net.set_num_threads(2) || !net.Run()) return std::fputs(net.error_msg(), stderr), 1;
  std::fwrite(net.result0_data(), 4, net.kResult0Count, stdout);
}"""


IMAGE = torch.randn(1, 3, 24, 24, generator=torch.Generator().manual_seed(5))


def export(model, folder, name="demo::Net", **flags):
    given = {"budget": 0, "db": folder / "trials.db", "example_inputs": IMAGE, **flags}
    return rlens_tvm.export_cpp(model, cpp_class=name, out=folder / name.split(":")[-1], **given)
