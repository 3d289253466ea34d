"""Exports published models by the command, and compares each library with its source.

python tests/real_models.py DIR [NAME...] [--onnx]

It needs the examples extra and the Hugging Face hub. DIR keeps the models, for `bench`. With
--onnx, torch's models go through ONNX, and otherwise through a .pt2 file.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import psutil
import small_models
import torch
import transformers as hub
from huggingface_hub import hf_hub_download
from matplotlib.image import imread
from models import Lambda

import rlens_tvm

SENTENCES = ["A cat sat on the mat.", "Registers are few, and the values that want them are many."]
MINILM = "Xenova/all-MiniLM-L6-v2"
PICTURE = Path(__file__).parents[1] / "docs/models/cat.bmp"


class Case(NamedTuple):
    model: Any  # a module, or an ONNX file
    inputs: dict[str, torch.Tensor]
    axes: tuple[dict[int, str], ...] = ()  # that vary, for each input
    dims: tuple[str, ...] = ()
    prompt: Any = None


def tokens(name):
    return dict(
        hub.AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt")
    )


def picture():
    return {
        "pixels": torch.tensor(imread(PICTURE)[None, ..., :3] / 64.0 - 2)
        .permute(0, 3, 1, 2)
        .float()
        .contiguous()
    }


def sound(samples=32000):
    """A rising tone in noise, as there is no recording to hand."""
    times = torch.arange(samples) / 16000
    return (torch.sin(2000 * times * (1 + times)) + 0.1 * torch.randn(samples))[None]


def first_output(model):
    return Lambda(lambda model, *inputs: model(*inputs)[0], model)


def minilm(file):
    path = hf_hub_download(MINILM, f"onnx/{file}")
    return Case(path, tokens(MINILM), dims=("batch_size=1..8", "sequence_length=1..512"))


def distilbert():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = first_output(hub.AutoModelForSequenceClassification.from_pretrained(name))
    inputs = {k: v for k, v in tokens(name).items() if k != "token_type_ids"}
    return Case(model, inputs, ({0: "batch", 1: "length"},) * 2, ("batch=1..8", "length=1..512"))


def decoder(name):
    def step(model, ids, *flat):
        cache = hub.DynamicCache(zip(flat[::2], flat[1::2], strict=True))
        logits = model(ids, past_key_values=cache, use_cache=True).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    model = hub.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = hub.AutoTokenizer.from_pretrained(name)(SENTENCES[0], return_tensors="pt").input_ids
    cache = model(prompt).past_key_values
    past = [x for layer in cache.layers for x in (layer.keys.clone(), layer.values.clone())]
    inputs = {"input_ids": prompt[:, :3].clone()} | {
        f"past{n}": x.contiguous() for n, x in enumerate(past)
    }
    axes = {1: "new"}, *[{2: "past"}] * len(past)
    return Case(Lambda(step, model), inputs, axes, ("new=1..128", "past=0..512"), prompt)


def whisper():
    name = "openai/whisper-tiny"
    features = hub.AutoFeatureExtractor.from_pretrained(name)(
        sound()[0].numpy(), sampling_rate=16000, return_tensors="pt"
    )
    return Case(first_output(hub.WhisperModel.from_pretrained(name).encoder), dict(features))


def wav2vec2():
    model = first_output(hub.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h"))
    for parameter in model.parameters():  # the checkpoint leaves out one that only training uses
        parameter.nan_to_num_(0)
    return Case(model, {"sound": sound()}, ({1: "samples"},), ("samples=4000..160000",))


def random_weights(model):
    """Training mode lets batch norm bring the activations to a usual size."""
    for part in model.modules():
        if isinstance(part, torch.nn.Conv2d | torch.nn.BatchNorm2d):
            part.reset_parameters()
            part.momentum = 1.0
    model.train()(torch.cat([picture()["pixels"], torch.randn(1, 3, 224, 224)]))
    return Case(model, picture())


CASES = {
    "minilm": partial(minilm, "model.onnx"),
    "minilm_int8": partial(minilm, "model_quantized.onnx"),
    "distilbert": distilbert,
    "distilgpt2": partial(decoder, "distilbert/distilgpt2"),
    "smollm2": partial(decoder, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "dinov2": lambda: Case(
        first_output(hub.AutoModel.from_pretrained("facebook/dinov2-small")), picture()
    ),
    "whisper": whisper,
    "wav2vec2": wav2vec2,
    "segformer": lambda: random_weights(
        first_output(hub.SegformerForSemanticSegmentation(hub.SegformerConfig()))
    ),
    "efficientnet": lambda: random_weights(
        first_output(
            hub.EfficientNetModel(
                hub.EfficientNetConfig(
                    image_size=224, width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280
                )
            )
        )
    ),
    "u_net": lambda: random_weights(small_models.u_net(32)),
    "detector": lambda: random_weights(small_models.detector(64)),
}


def save(case, path):
    if isinstance(case.model, str):
        return shutil.copyfile(case.model, path)
    inputs = tuple(case.inputs.values())
    shapes, Dim = torch.export.ShapesCollection(), torch.export.Dim
    ends = {text.split("=")[0]: int(text.split("..")[1]) for text in case.dims}
    # torch cannot prove its guards for a name of sizes that a convolution has divided.
    named = {k: Dim.DYNAMIC if k == "samples" else Dim(k, max=end) for k, end in ends.items()}
    for x, axes in zip(inputs, case.axes, strict=False):
        shapes[x] = {axis: named[name] for axis, name in axes.items()}
    program = torch.export.export(case.model.eval(), inputs, dynamic_shapes=shapes)
    if path.suffix == ".pt2":
        return torch.export.save(program, path)
    made = torch.onnx.export(program, input_names=list(case.inputs), verbose=False)
    pairs = zip(made.model.graph.inputs, case.axes, strict=False)
    for value, axes in pairs:
        value.shape = type(value.shape)([axes.get(n, size) for n, size in enumerate(value.shape)])
    return made.save(path, external_data=False)


def export(path, dims):
    """In a process of its own, for the peak memory of it and its helpers."""
    flags = "--out", path.with_suffix(""), "--budget", "0", "--json", *(f"--dim={d}" for d in dims)
    started, command = time.monotonic(), [sys.executable, "-m", "rlens_tvm.export", path, *flags]
    peak = 0
    with psutil.Popen(command, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                family = process, *process.children(recursive=True)
                peak = max(peak, sum(each.memory_full_info().pss for each in family))
            time.sleep(0.1)
        assert process.returncode == 0, "it was refused"
        unchecked = json.load(process.stdout)["unchecked"]
    sizes = {"file_mb": path.stat().st_size // 10**6, "peak_mb": peak // 10**6}
    return {"seconds": round(time.monotonic() - started), **sizes, "unchecked": unchecked}


def greedy(step, case):
    ids, cache, written = case.prompt, [x[:, :, :0] for x in list(case.inputs.values())[1:]], []
    for _ in range(20):
        logits, *cache = step(ids, *cache)
        written.append(int(ids := logits[:, -1:].argmax(-1)))
    return written


def check(name, folder, suffix):
    torch.manual_seed(0)
    case = CASES[name]()
    path = folder / (name + (".onnx" if isinstance(case.model, str) else suffix))
    if not path.exists():
        save(case, path)
    row, library = export(path, case.dims), rlens_tvm.load(path.with_suffix(""))
    if isinstance(case.model, str):
        want = onnxruntime.InferenceSession(path).run(
            None, {k: v.numpy() for k, v in case.inputs.items()}
        )[0]
        got = library(**case.inputs)
    else:
        want, got = case.model.eval()(*case.inputs.values()), library(*case.inputs.values())
    got, want = (
        np.asarray(x)
        for x in (next(iter(got.values())), want[0] if isinstance(want, tuple) else want)
    )
    row["difference"] = float(np.abs(got - want).max() / np.abs(want).max())
    assert row["difference"] < (0.1 if "int8" in name else 1e-3), row
    if case.prompt is not None:
        assert greedy(lambda *inputs: library(*inputs).values(), case) == greedy(case.model, case)
    print(name, row, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(CASES))
    parser.add_argument("--onnx", action="store_true")
    flags, failures = parser.parse_args(), []
    flags.folder.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        for name in flags.names:
            try:
                check(name, flags.folder, ".onnx" if flags.onnx else ".pt2")
            except Exception as error:
                failures.append(name)
                print(name, "FAILED", repr(error)[:500], flush=True)
    sys.exit(bool(failures))
