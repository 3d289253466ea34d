"""Draws small torch programs. Each operator's arguments come from its schema in torch."""

import copy
import random
import warnings
from functools import cache

import torch
from torch import nn

# What models are made of. Now and then any of torch's pointwise or view operators is drawn instead.
COMMON = """
linear linear matmul mm bmm addmm baddbmm conv1d conv2d conv2d convolution softmax log_softmax
scaled_dot_product_attention layer_norm rms_norm batch_norm group_norm instance_norm max_pool1d
max_pool2d avg_pool1d avg_pool2d adaptive_avg_pool2d add add sub rsub mul div pow lerp addcmul
addcdiv maximum minimum clamp clamp_min where masked_fill lt ge eq ne logical_and logical_xor
logical_not relu relu6 gelu silu selu celu elu prelu leaky_relu hardtanh hardswish hardsigmoid
softplus mish threshold glu sigmoid tanh exp expm1 log log1p log2 sqrt rsqrt reciprocal erf abs neg
sin sum mean amax amin max min var std logsumexp linalg_vector_norm cat stack pad constant_pad_nd
view reshape flatten permute transpose t squeeze unsqueeze expand slice select narrow chunk split
unbind index_select clone contiguous alias zeros_like full_like dropout pixel_shuffle add_ mul_ sub_
relu_ clamp_ copy_ fill_ zero_ masked_fill_ hardtanh_ flip cumsum cumprod argmax argmin any all prod
remainder fmod floor_divide sign round tril triu roll repeat gather
conv_transpose1d conv_transpose2d max_pool2d_with_indices
"""
SHAPES = [(3, 8), (5, 4), (2, 3, 8), (2, 4, 4), (1, 4, 5, 6), (2, 4, 6, 6), (8,)]
NUMBERS = [0, 1, 2, 3, -1, 0.5, -0.5, 2.5, 6, 200, 1e-3]
WORDS = {
    "approximate": ["none", "tanh"],
    "rounding_mode": ["floor", "trunc"],
    "padding": ["same", "valid"],
    "mode": ["constant", "reflect"],
}
# Arguments that torch itself trusts, or that make a result random.
FIXED = {"training": False, "train": False, "dropout_p": 0.0, "cudnn_enabled": False}
FIXED |= dict.fromkeys(("layout", "device", "pin_memory"))
_NAMES = {"torch": torch, "aten": torch.ops.aten, "inf": torch.inf}
_UNFIT = ("backward", "complex", "sparse", "nested", "indices", "values", "special", "lift")


def overloads(name):
    packet = getattr(torch.ops.aten, name)
    found = (getattr(packet, overload) for overload in packet.overloads())
    return [op for op in found if is_drawable(op)]


def is_drawable(op):
    schema = op._schema
    kinds = [str(argument.real_type) for argument in schema.arguments]
    is_dispatched = torch._C._dispatch_has_kernel(op.name())
    takes_tensors = (
        kinds
        and "Tensor" in " ".join(kinds[:2])
        and "Tensor" in str([r.type for r in schema.returns])
    )
    others = any(a.is_out for a in schema.arguments) or "Dimname" in str(schema)
    return is_dispatched and takes_tensors and not others and "dtype" not in schema.overload_name


@cache
def rare_operators():
    names = {
        name[6:].partition(".")[0]
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::")
    }
    names = (n for n in sorted(names) if n[0] != "_" and not any(word in n for word in _UNFIT))
    ops = (op for name in names for op in overloads(name))
    return [
        op
        for op in ops
        if (op.is_view or torch.Tag.pointwise in op.tags)
        and torch.Tag.nondeterministic_seeded not in op.tags
    ]


class Drawn(nn.Module):
    """`source` defines its `forward`, over the inputs x0 and x1 and its own weights."""

    def finish(self, lines, results):
        body = "".join(f"    {line}\n" for line in lines)
        self.source = f"def forward(self, x0, x1):\n{body}    return {', '.join(results)},\n"
        exec(self.source, space := dict(_NAMES))
        self.__class__ = type("Drawn", (Drawn,), {"forward": space["forward"]})
        return self


