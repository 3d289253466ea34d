"""LLVM takes a switch in silence even where nothing reads it, so each must show an effect."""

from functools import cache

from support import corpus

from rlens_tvm.ir.decisions import Advice, Hints
from rlens_tvm.policy.actions import SWITCHES


def test_each_of_the_policys_switches_changes_some_code(shop):
    kernel_of = cache(lambda entry: shop.subject(entry, shop.cpu("znver3")))
    entries = corpus("train")[::-1]  # the C functions first, which have more to act on

    def changes(switch, kernel):
        hinted = kernel.build(Hints.of(Advice(kernel.function, (tuple(switch.split("=")),))))
        return hinted.code != kernel.stock.code

    idle = [
        switch
        for switch in (switch for choices in SWITCHES for switch in choices[1:])
        if not any(changes(switch, kernel_of(entry)) for entry in entries)
    ]
    assert not idle
