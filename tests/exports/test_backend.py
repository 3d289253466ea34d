"""The torch.compile back end. Right is always what eager torch gives."""

import copy

import pytest
import torch
from differential import Comparison, aliasing, assert_same_values, leeway
from models import Lambda, loaded, small_cnn
from support import stored
from torch import nn
from torch.nn import functional as f
from torch.testing import assert_close

from rlens_tvm.config.options import Options
from rlens_tvm.models.codegen.loaded import LoadedModel
from rlens_tvm.models.compiler import read_model
from rlens_tvm.support.errors import InputError

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture
def runs(monkeypatch, tmp_path):
    """The libraries of ours that have run, in order."""
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()
    seen, call = [], LoadedModel.__call__
    monkeypatch.setattr(
        LoadedModel, "__call__", lambda *given: seen.append(given[0]) or call(*given)
    )
    return seen


@pytest.fixture
def m():
    with torch.no_grad():
        yield nn.Sequential(nn.Linear(16, 32), nn.ReLU()).eval()


def compiled(model, **options):
    return torch.compile(model, backend="rlens_tvm", **options)


@torch.no_grad()
@pytest.mark.parametrize("freeze", [False, True])
def test_compile_runs_a_whole_model_and_follows_its_weights(runs, freeze):
    model, x = small_cnn(), torch.randn(2, 3, 24, 24)
    fast = compiled(model, options={"freeze": freeze})
    for _ in range(2):
        assert_close(fast(x), model(x), **CLOSE)
    assert runs == [runs[0]] * 2
    for _ in range(2):
        model[0][1].running_mean.mul_(3)
        assert_close(fast(x), model(x), **CLOSE)
    assert len(set(runs)) == 1 + freeze


def test_weights_that_change_unseen_are_followed(runs, m):
    model, x = nn.Sequential(m, nn.BatchNorm1d(32)).eval(), torch.randn(4, 16)
    fast, optimiser = compiled(model), torch.optim.AdamW(m.parameters(), 0.5, fused=True)
    for weight in m.parameters():
        weight.grad = torch.ones_like(weight)
    for change in (int, lambda: m[0].weight.data.mul_(2), optimiser.step, lambda: model.train()(x)):
        change()
        assert_close(model.eval()(x), fast(x), **CLOSE)
    assert runs == [runs[0]] * 4


def test_frozen_weights_are_built_in_for_each_module(runs, m):
    other, x = nn.Sequential(nn.Linear(16, 32), nn.ReLU()).eval(), torch.randn(4, 16)
    apply = compiled(lambda module, x: module(x), options={"freeze": True})
    answers = m(x), other(x)
    for _ in range(2):
        assert_close((apply(m, x), apply(other, x)), answers)
        m[0].weight.data.zero_()


def test_views_stay_views(runs, m):
    def across_a_break(a):
        y = m(a)
        v = y[:, :4]
        torch._dynamo.graph_break()
        v.add_(1)
        return y, v.T, a[1:, ::2]

    a = torch.randn(4, 16)
    got, want = compiled(across_a_break)(a), across_a_break(a)
    assert_close(got, want)
    assert aliasing([a, *got]) == aliasing([a, *want]) != {}
    assert len(runs) == 1


