"""`fuse=True`. Inductor takes seconds for each graph, so there are few."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from torch import nn

from tests.compile.training import Eikonal, trained, twins
from tests.oracle import assert_close, kernels_run_by


@pytest.mark.skipif(not (shutil.which("g++") or shutil.which("clang++")), reason="no C++ compiler")
def test_a_fused_step_trains_as_eager_does_with_the_same_random_numbers(device):
    eager, step = twins(Eikonal(nn.BatchNorm1d(8), nn.Dropout(0.2)).to(device, torch.float64), fuse=True)
    assert_close(trained(step, device, calls=2), trained(eager, device, calls=2))
    x = torch.randn(6, 3, device=device, dtype=torch.float64)
    assert "tanh_backward" in kernels_run_by(lambda: eager(x.clone()).backward())
    assert "tanh_backward" not in kernels_run_by(lambda: step(x.clone()).backward())


def test_without_a_compiler_the_error_says_what_to_install(tmp_path):
    code = "import torch, graphsurgeon as gs; gs.compile(lambda x: x.sin().cos(), fuse=True)(torch.ones(9))"
    env = {**os.environ, "CXX": str(tmp_path / "none"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    error = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True).stderr
    assert "GraphSurgeonError: gs.compile(fuse=True) needs a compiler" in error
    assert "`g++`" in error
