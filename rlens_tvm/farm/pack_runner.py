"""Checks and times a pack's candidates on this machine's GPU: python3 PACK [RESULTS.json]

This file is a pack's __main__.py. It imports nothing of ours, and runs on Python 3.6.
"""

import ctypes
import json
import math
import os
import platform
import signal
import statistics
import sys
import tempfile
import zipfile
from typing import Any

Json = Any
TIMED_OUT, GPU_LOST = 14, 23  # as in request.py


def give_up(message: str, status: int = 3) -> None:
    print("error:", message, file=sys.stderr)
    sys.exit(status)


def decode(word: int, bits: int, mantissa: int, bias: int) -> float:
    exponent, fraction = divmod(word % 2 ** (bits - 1), 2**mantissa)
    size = math.ldexp(fraction + bool(exponent) * 2**mantissa, max(1, exponent) - bias - mantissa)
    return -size if word >> bits - 1 else size


class Harness:
    def __init__(self, library: str, seconds: float) -> None:
        self._answer, self._seconds = ctypes.CDLL(library).rlens_answer, math.ceil(seconds)

    def ask(self, *pieces: str) -> Json:
        """Runs a request in a child, so that a fault on the GPU costs one candidate."""
        read_end, write_end = os.pipe()
        child = os.fork()
        if not child:
            signal.alarm(self._seconds)
            self._answer(bytes.fromhex("".join(pieces)), write_end)
        os.close(write_end)
        with os.fdopen(read_end) as pipe:
            text = pipe.read()
        ended = os.waitpid(child, 0)[1]
        status = -os.WTERMSIG(ended) if os.WIFSIGNALED(ended) else os.WEXITSTATUS(ended)
        if status == GPU_LOST:
            give_up("the GPU's driver gives errors that no kernel explains")
        if status:
            return {"status": TIMED_OUT if status == -signal.SIGALRM else status}
        return {"status": 0, "reply": json.loads(text)}


class Job:
    """Candidates are known by their position. The first is the default schedule."""

    def __init__(self, harness: Harness, plan: Json) -> None:
        self._harness, self._plan, self._candidates = harness, plan, plan["candidates"]
        self._digests: Json = {}

    def run(self) -> Json:
        found = [self._try(number) for number in range(len(self._candidates))]
        speeds: Json = {}
        for number, outcome in enumerate(found):
            baseline = self._candidates[number]["baseline"]
            if "reply" in outcome and (not number or baseline in speeds):
                ratios = [r[2] / max(1, r[0]) for r in outcome["reply"]["rounds"]]
                speeds[number] = statistics.median(ratios) * speeds.get(baseline, 1)
        leaders = sorted(speeds, key=speeds.get, reverse=True)[: self._plan["finalists"]]
        for number in {*leaders, *(self._candidates[n]["baseline"] for n in leaders)} | {0} & {
            *speeds
        }:
            baseline = self._candidates[number]["baseline"]
            found[number]["run_off"] = self._ask("run_off", number, 0)
            sittings = range(self._plan["sittings"])
            found[number]["sittings"] = [self._ask("sitting", number, baseline) for _ in sittings]
        return found

    def _try(self, number: int) -> Json:
        candidate = self._candidates[number]
        checked = self._ask("check", number, number)
        if checked["status"]:
            return checked
        reply, baseline = checked["reply"], candidate["baseline"]
        if not self._is_right(reply, candidate["tolerance"]):
            return {"status": 0, "wrong": "its output is wrong, or it wrote outside it"}
        if number and baseline not in self._digests:
            return {"status": 0, "wrong": "the kernel to compare it with failed"}
        if candidate["hinted"] and reply["digest"] != self._digests[baseline]:
            return {"status": 0, "wrong": "its output differs from that of stock allocation"}
        self._digests[number] = reply["digest"]
        return self._ask("search", number, baseline)

    def _is_right(self, reply: Json, tolerance: float) -> bool:
        got = (decode(word, *self._plan["float"]) for word in reply["sample_bits"])
        close = all(
            abs(next(got) - want) <= tolerance + rounding
            for want, rounding in self._plan["expected"]
        )
        return (
            close and reply["guards_intact"] and reply["inputs_intact"] and not reply["not_finite"]
        )

    def _ask(self, kind: str, *pair: int) -> Json:
        before, after = self._plan["requests"][kind]
        return self._harness.ask(before, *(self._candidates[n]["spec"] for n in pair), after)


def main(pack: str, out: str = "results.json") -> None:
    with zipfile.ZipFile(pack) as archive, tempfile.TemporaryDirectory() as folder:
        plan = json.loads(archive.read("plan.json"))
        if plan["host"] != platform.machine():
            give_up(f"this pack is for {plan['host']} hosts, not {platform.machine()}", 2)
        if os.path.lexists(out) or not os.access(os.path.dirname(out) or ".", os.W_OK):
            give_up(f"{out!r} exists already, or cannot be written; name another file", 2)
        archive.extractall(folder)
        harness = Harness(os.path.join(folder, "harness.so"), plan["timeout"])
        device = harness.ask(plan["probe"]).get("reply", {})
        if "gpu" not in device:
            give_up("the CUDA driver finds no GPU here")
        if int(device["gpu"]["arch"][3:]) < int(plan["arch"][3:]):
            give_up(f"this pack is for {plan['arch']}, but the GPU is {device['gpu']['arch']}", 2)
        results = {**plan["header"], "device": device, "jobs": []}
        for job in plan["jobs"]:
            print(job["record"]["workload"], file=sys.stderr)
            results["jobs"].append({**job["record"], "outcomes": Job(harness, job).run()})
            with open(out + ".partial", "w") as file:
                json.dump(results, file)
            os.replace(out + ".partial", out)
    print(out)


if __name__ == "__main__":
    if len(sys.argv) > 2 or sys.argv[-1].startswith("-"):
        give_up("usage: python3 PACK [RESULTS.json]", 2)
    main(*sys.argv)
