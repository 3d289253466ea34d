"""No hint can make code wrong. LLVM's verifiers and stock's own output are the judges."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import corpus

from rlens_tvm.backends.built import Built
from rlens_tvm.ir.decisions import Advice, Hints, RangeHint
from rlens_tvm.policy import actions
from rlens_tvm.search.runner import Candidate

FAMILIES = ["tile", "sgemm", "springs", "chacha", "bignum", "stencil"]


@pytest.fixture(scope="module")
def subjects(shop):
    @cache
    def subject(family, isa):
        target = shop.target if isa == "here" else shop.isa(isa)
        if family == "tile":
            return shop.tile(target)
        return shop.subject(next(e for e in corpus("train") if e.family == family), target)

    return subject


@pytest.mark.long
@pytest.mark.parametrize("isa", ["here", "avx512", "neon"])
@settings(max_examples=30)
@given(family=st.sampled_from(FAMILIES), random=st.randoms(use_true_random=True))
def test_random_hints_pass_the_verifier_and_keep_results(shop, subjects, isa, family, random):
    subject = subjects(family, isa)
    legal = actions.legal_for_switches(subject.stock.hot)
    switches = actions.to_switches([random.randrange(n) for n in legal])
    if dict(switches).get("misched") in actions.ORDERS:
        switches += (("order-moves", ",".join(map(str, random.sample(range(999), 9)))),)
    question = subject.look(Advice(subject.function, switches))
    share = random.uniform(0.05, 1)
    ranges = tuple(
        RangeHint(
            live.id,
            random.choice([1e-6, 0.1, 1.0, 30.0, 1e6]),
            random.randint(-127, 127),
            random.choice(["", random.choice(question.registers[live.register_class])]),
            random.choice([None, None, 0, 2, 32]),
        )
        for live in question.ranges
        if random.random() < share
    )
    hints = Hints.of(Advice(subject.function, switches, ranges))
    verified = shop.builder.emit(subject.stock.lowered, hints, apart=True, verify=True)
    assert verified.pieces == subject.build(hints).pieces
    if isa == "here":
        assert isinstance(subject.runner.checked(Candidate(subject.schedule, hints)), Built)
