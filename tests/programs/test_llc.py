import json
import os
import signal
import subprocess
import threading
from contextlib import closing
from functools import partial

import numpy as np
import psutil
import pytest
from accuracy import random_inputs, torch_answer
from support import CPUS, spilling_tile, wait_until

from rlens_tvm.backends.llc import EXECUTABLE, Llc
from rlens_tvm.ir.decisions import Advice, Hints, RangeHint, UnrollHint
from rlens_tvm.support.errors import WorkerError, WorkerTimeout

REVERSED = (("greedy-reverse-local-assignment", "true"),)


def accumulators(built):
    ranges = built.hot.ranges
    return [live.id for live in ranges if live.carried and live.bank == "vector"]


def advised(lowered, switches=(), regalloc=(), unroll=()):
    return Hints.of(Advice(lowered.hot_function, switches, tuple(regalloc), tuple(unroll)))


def sacrifice(built):
    """Hints that make the first few accumulators the cheapest ranges to spill."""
    return advised(built.lowered, (), (RangeHint(n, 0.001, -127) for n in accumulators(built)[:4]))


@pytest.fixture(scope="module")
def tiles(shop):
    targets = {"here": shop.target} | {name: shop.isa(name) for name in CPUS}
    return {
        name: shop.builder.emit(shop.lower(*spilling_tile(target), target), ask=["regalloc"])
        for name, target in targets.items()
    }


@pytest.mark.parametrize("isa", CPUS)
def test_without_hints_the_object_is_stock_llvms(shop, tiles, isa):
    plain = shop.builder.emit(tiles[isa].lowered, advisor=False)
    assert plain.functions == {}
    assert plain.code.startswith(b"\x7fELF")
    assert plain.code == tiles[isa].code


def test_hints_change_the_code_but_not_the_results(shop, tiles):
    spec, stock = spilling_tile(shop.target)[0], tiles["here"]
    hinted = shop.builder.emit(stock.lowered, sacrifice(stock), verify=True)
    assert stock.registers.hot_spills > 0
    assert hinted.code != stock.code
    inputs = random_inputs(spec)
    got = shop.load(spec, hinted)(*inputs)
    assert got.tobytes() == shop.load(spec, stock)(*inputs).tobytes()
    np.testing.assert_allclose(got, torch_answer(spec, inputs), atol=1e-4)


def test_evicting_the_surplus_ends_the_copies(shop, tiles):
    stock = tiles["avx2"]
    hints = advised(stock.lowered, (), (RangeHint(n, evict=1) for n in accumulators(stock)))
    hinted = shop.builder.emit(stock.lowered, hints, verify=True)
    assert hinted.registers.hot_pressure < stock.registers.hot_pressure
    assert hinted.registers.hot_copies < stock.registers.hot_copies
    assert hinted.hot.hot_loop.spills < len(accumulators(stock)) / 2


@pytest.mark.parametrize(("pointer", "in_place"), [("ptr noalias", True), ("ptr", False)])
def test_an_evicted_load_is_repeated_only_if_its_memory_cannot_change(shop, pointer, in_place):
    ir = f"""define void @f({pointer} %from, ptr %to) {{
        %x = load <8 x float>, ptr %from, align 4
        %square = fmul <8 x float> %x, %x
        store <8 x float> %square, ptr %to, align 4
        %next = getelementptr i8, ptr %to, i64 32
        %y = load <8 x float>, ptr %next, align 4
        %sum = fadd <8 x float> %x, %square
        %all = fmul <8 x float> %sum, %y
        store <8 x float> %all, ptr %next, align 4
        ret void }}"""
    emit = partial(shop.builder.llc.emit, ir, shop.isa("avx2"), verify=True)
    in_order = (("enable-misched", "false"),)
    asked = emit(Hints.of(Advice("f", in_order)), ask=["regalloc"]).functions["f"]
    x = next(r for r in asked.ranges if r.loaded and r.hot_uses == 3)
    code = emit(Hints.of(Advice("f", in_order, (RangeHint(x.id, evict=32),)))).functions["f"]
    assert code.code.loads > asked.code.loads
    assert (code.code.spills == 0) == in_place


def test_the_cycle_model_sees_a_chain_through_a_spill_slot(shop, tiles):
    fits = shop.lower("matmul:M=48,N=96,K=64,const=1", "gemm:mr=6,nv=2,unroll=1", shop.isa("avx2"))
    clean, spilling = shop.builder.emit(fits).hot.hot_loop, tiles["avx2"].hot.hot_loop
    assert clean.cycles == pytest.approx(12 / 2, rel=0.3)  # two multiply-adds a cycle
    assert spilling.cycles >= spilling.latency > 2 * clean.latency


