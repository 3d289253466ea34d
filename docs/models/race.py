"""Times a model of save.py under torch.compile, on one thread: python race.py NAME"""

import copy
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from save import MODELS

ROUNDS = 21
WAYS = {
    "Inductor": {},
    "Inductor, freezing": {"options": {"freezing": True}},
    "rlens_tvm": {"backend": "rlens_tvm"},
    "rlens_tvm, freeze": {"backend": "rlens_tvm", "options": {"freeze": True}},
}


@torch.no_grad()
def race(name: str) -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        model, example = MODELS[name](Path(folder))
    entrants = {"eager": model.eval()}
    for way, settings in WAYS.items():
        entrants[way] = torch.compile(copy.deepcopy(model), **settings)
        with torch._inductor.config.patch(freezing="freezing" in way):  # Dynamo reads it too
            torch.testing.assert_close(entrants[way](example), model(example), atol=1e-3, rtol=0)
    seconds: dict[str, list[float]] = {way: [] for way in entrants}
    for turn in range(ROUNDS):
        for way in list(entrants)[:: -1 if turn % 2 else 1]:
            entrants[way](example)
            start = time.perf_counter()
            entrants[way](example)
            seconds[way].append(time.perf_counter() - start)
    for way, own in seconds.items():
        ratios = sorted(eager / t for eager, t in zip(seconds["eager"], own, strict=True))
        low, median, high = ratios[5], ratios[10], ratios[15]  # the sign test's 95% interval
        print(f"{way}: {1e3 * statistics.median(own):.1f} ms, {median:.2f} [{low:.2f}, {high:.2f}]")


if __name__ == "__main__":
    race(sys.argv[1])
