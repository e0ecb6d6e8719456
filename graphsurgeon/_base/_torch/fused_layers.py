"""What PyTorch's transformer layers look at before they run as one kernel, which calls none of their children."""

import types

from torch import nn

_SWITCHES = {"activation_relu_or_gelu": 0, "use_nested_tensor": False}  # As their constructors set them for odd parts.
_FUSED = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


def may_fuse(module: nn.Module) -> bool:
    return isinstance(module, _FUSED)


def unfuse(module: nn.Module) -> None:
    """From now on it calls its children, also without grad."""
    if may_fuse(module):
        vars(module).update({name: value for name, value in _SWITCHES.items() if name in vars(module)})


def never_calls_children(module: nn.Module) -> bool:
    return type(module).forward is nn.MultiheadAttention.forward


def looks_at_children(module: nn.Module) -> bool:
    return isinstance(module, (nn.TransformerEncoder, nn.TransformerDecoder, nn.TransformerEncoderLayer))


def pass_for(old: nn.Module, new: nn.Module) -> None:
    """Give `new` what a transformer reads of `old` before it calls that, on any path."""
    if isinstance(old, (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)) or _has_stub(old):
        wanted: dict[str, object] = {"self_attn": types.SimpleNamespace(batch_first=old.self_attn.batch_first)}  # type: ignore[union-attr]
    elif isinstance(old, nn.MultiheadAttention) or {"batch_first", "in_proj_bias"} <= vars(old).keys():
        wanted = {"batch_first": old.batch_first, "in_proj_bias": None, "_qkv_same_embed_dim": False}
    else:
        return
    vars(new).update({name: value for name, value in wanted.items() if not hasattr(new, name)})


def _has_stub(module: nn.Module) -> bool:
    return type(vars(module).get("self_attn")) is types.SimpleNamespace
