"""The names and inputs that export refuses, and those that it only might."""

import re
import resource
import subprocess
from functools import partial

import pytest
from models import (
    export,
    node,
    onnx_file,
)
from support import refusal, run_command, run_tune

import rlens_tvm
from rlens_tvm.models.codegen.class_name import ClassName


@pytest.mark.long
def test_a_write_that_fails_is_named(dense, tmp_path):
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (10 << 10, 10 << 10))
    flags = "--cpp-class", "Net", "--out", "Net", "--budget", 0
    said = refusal(run_command("export", tmp_path, dense, *flags, preexec_fn=limit))
    assert re.search("cannot write .*File too large", said)
    assert not list(tmp_path.glob("Net/*"))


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