@pytest.mark.parametrize("allocator", ["basic", "pbqp"])
def test_llvms_other_allocators_give_the_same_results(shop, tiles, allocator):
    spec, stock = spilling_tile(shop.target)[0], tiles["here"]
    other = shop.builder.emit(stock.lowered, Hints(allocator=allocator))
    assert other.code != stock.code
    outputs = [shop.load(spec, built)(*random_inputs(spec)) for built in (other, stock)]
    assert outputs[0].tobytes() == outputs[1].tobytes()


def test_the_unroller_takes_advice_too(shop):
    spec = "matmul:M=4,N=32,K=61,const=1"
    lowered = shop.lower(spec, "gemm:mr=2,nv=1,unroll=1")
    stock = shop.builder.emit(lowered, ask=["unroll"])
    (loop,) = stock.hot.loops
    unrolled = shop.builder.emit(lowered, advised(lowered, unroll=[UnrollHint(loop["id"], 4)]))
    assert unrolled.hot.hot_loop.vector == 4 * stock.hot.hot_loop.vector
    outputs = [shop.load(spec, built)(*random_inputs(spec)) for built in (unrolled, stock)]
    assert outputs[0].tobytes() == outputs[1].tobytes()


def test_a_dialogue_gives_the_code_of_the_hints_that_it_settles_on(shop, tiles):
    stock, llc, looks = tiles["here"], shop.builder.llc, []
    lowered, (wanted,) = stock.lowered, sacrifice(stock).functions

    def advisor(function, size, look):
        if function != wanted.function:
            return Advice(function)
        impossible = Advice(function, (), (RangeHint(99_999),))
        looks.extend(map(look, [Advice(function, REVERSED), impossible, wanted]))
        return wanted

    emitted, hints = llc.converse(lowered.ir, lowered.target, advisor)
    replayed = shop.builder.emit(lowered, hints)
    assert emitted.code == replayed.code != stock.code
    assert looks[0].ranges
    assert looks[1:] == [None, replayed.hot]


@pytest.mark.parametrize("isa", CPUS)
def test_each_look_shows_the_function_in_question(shop, tiles, isa):
    stock, seen = tiles[isa], {}

    def advisor(function, size, look):
        seen[function] = look(Advice(function)).code
        return Advice(function)

    emitted, _ = shop.builder.llc.converse(stock.lowered.ir, stock.lowered.target, advisor)
    assert len(seen) > 1
    assert seen == {name: report.code for name, report in stock.functions.items()}
    assert emitted.code == stock.code


def test_a_hinted_compile_leaves_no_trace(shop, tiles):
    stock = tiles["here"]
    hinted = shop.builder.emit(stock.lowered, advised(stock.lowered, REVERSED))
    shop.builder.emit(stock.lowered, sacrifice(stock))
    assert hinted.code != stock.code
    assert shop.builder.emit(stock.lowered).code == stock.code


def test_a_preferred_register_is_taken(shop):
    lowered = shop.lower("matmul:M=2,N=8,K=64,const=1", "gemm:mr=2,nv=1", shop.isa("avx2"))
    stock = shop.builder.emit(lowered, ask=["regalloc"], assembly=True)
    hints = advised(lowered, (), [RangeHint(accumulators(stock)[0], prefer="ymm13")])
    assert b"ymm13" not in stock.code
    assert b"ymm13" in shop.builder.emit(lowered, hints, assembly=True, verify=True).code


@pytest.mark.parametrize("isa", CPUS)
def test_reports_match_the_assembly(shop, tiles, isa):
    built = tiles[isa]
    limit, pressure = built.lowered.target.registers, built.hot.pressure["vector"]
    assert pressure.limit == limit
    assert pressure.peak >= pressure.hot_peak >= limit + 3
    assert max(entry.peak for entry in built.hot.class_pressure.values()) > limit
    assert len(accumulators(built)) == limit
    loop = shop.hot_assembly(built.lowered)
    assert built.hot.hot_loop.spills == loop.count("Spill") > 0
    assert built.hot.hot_loop.reloads == loop.count("Reload")


@pytest.mark.parametrize("isa", ["avx512", "avx2"])
def test_vector_spills_are_aligned(shop, tiles, isa):
    spills = [
        line for line in shop.hot_assembly(tiles[isa].lowered).splitlines() if "Spill" in line
    ]
    assert {line.split()[0] for line in spills} == {"vmovaps"}