def test_an_idle_dropout_gives_its_very_input(shop, runs, m):
    def change_after(x):
        y = m(x)
        f.dropout(y, training=False).add_(1)
        return y

    x = torch.randn(4, 16)
    assert_close(compiled(change_after)(x), change_after(x))
    assert_close(
        loaded(shop, read_model(Lambda(lambda m, x: change_after(x), m), Options(), [x]))([x]),
        [change_after(x)],
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_change_through_an_expanded_view(runs, m, mode):
    def clear(m, x):
        y = m(x)
        y.expand(3, 4, 32)[1:].fill_(2)
        return y + m(x).expand(2, 4, 32)

    with mode():
        assert_close(compiled(clear)(m, x := torch.randn(4, 16)), clear(m, x))
        assert_close(compiled(lambda x: m(x).expand(2, 4, 32) + 1)(x), m(x).expand(2, 4, 32) + 1)
    assert len(runs) == 1
    with pytest.raises(InputError, match="expanded or unfolded tensor in place"):
        read_model(Lambda(clear, m), Options(), [x.clone()])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("unfold", [torch.Tensor.unfold, torch.ops.aten.unfold.default])
def test_a_change_through_windows_keeps_what_lies_between_them(runs, m, mode, unfold):
    def raise_some(m, x):
        y = m(x)
        unfold(y, 1, 2, 3).add_(1)
        return y

    with mode():
        assert_close(compiled(raise_some)(m, x := torch.randn(4, 16)), raise_some(m, x))
        assert_close(compiled(lambda x: unfold(m(x), 1, 2, 3) + 1)(x), unfold(m(x), 1, 2, 3) + 1)
    assert len(runs) == 1
    with pytest.raises(InputError, match="unfolded tensor in place"):
        read_model(Lambda(raise_some, m), Options(), [x.clone()])


def test_a_change_through_an_expansion_to_the_same_size_replaces_a_nan(m):
    def fill(m, x):
        y = m(x) / 0 * 0
        y.expand_as(y).fill_(1)
        return y

    with torch.no_grad():
        assert_close(compiled(fill)(m, x := torch.randn(4, 16)), torch.ones(4, 32))
    with pytest.raises(InputError, match="expanded or unfolded tensor in place"):
        read_model(Lambda(fill, m), Options(), [x])


def test_a_constant_result_is_new_in_every_call(runs, m):
    fast = compiled(lambda a: (m(a), torch.zeros(4, 32), torch.tensor([1.0, 2.0])))
    for _ in range(2):
        _, zeros, literal = fast(torch.randn(4, 16))
        assert (zeros.sum(), literal.tolist()) == (0, [1, 2])
        zeros += 1
        literal += 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.add(x @ torch.eye(4), x, alpha=3),
        lambda x: f.selu(x @ x),
        lambda x: f.avg_pool2d(x @ x, 2, divisor_override=1),
    ],
)
def test_a_first_call_on_zeros_hides_nothing(runs, function):
    fast = compiled(function)
    for x in (torch.zeros(1, 4, 4), torch.ones(1, 4, 4), torch.randn(1, 4, 4)):
        assert_close(fast(x), function(x))
    assert len(runs) == 3


@pytest.mark.parametrize("order", [(True, False, True), (False, True, False)])
def test_inputs_that_share_memory(runs, m, order):
    def double_and_apply(first, second):
        first.mul_(2)
        return m(second)

    fast = compiled(double_and_apply)
    for shared in order:
        pairs = [
            (x, x[:2] if shared else x[:2].clone()) for x in torch.randn(4, 16).repeat(2, 1, 1)
        ]
        pairs = copy.deepcopy(pairs[:1]) + pairs[1:]
        assert_close(fast(*pairs[0]), double_and_apply(*pairs[1]))
        assert_close(*pairs)


@pytest.mark.parametrize("freeze", [False, True])
def test_a_module_that_adds_to_its_own_buffer_is_compiled_once(runs, m, caplog, freeze):
    model = Lambda(lambda m, x: m(x) + m.calls.add_(1), m)
    m.register_buffer("calls", torch.zeros(()))
    fast, eager, x = (
        compiled(model, options={"freeze": freeze}),
        copy.deepcopy(model),
        torch.ones(4, 16),
    )
    for _ in range(3):
        assert_close(fast(x), eager(x))
    assert (m.calls, runs, "leaving a graph" in caplog.text) == (3, [runs[0]] * 3, False)


