"""Exported libraries, as C++ programs use them."""

import hashlib
import json
import os
import platform
import re
import resource
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from accuracy import assert_computes, random_inputs, torch_answer
from gpus import NO_GPU
from models import FILTER, Lambda, build_app, filter_through, node, onnx_file, small_cnn, weights
from support import ROOT, json_lines, refusal, run_command, run_tune

import rlens_tvm
from rlens_tvm.backends.cpu.features import Unit, used_features
from rlens_tvm.ir.decisions import STOCK
from rlens_tvm.models.codegen import library as building
from rlens_tvm.models.codegen.class_name import ClassName
from rlens_tvm.ops.operators import parse_workload
from rlens_tvm.search import budgets

IMAGE = torch.randn(1, 3, 24, 24, generator=torch.Generator().manual_seed(5))
HOSTILE = 'a"; */ #error \\\n??/ é{{ x }}\r//\\'


def export(model, folder, name="demo::Net", **flags):
    given = {"budget": 0, "db": folder / "trials.db", "example_inputs": IMAGE, **flags}
    return rlens_tvm.export_cpp(model, cpp_class=name, out=folder / name.split(":")[-1], **given)


@pytest.fixture(scope="module")
def cnn(tmp_path_factory):
    """A folder with the same model as two classes, and the model's answer."""
    folder, model = tmp_path_factory.mktemp("cnn"), small_cnn()
    program = torch.export.export(model, (IMAGE,))
    export(model, folder)
    export(program, folder, "Twin")
    return folder, model(IMAGE).detach().numpy().ravel()


@pytest.fixture
def dense(tmp_path):
    nodes = [node("MatMul", "x,w", "h"), node("Softmax", "h", "y")]
    return onnx_file(tmp_path / "m.onnx", nodes, {"x": [24, 64]}, {"w": weights(64, 48)})


def test_plain_gcc_links_it(cnn):
    folder, want = cnn
    got = filter_through([build_app(folder, FILTER, "Net")], IMAGE)
    np.testing.assert_allclose(got, want, atol=1e-4)
    assert not (folder / "trials.db").exists()


def test_cmake_finds_it_and_it_goes_into_a_shared_library(cnn, tmp_path):
    folder, want = cnn
    (tmp_path / "app.cc").write_text(f'#include "Net.h"\n#include <cstdio>\n{FILTER}')
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.16)\nproject(app CXX)\n"
        "find_package(Net CONFIG REQUIRED)\n"
        "add_executable(app app.cc)\nadd_library(plugin SHARED app.cc)\n"
        "target_link_libraries(app demo::Net)\ntarget_link_libraries(plugin demo::Net)\n"
    )
    for words in (["-B", "build", f"-DNet_DIR={folder / 'Net'}"], ["--build", "build"]):
        subprocess.run([sys.executable, "-m", "cmake", *words], cwd=tmp_path, check=True)
    np.testing.assert_allclose(filter_through([tmp_path / "build/app"], IMAGE), want, atol=1e-4)


@pytest.mark.long
def test_cmake_finds_two_classes_of_one_name(tmp_path):
    lines = ["cmake_minimum_required(VERSION 3.16)", "project(app CXX)", "add_executable(app a.cc)"]
    for space, factor in (("one", 2), ("two", 3)):
        model = Lambda(lambda x, factor=factor: x * factor)
        export(model, tmp_path / space, f"{space}::Net", example_inputs=torch.ones(1))
        lines += [f"find_package(Net CONFIG REQUIRED PATHS {tmp_path / space})"]
        lines += [f"target_link_libraries(app {space}::Net)"]
    (tmp_path / "CMakeLists.txt").write_text("\n".join(lines))
    (tmp_path / "a.cc").write_text(
        '#include "one/Net/Net.h"\n#include "two/Net/Net.h"\n'
        "template <class Net> int run(Net n) { return n.arg0(0) = 1, n.Run() * n.result0(0); }\n"
        "int main() { return 10 * run(one::Net()) + run(two::Net()); }"
    )
    for words in (["-B", "build"], ["-B", "build"], ["--build", "build"]):
        subprocess.run([sys.executable, "-m", "cmake", *words], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "build/app"]).returncode == 23


