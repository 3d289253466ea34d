"""A small model of each kind that people deploy, with random weights."""

import math

import torch
from models import Lambda, block
from torch import nn
from torch.nn import functional as f

WORDS, WIDTH, HEADS = 50, 32, 4


def heads(x, count=HEADS):
    return x.view(x.shape[0], x.shape[1], count, WIDTH // HEADS).transpose(1, 2)


def merged(x):
    return x.transpose(1, 2).reshape(x.shape[0], x.shape[2], WIDTH)


def added_mask(q, k, v, keep):
    """As BERT has it."""
    mask = (1.0 - keep[:, None, None, :].float()) * torch.finfo(torch.float32).min
    return (q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1]) + mask).softmax(-1) @ v


def filled_mask(q, k, v, keep):
    """As DistilBERT has it, with a scale of its own."""
    scores = (q * 0.3) @ k.transpose(-1, -2)
    hidden = (keep == 0).view(keep.shape[0], 1, 1, -1).expand_as(scores)
    return scores.masked_fill(hidden, torch.finfo(torch.float32).min).softmax(-1) @ v


def torchs_own(q, k, v, keep):
    mask = None if keep is None else keep[:, None, None, :].bool()
    return f.scaled_dot_product_attention(q, k, v, mask)


def merged_heads(q, k, v, keep):
    """As Whisper has it."""
    shape, (q, k, v) = q.shape, (x.flatten(0, 1) for x in (q * 8**-0.5, k, v))
    return torch.bmm(torch.bmm(q, k.transpose(1, 2)).softmax(-1), v).view(shape)


class Block(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend, self.norm, self.last = attend, nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 48), nn.GELU(), nn.Linear(48, WIDTH))

    def forward(self, x, keep=None):
        mixed = self.attend(heads(self.q(x)), heads(self.k(x)), heads(self.v(x)), keep)
        x = self.norm(x + self.out(merged(mixed)))
        return self.last(x + self.mlp(x))


class Encoder(nn.Module):
    def __init__(self, attend=added_mask):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(200, WIDTH)
        self.block = Block(attend)

    def forward(self, input_ids, attention_mask):
        x = self.words(input_ids) + self.places(torch.arange(input_ids.shape[1]))
        return self.block(x, attention_mask)


class Decoder(nn.Module):
    """Llama's layer, with two heads of keys, and its cache as inputs and outputs."""

    def __init__(self):
        super().__init__()
        self.words, self.q = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.kv, self.gates = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, 2 * WIDTH)
        self.head = nn.Linear(WIDTH, WORDS, bias=False)

    def forward(self, input_ids, keys, values):
        past, x = keys.shape[2], self.words(input_ids)
        places = torch.arange(past, past + input_ids.shape[1])
        angles = (places[:, None].float() * 0.3 ** torch.arange(4.0)).repeat(1, 2)

        def rotated(y):
            return y * angles.cos() + torch.cat([-y[..., 4:], y[..., :4]], -1) * angles.sin()

        def repeated(y):
            return y[:, :, None].expand(-1, -1, 2, -1, -1).reshape(y.shape[0], HEADS, -1, 8)

        normal = x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()
        k, v = (heads(part, 2) for part in self.kv(normal).chunk(2, -1))
        keys, values = torch.cat([keys, rotated(k)], 2), torch.cat([values, v], 2)
        sees = torch.arange(keys.shape[2]) <= places[:, None]
        q = rotated(heads(self.q(normal)))
        x = x + merged(f.scaled_dot_product_attention(q, repeated(keys), repeated(values), sees))
        gate, up = self.gates(x).chunk(2, -1)
        return self.head(x + f.silu(gate) * up), keys, values


def vision_transformer():
    def run(patches, block, x):
        tokens = patches(x).flatten(2).transpose(1, 2)
        first = torch.linspace(-1, 1, WIDTH).expand(x.shape[0], 1, -1)
        return block(torch.cat([first, tokens], 1))[:, 0]

    return Lambda(run, nn.Conv2d(3, WIDTH, 4, 4), Block(torchs_own))


def speech_encoder():
    """wav2vec2's front, and Whisper's attention."""
    front = nn.Sequential(
        *(nn.Conv1d(1, 8, 10, 5), nn.GroupNorm(8, 8), nn.GELU()),
        *(nn.Conv1d(8, WIDTH, 3, 2), nn.GELU()),
    )

    def run(front, places, block, x):
        x = front(x[:, None])
        return block((x + places(x)[..., :-1]).transpose(1, 2))

    return Lambda(run, front, nn.Conv1d(WIDTH, WIDTH, 4, padding=2, groups=2), Block(merged_heads))


def segmenter():
    def run(stem, block, mix, x):
        y = stem(x)
        tokens = block(y.flatten(2).transpose(1, 2)).transpose(1, 2).reshape(y.shape)
        return f.interpolate(mix(tokens), x.shape[2:], mode="bilinear").argmax(1)

    mix = nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH)
    return Lambda(run, nn.Conv2d(3, WIDTH, 7, 4, 3), Block(torchs_own), mix)


def efficient_net():
    squeeze = nn.Sequential(
        *(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(24, 6, 1),
            nn.SiLU(),
            nn.Conv2d(6, 24, 1),
            nn.Sigmoid(),
        )
    )
    return nn.Sequential(
        *(block(3, 24, 3, nn.SiLU(), stride=2), block(24, 24, 5, nn.SiLU(), groups=24)),
        *(Lambda(lambda squeeze, x: x * squeeze(x), squeeze), block(24, 8, 1)),
    )


def u_net(width=8):
    def run(first, down, up, last, x):
        x = first(x)
        return last(torch.cat([x, up(down(x))], 1))

    down = nn.Sequential(nn.MaxPool2d(2), block(width, 2 * width, 3, nn.ReLU()))
    up, last = nn.ConvTranspose2d(2 * width, width, 2, 2), block(2 * width, 2, 3)
    return Lambda(run, block(3, width, 3, nn.ReLU()), down, up, last)


def detector(width=8):
    def run(fine, coarse, head, x):
        small = coarse(x := fine(x))
        pyramid = torch.cat([small, f.max_pool2d(small, 5, 1, 2)], 1)
        y = head(torch.cat([x, f.interpolate(pyramid, scale_factor=2.0)], 1)).flatten(2).sigmoid()
        scores, places = y[:, 4].topk(5)
        return y[:, :4].gather(2, places[:, None].expand(-1, 4, -1)), scores

    stages = (block(n, width, 3, nn.SiLU(), stride=2) for n in (3, width))
    return Lambda(run, *stages, nn.Conv2d(3 * width, 5, 1))


IMAGE_MODELS = {
    m.__name__: m for m in (vision_transformer, segmenter, efficient_net, u_net, detector)
}
