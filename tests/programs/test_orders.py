"""Instruction order as an action. test_random_hints.py checks that no order changes a result."""

import numpy as np
import pytest
from support import corpus

from rlens_tvm.config.entries import Entry
from rlens_tvm.ir.decisions import Advice, Hints
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.policy.actions import ORDERS
from rlens_tvm.policy.orders import OrderSearch, waste
from rlens_tvm.support.errors import WorkerError

SPEC = "matmul:M=20,N=32,K=96,const=1"


def ordered(shop, lowered, **switches):
    given = tuple((name.replace("_", "-"), value) for name, value in switches.items())
    return shop.builder.emit(lowered, Hints.of(Advice(lowered.hot_function, given)), verify=True)


def test_our_orders_fit_a_loop_that_llvms_scheduler_makes_spill(shop):
    lowered = shop.lower("matmul:M=20,N=64,K=96", "paired_gemm:mr=4,nv=4", shop.cpu("znver5"))
    stock = shop.builder.emit(lowered).registers.hot_spills
    for order in ORDERS[1:]:
        assert ordered(shop, lowered, misched=order).registers.hot_spills == 0 < stock


@pytest.mark.parametrize("isa", ["avx2", "neon"])
def test_each_seed_gives_other_code_of_the_same_instructions_in_c_too(shop, isa):
    entry = next(entry for entry in corpus("train") if entry.family == "sgemm")
    for lowered in (
        shop.lower(SPEC, "gemm:mr=4,nv=2,unroll=2", shop.isa(isa)),
        shop.subject(entry, shop.isa(isa)).stock.lowered,
    ):
        seeds = "1", "2", "2,3", "2,3"
        built = [ordered(shop, lowered, misched="tight-order", order_moves=n) for n in seeds]
        assert len({each.code for each in built}) == 3
        assert len({each.hot.hot_loop.branches for each in built}) == 1


@pytest.mark.parametrize(
    ("switches", "complaint"),
    [
        ({"order_moves": "1"}, "needs misched"),
        ({"misched": "source-order", "order_moves": "1,x"}, "does not take"),
        ({"misched": "source-order", "order_moves": ",".join("1" * 101)}, "does not take"),
    ],
)
def test_moves_that_cannot_be_honoured_are_refused(shop, switches, complaint):
    with pytest.raises(WorkerError, match=complaint):
        ordered(shop, shop.lower(SPEC, "gemm"), **switches)


def test_the_search_climbs_where_each_move_gains_and_adds_no_waste(shop):
    kernel = shop.subject(Entry(parse_workload(SPEC), "gemm:mr=4,nv=2"), shop.isa("avx2"))
    search = OrderSearch(Advice(kernel.function), kernel.look, np.random.default_rng(0))

    def moves(advice):
        return dict(advice.switches)["order-moves"].count(",") + 1

    for _ in range(16):
        search.reward(advice := search.draw(), 0.01 * moves(advice))
    assert moves(search.leaders[0]) >= 4
    assert waste(kernel.look(search.leaders[0])) == 0
