"""A kernel that is built from kept functions is the one that would be built afresh."""

import ctypes
import random
import re
from contextlib import closing
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import FAMILY_CASES
from support import assert_right_and_in_bounds, spilling_tile

from rlens_tvm.backends import catalog
from rlens_tvm.backends.builder import Builder
from rlens_tvm.backends.function_cache import FunctionCache
from rlens_tvm.backends.linker import link
from rlens_tvm.ir.decisions import Advice, Hints
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.support.errors import WorkerError

SPECS = [
    "matmul:M=50,N=70,K=200",
    "conv2d:N=1,C=16,H=14,W=14,K=24,R=3,S=3,pad=1,const=1",
    "attention:B=1,H=2,T=40,S=40,D=16,causal=1",
]


def in_order(lowered):
    return Hints.of(Advice(lowered.hot_function, (("enable-misched", "false"),)))


def test_what_was_built_before_changes_no_kernel(shop):
    cases = [
        (template.workload, target, template.schedule)
        for spec in SPECS
        for target in (shop.isa("avx2"), shop.isa("neon"))
        for template in random.Random(0).sample(
            catalog.templates(parse_workload(spec), target, 1), 3
        )
    ]

    def build(builder, case):
        lowered = builder.lower(*case)
        builds = [builder.emit(lowered, own, apart=True) for own in (in_order(lowered), Hints())]
        return lowered.ir, [built.pieces for built in builds]

    with closing(Builder()) as other:
        backwards = [build(other, case) for case in reversed(cases)]
    assert [build(shop.builder, case) for case in cases] == backwards[::-1]


@settings(max_examples=20)
@given(case=st.one_of(*FAMILY_CASES.values()), threads=st.integers(1, 3))
def test_functions_apart_are_right_and_have_the_code_of_the_whole(shop, case, threads):
    lowered = shop.lower(*case)
    apart, whole = (
        shop.builder.emit(lowered, in_order(lowered), apart=own) for own in (True, False)
    )
    assert apart.functions == whole.functions
    assert_right_and_in_bounds(shop, case[0], apart, threads)


def test_hints_compile_only_their_function_again(shop):
    lowered, llc = shop.lower(*spilling_tile(shop.target)), shop.builder.llc
    hints = Hints.of(Advice(lowered.hot_function, (("next-use-spills", "tight"),)))
    cache, hot = FunctionCache(llc), lowered.hot_function
    with mock.patch.object(llc, "emit_each", wraps=llc.emit_each) as emit_each:
        stock, hinted = (cache.emit(lowered, own, hot)[0] for own in (Hints(), hints))
    assert [len(call.args[0]) for call in emit_each.call_args_list] == [len(stock), 1]
    assert sum(a != b for a, b in zip(stock, hinted, strict=True)) == 1


def test_hints_for_a_function_that_the_kernel_lacks_are_refused(shop):
    hints = Hints.of(Advice("absent", (("enable-misched", "false"),)))
    with pytest.raises(WorkerError, match="absent"):
        shop.builder.emit(shop.lower(SPECS[0]), hints, apart=True)


def test_kernels_with_like_functions_link_together_and_show_only_their_entries(shop, tmp_path):
    specs = [f"matmul:M=8,N={n},K=32" for n in (64, 128)]
    both = [shop.builder.emit(shop.lower(spec, "gemm:mr=4,nv=2"), apart=True) for spec in specs]
    (tile,) = {built.lowered.hot_function for built in both}
    (path := tmp_path / "both.so").write_bytes(link([built.code for built in both]))
    library = ctypes.CDLL(str(path))
    for built in both:
        assert hasattr(library, run := built.lowered.layout.run)
        assert (own := re.sub("run$", tile, run)).encode() in built.code
        assert not hasattr(library, own)
