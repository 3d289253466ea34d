"""Exported libraries, as C++ programs use them."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from models import (
    FILTER,
    IMAGE,
    Lambda,
    build_app,
    export,
    filter_through,
    node,
    onnx_file,
    small_cnn,
)
from support import ROOT, json_lines, run_command, run_tune

from rlens_tvm.backends.cpu.features import Unit, used_features
from rlens_tvm.ir.decisions import STOCK
from rlens_tvm.models.codegen import library as building

HOSTILE = 'a"; */ #error \\\n??/ é{{ x }}\r//\\'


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
