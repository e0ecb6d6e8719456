"""The autograd graph behind some tensors, as a networkx graph."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from graphsurgeon._base import _torch, tree
from graphsurgeon._base._torch.grad_nodes import held_values, output_metas, saved_slots, sequence_number
from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.autograd.history import nodes_behind
from graphsurgeon._graphs.autograd.timeline import attached_to

if TYPE_CHECKING:
    import networkx

LeafNames: TypeAlias = nn.Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] | None


def autograd_graph(tensors: Tree, *, params: LeafNames = None) -> networkx.DiGraph:
    """The live autograd graph behind any nest of tensors, with edges in the forward direction. Nothing is traced.

    Nodes have `op`, `name`, `module`, `shape`, `dtype`, `saved` and `saved_bytes`. Edges have `kind`.

    Args:
        tensors: A tensor, or containers of tensors. Each becomes an `output` node, named by its path.
        params: Names for leaves: a module, or a dict from names to tensors.

    Example:
        >>> w = torch.ones(2, requires_grad=True)
        >>> list(gs.autograd_graph(w.exp(), params={"w": w}))
        ['w', 'ExpBackward0', 'output']
    """
    import networkx

    names = _names(params)
    template, leaves = tree.flatten(tensors)
    roots = [(path, leaves[ref]) for path, ref in tree.walk(template, "output") if type(ref) is tree.Ref]
    if not any(tensor.requires_grad for _, tensor in roots):
        raise GraphSurgeonError(
            "None of these tensors has an autograd graph. Compute them with gradients on, or pass a gs.trace of the "
            "call to see its forward graph."
        )
    ends = [(tensor.grad_fn or get_gradient_edge(tensor).node) if tensor.requires_grad else None for _, tensor in roots]
    nodes = _ancestors(ends)
    timelines = attached_to(nodes)
    graph, keys, counts, counted = networkx.DiGraph(), {}, dict[str, int](), set[int]()

    def add(stem: str, **attributes: object) -> str:
        key = stem
        while key in graph:
            counts[stem] = counts.get(stem, 0) + 1
            key = f"{stem}#{counts[stem]}"
        graph.add_node(key, **{"name": None, "module": "", "scope": None, "saved": [], "saved_bytes": 0, **attributes})
        return key

    for node in nodes:
        if hasattr(node, "variable"):
            leaf = node.variable
            op, name = "parameter" if isinstance(leaf, nn.Parameter) else "leaf", names.get(id(leaf))
            keys[node] = add(name or op, op=op, name=name, shape=_shape(leaf), dtype=leaf.dtype)
            continue
        found = [(scope, number) for number, line in enumerate(timelines) if (scope := line.scope_of(node))]
        saved = list(_saved_by(node, counted))
        op = re.sub(r".*::", "", node.name())
        shapes, dtypes = output_metas(node)
        keys[node] = add(
            op,
            op=op,
            module=found[0][0].path if found else "",
            scope=found[0] if found else None,
            shape=shapes[0] if len(shapes) == 1 else shapes,
            dtype=dtypes[0] if len(dtypes) == 1 else dtypes,
            saved=saved,
            saved_bytes=sum(entry["bytes"] for entry in saved),
        )
    for node in nodes:
        for position, (parent, _) in enumerate(node.next_functions):
            if parent is not None:
                kind = _edge_kind(node, position)
                if kind != "unused" or not graph.has_edge(keys[parent], keys[node]):
                    graph.add_edge(keys[parent], keys[node], kind=kind)
    for (path, tensor), end in zip(roots, ends, strict=True):
        key = add(path, op="output", name=path, shape=_shape(tensor), dtype=tensor.dtype)
        if end is not None:
            graph.add_edge(keys[end], key, kind="gradient")
    return graph


def _names(params: LeafNames) -> dict[int, str]:
    if isinstance(params, nn.Module):
        params = params.named_parameters()
    try:
        pairs = [
            (str(name), tensor)
            for name, tensor in (params if isinstance(params, Mapping) else dict(params or ())).items()
        ]
    except (TypeError, ValueError, RuntimeError):
        pairs = [("", None)]
    if not all(isinstance(tensor, Tensor) for _, tensor in pairs) or any(n.startswith("tensor(") for n, _ in pairs):
        raise GraphSurgeonError("`params` names tensors: pass a module, or `dict(model.named_parameters())`.")
    return {id(tensor): name for name, tensor in reversed(pairs)}


def _ancestors(ends: list[_torch.AutogradNode]) -> list[_torch.AutogradNode]:
    """In the order that the forward pass made them, each leaf just before its first user."""
    inner = sorted((n for n in nodes_behind(ends) if not hasattr(n, "variable")), key=sequence_number)
    ordered = [
        each for node in inner for each in (*(p for p, _ in node.next_functions if hasattr(p, "variable")), node)
    ]
    return list(dict.fromkeys([*ordered, *(end for end in ends if end is not None)]))


def _saved_by(node: _torch.AutogradNode, counted: set[int]) -> Iterator[dict[str, Any]]:
    """What the node holds for backward. This runs no unpack hook, so a checkpoint is not recomputed."""
    for name in saved_slots(node):
        try:
            tensors = [held for held in held_values(node, name) if isinstance(held, Tensor)]
        except RuntimeError:  # Backward has freed it.
            continue
        yield from ({"name": name, "shape": _shape(t), "bytes": newly_held_bytes(t, counted)} for t in tensors)


def newly_held_bytes(tensor: Tensor, counted: set[int]) -> int:
    """The size of the tensor's storage, unless that was counted before or is a weight's, which is held anyway."""
    storage = _torch.storage_id(tensor)
    if storage in counted:
        return 0
    counted.add(storage)
    if isinstance(tensor, nn.Parameter) or isinstance(_torch.view_base(tensor), nn.Parameter):
        return 0
    return tensor.untyped_storage().nbytes() if _torch.is_dense(tensor) else tensor.numel() * tensor.element_size()


def _shape(tensor: Tensor) -> tuple[int, ...] | None:
    return None if tensor.is_nested else tuple(tensor.shape)


def _edge_kind(node: _torch.AutogradNode, position: int) -> str:
    """A shim keeps edges along which it sends no gradient."""
    name = node.name()
    if name == "RewirableBackward":
        if node.switch.route is None:
            return "gradient" if position == 0 else "unused"
        return "unused" if position == 0 else "rewired"
    return "gradient"
