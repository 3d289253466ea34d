"""One budget for a suite, and kernels that are built with no device."""

import re
import shutil

import numpy as np
import pytest
from support import ROOT

import rlens_tvm
from rlens_tvm.config.suites import read_entries
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.search import budgets, tuner
from rlens_tvm.views import cells

SMALL, LARGE = "softmax:M=4,N=16", "matmul:M=48,N=64,K=64"


def test_a_repeated_line_is_a_weight_however_it_is_typed(tmp_path):
    text = f"{LARGE}\r\n{SMALL}\r\n\r\n MATMUL: 48x64x64 # again\r\n"
    (path := tmp_path / "suite.txt").write_bytes(text.encode())
    rows = [(str(entry.workload), entry.repeats) for entry in read_entries([path])]
    assert rows == [(LARGE, 2), (SMALL, 1)]


def test_a_total_is_kept_to_though_every_row_overruns(shop, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(budgets.time, "monotonic", lambda: now[0])
    rows = [(parse_workload(spec), n) for spec, n in [(LARGE, 1), (SMALL, 1), (LARGE, 5)] * 8]
    total, shares = budgets.Total(120, rows, shop.target, 1), []
    for _ in rows:
        shares.append(total.next_share())
        now[0] += shares[-1] + 1.5
    assert now[0] == pytest.approx(120, abs=1)
    assert sum(shares[2::3]) > sum(shares[::3]) > sum(shares[1::3])


def test_a_row_that_runs_out_of_schedules_makes_no_other_late(shop, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(budgets.time, "monotonic", lambda: now[0])
    total = budgets.Total(120, [(parse_workload(LARGE), 1)] * 3, shop.target, 1)
    for part in (0.1, 1, 1):
        now[0] += part * total.next_share()
    assert now[0] == pytest.approx(120, abs=1)


def test_a_finished_suite_needs_no_farm_until_an_artifact_is_gone(tmp_path, monkeypatch):
    given = {"total": 3, "out": tmp_path, "policy": "stock", "quiet": True}
    first = rlens_tvm.autotune([LARGE, SMALL, LARGE], **given)
    assert [(own.repeats, own.measured) for own in first] == [(2, True), (1, True)]
    assert cells.names(first) == ["1  matmul:M=48, N=64, K=64 ×2", "2  softmax:M=4, N=16"]
    after = cells.time(2 * first[0].seconds + first[1].seconds)
    assert re.fullmatch(rf"total: .* untuned, {after} now, \d\.\d\d×", *cells.totals(first))

    monkeypatch.setattr(tuner, "open_farm", lambda _: 1 / 0)
    again = rlens_tvm.autotune([LARGE, SMALL, LARGE], **given)
    assert [own.to_json() for own in again] == [own.to_json() for own in first]
    for changed in ({"total": 4}, {"threads": 2}):
        with pytest.raises(ZeroDivisionError):
            rlens_tvm.autotune([LARGE, SMALL, LARGE], **given | changed)
    shutil.rmtree(first[1].artifact)
    with pytest.raises(ZeroDivisionError):
        rlens_tvm.autotune([LARGE, SMALL, LARGE], **given)


def test_every_kind_of_kernel_builds_with_no_device(tmp_path, monkeypatch):
    monkeypatch.setattr(tuner, "open_farm", lambda _: 1 / 0)
    given = {"budget": 0, "out": tmp_path}
    a, b = np.random.default_rng(0).normal(size=(2, 64, 64)).astype(np.float32)
    result = rlens_tvm.autotune(LARGE, **given)
    np.testing.assert_allclose(rlens_tvm.load(result.artifact)(a[:48], b), a[:48] @ b, atol=1e-4)
    files = [ROOT / "schedules" / name for name in ("operators/heat.py", "own_matmul.py")]
    others = [
        *rlens_tvm.autotune(
            [*files, ROOT / "schedules/corpus/cases.toml"], **given, target="x86-avx2"
        ),
        rlens_tvm.autotune(LARGE, **given, target="cuda"),
    ]
    assert {(own.status, own.measured, own.trials) for own in others} == {("ok", False, 0)}
    assert len({own.artifact for own in others}) == len(others)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"budget": 0, "tracker": "127.0.0.1:1", "key": "k"}, "takes no --tracker"),
        ({"budget": 0, "policy": "random"}, "learned, stock or a file"),
        ({"budget": 5, "total": 9}, "not both"),
        ({"target": "raspberry-pi-5"}, "--budget 0 builds for it with no device"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, given, cause):
    with pytest.raises(rlens_tvm.InputError, match=cause):
        rlens_tvm.autotune(LARGE, out=tmp_path, **given)


def test_a_budget_goes_where_the_time_is(shop):
    small, large = (parse_workload(f"matmul:M={m},N=256,K=256") for m in (64, 512))
    light, heavy, repeated = budgets.share(
        100, [(small, 1), (large, 1), (small, 20)], shop.target, 1
    )
    assert 4 <= light < heavy / 3 < repeated / 6
    assert light + heavy + repeated == pytest.approx(100)
    assert budgets.share(5, [(small, 1), (large, 1)], shop.target, 1) == [0, 5]
