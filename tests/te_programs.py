"""Draws TE programs: index maps, reducers, products, windows and stages, at odd sizes."""

import math
import random
from functools import reduce

from tvm import te, tirx, topi

SIZES = 1, 2, 3, 4, 5, 7, 8, 9, 13, 16, 17, 24, 33
MOST_ELEMENTS = 30_000
FUNCTIONS = (
    *(te.tanh, te.sigmoid, te.erf, te.abs, te.sin, te.floor, lambda x: -x, lambda x: x * x),
    *(lambda x: te.max(x, 0), lambda x: te.min(te.max(x, 0), 6), lambda x: te.exp(te.min(x, 3))),
    *(lambda x: te.sqrt(te.abs(x)), lambda x: te.log(x * x + 0.5), lambda x: 1 / (x * x + 1)),
    lambda x: tirx.Select(x > 0.1, x, x * 0.2),
)
PAIRS = (
    *(lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b, te.max, te.min),
    lambda a, b: (a - b) * (a - b),
)


def compute(shape, body):
    return te.compute(tuple(shape), lambda *at: body(list(at)))


def shape_of(tensor):
    return [int(n) for n in tensor.shape]


def wide(value):
    return value.astype("float32")


class Drawer:
    def __init__(self, seed):
        self.random, self.inputs = random.Random(seed), []

    def draw(self):
        """The inputs and the outputs."""
        r = self.random
        made = [self.input(self.shape(), r.choice(["float32"] * 5 + ["float16", "int8", "int32"]))]
        kinds = [self.elementwise, self.moved, self.moved, self.reduced, self.product, self.window]
        kinds += [self.window, self.stencil, self.softmax, self.attention, self.other]
        for _ in range(r.randint(1, 4)):
            kept, x = len(self.inputs), r.choice(made[-2:] + made[-1:] * 3)
            y = r.choice(kinds)(x)
            if len(self.inputs) > 12 or math.prod(shape_of(y)) > MOST_ELEMENTS or y.ndim > 6:
                del self.inputs[kept:]
                y = self.elementwise(x, alone=True)
            made.append(y)
        outputs = [y for y in made[1:-1] if r.random() < 0.15] + [made[-1]]
        if r.random() < 0.15 and outputs[-1].dtype == "float32":
            outputs[-1] = topi.cast(outputs[-1], "float16")
        return self.inputs, outputs

    def shape(self, rank=None):
        while True:
            shape = [self.random.choice(SIZES) for _ in range(rank or self.random.randint(1, 4))]
            shape[-1] *= self.random.choice([1, 1, 1, 3, 40 if len(shape) < 3 else 1])
            if math.prod(shape) <= MOST_ELEMENTS // 4:
                return shape

    def input(self, shape, dtype="float32"):
        self.inputs.append(te.placeholder(tuple(shape), dtype, f"in{len(self.inputs)}"))
        return self.inputs[-1]

    def floats(self, x):
        if x.dtype == "float32":
            return x
        scale = {"int8": 1 / 64, "int32": 2.0**-30}.get(str(x.dtype), 1)
        return compute(x.shape, lambda at: wide(x(*at)) * scale if scale != 1 else wide(x(*at)))

    def operand(self, axes, sizes, dtype="float32"):
        """A new input over those axes, in any order. It gives its element at a point."""
        order = self.random.sample(axes, len(axes))
        new = self.input([sizes[axis] for axis in order] or [1], dtype)
        return lambda at: new(*[at[axis] for axis in order] or [0])

    def elementwise(self, x, alone=False):
        r, x = self.random, self.floats(x)
        function, pair = r.choice(FUNCTIONS), r.choice(PAIRS)
        if alone or r.random() < 0.4:
            return compute(x.shape, lambda at: function(x(*at)))
        other = self.operand([n for n in range(x.ndim) if r.random() < 0.6], shape_of(x))
        if r.random() < 0.5:
            return compute(x.shape, lambda at: function(pair(x(*at), other(at))))
        return compute(x.shape, lambda at: pair(x(*at), function(other(at))))

    def moved(self, x):
        """Each axis gets an index map of its own, and then the axes change places."""
        r, maps = self.random, []
        if r.random() < 0.2:
            count = math.prod(shape_of(x))
            first = r.choice([n for n in range(1, 40) if count % n == 0])
            return topi.reshape(x, [first, count // first])
        for n in shape_of(x):
            by, before = r.randint(2, 3), r.randint(0, 3)
            choices = [
                (n, lambda i, n=n: (n - 1 - i, True)),
                (-(-n // by), lambda i, by=by: (i * by, True)),
                (n * by, lambda i, by=by: (i // by, True)),
                (n * by - 1, lambda i, by=by, b=before: (i // by, i % by == b // 3)),
                (n + before + 1, lambda i, n=n, b=before: (i - b, tirx.all(i >= b, i < n + b))),
                (n + 2, lambda i, n=n: (te.min(te.max(i - 1, 0), n - 1), True)),
                (n + 1, lambda i, n=n, b=before: ((i + b) % n, True)),
            ]
            maps.append(r.choice(choices) if r.random() < 0.4 else (n, lambda i: (i, True)))
        order = r.sample(range(x.ndim), x.ndim) if r.random() < 0.5 else list(range(x.ndim))
        fill = tirx.const(r.choice([0, 0, 1]), x.dtype)

        def element(at):
            pairs = [own(at[order.index(axis)]) for axis, (_, own) in enumerate(maps)]
            tests = [test for _, test in pairs if test is not True]
            value = x(*(index for index, _ in pairs))
            return tirx.if_then_else(tirx.all(*tests), value, fill) if tests else value

        return compute([maps[axis][0] for axis in order], element)

    def reduced(self, x):
        r = self.random
        if not x.ndim:
            return self.elementwise(x)
        axes = r.sample(range(x.ndim), r.randint(1, x.ndim))
        keys = {"axis": axes, "keepdims": r.random() < 0.5}
        if x.dtype != "float32" and r.random() < 0.5:
            return r.choice([topi.max, topi.min])(x, **keys)
        x, kind = self.floats(x), r.random()
        if kind < 0.15:
            return r.choice([topi.argmax, topi.argmin])(x, axes[0], keys["keepdims"])
        if kind < 0.25:
            return topi.prod(compute(x.shape, lambda at: 1 + te.tanh(x(*at)) / 64), **keys)
        if kind < 0.35:
            scale = self.input([shape_of(x)[1]] if x.ndim > 2 else [1])
            return (
                topi.nn.group_norm(x, scale, scale, 1, 1, list(range(2, x.ndim)))
                if x.ndim > 2
                else x * scale
            )
        if kind < 0.5:
            return x - r.choice([topi.sum, topi.max])(x, axes, True) * 0.01
        return r.choice([topi.sum, topi.sum, topi.max, topi.min])(x, **keys)

    def product(self, x):
        """An einsum in any order of axes, or the like with another reducer and term."""
        r, rank = self.random, x.ndim
        if not rank:
            return self.elementwise(x)
        is_exact = x.dtype == "int8" and r.random() < 0.8
        x = x if is_exact or x.dtype == "float16" else self.floats(x)
        sizes = shape_of(x) + [r.choice(SIZES) for _ in range(r.randint(0, 2))]
        summed = r.sample(range(rank), r.randint(1, min(2, rank)))
        shared = [n for n in range(rank) if n in summed or r.random() < 0.2]
        other = self.operand(shared + list(range(rank, len(sizes))), sizes, x.dtype)
        kept = r.sample(own := [n for n in range(len(sizes)) if n not in summed], len(own))
        shape = r.choice(["whole"] * 4 + ["triangle", "band"]) if kept else "whole"
        edge, last = r.choice(kept or [0]), summed[-1]
        join, pair = (
            (te.sum, PAIRS[2])
            if r.random() < 0.7
            else (r.choice([te.sum, te.min, te.max]), r.choice(PAIRS))
        )

        def element(at):
            point, ranges = dict(zip(kept, at, strict=True)), {n: (0, sizes[n]) for n in summed}
            if shape == "triangle":
                ranges[last] = 0, te.min(point[edge] + 1, sizes[last])
            point |= (inner := {n: te.reduce_axis(own) for n, own in ranges.items()})
            sides = x(*(point[n] for n in range(rank))), other(point)
            if not is_exact and len(kept) % 3 == 0:
                sides = sides[0], te.tanh(wide(sides[1]))
            term = pair(*(side.astype("int32" if is_exact else "float32") for side in sides))
            if shape == "band":
                is_near = tirx.all(point[last] >= point[edge] - 3, point[last] < point[edge] + 9)
                term = tirx.if_then_else(is_near, term, tirx.const(0, term.ty.dtype))
            return join(term, list(inner.values()))

        return self.epilogue(compute([sizes[n] for n in kept], element))

    def epilogue(self, y):
        r = self.random
        for _ in range(r.choice([0, 0, 1, 2, 3]) if y.dtype == "float32" and y.ndim else 0):
            axes = r.choice([[y.ndim - 1], [min(1, y.ndim - 1)], list(range(y.ndim))])
            new, pair = self.input([shape_of(y)[n] for n in axes]), r.choice(PAIRS[:3])
            y = compute(
                y.shape,
                lambda at, y=y, new=new, pair=pair, axes=axes: pair(
                    y(*at), new(*(at[n] for n in axes))
                ),
            )
        return topi.nn.relu(y) if y.ndim and r.random() < 0.3 else y

    def window(self, x):
        """A convolution over any axes: padded, strided, dilated, grouped, flipped or transposed."""
        r, x = self.random, self.floats(x)
        if x.ndim < 2:
            return self.stencil(x)
        sizes, channel = shape_of(x), r.choice([x.ndim - 1, min(1, x.ndim - 2)])
        spatial = [n for n in range(x.ndim) if n != channel][-r.randint(1, 3) :]
        groups = r.choice(
            [1, 1, 1, *(n for n in (2, 3, sizes[channel]) if sizes[channel] % n == 0)]
        )
        each, filters = (
            sizes[channel] // groups,
            r.choice([1, 3, 8, 16] if groups < 4 else [1, 1, 2]),
        )
        is_transposed, is_flipped, frames, out = r.random() < 0.3, r.random() < 0.2, {}, list(sizes)
        is_even = r.random() < 0.5
        for n in spatial:
            taps, stride, gap = (
                r.choice([1, 2, 3, 3, 3, 4]),
                r.choice([1, 1, 2, 3]),
                r.choice([1, 1, 1, 2]),
            )
            before, spread = r.randint(0, 2), stride if is_transposed else 1
            taps, gap = (stride * r.randint(1, 2), 1) if is_transposed and is_even else (taps, gap)
            stride, length = stride // spread, (sizes[n] - 1) * spread + 1
            out[n] = max(
                1, (length + before + r.randint(0, 2) - (taps - 1) * gap - 1) // stride + 1
            )
            frames[n] = te.reduce_axis((0, taps)), taps, stride, gap, before, spread, length
        out[channel], c = groups * filters, te.reduce_axis((0, each))
        weights = self.operand(
            [0, 1, *(2 + n for n in spatial)],
            {0: out[channel], 1: each} | {2 + n: f[1] for n, f in frames.items()},
        )
        guards_product = r.random() < 0.3

        def element(at):
            point, tests, taps_at = list(at), [], {0: at[channel], 1: c}
            point[channel] = at[channel] // filters * each + c
            for n, (tap, taps, stride, gap, before, spread, length) in frames.items():
                place = at[n] * stride + tap * gap - before
                tests += [place >= 0, place < length, place % spread == 0]
                point[n], taps_at[2 + n] = place // spread, taps - 1 - tap if is_flipped else tap
            test, value, weight = tirx.all(*tests), x(*point), weights(taps_at)
            term = (
                tirx.if_then_else(test, value * weight, 0.0)
                if guards_product
                else tirx.if_then_else(test, value, 0.0) * weight
            )
            return te.sum(term, [c, *(frame[0] for frame in frames.values())])

        return self.epilogue(compute(out, element))

    def stencil(self, x):
        r, x = self.random, self.floats(x)
        sizes, clamps = shape_of(x), r.random() < 0.5
        taps = [
            ([r.choice([0, 0, -1, 1, 2]) for _ in sizes], r.uniform(-1, 1))
            for _ in range(r.randint(2, 6))
        ]

        def term(at, offsets, weight):
            point = [(i + by, n) for i, by, n in zip(at, offsets, sizes, strict=True)]
            if clamps or not point:
                return x(*(te.max(te.min(i, n - 1), 0) for i, n in point)) * weight
            outside = tirx.any(*(tirx.any(i < 0, i >= n) for i, n in point))
            return tirx.if_then_else(outside, 0.0, x(*(i for i, _ in point))) * weight

        return compute(sizes, lambda at: reduce(PAIRS[0], (term(at, *tap) for tap in taps)))

    def softmax(self, x):
        if not x.ndim:
            return self.elementwise(x)
        return topi.nn.softmax(
            self.floats(x), self.random.choice([-1, -1, self.random.randrange(x.ndim)])
        )

    def attention(self, x):
        r, q = self.random, self.floats(x)
        if q.ndim < 2:
            return self.softmax(q)
        (*lead, queries, width), keys = shape_of(q), r.choice([5, 17, 40])
        k, v = self.input([*lead, keys, width]), self.input([keys, *lead, width])
        d, s, kind = te.reduce_axis((0, width)), te.reduce_axis((0, keys)), r.randrange(4)
        sums = compute(
            [*lead, queries, keys], lambda at: te.sum(q(*at[:-1], d) * k(*at[:-2], at[-1], d), d)
        )
        mask, scale = kind == 1 and self.input([queries, keys]), r.choice([width**-0.5, 0.2])

        def score(at):
            value = sums(*at) * scale
            if kind > 1:
                shown = at[-1] <= at[-2] + max(0, keys - queries) if kind == 2 else at[-1] % 3 != 1
                return tirx.if_then_else(shown, value, -math.inf if kind == 2 else -30.0)
            return value + mask(*at[-2:]) if kind else value

        weights = topi.nn.softmax(compute(sums.shape, score))
        return compute(q.shape, lambda at: te.sum(weights(*at[:-1], s) * v(s, *at[:-2], at[-1]), s))

    def other(self, x):
        r = self.random
        kind = r.randrange(5) if x.ndim else 0
        if kind == 0:
            x = self.floats(x)
            return compute(x.shape, lambda at: (te.tanh(x(*at)) * 100).astype("int8"))
        axis = r.randrange(x.ndim)
        if kind == 1:
            return topi.cumsum(self.floats(x), axis)
        if kind == 2:
            shape = [r.choice(SIZES) if n == axis else size for n, size in enumerate(shape_of(x))]
            other = self.input(shape, x.dtype)
            split = shape_of(x)[axis]
            shape[axis] += split
            return compute(
                shape,
                lambda at: tirx.if_then_else(
                    at[axis] < split, x(*at), other(*at[:axis], at[axis] - split, *at[axis + 1 :])
                ),
            )
        if kind == 3:
            places = self.input([r.choice(SIZES)], "int32")
            shape = [
                shape_of(places)[0] if n == axis else size for n, size in enumerate(shape_of(x))
            ]
            return compute(shape, lambda at: x(*at[:axis], places[at[axis]], *at[axis + 1 :]))
        x, other = topi.cast(self.floats(x) * 50, "int32"), self.input(shape_of(x), "int8")
        return compute(
            x.shape, lambda at: (x(*at) % 1000 * other(*at).astype("int32") + at[0]) // 3 >> 1
        )