def test_bad_requests_get_an_error_each_and_the_process_lives_on():
    good = {"protocol": 1, "op": "compile", "triple": "x86_64-linux-gnu", "cpu": "x86-64"}
    good["ir"] = "define i32 @f(i32 %x) { %y = mul i32 %x, %x\n ret i32 %y }"

    def advice(**fields):
        return {"functions": {"f": fields}}

    cases = [
        ({"protocol": 2}, "speaks 1; reinstall"),
        ({"op": "run"}, "unknown op"),
        ({"ir": "define"}, "line 1 of the IR"),
        ({"ir": 'target triple = "aarch64-linux-gnu"'}, "is for aarch64"),
        ({"triple": "riscv64-linux-gnu"}, "no back end"),
        ({"hints": []}, "unknown field hints"),
        ({"ask": ["inliner"]}, "unknown pass inliner"),
        ({"allocator": "fast"}, "unknown allocator"),
        ({"modules": [""]}, "modules cannot go with ir"),
        ({"functions": []}, "expected object"),
        ({"functions": {"g": {}}}, "does not define"),
        (advice(switches={"regalloc": "fast"}), "unknown switch"),
        (advice(switches={"enable-misched": "maybe"}), "does not take the value"),
        (advice(regalloc=[{"live_range": 0, "weight_scale": 1e30}]), "weight_scale must"),
        (advice(regalloc=[{"live_range": 0, "wieght_scale": 2}]), "unknown field wieght_scale"),
        (advice(regalloc=[{"live_range": "one"}]), "expected integer"),
        (advice(regalloc=[{"live_range": 999}]), "no live range 999"),
        (advice(regalloc=[{"live_range": -1}]), "no live range -1"),
        (advice(unroll=[{"loop": 0, "count": 2}]), "no innermost loop 0"),
        ({"op": "read", "ir": "*"}, "base64"),
        ({"ir": "define void @f() { call void @llvm.x86.amx.nothing()\n ret void }"}, "IR"),
        ({"ir": "x" * (64 << 20)}, "limit of 64 MiB"),
    ]
    lines = ["{not json", *(json.dumps(good | change) for change, _ in cases), json.dumps(good)]
    done = subprocess.run(
        [EXECUTABLE], input="\n".join(lines) + "\n", capture_output=True, text=True
    )
    greeting, *errors, last = map(json.loads, done.stdout.splitlines())
    assert greeting["protocol"] == 1
    for reply, cause in zip(errors, ["malformed", *(cause for _, cause in cases)], strict=True):
        assert cause in reply["error"]
    assert "f" in last["functions"]


@pytest.mark.parametrize("answer", ["[", "{}", '{"use": {}, "try": {}}', '{"use": 3}'])
def test_a_bad_answer_ends_only_its_own_dialogue(answer):
    request = {"protocol": 1, "op": "compile", "triple": "x86_64-linux-gnu", "cpu": "x86-64"}
    request |= {"ir": "define void @f() { ret void }", "dialogue": True}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([EXECUTABLE], **pipes) as llc:

        def say(line):
            print(line, file=llc.stdin, flush=True)
            return json.loads(llc.stdout.readline())

        llc.stdout.readline()
        assert say(json.dumps(request))["question"] == "f"
        assert "answer" in say(answer)["error"]
        assert say(json.dumps(request))["question"] == "f"
        assert "f" in say('{"use": {}}')["functions"]


@pytest.mark.parametrize(
    ("fault", "error", "cause"),
    [(signal.SIGSEGV, WorkerError, "crashed"), (signal.SIGSTOP, WorkerTimeout, "no answer in 3 s")],
)
def test_a_crash_or_a_hang_fails_one_request(tiles, fault, error, cause):
    lowered = tiles["here"].lowered
    body = "".join(f"store volatile i32 {n}, ptr %p\n" for n in range(100_000))
    slow = f"define void @f(ptr %p) {{\n{body}ret void\n}}"
    with closing(Llc(timeout=3)) as llc:
        assert llc.llvm_version.startswith("23.")
        with llc._workers.one() as worker:
            server, victims = psutil.Process(worker._process.pid), []

        def strike():
            wait_until(lambda: victims.extend(server.children()) or victims)
            os.kill(victims[0].pid, fault)

        threading.Thread(target=strike).start()
        with pytest.raises(error, match=cause):
            llc.emit(slow, lowered.target)
        assert llc.emit(lowered.ir, lowered.target).code == tiles["here"].code
        wait_until(lambda: not victims[0].is_running() or victims[0].status() == "zombie")
