"""Capturing CUDA graphs, so that neither a failure nor the end of another graph does harm."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphsurgeon._base._torch.devices import abandon_capture
from graphsurgeon._base.patching import collector_paused

Launches = Callable[[], list[Tensor]]

_one_at_a_time = threading.Lock()
_failed: list[torch.cuda.CUDAGraph] = []  # On torch 2.11 the allocator of pinned memory goes on pointing at these.


class CudaPool:
    """Captures CUDA graphs on one device, all of which allocate from the same memory."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._handle = device, torch.cuda.graph_pool_handle()

    def capture(self, work: Launches) -> tuple[Callable[[], None], list[Tensor]]:
        with _one_at_a_time, collector_paused(), torch.cuda.device(self._device):
            state = torch.cuda.get_rng_state(self._device)
            try:
                # cuBLAS, cuDNN and Triton set themselves up outside the capture. Not on its stream, or cuBLAS's
                # workspace for that stream would lie outside the pool, and be freed when any other graph ends.
                work()
                graph, outputs = self._captured(work, self._handle)
            finally:
                self._clear_stream()
                torch.cuda.set_rng_state(state, self._device)
        return graph.replay, outputs

    def _captured(self, work: Launches, pool: Any) -> tuple[torch.cuda.CUDAGraph, list[Tensor]]:
        graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            with torch.cuda.graph(graph, pool, _capture_stream(self._device), capture_error_mode="thread_local"):
                return graph, work()
        except BaseException:
            torch.cuda.set_stream(main)  # A capture that fails leaves its stream on.
            _failed.append(graph)
            abandon_capture(graph, self._device, pool)
            raise

    def _clear_stream(self) -> None:
        """Capture one small graph, and end it.

        Its capture takes the generator out of capture mode, where a failure leaves it on torch 2.11. Its end drops the
        stream's cuBLAS workspace, so the next graph makes one in its own pool, and does not use one that may be freed.
        """
        graph, _ = self._captured(lambda: [torch.ones(1, device=self._device)], torch.cuda.graph_pool_handle())
        graph.reset()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)