class Drawer:
    def __init__(self, seed):
        self.random, self.module = random.Random(seed), Drawn()
        torch.manual_seed(seed)
        self.shape = self.random.choice(SHAPES)
        self.values = {name: torch.randn(self.shape) for name in ("x0", "x1")}
        self.lines, self.weights = [], {}

    @torch.no_grad()
    def draw(self):
        """A module of a few steps, of which some may change its inputs and its own buffers."""
        changes = self.random.random() < 0.4
        while len(self.lines) < self.random.randint(3, 9):
            is_rare = self.random.random() < 0.1
            ops = rare_operators() if is_rare else overloads(self.random.choice(COMMON.split()))
            op = self.random.choice(ops)
            any(self.try_step(op, changes) for _ in range(60))
        made = list(self.values)[2:]
        unread = [name for name in made if " ".join(self.lines).count(name) == 1]
        results = {*unread, *self.random.choices(list(self.values), k=2)}
        return self.module.finish(self.lines, sorted(results))

    def try_step(self, op, changes):
        self.weights, self.first = {}, None
        words = []
        for argument in op._schema.arguments:
            if argument.has_default_value() and self.random.random() < 0.3:
                continue
            text = self.argument(argument.name, argument.real_type)
            words.append(text if not words else f"{argument.name}={text}")
        if op._schema.is_mutable and not (changes or words[0].startswith("v")):
            return False
        call = f"{op}({', '.join(words)})"
        trial = copy.deepcopy((self.module, self.values))
        for module in (trial[0], self.module):
            for name, weight in self.weights.items():
                if weight.is_floating_point() and name.endswith("0"):
                    setattr(module, name, nn.Parameter(weight.clone()))
                else:
                    module.register_buffer(name, weight.clone())
        try:
            with warnings.catch_warnings(action="error"):
                result = eval(call, {"self": trial[0], **_NAMES}, trial[1])
            if isinstance(result, list | tuple):
                call += f"[{(position := self.random.randrange(len(result)))}]"
                result = result[position]
            assert 0 < result.numel() < 5000
            assert result.ndim < 6
            assert (
                result.dtype in (torch.float32, torch.bool, torch.int64)
                or self.random.random() < 0.02
            )
            assert not result.is_complex()
        except Exception:
            for name in self.weights:
                delattr(self.module, name)
            return False
        name = f"v{len(self.lines)}"
        self.values = {**trial[1], name: result}
        self.lines.append(f"{name} = {call}")
        return True

    def argument(self, name, kind):
        choose, text = self.random.choice, str(kind)
        if name in FIXED:
            return repr(FIXED[name])
        if text.startswith("Optional") and self.random.random() < 0.3:
            return "None"
        if text.startswith("Optional"):
            return self.argument(name, kind.getElementType())
        if text == "Tensor":
            return self.tensor(name)
        if text.startswith("List") and "Tensor" in text:
            return f"[{', '.join(self.tensor(name) for _ in range(choose([1, 2, 3])))}]"
        if text.startswith("List"):
            return repr(self.sizes(name))
        if text == "ScalarType":
            return choose(["torch.float32", "torch.float32", "torch.float64", "torch.bool"])
        if text == "MemoryFormat":
            return choose(["torch.contiguous_format", "torch.channels_last"])
        if name in ("eps", "momentum", "p"):
            return repr(choose([1e-5, 0.1, 0.5]))
        options = {
            "bool": [False, True],
            "str": WORDS.get(name, [""]),
            "number": [*NUMBERS, *[torch.inf, -torch.inf] * (name in ("ord", "value"))],
            "float": [float(number) for number in NUMBERS],
        }
        return repr(choose(options.get(text, [0, 1, 1, 2, 2, 3, 4, -1, -2])))

    def sizes(self, name):
        choose, shape = self.random.choice, list(self.first.shape if self.first is not None else ())
        if name in ("dim", "dims"):
            axes = [choose([axis, axis - len(shape)]) for axis in range(len(shape))]
            return self.random.sample(axes, choose([len(axes), self.random.randint(0, len(axes))]))
        if name == "normalized_shape":
            return shape[-choose([1, 1, 2]) :]
        if name in ("size", "shape", "sizes"):
            return choose([[-1], [2, -1], [-1, 4], shape[::-1], [2, *shape], [-1, *shape[2:]]])
        if name == "pad":
            return self.random.choices([0, 1, 2, -1], k=choose([2, 4]))
        low = 0 if "padding" in name else 1
        return [self.random.randint(low, low + choose([1, 2])) for _ in range(choose([1, 2, 2]))]

    def tensor(self, name):
        """The first of a call is a recent value. A later one may be a new weight that fits it."""
        choose, names = self.random.choice, list(self.values)
        if self.first is None or (self.random.random() < 0.5 and "running" not in name):
            chosen = choose(names[-2:] + names)
            self.first = self.values[chosen] if self.first is None else self.first
            return chosen
        shape = [*self.first.shape] or [1]
        channels, last, taps = shape[:2][-1], shape[-1], [choose([1, 2, 3]) for _ in shape[2:]]
        fits = [shape, [last], shape[-2:], [channels], [4], [], [channels, *[1] * len(taps)]]
        fits += [[4, last], [last, 4], [last, last], [*shape[:-2], last, 4], [shape[0], 4]]
        fits += [[4, max(1, channels // groups), *taps] for groups in (1, 1, 2, 4)]
        weight = torch.randn([channels] if "running" in name else choose(fits))
        if name in ("mask", "condition") or (name == "attn_mask" and choose([0, 1])):
            weight = weight > 0
        elif name == "index":
            weight = torch.tensor([choose([0, 1])])
        self.weights[key := f"w{len(self.lines)}_{len(self.weights)}"] = (
            weight.abs() if name == "running_var" else weight
        )
        return f"self.{key}"
