"""Races SmolLM2-135M with 4-bit weights against ONNX Runtime and llama.cpp.

python tests/language_model.py DIR [--llama BIN] [--threads N] [--budget SECONDS]

It needs the examples extra, the Hugging Face hub and, for llama.cpp, `pip install gguf` and the
folder of its programs. Every side has the same weights, embeddings included: 4 bits in blocks of
32, with a float16 scale. The ONNX file is in the fused form of ONNX Runtime's own generators, lets
activations be rounded to int8, as llama.cpp always does, and scores only a run's last token.
"""

import argparse
import json
import math
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from onnx import TensorProto, helper, numpy_helper

import rlens_tvm
from rlens_tvm.models.operators.blocked import Blocks, unpacked

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parents[1] / "LICENSE"
PROMPT, NEW, WINDOW, ROUNDS = 256, 32, 512, 7
DIMS = ["past=0..1024", f"new=1..{PROMPT}"]
PARTS = {"q": "attn_q", "k": "attn_k", "v": "attn_v", "o": "attn_output"}
PARTS |= {name: f"ffn_{name}" for name in ("gate", "up", "down")}


class Graph:
    def __init__(self):
        self.nodes, self.stored = [], []

    def constant(self, values):
        self.stored.append(numpy_helper.from_array(np.asarray(values), f"c{len(self.stored)}"))
        return self.stored[-1].name

    def __call__(self, kind, *inputs, outputs=1, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        made = (
            [f"t{len(self.nodes)}_{n}" for n in range(outputs)]
            if isinstance(outputs, int)
            else outputs
        )
        domain, _, kind = kind.replace("ms.", "com.microsoft.").rpartition(".")
        self.nodes.append(helper.make_node(kind, names, made, domain=domain, **attributes))
        return made if made[1:] else made[0]

    def linear(self, x, *weights, outputs=1):
        whole = torch.cat(weights)
        (q, scales, *_), (n, k) = Blocks.nearest(whole, 4), whole.shape
        sizes = {"K": k, "N": n, "bits": 4, "block_size": 32, "accuracy_level": 4}
        return self("ms.MatMulNBits", x, q.view(n, -1, 16), scales, outputs=outputs, **sizes)


def as_onnx(model):
    g, c, body = Graph(), model.config, model.model
    size, table = (
        c.hidden_size // c.num_attention_heads,
        Blocks.nearest(body.embed_tokens.weight, 4),
    )
    angles = torch.outer(torch.arange(2048.0), body.rotary_emb.inv_freq)
    turns = g.constant(angles.cos()), g.constant(angles.sin())
    total = g("Cast", g("Gather", g("Shape", "attention_mask"), 1), to=TensorProto.INT32)
    lasts = g(
        "Cast", g("Sub", g("ReduceSum", "attention_mask", [1], keepdims=0), 1), to=TensorProto.INT32
    )
    x = g("ms.GatherBlockQuantized", table.q, "input_ids", table.scales, block_size=32, bits=4)
    epsilon, caches = {"epsilon": c.rms_norm_eps}, []
    y = g("SimplifiedLayerNormalization", x, body.layers[0].input_layernorm.weight, **epsilon)

    def add_and_norm(x, y, norm):
        names = [f"normed{len(g.nodes)}", "", "", f"sum{len(g.nodes)}"]
        g("ms.SkipSimplifiedLayerNormalization", y, x, norm.weight, outputs=names, **epsilon)
        return names[3], names[0]

    following = [*(layer.input_layernorm for layer in body.layers[1:]), body.norm]
    for n, (layer, norm) in enumerate(zip(body.layers, following, strict=True)):
        a, mlp, own = layer.self_attn, layer.mlp, [f"{n}.key", f"{n}.value"]
        y, *_ = g(
            "ms.GroupQueryAttention",
            *(g.linear(y, a.q_proj.weight, a.k_proj.weight, a.v_proj.weight), "", ""),
            *(*(f"past_key_values.{name}" for name in own), lasts, total, *turns),
            outputs=[f"attended{n}", *(f"present.{name}" for name in own)],
            num_heads=c.num_attention_heads,
            kv_num_heads=c.num_key_value_heads,
            do_rotary=1,
        )
        x, y = add_and_norm(x, g.linear(y, a.o_proj.weight), layer.post_attention_layernorm)
        gate, up = (g.linear(y, part.weight) for part in (mlp.gate_proj, mlp.up_proj))
        y = g("Mul", g("Mul", gate, g("Sigmoid", gate)), up)
        x, y = add_and_norm(x, g.linear(y, mlp.down_proj.weight), norm)
        caches += own
    g.linear(g("Slice", y, [-1], [2**62], [1]), body.embed_tokens.weight, outputs=["logits"])
    port, shape = helper.make_tensor_value_info, [1, c.num_key_value_heads, "past", size]
    inputs = [port("input_ids", TensorProto.INT64, [1, "new"])]
    inputs += [port("attention_mask", TensorProto.INT64, [1, "past+new"])]
    inputs += [port(f"past_key_values.{name}", TensorProto.FLOAT, shape) for name in caches]
    outputs = [
        port(k, TensorProto.FLOAT, None) for k in ("logits", *(f"present.{n}" for n in caches))
    ]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(g.nodes, "smollm2", inputs, outputs, g.stored)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def as_gguf(model, tokenizer, path):
    import gguf

    c, file = model.config, gguf.GGUFWriter(path, "llama")
    for name, value in {
        "context_length": 2048,
        "embedding_length": c.hidden_size,
        "block_count": c.num_hidden_layers,
        "feed_forward_length": c.intermediate_size,
        "head_count": c.num_attention_heads,
        "head_count_kv": c.num_key_value_heads,
        "layer_norm_rms_eps": c.rms_norm_eps,
        "rope_freq_base": c.rope_parameters["rope_theta"],
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "smollm",
        "token_list": tokenizer.convert_ids_to_tokens(range(c.vocab_size)),
        "token_merges": list(
            map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])
        ),
        "add_bos_token": False,
    }.items():
        getattr(file, f"add_{name}")(value)

    def add(name, weights):
        if weights.ndim == 1:
            return file.add_tensor(f"{name}.weight", weights.numpy())
        q, scales, *_ = Blocks.nearest(weights, 4)
        values = unpacked(q, 4).view(len(q), -1, 2, 16)
        blocks = [
            scales.half()[..., None].view(torch.uint8),
            values[:, :, 0] | values[:, :, 1] << 4,
        ]
        kind = gguf.GGMLQuantizationType.Q4_0
        return file.add_tensor(
            f"{name}.weight", torch.cat(blocks, -1).flatten(1).numpy(), raw_dtype=kind
        )

    add("token_embd", model.model.embed_tokens.weight)
    add("output_norm", model.model.norm.weight)
    for n, layer in enumerate(model.model.layers):
        add(f"blk.{n}.attn_norm", layer.input_layernorm.weight)
        add(f"blk.{n}.ffn_norm", layer.post_attention_layernorm.weight)
        for own, name in PARTS.items():
            w = getattr(layer.mlp if "ffn" in name else layer.self_attn, f"{own}_proj").weight
            if own in "qk":  # it turns neighbouring pairs, and not a head's two halves
                w = (
                    w.view(-1, 2, layer.self_attn.head_dim // 2, w.shape[1])
                    .transpose(1, 2)
                    .reshape(w.shape)
                )
            add(f"blk.{n}.{name}", w)
    for step in ("header", "kv_data", "tensors"):
        getattr(file, f"write_{step}_to_file")()
    file.close()


class Ours:
    def __init__(self, folder, threads):
        self.model = rlens_tvm.load(folder, threads=threads)
        self.reset = self.model.reset

    def __call__(self, ids, mask):
        return self.model(ids, mask)["logits"]


class OnnxRuntime:
    """Each cache is one buffer that is both the past and the present, as in its own generators."""

    def __init__(self, path, threads):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = onnxruntime.InferenceSession(path, options)
        self.binding, self.caches = self.session.io_binding(), []
        for port in self.session.get_inputs()[2:]:
            memory = np.zeros([*port.shape[:2], WINDOW, port.shape[3]], np.float32)
            self.caches.append(onnxruntime.OrtValue.ortvalue_from_numpy(memory))
            self.binding.bind_ortvalue_input(port.name, self.caches[-1])
            self.binding.bind_ortvalue_output(
                port.name.replace("past_key_values", "present"), self.caches[-1]
            )

    def reset(self):
        pass

    def __call__(self, ids, mask):
        self.binding.bind_cpu_input("input_ids", ids)
        self.binding.bind_cpu_input("attention_mask", mask)
        self.binding.bind_output("logits")
        self.session.run_with_iobinding(self.binding)
        return self.binding.get_outputs()[-1].numpy()


def steps(side, tokens, count):
    """The scores after the prompt, and after each of so many more tokens."""
    side.reset()
    for start, end in ((0, PROMPT), *((n, n + 1) for n in range(PROMPT, PROMPT + count))):
        yield side(np.array([tokens[start:end]]), np.ones((1, end), np.int64))[0, -1]


def speeds(side, tokens):
    times = [time.perf_counter(), *(time.perf_counter() for _ in steps(side, tokens, NEW))]
    return PROMPT / (times[1] - times[0]), NEW / (times[-1] - times[1])


def perplexity(side, tokens):
    """As llama.cpp counts it: over the second half of each window."""
    losses = []
    for window in (tokens[n : n + WINDOW] for n in range(0, len(tokens) - WINDOW + 1, WINDOW)):
        scores = torch.tensor(np.array(list(steps(side, window, WINDOW - PROMPT - 1))[1:]))
        losses.append(torch.nn.functional.cross_entropy(scores, torch.tensor(window[PROMPT + 1 :])))
    return math.exp(statistics.mean(map(float, losses)))


def llama(flags, program, *words):
    command = [
        flags.llama / program,
        "-m",
        flags.folder / "smollm2.gguf",
        "-t",
        flags.threads,
        *words,
    ]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)


