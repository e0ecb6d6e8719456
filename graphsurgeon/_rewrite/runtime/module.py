"""The `nn.Module` that every rewrite returns."""

import contextlib
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import nn

from graphsurgeon import _torch
from graphsurgeon._rewrite.runtime.engine import Engine
from graphsurgeon._rewrite.runtime.variant import RewriteReport
from graphsurgeon._tape.names import EDITS, join, reachable


class Rewritten(nn.Module):
    """Shares the original's parameters, buffers, children and attributes. New modules live under `gs_edits`."""

    def __init__(
        self, engine: Engine, signature: inspect.Signature | None, more: Any = (), edits: nn.Module | None = None
    ) -> None:
        """`more` has further named values that the call uses, such as bound arguments."""
        super().__init__()
        fn = engine.fn
        original = fn.__self__ if isinstance(fn, types.MethodType) else fn
        vars(self).update(
            _gs_engine=engine,
            _gs_signature=signature,
            _gs_original=original if isinstance(original, nn.Module) else None,
        )
        if isinstance(original, nn.Module):
            _torch.share_own_tensors(self, original)
            self._adopt_children()
            self.training = original.training
        else:
            for name, value in reachable([("", fn), *more]):
                self._adopt(name.replace(".", "_") or type(value).__name__, value)
            self.training = all(child.training for child in self.children())
        if edits is not None:
            own = _torch.tables(self)[2]
            # An edit of an edited module goes beside the earlier ones, whose keys must not change.
            merged = nn.Module()
            for child in (*_torch.tables(own.get(EDITS, merged))[2].values(), *_torch.tables(edits)[2].values()):
                merged.add_module(str(len(_torch.tables(merged)[2])), child)
            own[EDITS] = merged
        self.register_state_dict_post_hook(_drop_repeats)
        self.register_load_state_dict_post_hook(_forgive_repeats)
        self._install_forward()

    def _adopt(self, name: str, value: Any) -> None:
        known = (*self.modules(), *self.parameters())
        if isinstance(value, (nn.Module, nn.Parameter)) and not any(value is other for other in known):
            while hasattr(self, name):
                name += "_"
            super().__setattr__(name, value)

    def _adopt_children(self) -> None:
        own = _torch.tables(self)[2]
        own.update({k: child for k, child in _torch.tables(self._gs_original)[2].items() if k != EDITS or k not in own})

    def _install_forward(self) -> None:
        """On the instance, because its signature is the original's."""

        def forward(self: Rewritten, /, *args: Any, **kwargs: Any) -> Any:
            return Rewritten.forward(self, *args, **kwargs)

        if (signature := self._gs_signature) is not None:
            first = inspect.Parameter("_rewritten", inspect.Parameter.POSITIONAL_ONLY)
            forward.__signature__ = signature.replace(parameters=[first, *signature.parameters.values()])  # type: ignore[attr-defined]
        vars(self)["forward"] = types.MethodType(forward, self)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            return self._gs_engine(args, kwargs)
        found = torch.compiler.disable(_graph_for)(self, args, kwargs)
        if found is None:
            return torch.compiler.disable(_call)(self, args, kwargs)
        return found[0](*found[1])

    @property
    def gs_report(self) -> RewriteReport:
        """For the latest call: `.changed`, `.refused` with reasons, `.fallback`, and the generated `.graphs`."""
        return self._gs_engine.report

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        """Without the second names that a rewrite gives a module, as a wrapper does its base.

        `torch.func.functional_call` would swap that module's tensors twice, and put back the wrong ones.
        """
        seen = set()
        for name, module in super().named_modules(memo, prefix, remove_duplicate):
            is_ours = self._gs_original is None or name.removeprefix(prefix).lstrip(".").startswith(EDITS + ".")
            if not (is_ours and module in seen):
                seen.add(module)
                yield name, module

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self._gs_original is not None:
            self._gs_original.train(mode)  # It may keep some of its children in eval mode.
        return self

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Self:
        self._gs_engine.convert(fn)
        if self._gs_original is None or not recurse:
            return super()._apply(fn, recurse)
        self._gs_original._apply(fn)  # An RNN, for one, has more to do than moving its tensors.
        for child in self.children():
            child._apply(fn)
        return self

    def __getattr__(self, name: str) -> Any:
        with contextlib.suppress(AttributeError):
            return super().__getattr__(name)
        original = vars(self).get("_gs_original")
        if original is None or name.startswith("__"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        value = getattr(original, name)
        is_method = isinstance(value, types.MethodType) and value.__self__ is original
        return self._gs_engine.method(value) if is_method else value

    def __setattr__(self, name: str, value: Any) -> None:
        original = vars(self).get("_gs_original")
        if original is None or name in vars(self) or name == EDITS or not hasattr(original, name):
            super().__setattr__(name, value)
        else:
            setattr(original, name, value)
            self._adopt_children()

    def __getitem__(self, key: Any) -> Any:
        return self._gs_original[key]

    __iter__ = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "forward"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._install_forward()

    def extra_repr(self) -> str:
        return self._gs_engine.name


def _graph_for(module: Rewritten, args: Any, kwargs: dict[str, Any]) -> Any:
    return module._gs_engine.graph_for(args, kwargs)


def _call(module: Rewritten, args: Any, kwargs: dict[str, Any]) -> Any:
    return module._gs_engine(args, kwargs)


def _repeats(module: nn.Module) -> set[str]:
    """The keys under `gs_edits` of the original's tensors, which a wrapper holds too. They are stored once."""
    if EDITS not in _torch.tables(module)[2]:
        return set()
    named = [
        (join(path, key), tensor)
        for path, each in nn.Module.named_modules(module, remove_duplicate=False)
        for table in _torch.tables(each)[:2]
        for key, tensor in table.items()
        if tensor is not None
    ]
    old = {id(tensor) for name, tensor in named if not name.startswith(EDITS + ".")}
    return {name for name, tensor in named if name.startswith(EDITS + ".") and id(tensor) in old}


def _drop_repeats(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name in _repeats(module):
        state.pop(prefix + name, None)


def _forgive_repeats(module: nn.Module, result: Any) -> None:
    if repeats := _repeats(module):
        result.missing_keys[:] = [key for key in result.missing_keys if key[key.find(EDITS + ".") :] not in repeats]


def signature_of(fn: Any) -> inspect.Signature | None:
    """Without annotations, which need not survive pickling."""
    try:
        signature = inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn)
    except (TypeError, ValueError):
        return None
    return inspect.Signature([p.replace(annotation=p.empty) for p in signature.parameters.values()])
