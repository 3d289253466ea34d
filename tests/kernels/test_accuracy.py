"""The rule on accuracy, in kernels: each output is judged against its own products."""

import re
from dataclasses import replace

import numpy as np
import pytest
from accuracy import assert_keeps_the_rule, plant, random_inputs, torch_answer
from hypothesis import given, settings
from hypothesis import strategies as st
from plain_share import watch
from strategies import FAMILY_CASES, attentions, convs, matmuls, softmaxes, word_cases

import rlens_tvm
from rlens_tvm.backends import catalog
from rlens_tvm.backends.builder import Builder
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.ops.reference import expect, make_inputs
from rlens_tvm.ops.workload import Stress

ODD_NAN = np.uint64(2**63 - 1).view(np.float64)  # its low bits upset arithmetic on exponents
CASES = {name: cases for name, cases in FAMILY_CASES.items() if "int8" not in name}
CASES["bfloat16 words"] = word_cases("bfloat16")
WINOGRAD = pytest.mark.parametrize("schedule", ["winograd:m=2", "winograd:m=4"])
SQUARE = "conv2d:N=2,C=16,H=16,W=16,K=16,R=3,S=3,pad=1"


@pytest.mark.parametrize("family", CASES)
@settings(max_examples=12)
@given(data=st.data(), seed=st.integers(0, 999))
def test_every_family_keeps_the_rule(shop, family, data, seed):
    spec, schedule = data.draw(CASES[family])
    target = shop.target if "words" in family else data.draw(st.sampled_from(shop.runnable))
    w, random = parse_workload(spec), np.random.default_rng(seed)
    if "words" in family and not {"avx512bf16", "bf16"} & set(target.features):
        pytest.skip("this CPU has no dot product for bfloat16")
    kernel = shop.kernel(spec, schedule, target)
    for kind in (1e3, 1e9, ODD_NAN, np.inf, -np.inf, "zeros", "scales") * 2:
        inputs = random_inputs(spec, random.integers(999))
        # Whether the padding's zeros meet a weight is not defined, and shows if that is not finite.
        is_data_only = any(getattr(w, "pad", ()) + getattr(w, "trail", ())) and not (
            kind in ("zeros", "scales") or np.isfinite(kind)
        )
        for x in inputs[: 1 if is_data_only else 3]:
            if random.random() < 0.6:
                wide = x.astype(np.float64)
                plant(
                    min(kind, 6e4) if x.dtype == np.float16 and kind == 1e9 else kind, wide, random
                )
                x[:] = wide
        assert_keeps_the_rule(spec, kernel, inputs)


@WINOGRAD
def test_an_output_does_not_feel_a_pixel_that_it_does_not_read(shop, schedule):
    kernel, weights = shop.kernel(SQUARE, schedule), np.full((16, 16, 3, 3), 1 / 144, np.float32)
    for value in (1e6, 1e9, 1e37, np.nan, np.inf, -np.inf):
        x = np.ones((2, 16, 16, 16), np.float32)
        x[0, :, 5, 5] = value
        assert kernel(x, weights)[0, 0, 4, 7] == pytest.approx(1, rel=1e-5)
        assert_keeps_the_rule(SQUARE, kernel, [x, weights])
    x, weights = random_inputs(SQUARE)
    x = np.float32(np.abs(x) * 255 * (np.arange(16) > 6))
    assert not kernel(x, weights)[..., :6].any()