def llama_speeds(flags):
    """Each with the better of its two kinds of attention."""
    rates = []
    for sizes in (("-p", PROMPT, "-n", 0), ("-p", 0, "-n", NEW, "-d", PROMPT)):
        done = llama(flags, "llama-bench", *sizes, "-r", 1, "-fa", "0,1", "-o", "json")
        rates.append(max(row["avg_ts"] for row in json.loads(done.stdout)))
    return rates


def memory(folder):
    """What a process grows by, in MB, from loading the model to the end of its new tokens."""
    script = f"""import numpy as np, rlens_tvm.runtime.model, rlens_tvm, resource
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
load, before = rlens_tvm.load, peak()
model = load({str(folder)!r})
for new, end in [({PROMPT}, {PROMPT}), *((1, {PROMPT} + n + 1) for n in range({NEW}))]:
    model(np.ones((1, new), int), np.ones((1, end), int))
print((peak() - before) * 1024 // 10**6)"""
    command = ["sh", "-c", '"$0" -c "$1"; :', sys.executable, script]  # a child keeps our peak
    return int(subprocess.run(command, capture_output=True, check=True).stdout)


@torch.no_grad()
def main(flags):
    flags.folder.mkdir(parents=True, exist_ok=True)
    path, library = flags.folder / "smollm2.onnx", flags.folder / f"threads-{flags.threads}"
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    if not path.exists():
        model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
        model.requires_grad_(False)
        if flags.llama:
            as_gguf(model, tokenizer, flags.folder / "smollm2.gguf")
        onnx.save(as_onnx(model), path)
    settings = {"budget": flags.budget, "threads": flags.threads, "db": flags.folder / "trials.db"}
    made = rlens_tvm.export_cpp(
        path, out=library, dim=DIMS, state="past_key_values.*=present.*", **settings
    )
    print(
        f"{made.weight_bytes // 10**6} MB of weights; a run holds {memory(library)} MB", flush=True
    )
    tokens = tokenizer(TEXT.read_text()).input_ids
    sides = {"ours": Ours(library, flags.threads), "ONNX Runtime": OnnxRuntime(path, flags.threads)}
    rates = {name: [] for name in (*sides, *["llama.cpp"] * bool(flags.llama))}
    for _ in range(ROUNDS):
        for name, own in rates.items():
            time.sleep(0.2)  # for the last one's threads to stop spinning
            own.append(speeds(sides[name], tokens) if name in sides else llama_speeds(flags))
    for name, own in rates.items():
        (prompt, new), ratios = np.median(own, 0), np.median(np.divide(rates["ours"], own), 0)
        print(f"{name}: {prompt:.0f} and {new:.1f} tokens a second; we are at {ratios.round(2)}")
    for name, side in sides.items() if flags.perplexity else ():
        print(f"{name}: a perplexity of {perplexity(side, tokens):.3f}")
    if flags.perplexity and flags.llama:
        done = llama(flags, "llama-perplexity", "-f", TEXT, "-c", WINDOW)
        print("llama.cpp: a perplexity of", re.search(r"PPL = (\S+)", done.stdout + done.stderr)[1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--llama", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--budget", type=float, default=0)
    parser.add_argument("--perplexity", action="store_true")
    main(parser.parse_args())