def test_a_forked_child_runs_on_threads_of_its_own(cnn):
    forking = FILTER.replace(
        "  std::fwrite",
        """int status;
        if (fork()) return wait(&status), status != 0;
        alarm(100), net.result0(0, 0) = 1e9;
        if (!net.Run()) return 1;
        std::fwrite""",
    )
    app = build_app(cnn[0], f"#include <sys/wait.h>\n#include <unistd.h>\n{forking}", "Net")
    np.testing.assert_allclose(filter_through([app], IMAGE), cnn[1], atol=1e-4)


def test_a_library_demands_only_the_features_that_it_uses(dense, tmp_path):
    library = export(dense, tmp_path, target="llvm -mtriple=x86_64 -mcpu=znver4").library
    demanded = set(re.findall(r"lacks ([\w.]+),", Path(library).read_text("latin-1")))
    assert {"avx512f", "fma"} <= demanded
    assert not demanded & {"avx512bf16", "avx512vnni", "avx512vbmi2", "gfni", "sse4a", "movbe"}


def test_a_feature_that_the_code_does_use_is_demanded(shop):
    for dtype in ("float16", "float32"):
        built = shop.builder.emit(
            shop.lower(f"matmul:M=8,N=16,K=8,dtype={dtype}", None, avx2 := shop.isa("avx2"))
        )
        used = used_features(shop.builder.llc, avx2, [Unit(built.lowered.ir, STOCK, built.code)])
        assert ("f16c" in used) == (dtype == "float16")


@pytest.mark.parametrize("has_hash", [True, False])
@pytest.mark.parametrize("damage", [lambda o: o[:200] + bytes(512) + o[712:], lambda o: o[:900]])
def test_a_damaged_object_is_refused(tmp_path, has_hash, damage):
    artifact = shutil.copytree(ROOT / "tests/formats/artifact-1", tmp_path / "artifact")
    (code,), manifest = artifact.glob("*.o"), artifact / "manifest.json"
    if has_hash:
        digest = {"object_sha256": hashlib.sha256(code.read_bytes()).hexdigest()}
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | digest))
    export(artifact, tmp_path, "Whole")
    code.write_bytes(damage(code.read_bytes()))
    with pytest.raises(rlens_tvm.InputError, match=r"\.o' is damaged"):
        export(artifact, tmp_path)
    assert not (tmp_path / "Net").exists()


@pytest.mark.long
def test_a_write_that_fails_is_named(dense, tmp_path):
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (10 << 10, 10 << 10))
    flags = "--cpp-class", "Net", "--out", "Net", "--budget", 0
    said = refusal(run_command("export", tmp_path, dense, *flags, preexec_fn=limit))
    assert re.search("cannot write .*File too large", said)
    assert not list(tmp_path.glob("Net/*"))


def test_two_classes_run_from_two_threads(cnn):
    source = """#include <thread>
    #include <vector>
    template <class Model> void work(Model first, const float *image, float *out) {
      Model model = std::move(first);
      model.set_arg0_data(image);
      for (int i = 0; i < 200; i++)
        if (!model.set_num_threads(1 + i % 3) || !model.Run()) __builtin_trap();
      for (int i = 0; i < 10; i++) out[i] = model.result0(0, i);
    }
    int main() {
      std::vector<float> image(1 + Twin::kArg0Count), out(30);
      if (!std::fread(&image[1], 4, Twin::kArg0Count, stdin)) return 9;
      std::thread a([&] { work(demo::Net(), &image[1], &out[0]); });
      std::thread b([&] { work(Twin(), &image[1], &out[10]); });
      work(Twin(), &image[1], &out[20]);
      a.join(), b.join();
      std::fwrite(out.data(), 4, 30, stdout);
    }"""
    folder, want = cnn
    app = build_app(
        folder,
        source,
        "Net",
        "Twin",
        compiler=[
            "g++",
            "-Wl,--whole-archive",
            "Net/libNet.a",
            "Twin/libTwin.a",
            "-Wl,--no-whole-archive",
        ],
    )
    np.testing.assert_allclose(filter_through([app], IMAGE), np.tile(want, 3), atol=1e-4)


