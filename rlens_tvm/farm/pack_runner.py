"""Checks and times a pack's candidates on this machine's GPU: python3 PACK [RESULTS.json]

This file is a pack's __main__.py. It imports nothing of ours, and runs on Python 3.6. With torch,
it also races the libraries. It prints a report.
"""

import ctypes
import importlib
import json
import math
import os
import platform
import statistics
import sys
import tempfile
import time
import zipfile
from contextlib import contextmanager
from typing import Any, Iterator  # noqa: UP035

Json = Any
RETAKES = 3
GPU_TROUBLES = {  # by status, as in request.py
    23: "the GPU's driver gives errors that no kernel explains",
    24: "the GPU's compute mode keeps it for another process",
}


def give_up(message: str, status: int = 3) -> None:
    print("error:", message, file=sys.stderr)
    sys.exit(status)


def decode(word: int, bits: int, mantissa: int, bias: int) -> float:
    if not mantissa:  # an integer, whose `bias` says whether it has a sign
        return float(word - bias * (word >> bits - 1 << bits))
    exponent, fraction = divmod(word % 2 ** (bits - 1), 2**mantissa)
    size = math.ldexp(fraction + bool(exponent) * 2**mantissa, max(1, exponent) - bias - mantissa)
    return -size if word >> bits - 1 else size


class Harness:
    def __init__(self, library: str) -> None:
        self._ask = ctypes.CDLL(library).rlens_ask
        self._ask.argtypes, self._ask.restype = (ctypes.c_char_p, ctypes.c_size_t), ctypes.c_char_p

    def ask(self, *pieces: str) -> Json:
        """It runs in a child, so that a fault on the GPU costs one candidate."""
        content = bytes.fromhex("".join(pieces))
        for _ in range(1 + RETAKES):
            text = self._ask(content, len(content))
            while text is None:
                text = self._ask(None, 0)
            answer = json.loads(text)
            reply = (answer["reply"] or [{}])[0]
            if not ("rounds" in reply and (answer["changed"] or reply["changed"])):
                break
        if answer["status"] in GPU_TROUBLES:
            give_up(GPU_TROUBLES[answer["status"]])
        return {"status": answer["status"]} if answer["status"] else {"status": 0, "reply": reply}


def speed(answer: Json) -> float:
    return float(statistics.median(r[2] / max(1, r[0]) for r in answer["reply"]["rounds"]))


class Job:
    """Candidates are known by their position. The first is the default schedule."""

    def __init__(self, harness: Harness, plan: Json) -> None:
        self._harness, self._plan, self._candidates = harness, plan, plan["candidates"]
        self._digests: Json = {}

    def run(self, seconds: float) -> Json:
        """The outcome of each candidate that there was time for."""
        found: Json = []
        speeds: Json = {}
        deadline = time.monotonic() + seconds
        for number, candidate in enumerate(self._candidates):
            found.append(self._try(number))
            if "reply" in found[-1] and (not number or candidate["baseline"] in speeds):
                speeds[number] = speed(found[-1]) * speeds.get(candidate["baseline"], 1)
            if time.monotonic() > deadline:
                break
        ranked = sorted(speeds, key=speeds.get, reverse=True)
        hinted = [number for number in ranked if self._candidates[number]["hinted"]]
        leaders = ranked[: self._plan["finalists"]] + hinted[:1]
        baselines = [self._candidates[number]["baseline"] for number in leaders]
        for number in sorted({0, *leaders, *baselines}.intersection(speeds)):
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
        if not self._is_right(reply, candidate["slack"]):
            return {"status": 0, "wrong": "its output is wrong, or it wrote outside it"}
        if number and baseline not in self._digests:
            return {"status": 0, "wrong": "the kernel to compare it with failed"}
        if candidate["hinted"] and reply["digest"] != self._digests[baseline]:
            return {"status": 0, "wrong": "its output differs from that of stock allocation"}
        self._digests[number] = reply["digest"]
        return self._ask("search", number, baseline)

    def _is_right(self, reply: Json, slack: float) -> bool:
        got = (decode(word, *self._plan["type"]) for word in reply["sample_bits"])
        close = all(
            abs(next(got) - want) <= tolerance * slack + rounding
            for want, tolerance, rounding in self._plan["expected"]
        )
        return (
            close and reply["guards_intact"] and reply["inputs_intact"] and not reply["not_finite"]
        )

    def _ask(self, kind: str, *pair: int) -> Json:
        before, after = self._plan["requests"][kind]
        return self._harness.ask(before, *(self._candidates[n]["spec"] for n in pair), after)


def race(plan: Json, record: Json, folder: str) -> Json:
    """Of the finalists beside the library, or why there is none."""
    try:
        if not plan["race"]:
            return {"error": "no library offers it in one call"}
        kernels = {
            number: {**kernel, "library": os.path.join(folder, kernel["library"])}
            for number, kernel in plan["race"]["kernels"].items()
            if any("sittings" in found for found in record["outcomes"][int(number) :][:1])
        }
        return importlib.import_module("peers").race({**plan["race"], "kernels": kernels}, 0.5)
    except Exception as error:  # torch's have no common base
        return {"error": (str(error).strip() or repr(error)).splitlines()[0]}


