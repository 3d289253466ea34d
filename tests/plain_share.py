"""Counts the outputs that Winograd's guard sends down the plain path, in ResNet-50.

python tests/plain_share.py [PICTURE]        # needs the examples extra
"""

import ctypes
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from support import ROOT, Workshop

from rlens_tvm.backends import catalog
from rlens_tvm.backends.base import TargetRequest
from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.cpu.targets import offline_target
from rlens_tvm.ops.operators import parse_workload


def watch(shop, spec, schedule):
    """A function from finite inputs to which outputs were plain. It spoils the plain weights."""
    w, binary = parse_workload(spec), shop.build(spec, schedule).binary
    template = catalog.instantiate(w, shop.target, catalog.parse_schedule(schedule))
    if not (path := shop.folder / f"{binary.name}.so").exists():
        path.write_bytes(binary.library)
    library, layout = ctypes.CDLL(str(path)), binary.layout
    filters = w.groups * template.layout.filters

    def plain(*inputs):
        tensors = [
            *(torch.as_tensor(x).contiguous() for x in inputs),
            torch.empty(w.tensors[-1].shape),
        ]
        table = (ctypes.c_void_p * 8)(*(x.data_ptr() for x in tensors))
        packed, scratch = (torch.empty(n // 4) for n in (layout.packed_bytes, layout.scratch_bytes))
        words = [ctypes.c_void_p(n) for n in (packed.data_ptr(), scratch.data_ptr(), 0, 1)]
        library[layout.pack](table, *words)
        packed[filters * template.patching.terms :][: filters * w.reduction] = torch.nan
        library[layout.run](table, *words)
        return tensors[-1].isnan().numpy()

    return plain


@torch.no_grad()
def main(picture):
    import transformers
    from PIL import Image

    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    pixels = np.array(Image.open(picture).convert("RGB").resize((224, 224)), np.float32) / 255
    pixels = np.float32((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])
    shares = []

    def count(layer, inputs):
        conv, norm, (_, c, h, w) = layer.convolution, layer.normalization, inputs[0].shape
        gain = norm.weight / (norm.running_var + norm.eps).sqrt()
        spec = f"conv2d:N=1,C={c},H={h},W={w},K={conv.out_channels},R=3,S=3,pad=1,bias=1,const=1"
        fixed = conv.weight * gain.view(-1, 1, 1, 1), norm.bias - norm.running_mean * gain
        shares.append(watch(shop, spec, "winograd:m=4")(inputs[0], *fixed).mean())

    for layer in model.modules():
        conv = getattr(layer, "convolution", None)
        if conv and (conv.kernel_size, conv.stride) == ((3, 3), (1, 1)):
            layer.register_forward_pre_hook(count)
    with closing(Builder()) as builder, tempfile.TemporaryDirectory() as folder:
        shop = Workshop(
            builder, None, None, offline_target(TargetRequest(), builder.llc), Path(folder)
        )
        torch.manual_seed(0)
        images = {
            picture.name: torch.from_numpy(pixels).permute(2, 0, 1),
            "noise": torch.randn(3, 224, 224),
        }
        for name, image in images.items():
            model(image[None])
            # Every layer has as many products.
            print(f"{name}: {np.mean(shares):.2%}; by layer", *(f"{s:.1%}" for s in shares))
            shares.clear()


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else ROOT / "docs/models/cat.bmp")