def test_run_allocates_nothing_and_takes_the_callers_threads(cnn):
    source = """#include <cstring>
    static int claims, tasks;
    #define COUNT(name) extern "C" void *__real_##name(long, long, long, long, long, long); \\
      extern "C" void *__wrap_##name(long a, long b, long c, long d, long e, long f) { \\
        return claims++, __real_##name(a, b, c, d, e, f); }
    COUNT(malloc) COUNT(calloc) COUNT(aligned_alloc) COUNT(mmap) COUNT(pthread_create)
    void backwards(void *context, int count, void (*task)(void *, int), void *argument) {
      while (count--) ++*static_cast<int *>(context), task(argument, count);
    }
    int main() {
      demo::Net net;
      static_assert(net.kArg0Shape[3] == 24 && net.result_index("output0") == 0);
      for (int c = 0; c < 3; c++)
        if (!std::fread(&net.arg0(0, c, 0, 0), 4, 24 * 24, stdin)) return 9;
      if (!net.set_num_threads(4) || !claims) return 2;
      claims = 0;
      if (!net.Run() || claims || *net.error_msg()) return 3;
      if (net.set_num_threads(0) || !std::strstr(net.error_msg(), "1 to 256")) return 4;
      std::memset(net.result_data(0), 0, 40);
      if (!net.set_thread_pool(5, backwards, &tasks) || !net.Run() || tasks < 40) return 5;
      std::fwrite(net.result0_data(), 4, 10, stdout);
      net.set_arg0_data(nullptr);
      return net.Run() || net.arg_data(1) || std::uintptr_t(net.result0_data()) % net.kAlignment;
    }"""
    wraps = [
        f"-Wl,--wrap={n}" for n in ("malloc", "calloc", "aligned_alloc", "mmap", "pthread_create")
    ]
    app = build_app(cnn[0], source, "Net", compiler=["g++", *wraps])
    np.testing.assert_allclose(filter_through([app], IMAGE), cnn[1], atol=1e-4)


def test_a_cpu_without_the_features_gets_an_error(qemu, dense, tmp_path):
    if platform.machine() != "x86_64":
        pytest.skip("this is about x86's features")
    export(dense, tmp_path, target="x86-avx512")
    command = ["qemu-x86_64", "-cpu", "Nehalem", build_app(tmp_path, FILTER, "Net")]
    done = subprocess.run(command, input=bytes(4 * 24 * 64), capture_output=True)
    assert (done.returncode, b"this CPU lacks avx" in done.stderr) == (1, True)


