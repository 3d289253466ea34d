"""Saves one of the models of docs/export.md as NAME.pt2 and NAME.onnx: python save.py NAME DIR"""

import sys
from pathlib import Path

import torch
import transformers


class Logits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.model(pixels).logits


def resnet50(folder: Path) -> tuple[torch.nn.Module, torch.Tensor]:
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    labels = (f"{label}\n" for _, label in sorted(model.config.id2label.items()))
    (folder / "labels.txt").write_text("".join(labels), encoding="utf-8")
    return Logits(model), torch.randn(1, 3, 224, 224)


def mobilenetv2(folder: Path) -> tuple[torch.nn.Module, torch.Tensor]:
    """With random weights. Training mode lets batch norm bring its activations to a usual size."""
    config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    model = Logits(transformers.MobileNetV2ForImageClassification(config))
    with torch.no_grad():
        model.train()(torch.randn(8, 3, 224, 224))
    return model, torch.randn(1, 3, 224, 224)


def bert_layer(folder: Path) -> tuple[torch.nn.Module, torch.Tensor]:
    model = transformers.BertModel.from_pretrained("google-bert/bert-base-uncased")
    return model.encoder.layer[0], torch.randn(1, 128, 768)


MODELS = {make.__name__: make for make in (resnet50, mobilenetv2, bert_layer)}


def save(name: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    model, example = MODELS[name](folder)
    program = torch.export.export(model.eval(), (example,))
    torch.export.save(program, folder / f"{name}.pt2")
    torch.onnx.export(program, f=folder / f"{name}.onnx", external_data=False, verbose=False)


if __name__ == "__main__":
    save(sys.argv[1], Path(sys.argv[2]))
