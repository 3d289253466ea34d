import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("set(LLVM_VERSION_MAJOR 17)\nset(LLVM_PACKAGE_VERSION 17.0.6)", "holds LLVM 17.0.6"),
        (None, "There is no LLVMConfig.cmake"),
    ],
)
def test_a_wrong_llvm_stops_at_configure_time_with_the_remedy(tmp_path, config, cause):
    if config:
        (tmp_path / "LLVMConfig.cmake").write_text(config)
    cmake = Path(sys.executable).with_name("cmake")
    command = [cmake, "-S", ROOT / "cmake", "-B", tmp_path / "build", f"-DLLVM_DIR={tmp_path}"]
    done = subprocess.run(command, capture_output=True, text=True)
    said = " ".join(done.stderr.split())
    assert done.returncode != 0
    assert cause in said
    assert "Remove LLVM_DIR" in said
