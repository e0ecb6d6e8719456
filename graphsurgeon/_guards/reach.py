"""Find the Python state that a call can read, from the names that its code mentions.

An attribute is followed once some function that ran has named it. Functions are entered before they run, so each part
of the state is in the snapshot before anything can have changed it.
"""

import contextlib
import importlib.util
import logging
import sys
import types
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from graphsurgeon import _torch
from graphsurgeon._base import tree
from graphsurgeon._base.patching import patched_names
from graphsurgeon._base.tree import is_a, own_attributes
from graphsurgeon._guards.code import Author, mentions_of, owner_of, owner_of_module
from graphsurgeon._guards.kinds import OPENERS, Unguardable
from graphsurgeon._guards.state import DESCRIPTORS, MISSING, Probe, PythonState, class_table, same_items

_MAX_OBJECTS = 500_000
_HEAP_TYPE = 1 << 9
_mro, _flags, _name = (type.__dict__[name].__get__ for name in ("__mro__", "__flags__", "__name__"))
# What these hold is the interpreter's or PyTorch's own bookkeeping, and decides no result.
_MACHINERY = tuple(
    f"{name}."
    for name in """abc annotationlib importlib inspect logging threading typing warnings _py_warnings torch._C
    torch._dynamo torch._ops torch._library torch.utils.hooks torch.utils._config_module
    torch.utils.module_tracker""".split()
)
_ANNOTATES = ("__annotate__", "__annotate_func__")  # From Python 3.14, a class computes its annotations with these.


class Private:
    """Base of our own bookkeeping, which changes at every call and is no part of the user's state."""

    def reaches(self) -> Iterable[Any]:
        """The user's objects that it holds."""
        return ()


def is_machinery(module: object) -> bool:
    return type(module) is str and f"{module}.".startswith(_MACHINERY)


