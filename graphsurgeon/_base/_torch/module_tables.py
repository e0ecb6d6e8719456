"""The private tables in which a module keeps its weights, children and hooks."""

import types
from typing import Any

import torch
from torch import Tensor


def hook_tables() -> list[dict[Any, Any]]:
    everywhere = vars(torch.nn.modules.module)
    return [everywhere[f"_global_{kind}_hooks"] for kind in ("forward", "forward_pre", "backward", "backward_pre")]


def global_hooks() -> list[Any]:
    """Without those by which `FlopCounterMode` and its kin tell modules apart, which change no result."""
    hooks = [hook for table in hook_tables() for hook in table.values()]
    return [hook for hook in hooks if not _is_tracker(hook)] if hooks else hooks


def _is_tracker(hook: object) -> bool:
    return type(hook) is types.MethodType and type(hook.__self__).__module__ == "torch.utils.module_tracker"


def share_own_tensors(module: torch.nn.Module, original: torch.nn.Module) -> None:
    """Make `module` use the very tables in which `original` keeps its own parameters and buffers."""
    names = ("_parameters", "_buffers", "_non_persistent_buffers_set")
    vars(module).update({name: getattr(original, name) for name in names})


def tables_of(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """A module's own parameters, buffers and children. Those of a TorchScript module are copies."""
    own = module._parameters, module._buffers, module._modules
    if isinstance(own[0], dict):
        return own
    return dict(own[0].items()), dict(own[1].items()), own[2] if isinstance(own[2], dict) else dict(own[2].items())


def weights_of(module: torch.nn.Module) -> dict[str, Tensor]:
    """A module's own parameters and buffers, without those that are None."""
    return {name: tensor for table in tables_of(module)[:2] for name, tensor in table.items() if tensor is not None}


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_backward_hooks(module: torch.nn.Module) -> bool:
    everywhere = torch.nn.modules.module
    return bool(
        module._backward_hooks
        or module._backward_pre_hooks
        or everywhere._global_backward_hooks
        or everywhere._global_backward_pre_hooks
    )


def has_global_forward_hooks() -> bool:
    everywhere = torch.nn.modules.module
    return bool(everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks)
