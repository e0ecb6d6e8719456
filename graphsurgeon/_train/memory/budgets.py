"""What the user's `budget` means in bytes."""

import contextlib
import importlib
import os
import re
from pathlib import Path

import torch
from torch import Tensor, nn

from graphsurgeon._base.errors import GraphSurgeonError, bytes_of
from graphsurgeon._train.memory.weighing import is_host

AUTO = "auto"
_USABLE = 0.9  # Of the free memory. The rest is for fragments, and for what libraries take.
_STATES = 2  # For each weight, as Adam has.
_GROUPS = (  # A container's limit, what it uses, and its statistics, in both versions of control groups.
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def parsed(budget: object) -> float | str:
    """`AUTO`, a share up to 1, or bytes."""
    number = budget
    if isinstance(budget, str):
        if budget == AUTO:
            return AUTO
        with contextlib.suppress(ValueError):
            number = float(budget.strip().removesuffix("%")) / (100 if "%" in budget else 1)
    if isinstance(number, (int, float)) and not isinstance(number, bool) and number <= 100:
        if 0 < number <= 1:
            return number
        raise GraphSurgeonError(
            f'`budget` is {budget!r}. Write a share up to 1, such as 0.3, a size such as "2GB", or "auto".'
        )
    return bytes_of("budget", budget)


def room_on(device: torch.device, leaves: list[Tensor]) -> float:
    """For a step and all its gradients, once the optimizer has made its state."""
    weights = sum(leaf.nbytes for leaf in leaves if isinstance(leaf, nn.Parameter) and leaf.device == device)
    return _USABLE * free_bytes(device) + gradient_bytes(leaves) - _STATES * weights


def gradient_bytes(leaves: list[Tensor]) -> int:
    return sum([leaf.numel() * leaf.itemsize for leaf in leaves if leaf.grad is not None])


def free_bytes(device: torch.device) -> int:
    with contextlib.suppress(RuntimeError, ValueError, OSError, AttributeError, ImportError):
        if is_host(device):
            return min([_free_on_host(), *filter(None, (_free_in_group(*group) for group in _GROUPS))])
        cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
        return torch.accelerator.get_memory_info(device)[0] + cached
    advice = "Install psutil, or give" if is_host(device) else "Give"
    raise GraphSurgeonError(
        f'`budget="auto"` cannot tell how much memory is free on {device}. {advice} a size, as "2GB".'
    )


def _free_on_host() -> int:
    if os.path.exists("/proc/meminfo"):
        return 1024 * _entry(Path("/proc/meminfo"), "MemAvailable:")
    return importlib.import_module("psutil").virtual_memory().available


def _free_in_group(folder: str, limit: str, used: str, cache: str) -> int | None:
    with contextlib.suppress(OSError, ValueError):  # There is no such group, or it has no limit.
        free = int(Path(folder, limit).read_text()) - int(Path(folder, used).read_text())
        return max(1, free + _entry(Path(folder, "memory.stat"), cache))
    return None


def _entry(path: Path, name: str) -> int:
    if (match := re.search(rf"^{name}\s+(\d+)", path.read_text(), re.MULTILINE)) is None:
        raise ValueError(name)
    return int(match[1])
