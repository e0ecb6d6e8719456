"""The slices that one tensor loses, as plain data."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Cut(NamedTuple):
    """Called on a tensor of this `shape`, it gives what stays."""

    shape: list[int]
    gone: list[list[int]]  # For each dimension.
    columns: list[list[int]]  # For a grouped convolution's weight: the input channels that each group keeps.

    def __call__(self, tensor: Tensor) -> Tensor:
        if self.columns:
            parts = zip(tensor.chunk(len(self.columns)), self.columns, strict=True)
            tensor = torch.cat([part[:, each] for part, each in parts])
        for dim, gone in enumerate(self.gone):
            if gone:
                kept = np.delete(np.arange(tensor.shape[dim]), gone)
                tensor = tensor.index_select(dim, torch.from_numpy(kept).to(tensor.device))
        return tensor