@pytest.mark.long
def test_max_autotune_tunes_every_layer(runs, m, tmp_path):
    x = torch.randn(4, 16)
    assert_close(compiled(m, mode="reduce-overhead")(x), m(x))
    assert not list(tmp_path.iterdir())
    torch.compiler.reset()
    assert_close(compiled(m, mode="max-autotune")(x), m(x))
    assert len(stored(tmp_path / "rlens-out/trials.db", table="results")) == 1


@pytest.mark.parametrize(
    ("given", "cause"),
    [({"mode": "fast"}, "no mode 'fast'"), ({"options": {"frozen": 1}}, "no option 'frozen'")],
)
def test_what_is_not_honoured_is_refused(runs, m, given, cause):
    with pytest.raises(Exception, match=cause):
        compiled(m, **given)(torch.ones(4, 16))


@pytest.mark.long
def test_compile_leaves_the_rest_to_torch(runs):
    def forward(embed, first, second, tokens):
        hidden = first(embed(tokens)).transpose(0, 1)
        ordered, places = hidden.sort(-1)
        return second(ordered.cumsum(0) + hidden).softmax(-1), places, hidden > 0

    model = Lambda(forward, nn.Embedding(9, 8), nn.Linear(8, 6), nn.Linear(6, 4)).eval()
    compiled = torch.compile(model, backend="rlens_tvm")
    with torch.inference_mode():
        for rows in (3, 5):
            tokens = torch.randint(9, (rows, 7))
            torch.testing.assert_close(compiled(tokens), model(tokens))
    assert len(runs) == 4
    with pytest.warns(UserWarning, match="inference"):
        assert compiled(tokens.clone())[0].requires_grad


@pytest.mark.long
def test_drawn_programs_agree_with_torch(builder, tmp_path):
    comparison = Comparison(builder, tmp_path)
    for seed in range(6):
        comparison.compare(seed)
    assert comparison.counts["exported"] >= 2
    assert comparison.counts["libraries"] >= 8


@pytest.mark.parametrize(
    ("values", "function", "valid", "faulty"),
    [
        (
            [-8.0, -3.0],
            lambda x: f.gelu(x, approximate="tanh") != 0,
            lambda x: x != 0,
            lambda x: x > -2,
        ),
        (
            [-8.0, -3.0],
            lambda x: 1 / f.gelu(x),
            lambda x: 1 / (x * torch.special.erfc(-x / 2**0.5) / 2),
            lambda x: 1 / f.gelu(x, approximate="tanh"),
        ),
        (
            [88.0, 80.0],
            lambda x: x.exp().sub(x.exp(), alpha=2.5),
            lambda x: x.exp() - 2.5 * x.exp(),
            lambda x: x.exp() * -torch.inf,
        ),
    ],
)
def test_the_comparison_allows_for_rounding_and_no_more(values, function, valid, faulty):
    x = torch.tensor(values)
    want, moved = leeway(Lambda(lambda x, _: [function(x)]), [x, x], False)
    assert_same_values([valid(x), x, x], want, moved)
    with pytest.raises(AssertionError):
        assert_same_values([faulty(x), x, x], want, moved)


@pytest.mark.parametrize(("place", "divisor", "error"), [(4, 2, IndexError), (3, 0, RuntimeError)])
def test_a_failed_run_raises_what_torch_would(runs, m, place, divisor, error):
    def model(x, places, divisors):
        return m(x)[places], places // divisors

    given = torch.randn(4, 16), torch.tensor([0, place]), torch.tensor([1, divisor])
    for run in (model, compiled(model)):
        with pytest.raises(error):
            run(*given)
    assert len(runs) == 1


@torch.no_grad()
def test_a_view_of_a_changed_argument_keeps_its_strides_when_sizes_vary():
    def function(x):
        return x.t().masked_fill_(x.t() > 0, 1).chunk(2)[1]

    torch.compiler.reset()
    fast, x = torch.compile(function, backend="rlens_tvm", dynamic=True), torch.randn(3, 8)
    torch.testing.assert_close(fast(x.clone()), function(x.clone()))