def summary(ratios: Json) -> str:
    return f"{statistics.median(ratios):.3f} [{min(ratios):.3f}, {max(ratios):.3f}]"


def report(record: Json) -> str:
    """Brackets hold the lowest and highest of eight or more fresh samples."""
    rows = list(zip(record["candidates"], record["outcomes"]))  # noqa: B905
    right = [packed["schedule"].split(":")[0] for packed, found in rows if "reply" in found]
    families = ", ".join(f"{right.count(name)} {name}" for name in sorted(set(right)))
    lines = [f"right: {families or 'none'}; failed or wrong: {len(rows) - len(right)}"]
    finals = {n: found for n, (_, found) in enumerate(rows) if "reply" in found.get("run_off", {})}
    ranked = sorted(finals, key=lambda number: -speed(finals[number]["run_off"]))
    hinted = [number for number in ranked if rows[number][0]["hints"]["functions"]]
    for label, numbers in ("best", ranked), ("best hints", hinted):
        sittings = [each for n in numbers[:1] for each in finals[n]["sittings"] if "reply" in each]
        if sittings:
            seconds = statistics.median(each["reply"]["rounds"][0][0] for each in sittings) / 1e12
            over = "without its hints" if numbers[0] in hinted else "the default"
            gain = f"{summary(list(map(speed, sittings)))} times as fast as {over}"
            lines.append(
                f"{label}: {rows[numbers[0]][0]['schedule']}, {seconds * 1e6:.1f} us, {gain}"
            )
    raced = record["race"]
    if "error" in raced or not ranked:
        lines.append(f"not compared with a library: {raced.get('error', 'no kernel ran')}")
    else:
        pairs = zip(raced["samples"][raced["library"]], raced["samples"][str(ranked[0])])  # noqa: B905
        lines.append(f"beside {raced['library']}: {summary([t / own for t, own in pairs])}")
    return "\n  ".join([record["workload"], *lines])


@contextmanager
def claimed(out: str) -> Iterator[None]:
    """Makes the file at once, so that a second runner finds it taken."""
    try:
        open(out, "x").close()
    except OSError as error:
        give_up(f"cannot create {out!r}: {error.strerror}; name another file", 2)
    try:
        yield
    finally:
        if not os.path.getsize(out):
            os.remove(out)


def save(results: Json, out: str) -> None:
    with tempfile.TemporaryDirectory(prefix=".rlens-", dir=os.path.dirname(out) or ".") as folder:
        with open(os.path.join(folder, "results"), "w") as file:
            json.dump(results, file)
        os.replace(file.name, out)


def main(pack: str, out: str = "results.json") -> None:
    with claimed(out), zipfile.ZipFile(pack) as archive, tempfile.TemporaryDirectory() as folder:
        plan = json.loads(archive.read("plan.json"))
        if plan["host"] != platform.machine():
            give_up(f"this pack is for {plan['host']} hosts, not {platform.machine()}", 2)
        archive.extractall(folder)
        harness = Harness(os.path.join(folder, "harness.so"))
        device = harness.ask(plan["probe"]).get("reply", {})
        if "gpu_error" in device:
            give_up("the CUDA driver fails with error {} {}".format(*device["gpu_error"]))
        if "gpu" not in device:
            give_up("the CUDA driver finds no GPU here")
        if int(device["gpu"]["arch"][3:]) < int(plan["arch"][3:]):
            give_up(f"this pack is for {plan['arch']}, but the GPU is {device['gpu']['arch']}", 2)
        results = {**plan["header"], "device": device, "jobs": []}
        deadline = time.monotonic() + plan["seconds"]
        for number, job in enumerate(plan["jobs"]):
            print(job["record"]["workload"], file=sys.stderr)
            share = (deadline - time.monotonic()) / (len(plan["jobs"]) - number)
            outcomes = Job(harness, job).run(share)
            tried = {"candidates": job["record"]["candidates"][: len(outcomes)]}
            results["jobs"].append({**job["record"], **tried, "outcomes": outcomes})
            save(results, out)
        harness.ask(plan["probe"])  # which frees the GPU for torch
        print("{name}, {arch}, CUDA {cuda}".format(**device["gpu"]), file=sys.stderr)
        for job, record in zip(plan["jobs"], results["jobs"]):  # noqa: B905
            record["race"] = race(job, record, folder)
            save(results, out)
            print(report(record), file=sys.stderr)
    print(out)


if __name__ == "__main__":
    if len(sys.argv) > 2 or sys.argv[-1].startswith("-"):
        give_up("usage: python3 PACK [RESULTS.json]", 2)
    main(*sys.argv)
