"""What PyTorch's walks over a model's `state_dict` do not tell their hooks."""

import sys
import types

from torch import nn

_WALKS = {"Module.state_dict": "self", "Module.load_state_dict.<locals>.load": "module"}


def walked_modules() -> list[nn.Module]:
    """Inside a hook of `state_dict` or `load_state_dict`: the modules that are being saved or loaded."""
    found = []
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        if name := _WALKS.get(frame.f_code.co_qualname):
            found.append(frame.f_locals[name])
        frame = frame.f_back
    return found
