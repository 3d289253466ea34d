import io
import re

import pytest
from elftools.elf.elffile import ELFFile
from farms import MOCK_CLOCK, kernel, mock_harness, taking
from support import ROOT

from rlens_tvm.backends.linker import binary_from_c, compile_c
from rlens_tvm.farm.harness import Harness
from rlens_tvm.farm.request import Effort
from rlens_tvm.farm.statistics import gain
from rlens_tvm.ir.timing import Clock, Fault, Round, Timing
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.ops.reference import expect

SPEC = "matmul:M=70,N=90,K=64"
EXPECTED = expect(parse_workload(SPEC), 1)


def c_kernel(device, *, depth=64, rows=70, then=""):
    """A plain C matmul, with a fault planted if asked."""
    body = f"""
      float **t = tensors;
      for (int i = 0; i < {rows}; i++)
        for (int j = 0; j < 90; j++) {{
          float sum = 0;
          for (int k = 0; k < {depth}; k++) sum += t[0][i * 64 + k] * t[1][k * 90 + j];
          t[2][i * 90 + j] = sum;
        }}
      {then};"""
    return binary_from_c(body, device.arch)


@pytest.mark.parametrize(
    ("planted", "fault", "reason"),
    [
        ({"depth": 63}, Fault.WRONG, "sampled outputs are wrong"),
        ({"rows": 0}, Fault.WRONG, "6300 outputs are unwritten"),
        ({"rows": 69}, Fault.WRONG, "90 outputs are unwritten"),
        ({"then": "t[2][6299] += 0.01f"}, Fault.WRONG, "out[69, 89]"),
        ({"then": "t[2][-1] = 0"}, Fault.WRONG, "outside its arrays"),
        ({"then": "t[0][5] = 0"}, Fault.WRONG, "changed its inputs"),
        ({"then": "t[2][6300] = 0"}, Fault.CRASH, "Segmentation fault"),
        ({"then": "(void)((volatile float *)t[1])[64 * 90]"}, Fault.CRASH, "Segmentation fault"),
        ({"then": 'for (;;) __asm__ volatile("")'}, Fault.TIMEOUT, "limit of 1 s (--timeout)"),
    ],
)
def test_a_faulty_kernel_is_rejected_and_the_device_serves_the_next(shop, planted, fault, reason):
    harness = shop.harness(SPEC, timeout=1 if fault == Fault.TIMEOUT else 30)
    failure = harness.check(c_kernel(shop.device, **planted), EXPECTED)
    assert failure.fault == fault
    assert reason in failure.reason
    assert isinstance(shop.harness(SPEC).check(c_kernel(shop.device), EXPECTED), str)


def test_the_digest_sees_one_bit_anywhere(shop):
    harness = shop.harness(SPEC)
    flipped = c_kernel(shop.device, then="((int *)t[2])[3333] ^= 1")
    digests = [harness.check(kernel, EXPECTED) for kernel in (c_kernel(shop.device), flipped)]
    assert all(isinstance(digest, str) for digest in digests)
    assert digests[0] != digests[1]


@pytest.fixture
def timed(farm, monkeypatch):
    """Times two kernels on a mock clock. `counter` has the readings of a mock cycle counter."""

    def timed(first, second, *, counter=None, threads=1, rounds=6):
        mock = f"""
        int rlens_open_cycle_counter(void) {{
          static const uint64_t readings[] = {{{", ".join(map(str, counter or [0]))}}};
          FILE *file = tmpfile();
          fwrite(readings, sizeof readings, 1, file);
          rewind(file);
          return {int(bool(counter))} ? fileno(file) : -1;
        }}"""
        mock_harness(monkeypatch, before=MOCK_CLOCK, without="counter.c", after=mock)
        farm.serve("k")
        harness = Harness(farm.pool("k"), parse_workload(SPEC), threads, 30)
        harness.pool.take_notes()
        timing = harness.time(kernel(first), kernel(second), Effort(rounds, 0), 0)
        return timing, harness.pool.take_notes()

    return timed


TICKS = [10**9 * n for n in range(100)]