@pytest.mark.long
def test_a_model_for_aarch64_runs_under_qemu(qemu, cnn, tmp_path, monkeypatch):
    # No float32 code uses any of the features that ARM cores differ in, so one is planted.
    real = building.used_features
    monkeypatch.setattr(building, "used_features", lambda *given: (*real(*given), "dotprod"))
    result = export(small_cnn(), tmp_path, target="raspberry-pi-5")
    assert result.target["mcpu"] == "cortex-a76"
    # The header needs little of the C++ library, so this spares the test from building one.
    source = FILTER.replace("int main", 'extern "C" { void *__gxx_personality_v0; }\nint main')
    zig = [sys.executable, "-m", "ziglang"]
    (tmp_path / "app.cc").write_text(f'#include "Net/Net.h"\n#include <cstdio>\n{source}')
    environment = os.environ | {
        "ZIG_GLOBAL_CACHE_DIR": str(tmp_path),
        "ZIG_LOCAL_CACHE_DIR": str(tmp_path),
    }
    for words in (
        ["c++", "-std=c++17", "-fno-exceptions", "-O2", "-c", "app.cc"],
        ["cc", "-O2", "-s", "-rtlib=none", "app.o", "Net/libNet.a", "-o", "app"],
    ):
        subprocess.run(
            [*zig, *words, "-target", "aarch64-linux-gnu"],
            cwd=tmp_path,
            env=environment,
            check=True,
        )
    emulator = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu"]
    got = filter_through([*emulator, "cortex-a76", tmp_path / "app"], IMAGE)
    np.testing.assert_allclose(got, cnn[1], atol=1e-4)
    with pytest.raises(AssertionError, match="this CPU lacks"):
        filter_through([*emulator, "cortex-a53", tmp_path / "app"], IMAGE)


def test_names_from_a_model_stay_text(tmp_path):
    path = onnx_file(tmp_path / "m.onnx", [node("Relu", HOSTILE, "y*/")], {HOSTILE: []})
    export(path, tmp_path)
    source = """int main() {
      demo::Net net;
      net.arg0() = 2;
      std::fwrite(net.kArgNames[0].data(), 1, net.kArgNames[0].size(), stdout);
      return !net.Run() || net.result0() != 2 || net.result_index("y*/") || net.arg_index("") != -1;
    }"""
    assert subprocess.check_output([build_app(tmp_path, source, "Net")]).decode() == HOSTILE


@pytest.mark.long
def test_tuned_records_serve_an_export_with_no_device(dense, tmp_path):
    flags = "m.onnx", "--cpp-class", "a::b::Net", "--out", "Net"
    done = run_command("export", tmp_path, *flags, "--budget", 0)
    assert "2 of 2 distinct layers are untuned:\n  matmul:M=24,N=48,K=64,const=1\n" in done.stdout
    done = run_tune(tmp_path, dense, "--budget", 2, "--policy", "stock", "--json")
    (tuned,) = json_lines(done)
    assert "no time for 1 of the lightest" in done.stderr
    (row,) = json_lines(run_command("export", tmp_path, *flags, "--budget", 0, "--json"))
    assert (row["layers"][0]["schedule"], row["untuned"]) == (
        tuned["schedule"],
        ["softmax:M=24,N=48"],
    )
    db = tmp_path / "rlens-out/trials.db"
    assert len(export(dense, tmp_path, db=db, threads=2).untuned) == 2
    assert (
        len(export(dense, tmp_path, db=db, target="llvm -mcpu=x86-64-v2 -mtriple=x86_64").untuned)
        == 2
    )
    assert export(dense, tmp_path, db=db, budget=8, policy="stock", quiet=True).untuned == []
    (row,) = json_lines(run_command("bench", tmp_path, dense, "--budget", 0, "--json"))
    assert (row["untuned"], row["peers"][0]["name"], row["difference"] < 1e-5) == (
        0,
        "ONNX Runtime",
        True,
    )


def test_a_budget_goes_where_the_time_is(shop):
    small, large = (parse_workload(f"matmul:M={m},N=256,K=256") for m in (64, 512))
    light, heavy, repeated = budgets.share(
        100, [(small, 1), (large, 1), (small, 20)], shop.target, 1
    )
    assert 4 <= light < heavy / 3 < repeated / 6
    assert light + heavy + repeated == pytest.approx(100)
    assert budgets.share(5, [(small, 1), (large, 1)], shop.target, 1) == [0, 5]


