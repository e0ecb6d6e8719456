"""The one grammar of sites, by which users name values. A tape and a running call read it alike."""

import ast
import difflib
import fnmatch
import re
from collections.abc import Collection, Container, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn, Protocol, TypeAlias, TypeVar

from torch import Tensor, nn

from graphsurgeon._base import tree
from graphsurgeon._base.errors import GraphSurgeonError, require_count
from graphsurgeon._base.tree import Template
from graphsurgeon._graphs.tape.names import ModuleNames

_STEP = re.compile(r"""\.(?P<attr>\w+)|\[(?P<item>-?\d+|'[^']*'|"[^"]*")\]""")
_CALL = re.compile(r"#(-?\d+)")
_MAX_LISTED = 8
LISTS = (list, tuple, set, frozenset)


@dataclass(frozen=True)
class InputOf:
    """The site that `gs.input_of` gives: one argument of a module's calls."""

    module: "Site"
    arg: int | str

    def __repr__(self) -> str:
        shown = repr(self.module) if isinstance(self.module, str) else short(self.module)
        return f"input_of({shown})" if self.arg == 0 else f"input_of({shown}, {self.arg!r})"


@dataclass(frozen=True)
class Op:
    """The site that `gs.op` gives: the calls of a torch function, by its name."""

    name: str
    within: "Site | None" = None
    call: int | None = None

    def __repr__(self) -> str:
        within = "" if self.within is None else f", within={short(self.within)}"
        return f"op({self.name!r}{within}{'' if self.call is None else f', call={self.call}'})"

    def matches(self, name: str) -> bool:
        return self.name in (name, name.rstrip("_"))


# What a user writes to name values of a call. A tensor names a weight or a buffer.
Site: TypeAlias = int | str | nn.Module | type | Tensor | InputOf | Op | Collection["Site"]


def input_of(module_or_path: Site, arg: int | str = 0) -> InputOf:
    """The site of what a module receives as `arg`, a position or a keyword, however the caller passed it.

    A change there acts as a forward pre-hook would: the tensor's other users keep the old value.

    Example:
        >>> gs.trace(torch.nn.Sequential(torch.nn.ReLU()), -torch.ones(1))[gs.input_of("0")]
        tensor([-1.])
    """
    return InputOf(tuple(module_or_path) if isinstance(module_or_path, list) else module_or_path, arg)


def op(name: str, *, within: Site | None = None, call: int | None = None) -> Op:
    """The site of every call of an op, by its name in PyTorch.

    `op("relu")` matches `torch.relu`, `F.relu`, `x.relu()` and `x.relu_()`; `op("add")` matches `+` and `+=` too.
    `within`, a site of modules, keeps only the ops that those modules' own `forward` calls, and not their children's.
    `call` keeps one of them, counted from zero in each call of such a module, or else in the whole call.

    Example:
        >>> gs.trace(lambda x: x.exp() + 1, torch.zeros(1))[gs.op("exp")]
        tensor([1.])
    """
    if not isinstance(name, str):
        raise GraphSurgeonError(f'`op` takes a name, as in gs.op("relu"), and got {name!r}.')
    require_count(least=0, call=0 if call is None else call)
    return Op(name, tuple(within) if isinstance(within, list) else within, call)


def short(site: Site) -> str:
    if isinstance(site, (nn.Module, Tensor)):
        return f"<{type(site).__name__}>"
    if isinstance(site, LISTS):
        more = ", ..." * (len(site) > _MAX_LISTED)
        return f"[{', '.join(map(short, list(site)[:_MAX_LISTED]))}{more}]"
    return site.__name__ if isinstance(site, type) else str(site)


