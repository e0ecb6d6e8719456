"""Nested values, split into their tensors and a template of everything else.

PyTorch's pytrees are not enough here: a Hugging Face cache is a plain object, and the recorder has to swap
tensors inside containers without changing the containers' identity.
"""

import enum
import logging
import math
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

Tree: TypeAlias = Any  # Tensors and other values, in any nesting of tuples, dicts, dataclasses and plain objects.
Template: TypeAlias = Any  # A tree without its tensors: a `Ref`, a `Box`, or any other value, which stands for itself.
Path = tuple[int, ...]
Undo = list[tuple[Any, Any, Any, Any]]

ATOMS = frozenset(
    {int, float, bool, str, bytes, complex, type(None), type(...), torch.dtype, torch.device, torch.Size, torch.layout}
)
_OPAQUE = (torch.nn.Module, enum.Enum, logging.Logger, type, types.ModuleType, torch.utils.data.Dataset)
_MAX_DEPTH = 24
_MAX_OBJECT_ITEMS = 20_000


class Ref(int):
    """In a template, the place of the tensor with this index."""

    __slots__ = ()


_REFS = [Ref(index) for index in range(32)]
FIRST = _REFS[0]


class Attr(str):
    """A key that names an attribute rather than an item."""

    __slots__ = ()


class Box:
    """In a template, a container: its class, and a key and a template for each child."""

    __slots__ = ("cls", "extra", "has_tensors", "items", "keys")

    def __init__(self, cls: Any, keys: Sequence[Any], items: list[Template], extra: Any = None) -> None:
        self.cls, self.keys, self.items, self.extra = cls, keys, items, extra
        self.has_tensors = False
        for item in items:
            if type(item) is Ref or (type(item) is Box and item.has_tensors):
                self.has_tensors = True
                break


class _TooManyItems(Exception):
    """Ends the walk through an object that is too large to flatten."""


class Flattener:
    """Collects the distinct tensors of one or more values."""

    __slots__ = ("_budget", "_open", "_refs", "_share", "leaves", "skipped")

    def __init__(self, share: bool = False) -> None:
        self.leaves: list[Tensor] = []
        self.skipped: list[Any] = []  # Values that could not be looked into, and may hide tensors.
        self._refs: dict[int, Ref] = {}
        self._open: list[int] = []
        self._budget = math.inf
        self._share = share  # Leave containers that hold no tensor in the template as they are.

    def __call__(self, value: Tree) -> Template:
        if isinstance(value, Tensor):
            ref = self._refs.get(id(value))
            if ref is None:
                count = len(self.leaves)
                ref = self._refs[id(value)] = _REFS[count] if count < len(_REFS) else Ref(count)
                self.leaves.append(value)
            return ref
        cls = type(value)
        if cls in ATOMS:
            return value
        if cls is tuple:
            self._budget -= len(value)
            items = [v if type(v) in ATOMS else self(v) for v in value]
            return Box(tuple, range(len(value)), items)
        if id(value) in self._refs:
            return self._refs[id(value)]
        if cls is slice:
            return Box(slice, _SLICE_KEYS, [self(value.start), self(value.stop), self(value.step)])
        is_container = isinstance(value, (tuple, list, dict, deque))
        if id(value) in self._open or len(self._open) > _MAX_DEPTH or not (is_container or is_plain_object(value)):
            self.skipped.append(value)
            return value
        box = self._box(value) if is_container or self._budget < math.inf else self._bounded(value)
        return value if box is None or (self._share and not box.has_tensors) else box

    def _bounded(self, value: Tree) -> Box | None:
        """An arbitrary object can lead to half of the heap, so give up on one that is too large."""
        count, self._budget = len(self.leaves), _MAX_OBJECT_ITEMS
        try:
            return self._box(value)
        except _TooManyItems:
            for tensor in self.leaves[count:]:
                del self._refs[id(tensor)]
            del self.leaves[count:]
            self.skipped.append(value)
            return None
        finally:
            self._budget = math.inf

    def _box(self, value: Tree) -> Box:
        keys, children, extra = _open_up(value)
        self._budget -= len(children)
        if self._budget < 0:
            raise _TooManyItems
        self._open.append(id(value))
        try:
            return Box(type(value), keys, [v if type(v) in ATOMS else self(v) for v in children], extra)
        finally:
            self._open.pop()


