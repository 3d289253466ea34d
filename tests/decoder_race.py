"""Times one float32 token against ONNX Runtime and OpenVINO, after a short and a long context.

python tests/decoder_race.py FILE.onnx DIR, for a file from docs/models/decoder.py.
"""

import statistics
import sys
import time

import numpy as np
import onnxruntime
import openvino

import rlens_tvm
from rlens_tvm.bench.onnx_runtime import model_runner

CONTEXTS, TOKENS, ROUNDS = (50, 500), 10, 9


def peer(run, ports):
    """Each step's cache is the last one's results, as the file has it."""

    def step(ids, is_first):
        if is_first:
            step.past = [np.zeros((*p.shape[:2], 0, p.shape[3]), np.float32) for p in ports[1:]]
        scores, *step.past = run(dict(zip((p.name for p in ports), [ids, *step.past], strict=True)))
        return scores

    return step


def main(path, out):
    dims = ["past=0..512", "new=1..500"]
    rlens_tvm.export_cpp(path, out=out, budget=0, dim=dims, state="past_key_values.*=present.*")
    model, ports = rlens_tvm.load(out), onnxruntime.InferenceSession(path).get_inputs()
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    sides = {
        "ours": lambda ids, is_first: (is_first and model.reset(), model(ids)["logits"])[1],
        "ONNX Runtime": peer(model_runner(path, 1), ports),
        "OpenVINO": peer(lambda feeds: request.infer(feeds, share_inputs=True).to_tuple(), ports),
    }
    for context in CONTEXTS:
        times, scores = {name: [] for name in sides}, {}
        for name, step in [*sides.items()] * ROUNDS:
            step(np.arange(context)[None], True)
            began = time.perf_counter()
            for token in range(TOKENS):
                scores[name] = step(np.array([[token]]), False)
            times[name].append((time.perf_counter() - began) / TOKENS)
        for name, own in times.items():
            np.testing.assert_allclose(scores["ours"], scores[name], atol=2e-3)
            ratio = statistics.median(np.divide(own, times["ours"]))
            print(f"after {context}, {name}: {statistics.median(own) * 1e3:.2f} ms, {ratio:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
