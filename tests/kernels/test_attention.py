"""Attention on extreme inputs. test_kernels.py draws its shapes and schedules."""

import numpy as np
import pytest
import torch
from accuracy import random_inputs, torch_answer, torch_attention

from rlens_tvm import InputError
from rlens_tvm.ops.operators import parse_workload

SCHEDULES = pytest.mark.parametrize("schedule", ["flash:kc=12", "decode:kc=16"])
SHAPE = "attention:B=2,H=2,G=1,T=19,S=45,D=16"


@SCHEDULES
@pytest.mark.parametrize("hidden", [np.finfo(np.float32).min, -np.inf, -1e4])
def test_masked_rows_and_blocks_give_torchs_result(shop, schedule, hidden):
    spec = f"{SHAPE},mask=1"
    inputs = random_inputs(spec)
    mask = inputs[3]
    mask[0, 0, 3] = mask[1, 0, :, :30] = mask[0, 0, 5, 10:] = hidden
    wanted = torch_attention(parse_workload(spec), *map(torch.from_numpy, inputs))
    for target in shop.runnable:
        got = shop.kernel(spec, schedule, target)(*inputs)
        # Added to -1e4, a score keeps three decimals.
        np.testing.assert_allclose(got, wanted, atol=1e-3 if hidden == -1e4 else 1e-6)


@SCHEDULES
@pytest.mark.parametrize("keys", ["", ",mask=1", ",causal=1"])
def test_scores_of_ten_thousand(shop, schedule, keys):
    q, k, *rest = random_inputs(spec := SHAPE + keys)
    q[..., 0], k[..., 0] = 200 * np.sign(q[..., 0]), 200 * np.sign(k[..., 0])
    k[:, :, :20, 0] = -200  # the first blocks are far below a later one, or far above
    for target in shop.runnable:
        got = shop.kernel(spec, schedule, target)(q, k, *rest)
        np.testing.assert_allclose(got, torch_answer(spec, [q, k, *rest]), atol=2e-3)


@SCHEDULES
def test_a_nan_spoils_the_queries_that_see_it_and_no_others(shop, schedule):
    q, k, v = random_inputs(spec := f"{SHAPE},causal=1")
    q[0, 1, 2, 0] = k[1, 0, 40, 0] = np.nan
    wanted = np.zeros(q.shape, bool)
    wanted[0, 1, 2] = wanted[1, :, 14:] = True
    np.testing.assert_array_equal(np.isnan(shop.kernel(spec, schedule)(q, k, v)), wanted)


@SCHEDULES
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_does_not_reach_the_queries_before_it(shop, schedule, bad):
    q, k, v = random_inputs(spec := f"{SHAPE},causal=1")
    wanted = torch_answer(spec, [q, k, v])
    v[1, 0, 40, 3], wanted[1, :, 14:, 3] = bad, bad
    np.testing.assert_allclose(shop.kernel(spec, schedule)(q, k, v), wanted, atol=1e-6)


@SCHEDULES
def test_early_keys_do_not_drift_over_many_blocks(shop, schedule):
    q, k, v = random_inputs(spec := "attention:B=1,H=1,T=1,S=200000,D=1")
    q[:], v[:], v[:, :, :100000] = 0, 0, 1
    assert shop.kernel(spec, schedule)(q, k, v) == pytest.approx(0.5, rel=1e-6)


@pytest.mark.parametrize(
    ("keys", "complaint"), [("G=5,D=8", "does not divide"), ("D=1025", "1024")]
)
def test_impossible_heads_are_refused(keys, complaint):
    with pytest.raises(InputError, match=complaint):
        parse_workload(f"attention:B=1,H=12,T=4,{keys}")
