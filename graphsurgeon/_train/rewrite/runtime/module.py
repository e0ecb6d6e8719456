"""The `nn.Module` that every rewrite returns."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, SupportsIndex

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.module_tables import has_forward_hooks, share_own_tensors, tables_of
from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.tape.names import EDITS, reachable
from graphsurgeon._train.rewrite.runtime import forwards
from graphsurgeon._train.rewrite.runtime.engine import Engine, RewriteReport
from graphsurgeon._train.rewrite.runtime.forwards import signature_of
from graphsurgeon._train.rewrite.runtime.state_keys import drop_repeats, forgive_repeats

_OWN = (EDITS, "__class__", _torch.COMPILED_CALL)


class Rewritten(nn.Module):
    """Shares the original's parameters, buffers, children and attributes. New modules live under `gs_edits`."""

    def __init__(
        self,
        engine: Engine,
        signature: inspect.Signature | None,
        more: Iterable[tuple[str, object]] = (),
        edits: nn.Module | None = None,
    ) -> None:
        """`more` has further named values that the call uses, such as bound arguments."""
        nn.Module.__init__(self)
        fn = engine.fn
        original = fn.__self__ if isinstance(fn, types.MethodType) else fn
        vars(self).update(
            _gs_engine=engine,
            _gs_signature=signature,
            _gs_original=original if isinstance(original, nn.Module) else None,
        )
        if isinstance(original, nn.Module):
            share_own_tensors(self, original)
            self._adopt_children()
            self.training = original.training
        else:
            for name, value in reachable([("", fn), *more]):
                self._adopt(name.replace(".", "_") or type(value).__name__, value)
            self.training = all(child.training for child in self.children())
        if not isinstance(fn, nn.Module):
            _hear_registrations()
        if edits is not None:
            own = tables_of(self)[2]
            # An edit of an edited module goes beside the earlier ones, whose keys must not change.
            merged = nn.Module()
            for child in (*tables_of(own.get(EDITS, merged))[2].values(), *tables_of(edits)[2].values()):
                merged.add_module(str(len(tables_of(merged)[2])), child)
            own[EDITS] = merged
        self.register_state_dict_post_hook(drop_repeats)
        self.register_load_state_dict_post_hook(forgive_repeats)
        forwards.install(self, Rewritten.forward)
        self._keep_children_alike()

    @staticmethod
    def like_original(engine: Engine, edits: nn.Module | None = None) -> "Rewritten":
        """It is also an instance of the original's class, which trainers insist on."""
        return blank_like(type(engine.fn))._initialized(engine, edits)

    def _initialized(self, engine: Engine, edits: nn.Module | None) -> Self:
        Rewritten.__init__(self, engine, signature_of(engine.fn), edits=edits)
        return self

    def _adopt(self, name: str, value: object) -> None:
        known = (*self.modules(), *self.parameters())
        if isinstance(value, (nn.Module, nn.Parameter)) and not any(value is other for other in known):
            while hasattr(self, name):
                name += "_"
            nn.Module.__setattr__(self, name, value)

    def _adopt_children(self) -> None:
        own, theirs = tables_of(self)[2], tables_of(self._gs_original)[2]
        # The original may hold this very module, as after `self.fast = gs.optimize(self.loss)`.
        own.update(
            {k: c for k, c in theirs.items() if (k != EDITS or k not in own) and not _wraps(c, self._gs_original)}
        )

    def _adopt_holder(self) -> None:
        """After `self.fast = gs.compile(lambda: self.loss())` each holds the other. Then it counts as a method's."""
        own = tables_of(self)[2]
        for name, child in list(own.items()):
            if self._gs_original is None and any(self is each for each in nn.Module.modules(child)):
                del own[name]
                vars(self).update(_gs_original=child, _gs_children=(None,))
                self._keep_children_alike()

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._adopt_holder()
        return nn.Module.state_dict(self, *args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._adopt_holder()
        nn.Module._load_from_state_dict(self, *args, **kwargs)

    def _keep_children_alike(self) -> None:
        """Tools such as quantization swap children in a module's table, and the call has to run those that it shows."""
        own, original = tables_of(self)[2], self._gs_original
        theirs = own if original is None else tables_of(original)[2]
        if (own, theirs) == (known := vars(self).get("_gs_children", (None,)))[:2]:
            return
        for name, child in own.items() if known[0] is not None else ():
            if name != EDITS and child is not known[0].get(name, child if original is None else None):
                if original is None:
                    raise GraphSurgeonError(
                        f"`{name}` was swapped, but the rewritten function still refers to the old module. Swap it "
                        f"before calling {self._gs_engine.name}."
                    )
                theirs[name] = child
        if original is not None:
            for name in known[1].keys() - theirs.keys() - {EDITS} if known[0] is not None else ():
                own.pop(name, None)
            self._adopt_children()
        vars(self)["_gs_children"] = dict(own), dict(theirs)

    @property
    def _gs_stands_in(self) -> bool:
        """Whether calling it is calling the original module, with the same arguments."""
        engine, original = self._gs_engine, self._gs_original
        return engine.stands_in and engine.fn is original and getattr(original, "_gs_stands_in", True)

    def forward(self, /, *args: Any, **kwargs: Any) -> Tree:
        if not torch.compiler.is_compiling():
            return _call(self, args, kwargs)
        engine, is_dynamo = self._gs_engine, torch.compiler.is_dynamo_compiling()
        if engine.yields_to_dynamo if is_dynamo else not engine.changes_graph:  # An export may have open sizes.
            return engine.plain(*args, **kwargs)
        return torch.compiler.disable(_call)(self, args, kwargs)

    @property
    def __wrapped__(self) -> Callable[..., Tree]:
        """Lightning asks a step for its code and signature."""
        if isinstance(fn := self._gs_engine.fn, nn.Module) or not self._gs_engine.stands_in:
            raise AttributeError("__wrapped__")
        return fn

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
        seen, removed = set(), self._gs_engine.removed()
        for name, module in nn.Module.named_modules(self, memo, prefix, remove_duplicate):
            is_ours = self._gs_original is None or name.removeprefix(prefix).lstrip(".").startswith(EDITS + ".")
            if not (is_ours and module in seen) and module not in removed:
                seen.add(module)
                yield name, module

    def train(self, mode: bool = True) -> Self:
        with self._entered_once() as is_first:
            if is_first:
                nn.Module.train(self, mode)
                if self._gs_original is not None:
                    self._gs_original.train(mode)  # It may keep some of its children in eval mode.
        return self

    def _apply(self, fn: Callable[..., Tree], recurse: bool = True) -> Self:
        with self._entered_once() as is_first:
            if is_first:
                self._gs_engine.convert(fn)
                if self._gs_original is None or not recurse:
                    return nn.Module._apply(self, fn, recurse)
                self._gs_original._apply(fn)  # An RNN, for one, has more to do than moving its tensors.
                for child in self.children():
                    child._apply(fn)
        return self

    @contextlib.contextmanager
    def _entered_once(self) -> Iterator[bool]:
        """A walk through the original may come back here."""
        is_first, vars(self)["_gs_is_walked"] = not vars(self).get("_gs_is_walked"), True
        try:
            yield is_first
        finally:
            vars(self)["_gs_is_walked"] = not is_first

    def __getattr__(self, name: str) -> Any:
        with contextlib.suppress(AttributeError):
            return nn.Module.__getattr__(self, name)
        original = vars(self).get("_gs_original")
        if original is None or name.startswith("__"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return self._member(name, None)[0]

    def _member(self, name: str, caller: "Rewritten | None") -> tuple[Any, bool]:
        """A member of the original, and whether it is a method. One gets `caller` as `self`, to call that."""
        original = self._gs_original
        if caller is None and self._gs_stands_in and (self._gs_engine.serves_methods or has_forward_hooks(self)):
            caller = self
        if isinstance(original, Rewritten) and name not in vars(original) and not hasattr(Rewritten, name):
            value, is_method = original._member(name, caller)
        else:
            value = getattr(original, name)
            # A wrapper such as PEFT's hands on the methods of a module inside it.
            owner = value.__self__ if isinstance(value, types.MethodType) else None
            is_method = isinstance(owner, nn.Module) and (owner is original or owner in original.modules())
            if owner is original and isinstance(caller, type(original)):
                value = types.MethodType(value.__func__, caller)
        return (self._method(value) if is_method else value), is_method

    def _method(self, bound: Callable[..., Tree]) -> Callable[..., Tree]:
        """While it runs, the original has the edits, and holds their modules: `save_pretrained` has to find them."""
        run = self._gs_engine.method(bound)
        if run is bound:
            return bound

        @functools.wraps(bound)
        def method(*args: Any, **kwargs: Any) -> Tree:
            original, children = self._gs_original, tables_of(self._gs_original)[2]
            with contextlib.ExitStack() as stack:
                if EDITS in self._modules and EDITS not in children and not isinstance(original, nn.Sequential):
                    children[EDITS] = self._modules[EDITS]
                    stack.callback(children.pop, EDITS, None)
                    stack.enter_context(original.register_state_dict_post_hook(drop_repeats))
                result = run(*args, **kwargs)
            return self if result is original else self._gs_engine.handed_out(result, f"`{bound.__name__}`")

        return method

    def __setattr__(self, name: str, value: Any) -> None:
        """The original's code is what runs, so it gets every assignment but those that PyTorch's own code reads."""
        original = vars(self).get("_gs_original")
        if name == "forward" and self._gs_stands_in:
            forwards.assign(self, value, Rewritten.forward)
        elif original is None or name in vars(self) or name in _OWN or forwards.is_installed(value):
            nn.Module.__setattr__(self, name, value)
            if name == "training" and original is not None:
                original.training = value
        else:
            setattr(original, name, value)
            self._keep_children_alike()

    def __delattr__(self, name: str) -> None:
        if name == "forward" and self._gs_stands_in:
            forwards.assign(self, None, Rewritten.forward)
        elif self._gs_original is None or name in vars(self) or name in _OWN:
            nn.Module.__delattr__(self, name)
        else:
            delattr(self._gs_original, name)
            self._keep_children_alike()

    def __getitem__(self, key: int | str | slice) -> Any:
        return self._gs_engine.handed_out(self._gs_original[key], "Indexing")

    __iter__ = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in nn.Module.__getstate__(self).items() if name != "forward"}

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        original = getattr(type(self), "_gs_like", None)
        return (blank_like, (original,), self.__getstate__()) if original else object.__reduce_ex__(self, protocol)

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        forwards.install(self, Rewritten.forward)

    def extra_repr(self) -> str:
        return self._gs_engine.name


class _Delegated:
    """Hides a member of the original's class, so that it is looked up on the original itself."""

    def __init__(self, cls: type, name: str) -> None:
        self._cls, self._name = cls, name

    def __get__(self, module: Rewritten | None, _: object = None) -> Any:
        return getattr(self._cls, self._name) if module is None else module.__getattr__(self._name)


def blank_like(original: type) -> Rewritten:
    return object.__new__(_class_like(getattr(original, "_gs_like", original)))


@functools.lru_cache(maxsize=256)
def _class_like(original: type) -> type[Rewritten]:
    is_pytorchs = any(b.__module__.startswith("torch.") and b is not nn.Module for b in original.__mro__)
    if not issubclass(original, nn.Module) or is_pytorchs or issubclass(original, Rewritten):
        return Rewritten
    members = {
        name: _Delegated(original, name) for name in set(dir(original)) - set(dir(Rewritten)) if name[:2] != "__"
    }
    members.pop("_abc_impl", None)
    own = {
        "_gs_like": original,
        "__module__": __name__,
        "__call__": nn.Module.__call__,
        "__deepcopy__": None,
    }
    cls = types.new_class(original.__name__, (Rewritten, original), exec_body=lambda body: body.update(own))
    for name, member in {**members, "forward": _Delegated(original, "forward")}.items():
        type.__setattr__(cls, name, member)
    return cls


def _wraps(module: object, original: nn.Module) -> bool:
    return isinstance(module, Rewritten) and vars(module).get("_gs_original") is original


def _before_the_method(owner: nn.Module, name: str, child: nn.Module) -> None:
    """After `task.step = gs.compile(task.step)`, Python would find the class's method before it finds a child."""
    if isinstance(child, Rewritten) and callable(getattr(type(owner), name, None)):
        vars(owner)[name] = child


_hear_registrations = functools.cache(lambda: register_module_module_registration_hook(_before_the_method))


def _call(module: Rewritten, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
    module._keep_children_alike()
    return module._gs_engine(args, kwargs)