@pytest.mark.parametrize(
    ("window", "patch", "channels"),
    [
        *(("R=3,S=3,pad=1", f"m={m}", c) for m in (2, 4) for c in (1, 3, 40, 300)),
        ("R=3,S=3,pad=1", "m=6", 40),
        ("R=3,S=3,pad=1", "m=8,n=1", 100),
        ("R=3,S=3,pad=1,stride=2", "m=2,n=5", 100),
        ("R=5,S=5,pad=2", "m=3", 40),
        ("R=1,S=7,pad=0x3", "m=4", 40),
        *(("R=7,S=7,pad=3,stride=2", "m=5,n=1", c) for c in (1, 3)),
    ],
)
def test_winograds_margins_hold_as_an_outlier_grows(shop, window, patch, channels):
    spec = f"conv2d:N=16,C={channels},H=8,W=8,K=8,{window}"
    kernel, random = shop.kernel(spec, f"winograd:{patch}"), np.random.default_rng(0)
    for turn, factor in enumerate(2.0 ** np.linspace(0, 18, 35)):
        x, w = random_inputs(spec, turn)
        if turn % 5 == 0:
            x[:], w[:] = x.flat[0], w.flat[0]
        elif turn % 5 == 1:  # the outlier hides among channels in other units
            x, w = np.abs(x), np.abs(w)
            x[:, channels // 2 :] *= 50
            w[:, channels // 2 :] /= 50
        elif turn % 5 == 2:
            w *= 10 ** random.uniform(-3, 0, (8, 1, *w.shape[2:]))
        elif turn % 5 == 3:
            w *= random.random(w.shape) < 2 / channels
        for n in range(16):
            x[n, : random.choice([1, 1 + channels // 2]), 2 + n // 4, 2 + n % 4] *= factor
        assert_keeps_the_rule(spec, kernel, [x, w])


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("size", "band"), [((7, 7), 1), ((14, 9), 3), ((8, 3), 2), ((3, 13), 1)])
def test_patches_that_the_edge_cuts_short_keep_the_rule(shop, size, band, stride):
    height, width = (n * stride for n in size)
    spec = f"conv2d:N=2,C=9,H={height},W={width},K=20,R=3,S=3,pad=1,stride={stride}"
    schedule, (x, w) = f"winograd:m=4,mr=3,band={band},prefetch=1", random_inputs(spec)
    assert not watch(shop, spec, schedule)(x, w).any()
    # A row's last patch loads the next row's first product in place of its own.
    x[0, :, -1, 0] = np.nan
    for threads in (1, 2):
        assert_keeps_the_rule(spec, shop.kernel(spec, schedule, threads=threads), [x, w])


def test_a_pixel_beyond_the_last_window_spoils_nothing(shop):
    spec = "conv2d:N=1,C=16,H=8,W=8,K=8,R=3,S=3,stride=2"
    x, w = random_inputs(spec)
    x[:, :, 7] = x[..., 7] = np.nan
    assert_keeps_the_rule(spec, shop.kernel(spec, "winograd:m=4"), [x, w])


@pytest.mark.parametrize(("channels", "patch"), [(114, (4, 4)), (116, (4, 3)), (888, (3, 2))])
def test_winograd_on_integers_is_exact_at_the_largest_sums(shop, channels, patch):
    spec = f"conv2d:N=1,C={channels},H=6,W=6,K=8,R=3,S=3,dtype=int8,a=uint8"
    own = catalog.parse_schedule(schedule := "narrow_winograd:m=4")
    patching = catalog.instantiate(parse_workload(spec), shop.target, own).patching
    assert (patching.down.m, patching.across.m) == patch
    x, w = (np.full_like(a, end) for a, end in zip(random_inputs(spec), (255, -128), strict=True))
    w[4:] = 127
    np.testing.assert_array_equal(shop.kernel(spec, schedule)(x, w), torch_answer(spec, [x, w]))


@WINOGRAD
@pytest.mark.parametrize("scale", [1e-30, 1e-21, 1e18, 1e35])
def test_winograd_near_the_ends_of_float32(shop, schedule, scale):
    x, w = random_inputs(SQUARE)
    x[:, :, 5, 5] *= 100
    x[:, :, 8:] = 0
    kernel = shop.kernel(SQUARE, schedule)
    for inputs in ([x * scale, w], [x, w * scale], [x * scale, w / scale]):
        assert_keeps_the_rule(SQUARE, kernel, inputs)


@WINOGRAD
@pytest.mark.parametrize("window", ["R=3,S=3,pad=1", "R=5,S=3,pad=1,stride=2"])
def test_ordinary_data_stays_on_winograds_path(shop, window, schedule):
    plain = watch(shop, spec := f"conv2d:N=1,C=40,H=15,W=21,K=20,{window}", schedule)
    x, w = random_inputs(spec)
    unread = w * (np.arange(40) % 4 > 0)[:, None, None]
    for inputs in ([x, w], [x.clip(0), w], [x * 0, w], [x, unread]):
        assert not plain(*inputs).any()
    for inputs in ([abs(x), abs(w)], [x.clip(0.5) - 0.5, unread]):
        assert plain(*inputs).mean() < 0.1  # windows at the edge have few values
    x[0, :, 6, 6] = 1e6
    assert 0 < plain(x, w).mean() < (0.5 if "stride" in window else 0.1)


def test_one_weight_near_zero_does_not_turn_a_filter_of_one_channel_away(shop):
    spec, random = "conv2d:N=1,C=1,H=40,W=60,K=32,R=5,S=20,stride=2", np.random.default_rng(0)
    x, w = (np.float32(random.normal(size=a.shape)) for a in random_inputs(spec))
    w[:, 0, 2, 7] = 0
    assert watch(shop, spec, "winograd:m=5,n=1")(x, w).mean() < 0.01


@pytest.mark.parametrize("channels", [1, 2, 24])
@pytest.mark.parametrize(("taps", "patch"), [(3, "m=4"), (3, "m=3,n=5"), (5, "m=5,n=1")])
def test_windows_that_meet_only_a_pattern_of_weak_weights(shop, taps, patch, channels):
    spec = f"conv2d:N=8,C={channels},H=18,W=18,K=8,R={taps},S={taps}"
    kernel, random = shop.kernel(spec, f"winograd:{patch}"), np.random.default_rng(0)
    down, across = np.mgrid[:18, :18]
    for turn in range(120):
        (x, w), period = random_inputs(spec, turn), random.choice([2, 3, taps])
        lattice = random.choice([across, down + across, down % period | across % period]) % period
        # Those channels have data only where some windows meet those filters' weak weights.
        used, filters = random.integers(1, channels + 1), random.choice([4, 8])
        weakness = 2 ** -random.uniform(3, 9)
        w[:filters, :used] *= np.where(lattice[:taps, :taps], 1, weakness)
        x[:, used:] = 0
        x *= (lattice == 0) * np.where(random.random((8, 1, 18, 18)) < 0.06, 2 ** (turn % 6), 1)
        assert_keeps_the_rule(spec, kernel, [x, w])


def test_a_row_of_outliers_stays_in_its_row(shop):
    spec, random = "matmul:M=1024,N=1024,K=1024", np.random.default_rng(0)
    a, b = random.random((2, 1024, 1024), np.float32)
    a[0] *= 1e6
    assert_keeps_the_rule(spec, shop.kernel(spec), [a, b])
    with pytest.raises(rlens_tvm.InputError, match="strassen"):
        rlens_tvm.autotune(spec, schedule="strassen", out=shop.folder)


@pytest.mark.parametrize(
    "spec",
    [
        "matmul:M=1,N=1,K=4000003",
        "matmul:M=2,N=5,K=1000003",
        "softmax:M=1,N=4000003",
        "softmax:M=1,N=4000003,backward=1",
    ],
)
def test_a_long_sum_of_like_terms_does_not_drift(shop, spec):
    inputs = [np.full_like(x, 0.7) for x in random_inputs(spec)]
    inputs[0].flat[0] = 1
    assert_keeps_the_rule(spec, shop.kernel(spec), inputs)


@pytest.mark.parametrize(
    ("spec", "schedule"),
    [
        ("matmul:M=64,N=16,K=4096,const=1", None),
        ("conv2d:N=64,C=1024,H=3,W=3,K=16,R=3,S=3,layout=nhwc", "direct"),
        ("conv2d:N=64,C=4500,H=3,W=3,K=16,R=2,S=3,pad=1", "direct:skip=1,unroll=3"),
        ("conv2d:N=64,C=1024,H=3,W=3,K=16,R=3,S=3", "winograd"),
    ],
)
def test_no_tile_keeps_one_chain_of_like_terms_for_too_long(shop, spec, schedule):
    (x, w), random = random_inputs(spec), np.random.default_rng(0)
    x.T[:] = random.uniform(0.5, 1, 64)
    (w if w.ndim == 2 else w.T)[:] = random.uniform(0.5, 1, 16)
    assert_keeps_the_rule(spec, shop.kernel(spec, schedule), [x, w])
    for template in catalog.templates(parse_workload(spec), shop.target, 1):
        assert getattr(template, "kc", 0) <= 2048


@settings(max_examples=40)
@given(matmuls() | convs("any") | softmaxes() | attentions(), st.sampled_from(list(Stress)[1:]))
def test_the_judge_agrees_with_torch_under_stress(spec, stress):
    workload = parse_workload(spec)
    expected, whole = (
        expect(workload, 5, stress),
        torch_answer(spec, make_inputs(workload, 5, stress)),
    )
    np.testing.assert_allclose(expected.values, whole.ravel()[expected.positions], 1e-7, 1e-12)


def without_its_guard(lowered):
    return replace(lowered, ir=re.sub(r"(?m)^ .*call .*@plain_patch.*\n", "", lowered.ir))


def test_the_tuners_check_finds_a_winograd_with_no_guard(shop):
    lowered, harness = shop.lower(SQUARE, "winograd"), shop.harness(SQUARE)
    good, bad = (shop.builder.emit(each).binary for each in (lowered, without_its_guard(lowered)))
    failed = set()
    for stress in Stress:
        expected = expect(parse_workload(SQUARE), 0, stress)
        assert isinstance(harness.check(good, expected, 1 if stress else lowered.slack), str)
        failed |= (
            {stress}
            if not isinstance(harness.check(bad, expected, 1 if stress else 6), str)
            else set()
        )
    assert failed >= {Stress.OUTLIERS, Stress.NANS}
    assert Stress.NONE not in failed


def test_tune_writes_no_kernel_that_breaks_the_rule(tmp_path, monkeypatch):
    real = Builder.lower
    monkeypatch.setattr(Builder, "lower", lambda *given: without_its_guard(real(*given)))
    result = rlens_tvm.autotune(SQUARE, schedule="winograd", trials=1, out=tmp_path, quiet=True)
    assert (result.status, result.artifact) == ("failed", None)
    assert "wrong with outliers" in result.error
