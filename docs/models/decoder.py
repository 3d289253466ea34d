"""Saves one step of a Hugging Face language model as ONNX: python decoder.py NAME FILE"""

import sys

import torch
import transformers


class Step(torch.nn.Module):
    """From new tokens and the cache, the last token's scores and the longer cache."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, *past: torch.Tensor) -> tuple[torch.Tensor, ...]:
        cache = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True))
        logits = self.model(ids, past_key_values=cache, logits_to_keep=1).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


@torch.no_grad()
def save(name: str, path: str) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    layers = model(torch.arange(5)[None]).past_key_values.layers
    inputs = (
        torch.arange(3)[None],
        *(x.contiguous() for own in layers for x in (own.keys, own.values)),
    )
    names = [f"{n}.{part}" for n in range(len(layers)) for part in ("key", "value")]
    new, past = (torch.export.Dim(size, max=512) for size in ("new", "past"))
    program = torch.export.export(
        Step(model), inputs, dynamic_shapes=({1: new}, ({2: past},) * len(names))
    )
    made = torch.onnx.export(
        program,
        input_names=["input_ids", *(f"past_key_values.{name}" for name in names)],
        output_names=["logits", *(f"present.{name}" for name in names)],
        verbose=False,
    )
    for number, value in enumerate(made.model.graph.inputs):
        shape = [*value.shape[:2], "past", value.shape[3]] if number else [1, "new"]
        value.shape = type(value.shape)(shape)
    made.save(path, external_data=False)


if __name__ == "__main__":
    save(*sys.argv[1:])
