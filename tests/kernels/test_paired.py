"""The paired inner loop. AVX-512's form also runs on a CPU that lacks it, in narrower vectors."""

import re

import numpy as np
import pytest
from accuracy import assert_keeps_the_rule, plant, random_inputs
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import FLOATS, convs, matmuls, scheduled
from support import assert_right_and_in_bounds

from rlens_tvm.backends import catalog
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.search.ranking import Ranking
from rlens_tvm.support.errors import WorkerError

TILES = {"znver3": "paired_gemm:mr=5,nv=2", "znver5": "paired_gemm:mr=8,nv=2"}
pytestmark = pytest.mark.parametrize("cpu", TILES)


def build(shop, cpu, spec, schedule=None, edit=str):
    return shop.build_like(cpu, spec, schedule or f"{TILES[cpu]},kc=384", edit)


def without_plain_tiles(ir):
    return re.sub(r"(?m)^ .*call .*@tile_\w+_plain.*\n", "", ir)


def share_paired(kernel, spec, a, b):
    """`kernel` has no plain tiles, so it leaves their outputs as they were."""
    out = np.full(parse_workload(spec).tensors[-1].shape, 12345, np.float32)
    return (kernel(a, b, out=out) != 12345).mean()


@settings(max_examples=10)
@given(data=st.data(), threads=st.integers(1, 3), seed=st.integers(0, 999))
def test_any_schedule_computes_any_product_and_keeps_the_rule(shop, cpu, data, threads, seed):
    types = FLOATS if cpu == "znver3" or shop.target.isa == "avx512" else FLOATS[:1]
    cases = scheduled(matmuls(types) | convs("pointwise", types), "paired_gemm")
    spec, schedule = data.draw(cases)
    spec = spec if types == FLOATS else re.sub(r",out=\w+", ",out=float32", spec)
    random = np.random.default_rng(seed)
    assert_right_and_in_bounds(shop, spec, built := build(shop, cpu, spec, schedule), threads)
    for kind in (1e3, 6e4, np.nan, np.inf, -np.inf, "zeros", "scales") * 2:
        inputs = random_inputs(spec, random.integers(999))
        wide = (x := inputs[random.integers(2)]).astype(np.float64)
        plant(kind, wide, random)
        x[:] = wide
        assert_keeps_the_rule(spec, shop.load(spec, built), inputs)


SQUARE = "matmul:M=96,N=96,K=96"


def test_identities_triangles_and_one_hot_rows_come_out_as_a_plain_sum_gives_them(shop, cpu):
    kernel, (a, b) = shop.load(SQUARE, build(shop, cpu, SQUARE)), random_inputs(SQUARE)
    eye, b = (
        np.eye(96, dtype=np.float32),
        b * np.float32(10) ** np.arange(-24, 24, 0.5, "f4")[:, None],
    )
    np.testing.assert_array_equal(kernel(eye, b), b)
    np.testing.assert_array_equal(kernel(b, eye), b)
    assert not np.tril(kernel(np.triu(a), np.triu(a)), -1).any()
    a[7], a[8] = eye[3], 0
    for inputs in ([a, a], [np.triu(a), a], [a, np.tril(a)], [a, np.triu(b)]):
        assert_keeps_the_rule(SQUARE, kernel, inputs)
    assert not np.signbit(kernel(a, a)[8]).any()


def test_rows_and_columns_near_the_ends_of_float32(shop, cpu):
    kernel, (a, b) = shop.load(SQUARE, build(shop, cpu, SQUARE)), random_inputs(SQUARE)
    for left in (1e-38, 1e-22, 2e-12, 1, 1e7, 1e19, 1e36):
        for right in (1e-38, 1e-22, 2e-12, 1, 1e7, 1e19, 1e36):
            if left * right < 1e37:
                assert_keeps_the_rule(SQUARE, kernel, [a * left, b * right])


def test_ordinary_data_is_paired_and_one_bad_value_costs_its_own_tiles(shop, cpu):
    kernel = shop.load(SQUARE, build(shop, cpu, SQUARE, edit=without_plain_tiles))
    (a, b), units = random_inputs(SQUARE), np.float32(10) ** np.arange(-6, 6, 0.125, "f4")
    for inputs in ([a, b], [a.clip(0), b], [a + 100, b + 100], [a * units[:, None], b * units]):
        assert share_paired(kernel, SQUARE, *inputs) == 1
    assert share_paired(kernel, SQUARE, a * units, b / units[:, None]) == 0
    a[0, 0] = np.nan
    assert 0.9 < share_paired(kernel, SQUARE, a, b) < 1


