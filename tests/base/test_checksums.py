"""The checksum that devices compute, and reading many at once."""

import pytest
import torch

from graphsurgeon._base import checksums
from graphsurgeon._base.checksums import differing, weighted_sum


def _sum(tensor):
    return weighted_sum(tensor.untyped_storage(), range(tensor.nbytes))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.int8])
@pytest.mark.parametrize("size", [3, 128, 201])
def test_it_depends_on_signs_and_positions(dtype, size, device, monkeypatch):
    monkeypatch.setattr(checksums, "_ROWS", 2)
    monkeypatch.setattr(checksums, "_factors", checksums._factors.__wrapped__)
    eye = torch.eye(size, dtype=dtype, device=device)
    order = [1, 0, *range(2, size)]
    others = [eye.clone(), eye[order], -eye, eye.flip(0), eye.roll(size // 2, 0), eye.clone().fill_diagonal_(2)]
    assert differing([(_sum(eye), _sum(other)) for other in others] + [(1, 1), (1, 2)]) == [
        *[False, True, True, True, True, True],
        *[False, True],
    ]