_SLICE_KEYS = (Attr("start"), Attr("stop"), Attr("step"))


def is_a(value: object, classes: type | tuple[type, ...]) -> bool:
    """`isinstance` would ask the value for its `__class__`, which may run the user's code."""
    return issubclass(type(value), classes)


def own_attributes(value: object) -> dict[str, Any]:
    """Its `__dict__`, past any `__getattr__` or `__getattribute__`."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def is_plain_object(value: object) -> bool:
    cls: Any = type(value)
    if isinstance(value, _OPAQUE):
        return False
    made_in_python = cls.__new__ is object.__new__ or cls is types.SimpleNamespace
    return made_in_python and not hasattr(cls, "__del__") and bool(_attributes(value))


def _attributes(value: object) -> dict[str, Any]:
    found = own_attributes(value)
    if hasattr(type(value), "__slots__"):
        found = dict(found)
        for cls in type(value).__mro__:
            for name, member in vars(cls).items():
                if type(member) is types.MemberDescriptorType and hasattr(value, name):
                    found[name] = getattr(value, name)
    return found


def _open_up(value: Tree) -> tuple[Sequence[Any], list[Any], Any]:
    cls = type(value)
    if cls is list or isinstance(value, tuple):
        children = list(value if cls is list else tuple.__iter__(value))
        return range(len(children)), children, None
    if cls is dict:
        return list(value), list(value.values()), None
    items: dict[Any, Any] = {}
    extra: Any = None
    attributes = _attributes(value)
    if isinstance(value, dict):
        items = dict(_dict_base(cls).items(value))
        # A Hugging Face output keeps each item as an attribute too. Those are one child, not two.
        mirrored = [name for name in attributes if name in items and items[name] is attributes[name]]
        attributes = {name: child for name, child in attributes.items() if name not in mirrored}
        extra = (mirrored, value.default_factory if isinstance(value, defaultdict) else None)
    elif isinstance(value, (list, deque)):
        items = dict(enumerate((list if isinstance(value, list) else deque).__iter__(value)))  # type: ignore[arg-type]
        extra = value.maxlen if isinstance(value, deque) else None
    return [*items, *map(Attr, attributes)], [*items.values(), *attributes.values()], extra


def _dict_base(cls: type) -> Any:
    return OrderedDict if issubclass(cls, OrderedDict) else dict


def flatten(value: Tree) -> tuple[Template, list[Tensor]]:
    if type(value) is Tensor:
        return FIRST, [value]
    flattener = Flattener()
    return flattener(value), flattener.leaves


def build(template: Template, leaves: Sequence[Any] | dict[int, Any]) -> Tree:
    """A value in new containers, with `leaves` for its tensors."""
    kind = type(template)
    if kind is Ref:
        return leaves[template]
    if kind is not Box:
        return template
    return assemble(template, [build(item, leaves) for item in template.items])


def map_tensors(function: Callable[[Tensor], Tensor], value: Tree) -> Tree:
    """`value` in new containers, with `function` applied once to each distinct tensor."""
    template, leaves = flatten(value)
    return build(template, [function(leaf) for leaf in leaves])


def assemble(box: Box, children: list[Tree]) -> Tree:
    cls = box.cls
    if cls is tuple:
        return tuple(children)
    if cls is list:
        return children
    if cls is dict:
        return dict(zip(box.keys, children, strict=True))
    if cls is slice:
        return slice(*children)
    if issubclass(cls, tuple):
        return cls(children) if hasattr(cls, "n_fields") else tuple.__new__(cls, children)
    made = cls.__new__(cls)
    if isinstance(made, deque):
        deque.__init__(made, (), box.extra)
    elif isinstance(made, defaultdict):
        made.default_factory = box.extra[1]
    for key, child in zip(box.keys, children, strict=True):
        if type(key) is not Attr and isinstance(made, (list, deque)):
            made.append(child)
        else:
            _set(made, key, child)
    if isinstance(made, dict):
        for name in box.extra[0]:
            vars(made)[name] = dict.__getitem__(made, name)
    return made


def _get(container: Tree, key: Any) -> Tree:
    if type(key) is Attr:
        own = getattr(container, "__dict__", {})
        return own[key] if key in own else getattr(container, key, None)
    if isinstance(container, dict):
        return dict.get(container, key)
    return container[key] if key < len(container) else None


def _set(container: Any, key: Any, child: Tree) -> None:
    if type(key) is Attr:
        if type(getattr(type(container), key, None)) is types.MemberDescriptorType:
            object.__setattr__(container, key, child)
        else:
            vars(container)[str(key)] = child
    elif isinstance(container, dict):
        own = getattr(container, "__dict__", {})
        if key in own and key in container and own[key] is dict.__getitem__(container, key):
            own[key] = child
        _dict_base(type(container)).__setitem__(container, key, child)
    else:
        container[key] = child


def swap_leaves(value: Tree, template: Template, leaves: Sequence[Tensor], undo: Undo) -> Tree:
    """`value` with `leaves` for its tensors. Mutable containers are edited in place, and `undo` is told how."""
    if type(template) is Ref:
        return leaves[template]
    if type(template) is not Box or not template.has_tensors:
        return value
    if isinstance(value, (tuple, slice)):
        children = value if isinstance(value, tuple) else (value.start, value.stop, value.step)
        pairs = zip(children, template.items, strict=True)
        return assemble(template, [swap_leaves(child, item, leaves, undo) for child, item in pairs])
    for key, item in zip(template.keys, template.items, strict=True):
        if type(item) is Ref or (type(item) is Box and item.has_tensors):
            old = _get(value, key)
            new = swap_leaves(old, item, leaves, undo)
            if new is not old:
                _set(value, key, new)
                undo.append((value, key, old, new))
    return value


def unswap(undo: Undo) -> None:
    """Take back `swap_leaves`, wherever the program has not put something else there since."""
    while undo:
        container, key, old, new = undo.pop()
        if _get(container, key) is new:
            _set(container, key, old)


def frozen(template: Template, leaf: Callable[[Ref], Any] = int) -> tuple[Any, ...]:
    """A hashable value that is equal only for templates that `same_template` would accept. Keep the template alive."""
    cls = type(template)
    if cls is Ref:
        return Ref, leaf(template)
    if cls is Box:
        return template.cls, tuple(template.keys), *[frozen(item, leaf) for item in template.items]
    if cls in ATOMS:
        return cls, repr(template) if cls is float or cls is complex else template
    if isinstance(template, (set, frozenset)):
        return cls, frozenset(template)
    if isinstance(template, (np.generic, np.ndarray)):
        return cls, template.shape, template.dtype, template.tobytes()
    return cls, id(template)


def path_of(template: Template, ref: int) -> Path:
    if type(template) is not Box:
        return ()
    place = next(place for place, item in enumerate(template.items) if ref in refs(item))
    return (place, *path_of(template.items[place], ref))


def template_at(template: Template, path: Path) -> Template:
    for place in path:
        template = template.items[place]
    return template


def edit_at(value: Tree, path: Path, edit: Callable[[Tree], Tree]) -> Tree:
    """`value` with `edit` applied to the part at `path`. Only the containers on the way are copied."""
    if not path:
        return edit(value)
    keys, children, extra = _open_up(value)
    children[path[0]] = edit_at(children[path[0]], path[1:], edit)
    return assemble(Box(type(value), keys, [], extra), children)


def spell(key: Hashable) -> str:
    return f".{key}" if type(key) is Attr else f"[{key!r}]"


def walk(template: Template, prefix: str = "") -> Iterator[tuple[str, Template]]:
    """Each tensor and constant of a template, with its path as Python would spell it."""
    if type(template) is not Box:
        yield prefix, template
        return
    for key, item in zip(template.keys, template.items, strict=True):
        yield from walk(item, prefix + spell(key))


def refs(template: Template) -> list[Ref]:
    if type(template) is Box:
        return [ref for item in template.items for ref in refs(item)] if template.has_tensors else []
    return [template] if type(template) is Ref else []


def same_template(a: Template, b: Template) -> bool:
    """Stricter than `==`, which confuses 1 with 1.0 and 0.0 with -0.0, and finds NaN unlike itself."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) is Box:
        return a.cls is b.cls and list(a.keys) == list(b.keys) and all(map(same_template, a.items, b.items))
    if isinstance(a, (float, complex)):
        return repr(a) == repr(b)
    try:
        return bool(a == b)
    except (ValueError, RuntimeError):  # Arrays compare by element.
        return False