class StateFinder:
    """Walks the objects that a call's functions can reach by name, and adds each to a snapshot."""

    def __init__(self) -> None:
        self.state = PythonState()
        self.problem: str | None = None  # The first thing that can be read and cannot be guarded.
        self.entered: dict[tuple[types.CodeType, int], dict[str, Any]] = {}  # With each function's globals.
        self._names = {"_gs_engine", "_gs_original", "forward", *_torch.names_that_module_calls_read()}
        self._follows_all = False
        self._waiting: dict[str, list[Any]] = defaultdict(list)  # By name: attributes that nothing has mentioned.
        self._modules: list[types.ModuleType] = []
        self._imports: list[str] = []
        self._stack: list[tuple[Any, str]] = []
        self._bases: dict[type, tuple[Any, ...]] = {}
        self.state.objects.update((id(each), each) for each in (sys, sys.modules, *_torch.hook_tables(), MISSING))
        hooks = self.state.add_probe(Probe("a global module hook", _torch.global_hooks, None, same_items))
        self.add(hooks, "a global module hook")

    def add(self, values: Iterable[object], label: str) -> None:
        self._stack += [(value, label) for value in values]
        self._walk()

    def enter(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """A function is about to run."""
        self.entered[code, id(namespace)] = namespace
        mentions, patched = mentions_of(code), patched_names(sys.modules.get(namespace.get("__name__", "")))
        for name in mentions.globals - patched:
            self._stack.append((self.state.add_spot(namespace, name), f"`{name}`"))
        for name, dots in mentions.imports:
            full = importlib.util.resolve_name("." * dots + name, namespace.get("__package__")) if dots else name
            self._imports += [full, full.partition(".")[0]]
        if mentions.computes_names and owner_of(code.co_filename) is Author.USER and not self._follows_all:
            self._follows_all = True
            self.mention(list(self._waiting))
        self._follow_imports()
        self.mention(mentions.attributes)

    def mention(self, names: Iterable[str]) -> None:
        new = set(names) - self._names
        self._names |= new
        for name in new:
            self._stack += [(value, f"`{name}`") for value in self._waiting.pop(name, ())]
        for module in self._modules if new else ():
            self._read_module(module, new)
        self._walk()

    def after_import(self) -> None:
        """Packages may have new attributes now."""
        self._follow_imports()
        for module in self._modules:
            self._read_module(module, self._names)
        self._walk()

    def _follow_imports(self) -> None:
        self._stack += [(sys.modules[name], f"`{name}`") for name in self._imports if name in sys.modules]
        self._imports = [name for name in self._imports if name not in sys.modules]

    def _walk(self) -> None:
        objects, stack = self.state.objects, self._stack
        while stack:
            value, label = stack.pop()
            if type(value) not in tree.ATOMS and id(value) not in objects:
                objects[id(value)] = value
                try:
                    if len(objects) > _MAX_OBJECTS:
                        raise Unguardable(f"part of more than {_MAX_OBJECTS:,} objects")
                    self._open(value, label)
                except Unguardable as what:
                    self.problem = self.problem or f"reads {label}, which is {what} that no guard can follow"

    def _open(self, value: Any, label: str) -> None:
        if is_a(value, Private):
            self._stack += [(part, label) for part in value.reaches()]
        elif is_a(value, type):
            self._open_class(value, label)
        elif is_a(value, types.ModuleType):
            self._open_module(value)
        elif is_a(value, logging.LoggerAdapter):
            self._stack.append((value.logger, label))
        elif is_a(value, logging.Logger):  # Code may branch on its level.
            read = logging.Logger.getEffectiveLevel
            self.state.add_probe(Probe(label, lambda: (read(value), value.disabled, logging.root.manager.disable)))
        else:
            self._open_instance(value, label)

    def _open_class(self, cls: type, label: str) -> None:
        home = _home(cls)
        if not (_is_native(cls) or is_machinery(home) or cls is Tensor):
            if owner_of_module(home) in (Author.US, Author.PYTHON):
                self._attributes(class_table(cls))
            else:
                self.state.labels[id(cls)] = _name(cls)
                self._attributes(self.state.add_table(cls))
            self._stack += [(base, label) for base in (*_mro(cls)[1:], type(cls))]

    def _open_module(self, module: types.ModuleType) -> None:
        table = own_attributes(module)
        name = table.get("__name__")
        if name != "__main__" and owner_of_module(name) is Author.USER:
            self.state.objects[id(table)], self.state.labels[id(table)] = table, str(name)
            self._attributes({k: v for k, v in self.state.add_table(table).items() if not k.startswith("__")})
        elif name != "builtins" and not is_machinery(name):
            self._modules.append(module)
            self._read_module(module, self._names)

    def _read_module(self, module: types.ModuleType, names: set[str]) -> None:
        table = own_attributes(module)
        for name in (names & table.keys()) - patched_names(module):
            if not name.startswith("__"):
                self._stack.append((self.state.add_spot(table, name), f"`{name}`"))

    def _open_instance(self, value: Any, label: str) -> None:
        cls = type(value)
        if cls not in self._bases:
            self._bases[cls] = _layout_of(cls)
        is_skipped, opener, attributes, slots = self._bases[cls]
        if is_skipped:
            return
        if opener is None:
            raise Unguardable(f"a {_name(cls)}")
        self._stack += [(part, label) for part in (*opener(self.state, value, label), cls)]
        if attributes is not None and (cls is not types.FunctionType or _is_own(value)):
            table = attributes.__get__(value)
            self.state.objects[id(table)], self.state.labels[id(table)] = table, _name(cls)
            own = self.state.add_table(table)
            is_decorator = is_a(value, contextlib.ContextDecorator) and "func" in own  # Each use makes a new generator.
            self._attributes({name: part for name, part in own.items() if not (is_decorator and name == "gen")})
        self._attributes({slot.__name__: self.state.add_spot(value, slot) for slot in slots})

    def _attributes(self, table: dict[Any, Any]) -> None:
        for name, value in table.items():
            if type(value) in tree.ATOMS:
                if type(value) is str and value.isidentifier() and value not in self._names and name[:2] != "__":
                    self._names.add(value)  # A hook, for one, keeps the name of what it reads.
                    self._stack += [(part, f"`{value}`") for part in self._waiting.pop(value, ())]
            elif type(name) is str and name.startswith("__") and name.endswith("__"):
                if is_a(value, types.FunctionType) and name not in _ANNOTATES:  # Python calls these unnamed.
                    self._stack.append((value, f"`{name}`"))
            elif name in self._names or (self._follows_all and name != "_abc_impl"):
                self._stack.append((value, f"`{name}`"))
            elif name != "_abc_impl":
                self._waiting[name].append(value)


def _is_own(function: types.FunctionType) -> bool:
    return owner_of(function.__code__.co_filename) is Author.USER or "__wrapped__" in vars(function)


def _home(cls: type) -> Any:
    return type.__dict__["__module__"].__get__(cls) if "__module__" in class_table(cls) or _is_native(cls) else None


def _is_native(cls: type) -> bool:
    table = class_table(cls)
    return not _flags(cls) & _HEAP_TYPE or any(
        type(table.get(name)) in (types.BuiltinFunctionType, types.WrapperDescriptorType)
        and cls in (getattr(table[name], "__self__", None), getattr(table[name], "__objclass__", None))
        for name in ("__new__", "__init__", "__getattribute__", "__next__", "__call__")
    )


def _layout_of(cls: type) -> tuple[bool, Any, Any, list[Any]]:
    """Whether to skip its instances, their opener, the descriptor of their `__dict__`, and their slots."""
    bases, home = _mro(cls), _home(cls)
    native = next(base for base in bases if base in OPENERS or _is_native(base))
    opener = next((OPENERS[base] for base in _mro(native)[:-1] or (object,) if base in OPENERS), None)
    compiled = bases[max(0, bases.index(native) - 1)] if _name(native) == "pybind11_object" else native
    is_fixed = opener is None and (_torch.is_constant_type(compiled) or "cython_function" in _name(native))
    is_ours = owner_of_module(home) is Author.US and not issubclass(cls, nn.Module)
    tables = [class_table(base) for base in bases]
    attributes = next((t["__dict__"] for t in tables if type(t.get("__dict__")) in DESCRIPTORS), None)
    slots = [
        slot for t in tables if "__slots__" in t for slot in t.values() if type(slot) is types.MemberDescriptorType
    ]
    is_skipped = is_fixed or is_ours or (opener is not None and is_machinery(home) and not issubclass(cls, nn.Module))
    return is_skipped, opener, attributes, slots
