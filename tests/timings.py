"""Tests share their cores, so real noise must decide nothing. test_noise.py plants its own."""

import math
import os
from pathlib import Path

import pytest

from rlens_tvm.ir import noise


@pytest.fixture(scope="session", autouse=True)
def _no_timing_is_too_noisy():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(noise, "WIDEST", math.inf)
        patch.setenv("PYTHONPATH", str(Path(__file__).with_name("startup")), prepend=os.pathsep)
        yield