@pytest.mark.long
def test_an_artifact_exports_with_its_weights_as_arguments(tmp_path):
    spec = "matmul:M=5,N=20,K=9,bias=1,const=1,out=float16"
    tuned = rlens_tvm.autotune(
        spec, schedule="gemm", trials=1, out=tmp_path, policy="stock", quiet=True
    )
    export(tuned.artifact, tmp_path)
    source = """#include <algorithm>
    int main() {
      demo::Net net;
      std::size_t counts[] = {net.kArg0Count, net.kArg1Count, net.kArg2Count};
      for (int i = 0; i < 3; i++) if (!std::fread(net.arg_data(i), 4, counts[i], stdin)) return 9;
      for (int turn = 0; turn < 2; turn++) {
        if (!net.Run() || !net.PackWeights()) return 1;
        std::fwrite(net.result0_data(), 2, net.kResult0Count, stdout);
        std::fill_n(net.arg1_data(), net.kArg1Count, 0.f);
      }
    }"""
    inputs = random_inputs(spec)
    got = filter_through([build_app(tmp_path, source, "Net")], np.concatenate(inputs, axis=None))
    np.testing.assert_allclose(
        got.view(np.float16).reshape(2, 5, 20), [torch_answer(spec, inputs)] * 2, atol=3e-3
    )


@pytest.mark.long
@pytest.mark.parametrize(
    "spec", ["matmul:M=5,N=20,K=9,dtype=int8,a=uint8,bias=1", "attention:B=1,H=2,T=5,D=8,mask=1"]
)
def test_the_other_kinds_of_artifact_export(tmp_path, spec):
    tuned = rlens_tvm.autotune(spec, trials=1, out=tmp_path, policy="stock", quiet=True)
    export(tuned.artifact, tmp_path)
    app = build_app(tmp_path, "int main() { return !demo::Net().Run(); }", "Net")
    assert subprocess.run(app).returncode == 0
    assert_computes(spec, lambda *inputs: rlens_tvm.load(tmp_path / "Net")(*inputs)["out"])


@pytest.mark.long
def test_a_cuda_kernel_exports_as_a_class_that_needs_only_the_driver(
    mock_gpu, monkeypatch, tmp_path
):
    spec = "conv2d:N=1,C=4,H=5,W=5,K=8,R=3,S=3,layout=nhwc"
    mock_gpu.plug_in(monkeypatch)
    flags = {"schedule": "tiled:ty=2,tx=2", "trials": 1, "out": tmp_path, "quiet": True}
    export(rlens_tvm.autotune(spec, target="cuda", **flags).artifact, tmp_path)
    source = """alignas(16) float memory[100 + 288], out[72], packed[demo::Net::kPackedBytes / 4];
    int main() {
      demo::Net net;
      if (!std::fread(memory, 4, 388, stdin) || net.Run(memory + 1, packed, out)) return 9;
      if (!net.PackWeights(memory + 100, packed, nullptr) || !net.Run(memory, packed, out, nullptr))
        return std::fputs(net.error_msg(), stderr), 1;
      std::fwrite(out, 4, 72, stdout);
    }"""
    app, inputs = build_app(tmp_path, source, "Net"), random_inputs(spec)
    got = filter_through([app], np.concatenate(inputs, axis=None))
    np.testing.assert_allclose(got, torch_answer(spec, inputs).ravel(), atol=1e-5)
    done = subprocess.run([app], input=bytes(1552), capture_output=True, env=NO_GPU)
    assert (done.returncode, b"no CUDA driver" in done.stderr) == (1, True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"name": "demo::class"}, "'class' cannot be a name"),
        ({"name": "a::../b"}, "cannot be a name"),
        ({"name": "FILE"}, "'FILE' cannot be a name"),
        ({"name": "dim"}, "'dim' cannot be a name"),
        ({"name": "linux::Net"}, "'linux' cannot be a name"),
        ({"target": "cuda"}, "whole model cannot be built for --target cuda"),
        ({"budget": -1}, "--budget"),
        ({"tracker": "127.0.0.1:1", "key": "k"}, "asks no device"),
    ],
)
def test_bad_input_writes_nothing(dense, tmp_path, flags, cause):
    with pytest.raises(rlens_tvm.InputError, match=cause):
        export(dense, tmp_path, **flags)
    assert list(tmp_path.iterdir()) == [dense]


