"""One tuned kernel, exported as a class."""

import hashlib
import json
import shutil
import subprocess

import numpy as np
import pytest
from accuracy import assert_computes, random_inputs, torch_answer
from gpus import NO_GPU
from models import (
    build_app,
    export,
    filter_through,
)
from support import ROOT

import rlens_tvm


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