def fits(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase("." + name, pattern)


def listed(labels: list[str]) -> str:
    more = f" and {len(labels) - _MAX_LISTED} more" if len(labels) > _MAX_LISTED else ""
    return ", ".join(f"`{label}`" for label in labels[:_MAX_LISTED]) + more


class _Labelled(Protocol):
    """A match of a site, which a message can name."""

    @property
    def label(self) -> str: ...


T = TypeVar("T", bound=_Labelled)


def only(site: Site, matches: list[T]) -> T:
    """The one match of a site."""
    if len(matches) > 1:
        raise GraphSurgeonError(
            f"`{short(site)}` matches {len(matches)} values, and one is needed here: "
            f"{listed([match.label for match in matches])}. Name one of them."
        )
    return matches[0]


def unknown(name: str, known: Iterable[str], what: str) -> NoReturn:
    known = sorted(set(known))
    near = [k for k in known if k.endswith("." + name)][:3] or difflib.get_close_matches(name, known)
    advice = f"Did you mean {listed(near)}?" if near else f"This run has {listed(known) or 'none'}."
    raise GraphSurgeonError(f"There is no {what} `{name}` in this run. {advice}")


def _place_of(box: tree.Box, key: int | str) -> int | None:
    keys = list(getattr(box.cls, "_fields", None) or getattr(box.cls, "__match_args__", ()))
    if issubclass(box.cls, tuple) and key in keys:
        return keys.index(key)
    if isinstance(key, str) and key.isdigit() and key not in box.keys:
        key = int(key)
    if key in box.keys:
        return list(box.keys).index(key)
    count = sum(type(k) is not tree.Attr for k in box.keys)  # Hugging Face outputs take positions too.
    return key % count if isinstance(key, int) and -count <= key < count else None


@dataclass(eq=False)
class Selector:
    """What a site means, before anyone has looked at a call."""

    role: str  # As in `Place`, or "node" for an fx name.
    owner: Any  # A module, a mark's name or pattern, a node's name, or an `Op`.
    label: str
    call: int | None = None  # None for every call.
    leaf: str = ""  # As in "[0]" or ".logits".
    arg: int | str = 0
    within: list[nn.Module] | None = None
    # What else the same text may mean, if a call turns out to have such a mark or argument.
    rivals: tuple["Selector", ...] = field(default=(), kw_only=True)


class Vocabulary(NamedTuple):
    """The names that a site may use."""

    names: ModuleNames
    arguments: dict[str, int | None]  # With their positions.
    marks: Collection[str]
    called: Container[nn.Module] | None = None  # None before a call, whose arguments and marks are then only guesses.

    def is_called(self, module: nn.Module) -> bool:
        return self.called is None or module in self.called

    def paths(self) -> dict[str, nn.Module]:
        return {path: module for path, module in self.names.modules.items() if path and self.is_called(module)}


def select(site: Site, words: Vocabulary) -> list[Selector]:
    """There is at least one."""
    if isinstance(site, LISTS) and site:
        found = {(s.role, s.owner, s.call, s.leaf, s.arg): s for item in site for s in select(item, words)}
        return list(found.values())
    if isinstance(site, InputOf):
        modules = select_modules(site.module, words)
        return [replace(s, role="input", arg=site.arg, label=repr(InputOf(s.label, site.arg))) for s in modules]
    if isinstance(site, Op):
        within = None if site.within is None else [each.owner for each in select_modules(site.within, words)]
        return [Selector("op", site, repr(site), within=within)]
    if isinstance(site, int) and not isinstance(site, bool):
        return [Selector("arguments", None, str(site), arg=site)]
    if isinstance(site, str):
        return _parse(site, words)
    if isinstance(site, nn.Module):
        if site not in words.names:
            whole = "model" if words.called is None else "traced call"
            raise GraphSurgeonError(f"This {type(site).__name__} is not part of the {whole}. Pass its model.")
        return _outputs([site], words) if words.is_called(site) else _never_called(site, words)
    if isinstance(site, type):
        every = [
            module
            for module in words.names.modules.values()
            if words.is_called(module) and "_gs_engine" not in vars(module)
        ]
        what = "module class" if words.called is None else "called module class"
        return _outputs([m for m in every if isinstance(m, site)], words) or unknown(
            site.__name__, {type(module).__name__ for module in every}, what
        )
    raise GraphSurgeonError(
        f"{'None' if site is None else f'A {type(site).__name__}'} is not a site. Use an argument's position or name, "
        "a module or its path, a module class, a name given to gs.mark, gs.input_of(...), gs.op(...), or a list."
    )


def select_modules(site: Site, words: Vocabulary) -> list[Selector]:
    found = select(site, words._replace(arguments={}, marks=()))
    for each in found:
        if each.role == "mark":
            unknown(each.label, words.paths(), "module")
        if each.role != "output" or each.leaf:
            raise GraphSurgeonError(f"A whole module is needed here, and `{short(site)}` is not one.")
    return found


def covers_every_call(site: Site) -> bool:
    if isinstance(site, LISTS):
        return all(map(covers_every_call, site))
    site = site.module if isinstance(site, InputOf) else site
    return not (isinstance(site, str) and (_CALL.search(site) or site.startswith("%")))


def is_pattern(name: object) -> bool:
    return isinstance(name, str) and ("*" in name or "?" in name)


def _outputs(modules: list[nn.Module], words: Vocabulary) -> list[Selector]:
    return [Selector("output", m, words.names.path(m) or type(m).__name__) for m in dict.fromkeys(modules)]


def _never_called(module: nn.Module, words: Vocabulary) -> NoReturn:
    path = words.names.path(module)
    inner = [name for name in words.paths() if name.startswith(path + ".")]
    advice = (
        f"Name a module inside it: {listed(inner)}."
        if inner
        else "Its parent may skip it, call `.forward` directly, or use its weights in a fused kernel or a custom "
        "Function. Name its parent, or give the value a name with gs.mark."
    )
    raise GraphSurgeonError(f"`{path or type(module).__name__}` was not called in this run. {advice}")


def _spellings(text: str) -> Iterator[tuple[str, str, int | None, str]]:
    """The name, the rest, and that as a call and a leaf. Dots part modules and attributes alike: longest name first."""
    for end in [len(text), *(match.start() for match in reversed(list(re.finditer(r"[.\[#]", text))))]:
        name, rest = text[:end], text[end:]
        if is_pattern(name) and rest.startswith("."):
            return
        call = _CALL.match(rest)
        yield (name, rest, int(call[1]), rest[call.end() :]) if call else (name, rest, None, rest)


def _parse(text: str, words: Vocabulary) -> list[Selector]:
    guesses: list[Selector] = []
    for name, rest, call, leaf in _spellings(text):
        sure, possible = (
            [replace(each, call=call, leaf=leaf, label=each.label + rest) for each in found]
            for found in _meanings(name, words, is_whole=not leaf)
        )
        guesses += possible
        if sure and (words.marks or not _is_misspelt(name, rest, words)):
            return [replace(sure[0], rivals=tuple(guesses)), *sure[1:]]
        if sure:
            guesses.clear()
            break
    if guesses:
        return [replace(guesses[0], rivals=tuple(guesses[1:]))]
    no_such_site(text, words)


def _meanings(name: str, words: Vocabulary, is_whole: bool) -> tuple[list[Selector], list[Selector]]:
    """What a name means, and what it may mean."""
    mark, is_guess = Selector("mark", name, name), words.called is None
    if name == "output" or name.startswith("%"):
        is_plain = name == "output" or name[1:].isidentifier()
        return [Selector("result" if name == "output" else "node", name[1:], name)] * is_plain, []
    if is_pattern(name):
        if "[" in name or "#" in name:  # An index into the value, never a character class.
            return [], []
        modules = _outputs([module for path, module in words.paths().items() if fits(path, name)], words)
        marks = [Selector("mark", each, each) for each in words.marks if fits(each, name)]
        return (modules, [mark] * bool(words.marks)) if is_guess else (modules + marks, [])
    module, position = words.names.modules.get(name) if name else None, words.arguments.get(name)
    argument, meanings = Selector("arguments", None, name, arg=name), {}
    if name in words.arguments:
        meanings["an argument" if position is None else f"an argument (write {position})"] = argument
    if name in words.marks:
        meanings["a mark (rename it)"] = mark
    if module is not None and words.is_called(module):
        meanings["a module (pass the module itself)"] = _outputs([module], words)[0]
    elif module is not None and is_whole and not meanings:
        _never_called(module, words)
    found = sorted(meanings.values(), key=lambda each: ("output", "arguments", "mark").index(each.role))
    if not is_guess:
        return (found, []) if len(found) < 2 else ambiguous(name, meanings)
    if found and found[0] is not mark:
        return found[:1], found[1:]
    # A mark's name may be computed, and `**kwargs` takes any name.
    may_be_mark = not re.search(r"[\[#]", name) and (words.marks or "." not in name)
    return [], [mark] * bool(name and may_be_mark) + [argument] * name.isidentifier()


def _is_misspelt(name: str, rest: str, words: Vocabulary) -> bool:
    """Whether the rest is more likely a misspelt child than an attribute of the module's result."""
    if words.called is not None or not rest.startswith(".") or name not in words.names.modules:
        return False
    below = [path.removeprefix(name) for path in words.paths() if path.startswith(name + ".")]
    return rest[1:2].isdigit() or bool(difflib.get_close_matches(rest, below, 1, 0.75))


def ambiguous(name: str, meanings: Collection[str]) -> NoReturn:
    raise GraphSurgeonError(f"`{name}` is ambiguous: it names {' and '.join(meanings)}.")


def refuse_weight(text: str) -> NoReturn:
    raise GraphSurgeonError(f"`{text}` is a weight or buffer, not a site here. Name the module that uses it.")


def no_such_site(text: str, words: Vocabulary) -> NoReturn:
    if text in words.names.tensors.values():
        refuse_weight(text)
    unknown(text, ["output", *words.arguments, *(words.marks if words.called else ()), *words.paths()], "site")


class NoSuchPart(GraphSurgeonError):
    """A value lacks the part that a site names. Without a message, the site is more likely a misspelt name."""


def path_to(template: Template, leaf: str, label: str) -> tree.Path:
    """The path that `leaf` spells in the value of the site `label`."""
    path, text = list[int](), label + leaf
    while leaf:
        step, is_box = _STEP.match(leaf), type(template) is tree.Box
        if step is None or (step["attr"] and not is_box):
            raise NoSuchPart
        key = step["attr"] or ast.literal_eval(step["item"])
        if (place := _place_of(template, key) if is_box else None) is None:
            parts = listed([label + tree.spell(each) for each in template.keys]) if is_box else ""
            has = f"Its parts are {parts}." if parts else "It has no parts; index the value itself instead."
            raise NoSuchPart(f"There is no `{text}`: `{label}` has no {key!r}. {has}")
        path.append(place)
        template, label, leaf = template.items[place], label + step[0], leaf[step.end() :]
    return tuple(path)
