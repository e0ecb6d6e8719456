"""Models by their names at timm or Hugging Face, with random weights and an input that suits them."""

import importlib
import importlib.util
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from graphsurgeon._base.errors import GraphSurgeonError

_TOKENS, _SAMPLES = 16, 16_000


def named_model(name: str) -> tuple[nn.Module, list[tuple[str, Tensor]]]:
    """The inputs come with their keywords, which are empty for positional ones."""
    is_timms = name.startswith("timm/") or not ("/" in name or Path(name).is_dir())
    package = "timm" if is_timms else "transformers"
    library: Any = importlib.import_module(package) if importlib.util.find_spec(package) else None
    if is_timms and "/" not in name and not (library and library.is_model(name)):
        raise GraphSurgeonError(
            "Write the model as file.py:name or package.module:name, as owner/name at Hugging Face, or as timm/name, "
            f"not {name!r}."
        )
    if library is None:
        raise GraphSurgeonError(f"{name} needs {package}. Run `pip install {package}`.")
    if is_timms:
        model = library.create_model(name.removeprefix("timm/"))
        return model, [("", torch.randn(1, *model.pretrained_cfg["input_size"]))]
    config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
    build = getattr(library, (config.architectures or [""])[0], library.AutoModel.from_config)
    model = build(config).float()
    return model, list(_inputs(model, config).items())


def _inputs(model: nn.Module, config: Any) -> dict[str, Tensor]:
    main, tokens = str(model.main_input_name), torch.ones(1, _TOKENS, dtype=torch.int64)
    inputs = {"decoder_input_ids": tokens.clone()} if config.is_encoder_decoder else {}
    if main == "pixel_values" or (hasattr(config, "vision_config") and hasattr(config, "projection_dim")):
        vision = getattr(config, "vision_config", config)
        size = getattr(vision, "image_size", 224)
        inputs["pixel_values"] = torch.randn(1, vision.num_channels, *((size, size) if isinstance(size, int) else size))
    if main == "input_ids":
        inputs[main] = tokens
    elif main == "input_values":
        inputs[main] = torch.randn(1, _SAMPLES)
    elif main == "input_features" and hasattr(config, "num_mel_bins"):
        inputs[main] = torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions)
    return inputs