@pytest.mark.parametrize("spoilt", [np.nan, np.eye(96)[0]], ids=["nan", "one-hot"])
def test_any_bad_column_sends_its_whole_panel_the_plain_way(shop, cpu, spoilt):
    kernel = shop.load(SQUARE, build(shop, cpu, SQUARE, edit=without_plain_tiles))
    a, b = random_inputs(SQUARE)
    for column in range(96):
        (own := b.copy())[:, column] = spoilt
        out = kernel(a, own, out=np.full((96, 96), 12345, np.float32))
        assert (out[:, column] == 12345).all()
        assert (out != 12345).mean() > 0.4


@pytest.mark.parametrize("terms", [5, 384])
def test_the_margin_holds_as_features_move_apart(shop, cpu, terms):
    """Large data meets small weights, so the rule allows least. Some signs undo the flipping."""
    spec, random = f"matmul:M=40,N=32,K={terms}", np.random.default_rng(0)
    kernel, step = shop.load(spec, build(shop, cpu, spec)), np.arange(terms)
    flips = np.where(step % 6 == 3, -1, 1)
    for turn, factor in enumerate(np.geomspace(1, 1000, 400)):
        a, b = random_inputs(spec, turn)
        if turn % 4 == 1:
            a, b = abs(a) * flips, abs(b) * flips[:, None]
        elif turn % 4 == 2:  # every rounding leans the same way
            a, b = a[:, :1] * flips, b[:1] * flips[:, None]
        large = [step % 3 < 2, step < terms // 20 + 2, random.random(terms) < 0.02][turn % 3]
        units = np.where(large, factor, 1)
        assert_keeps_the_rule(spec, kernel, [np.float32(a * units), np.float32(b / units[:, None])])


def test_a_sum_of_100000_terms_with_a_large_mean(shop, cpu):
    spec = "matmul:M=9,N=17,K=100000"
    kernel, (a, b) = shop.load(spec, build(shop, cpu, spec)), random_inputs(spec)
    for inputs in ([a, b], [a + 100, b + 100], [a * 0 + 0.7, b * 0 + 0.7]):
        assert_keeps_the_rule(spec, kernel, inputs)


def test_memory_is_the_packed_weights_and_cache_sized_scratch(shop, cpu):
    layout = shop.lower("matmul:M=4000,N=4096,K=4096,const=1", target=shop.cpu(cpu)).layout
    assert layout.packed_bytes < 1.03 * 4 * 4096**2
    assert layout.scratch_bytes < 3 << 20


def test_the_default_is_paired_only_where_the_core_adds_apart(shop, cpu):
    large, skinny = (parse_workload(f"matmul:M={m},N=768,K=768,const=1") for m in (128, 4))

    def default(workload, name, **settings):
        return Ranking(catalog.templates(workload, shop.cpu(name), 1, **settings), 1, 0).default

    assert default(large, cpu).family == "paired_gemm"
    plain = [default(skinny, cpu), default(large, cpu, winograd=False)]
    plain += [default(large, name) for name in ("skylake-avx512", "x86-64-v3")]
    assert {schedule.family for schedule in plain} == {"gemm"}
    with pytest.raises(WorkerError, match="needs AVX2"):
        shop.lower(str(large), TILES[cpu], shop.isa("neon"))


def test_the_best_tiles_have_no_spill_and_no_copy(shop, cpu):
    tiles = {"znver3": [(5, 2), (3, 3), (2, 5)], "znver5": [(10, 2), (8, 2), (6, 3)]}[cpu]
    for (mr, nv), unroll in [*((tile, 1) for tile in tiles), (tiles[0], 2)]:
        schedule = f"paired_gemm:mr={mr},nv={nv},kc=192,unroll={unroll}"
        for spec in ("matmul:M=120,N=960,K=700", "matmul:M=120,N=960,K=128,const=1,bias=1"):
            registers = shop.build(spec, schedule, shop.cpu(cpu)).registers
            assert (registers.hot_spills, registers.hot_copies) == (0, 0)