def test_a_pair_tells_the_lighter_kernel_from_the_heavier(timed):
    timing, _ = timed(taking(990), taking(2990), rounds=12)
    assert len(timing.rounds) == 12
    assert gain(timing.ratios).ratio == pytest.approx(3)


def test_both_clocks_a_counter(timed):
    timing, notes = timed(taking(990), taking(990), counter=TICKS)
    assert (timing.clock, timing.cycles, notes) == (Clock.PMU_CYCLES, 10**9, [])


def test_both_clocks_an_estimate(timed):
    """The harness's chain of 40,000 additions takes one tick."""
    timing, notes = timed(taking(990), taking(990))
    assert (timing.clock, notes) == (Clock.ESTIMATED_CYCLES, [])
    assert (timing.seconds, timing.cycles) == pytest.approx((1e-3, 4e6))


@pytest.mark.parametrize("readings", [[0, 0, 0, 0, *TICKS], [*TICKS[:9], *TICKS[8:]], TICKS[:13]])
def test_a_counter_that_stands_still_or_is_taken_away_gives_way_to_the_clock(timed, readings):
    timing, (note,) = timed(taking(990), taking(990), counter=readings)
    assert timing.clock == Clock.ESTIMATED_CYCLES
    assert timing.ratios == pytest.approx([1] * 6)
    assert "cycle counter" in note
    assert "the clock was used" in note


def test_with_several_threads_elapsed_time_decides(timed):
    """Two threads may add at once, so only the first does, and the counter would see a tie."""
    only_first = "long gettid(void), getpid(void); if ((int)gettid() == (int)getpid()) {{ {}; }}"
    slow, fast = (only_first.format(taking(time)) for time in (1990, 990))
    timing, _ = timed(slow, fast, counter=TICKS, threads=2)
    assert (timing.clock, timing.speedup) == (Clock.ESTIMATED_CYCLES, pytest.approx(0.5))


def test_a_first_call_is_no_sample_however_long_the_kernel(timed):
    slow_start = "static int calls; if (!calls++) {{ {}; }} {}".format(
        *map(taking, (10**6, 20_000))
    )
    timing, _ = timed(slow_start, f"{slow_start};", rounds=1)
    assert timing.ratios == pytest.approx([1])


def test_each_timing_meets_new_addresses(shop, tmp_path):
    log = tmp_path / "addresses"
    reporter = kernel(
        "int open(const char *, int, int), dprintf(int, const char *, ...); static int calls; "
        f'if (!calls++) dprintf(open("{log}", 02101, 0600), '
        '"%p %p %p\\n", &calls, *tensors, tensors[1])'
    )
    for _ in range(8):
        shop.harness(SPEC).time(reporter, reporter, Effort(1, 0), seed=0)
    columns = list(zip(*map(str.split, log.read_text().splitlines()), strict=True))
    assert [len(set(addresses)) > 2 for addresses in columns] == [True] * 3


def test_a_ratio_never_mixes_cycles_with_seconds():
    assert Timing((Round(1e-3, None, 2e-3, 6e6),), Clock.PMU_CYCLES).speedup == 2


def test_each_c_file_uses_only_those_that_the_headers_name_before_it():
    folder = ROOT / "rlens_tvm/native/harness"
    headers = "".join((folder / name).read_text() for name in ("harness.h", "gpu.h", "modes.h"))
    order = re.findall(r"/\* (\w+\.c)\b", headers)
    assert sorted(order) == sorted(path.name for path in folder.glob("*.c"))
    needed = {}  # by an earlier file
    for name in order:
        code = compile_c(f'#define _GNU_SOURCE\n#include "{folder / name}"', "x86_64")
        for symbol in ELFFile(io.BytesIO(code)).get_section_by_name(".symtab").iter_symbols():
            if symbol["st_info"]["bind"] != "STB_GLOBAL":
                continue
            if symbol["st_shndx"] == "SHN_UNDEF":
                needed[symbol.name] = name
            else:
                assert symbol.name not in needed, f"{needed[symbol.name]} uses {name}"
    assert "rlens_answer" in needed
