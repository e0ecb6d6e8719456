"""Ending a call once it has passed some sites. It runs on unless it is known not to reach them again."""

from collections import Counter

from torch import nn

from graphsurgeon._graphs.tape.names import ModuleNames

ONCE = ("arguments", "result", "node")  # The roles of the sites that no call reaches twice.


class Done(BaseException):
    """Ends a call early. The user's `except Exception` must not catch it."""


def called_once(fn: object, names: ModuleNames) -> set[nn.Module]:
    """The modules that `fn` calls once, where no call is needed to tell: in an `nn.Sequential` of PyTorch's layers."""
    places = Counter(names.modules.values())
    if type(fn) is nn.Sequential and all(map(_is_plain, places)):
        return {module for module, count in places.items() if count == 1}
    return set()


def _is_plain(module: nn.Module) -> bool:
    """Whether its `forward` calls each of its children once, and no other module."""
    is_layer = type(module).__module__.startswith("torch.nn.modules.") and not any(True for _ in module.children())
    return (is_layer or type(module) is nn.Sequential) and "forward" not in vars(module)