@pytest.mark.parametrize(
    "name",
    [
        *("a::EOF", "a::errno", "a::assert", "unix::a", "a::typeof", "a::std::b", "a::features"),
        *("size_t", "printf", "time::Net", "main", "a::swap", "a::arg0_data", "a::kAlignment"),
        *("a::instance_", "a::set_scratch", "a::ParallelFor", "a::kResult1Shape"),
    ],
)
def test_a_name_that_cpp_or_the_class_uses_is_refused(name):
    with pytest.raises(rlens_tvm.InputError, match="cannot be a name"):
        ClassName.parse(name)


def test_a_name_that_is_only_like_those_compiles(cnn, tmp_path):
    names = [*map(ClassName.parse, ("a::FILE", "dim::count", "b::time::kNN", "other", "result"))]
    names += map(ClassName.after, ("FILE", "EOF", "run", "3d", "resnet_50"))
    assert [name.name for name in names[-2:]] == ["Model3d", "Resnet50"]
    text, source = (cnn[0] / "Net/Net.h").read_text(), "#include <iostream>\n#include <thread>\n"
    for number, name in enumerate(names):
        spaces = "::".join(name.namespaces)
        own = text.replace(
            "namespace demo {", f"namespace {spaces} {{" if spaces else 'extern "C++" {'
        )
        (tmp_path / f"{name.name}.h").write_text(re.sub(r"\bNet\b", name.name, own))
        source += f'#include "{name.name}.h"\nbool run{number}() {{ return {name}().Run(); }}\n'
    command = "g++", "-std=gnu++17", "-fsyntax-only", f"-I{tmp_path}", "-xc++", "-"
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("words", ["tune", "bench", "export --cpp-class Net --out net"])
def test_a_model_past_the_limit_is_refused_unread(tmp_path, words):
    with (tmp_path / "m.ONNX").open("wb") as file:
        file.truncate(3 << 30)
    command, *flags = words.split()
    assert "limit of 2 GiB" in refusal(run_command(command, tmp_path, "m.ONNX", *flags))


@pytest.mark.long
def test_an_open_batch_size_names_the_flag(tmp_path):
    onnx_file(tmp_path / "m.onnx", [node("Softmax", "x", "y")], {"x": ["batch", 4]})
    assert "--shape 'x=1x4'" in refusal(run_tune(tmp_path, "m.onnx"))


@pytest.mark.long
def test_the_example_classifies_a_bmp(tmp_path):
    """With a model whose logits are the mean of each colour, in place of ResNet-50's."""
    nodes = [node("ReduceMean", "x,axes", "means", keepdims=0), node("MatMul", "means,w", "y")]
    constants = {"axes": [2, 3], "w": np.eye(3, 1000, dtype=np.float32) * 9}
    export(
        onnx_file(tmp_path / "m.onnx", nodes, {"x": [1, 3, 224, 224]}, constants),
        tmp_path,
        "demo::ResNet50",
    )
    (tmp_path / "labels.txt").write_bytes(b"red\r\ngreen\r\nblue\r\n" + b"other\r\n" * 997)
    app = build_app(tmp_path, (ROOT / "docs/models/classify.cc").read_text(), "ResNet50")
    lines = subprocess.check_output(
        [app, ROOT / "docs/models/cat.bmp", "labels.txt"], cwd=tmp_path, text=True
    )
    assert [line.split()[1] for line in lines.splitlines()] == ["red", *["other"] * 4]
    done = subprocess.run([app, "labels.txt", "labels.txt"], cwd=tmp_path, capture_output=True)
    assert (done.returncode, b"224x224" in done.stderr) == (2, True)
