"""Ctrl-C, or any exception at a bad moment, leaves no mode, patch or hook behind."""

import gc
import sys

import pytest
import torch
from torch import nn

from graphsurgeon._base.patching import held_patches, hold_patches
from graphsurgeon._runs.capture.patches import seeing_module_calls
from graphsurgeon._train.rewrite.runtime.follower import is_watched
from tests.features import FEATURES
from tests.oracle import assert_close


@pytest.mark.parametrize("feature", FEATURES)
def test_ctrl_c_leaves_everything_as_it_was(feature):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
    model[2].register_forward_hook(interrupt)
    x = torch.randn(3, 4)

    def everything():
        flags = (
            torch.is_grad_enabled(),
            gc.isenabled(),
            torch._C._len_torch_dispatch_stack(),
            torch._C._len_torch_function_stack(),
        )
        hooks = [(len(each._forward_hooks), len(each._forward_pre_hooks)) for each in model.modules()]
        return flags, hooks, nn.Module._call_impl, torch.get_rng_state().tolist(), [b.tolist() for b in model.buffers()]

    before = everything()
    with pytest.raises(KeyboardInterrupt):
        FEATURES[feature](model, x, x)
    kept = 3 if feature in ("optimize", "partial", "compile") else None  # Those are real calls, as in eager.
    assert everything()[:kept] == before[:kept]


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("feature", "error"),
    [
        *((feature, KeyboardInterrupt) for feature in ("rerun", "optimize", "rewrite", "grad")),
        ("rerun", TimeoutError),
        ("rewrite", SystemExit),
    ],
)
def test_an_exception_while_a_mode_or_patch_is_switched(feature, error):
    model, (x, y) = nn.Sequential(nn.Linear(4, 1), nn.Tanh()), torch.randn(2, 3, 4, requires_grad=True)
    switches = {"__enter__", "__exit__", "_pop_mode", "_push_mode", "hold", "set"}
    seen, interrupts = set(), []

    def interrupt_somewhere_new(frame, event, _):
        place = frame.f_code, frame.f_back.f_code, frame.f_back.f_lineno, event
        # An interrupt in one of PyTorch's own switches, such as that of the grad mode, leaks in eager code too.
        is_torchs = frame.f_code.co_filename.endswith(("grad_mode.py", "decorators.py"))
        if event in ("call", "return") and frame.f_code.co_name in switches and not is_torchs and place not in seen:
            seen.add(place)
            raise error

    def state():
        stacks = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
        return stacks, nn.Module._call_impl, torch.manual_seed, gc.isenabled(), is_watched(), held_patches()

    before = state()
    FEATURES[feature](model, x, y)
    while True:
        try:
            sys.setprofile(interrupt_somewhere_new)
            found = FEATURES[feature](model, x, y)
            break
        except error as interrupt:
            interrupts.append(interrupt)  # A notebook keeps the traceback, and the frames in it.
        finally:
            sys.setprofile(None)
        assert state() == before
    assert len(interrupts) > 10
    interrupts.clear()
    gc.collect()
    assert state() == before
    assert_close(found, model(y))


def test_a_block_that_ends_late_spares_the_patches_of_another():
    call, before = nn.Module._call_impl, held_patches()
    abandoned = seeing_module_calls()
    abandoned.__enter__()
    hold_patches(before)
    with seeing_module_calls():
        abandoned.__exit__(None, None, None)
        assert nn.Module._call_impl is not call
    assert nn.Module._call_impl is call
