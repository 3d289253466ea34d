"""inputs.py KIND KILOBYTES writes first.in and second.in, which differ in their make-up too."""

import json
import math
import random
import struct
import sys
from collections.abc import Callable, Iterator
from itertools import accumulate, count
from pathlib import Path


class Maker:
    def __init__(self, variant: int) -> None:
        self.random, self.variant = random.Random(variant), variant
        letters = "etaoinshrdlcumwfgypbvk"
        weights = [1 / (n + 3) for n in range(len(letters))]
        lengths = (self.random.randint(2, 8 + 3 * variant) for _ in range(3000 * (1 + 2 * variant)))
        self.words = ["".join(self.random.choices(letters, weights, k=n)) for n in lengths]
        self.ranks = list(accumulate(1 / n for n in range(1, len(self.words) + 1)))

    def phrase(self, most: int) -> str:
        length = self.random.randint(1, most)
        return " ".join(self.random.choices(self.words, cum_weights=self.ranks, k=length))

    def text(self) -> Iterator[bytes]:
        while True:
            number = f" {self.random.randrange(10**5)}" * (self.random.random() < self.variant / 2)
            yield f"{self.phrase(12).capitalize()}, {self.phrase(8)}{number}.\n".encode()

    def record(self, depth: int = 0) -> dict[str, object]:
        record: dict[str, object] = {"id": self.random.randrange(10**6), "name": self.phrase(3)}
        record |= {"note": self.phrase(20 - 14 * self.variant), "on": self.random.random() < 0.5}
        if depth <= self.variant:
            record["parts"] = [self.record(depth + 1) for _ in range(self.random.randint(0, 3))]
        return record

    def json(self) -> Iterator[bytes]:
        for n in count():
            yield (
                ",\n" * bool(n) + json.dumps(self.record(), indent=self.variant or None)
            ).encode()

    def xml(self) -> Iterator[bytes]:
        def element(record: dict) -> str:
            inner = "".join(map(element, record.get("parts", ())))
            start = f'<part id="{record["id"]}" name="{record["name"]}">'
            return f"{start}\n  <note>{record['note']} &amp; more</note>{inner}</part>\n"

        while True:
            yield element(self.record()).encode()

    def sound(self) -> Iterator[bytes]:
        """16-bit samples of a voice-like tone that wanders and swells."""
        phase = 0.0
        for n in count():
            phase += (0.04 + 0.03 * self.variant) * (1 + 0.3 * math.sin(n / 1700))
            tone = sum(math.sin(k * phase) / k for k in (1, 2, 3, 5)) * abs(math.sin(n / 2900))
            yield struct.pack(
                "<h", int(7000 * tone + self.random.gauss(0, 60 + 200 * self.variant))
            )

    def picture(self) -> Iterator[bytes]:
        """Rows of 256 pixels: gradients, edges and grain."""
        for y in count():
            waves = (
                80 * math.sin(x / (17 + 5 * c) + y / 23) + 40 * ((x // 37 + y // (29 + c)) % 2)
                for x in range(256)
                for c in range(3)
            )
            yield bytes(int(95 + v + self.random.random() * (6 + 10 * self.variant)) for v in waves)

    def noise(self) -> Iterator[bytes]:
        while True:
            yield self.random.randbytes(1024)


def write(path: str, pieces: Callable[[], Iterator[bytes]], size: int, kind: str) -> None:
    before, after = {"json": (b"[", b"]"), "xml": (b"<all>", b"</all>")}.get(kind, (b"", b""))
    content, coming = bytearray(before), pieces()
    while len(content) < size:
        content += next(coming)
    Path(path).write_bytes(content + after)


if __name__ == "__main__":
    kind, kilobytes = sys.argv[1:]
    for variant, path in enumerate(("first.in", "second.in")):
        write(path, getattr(Maker(variant), kind), 1024 * int(kilobytes), kind)
