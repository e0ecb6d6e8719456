"""The bookkeeping of CUDA's streams, graphs, generator and cuBLAS workspaces, as PyTorch's source has it."""

import contextlib
import itertools
from pathlib import Path
from types import SimpleNamespace

import torch


class Runtime:
    """It fails as torch 2.11 does, and a graph's end frees its stream's workspace as in later releases."""

    def __init__(self, monkeypatch):
        self.current = self.default = object()
        self.streams, self.graphs, self.workspaces = [], [], {}
        self.capturing, self.generator_captures, self.offset, self.serving = None, False, 0, set()
        runtime, pools = self, itertools.count()

        class Graph:
            def __init__(self):
                self.pool, self.stream, self.uses, self.is_whole = None, None, [], False
                runtime.graphs.append(self)

            def replay(self):
                if not all(map(runtime.is_valid, self.uses)):
                    raise RuntimeError("CUDA error: an illegal memory access was encountered")

            def reset(self):
                if self.is_whole:
                    self.is_whole = False
                    if workspace := runtime.workspaces.pop(self.stream, None):
                        workspace.is_freed = True

        class Stream:
            def __init__(self, device=None):
                runtime.streams.append(self)

        for name, value in {
            "CUDAGraph": Graph,
            "Stream": Stream,
            "graph": self._capture,
            "graph_pool_handle": lambda: next(pools),
            "device": lambda device: contextlib.nullcontext(),
            "current_stream": lambda: self.current,
            "set_stream": lambda stream: setattr(self, "current", stream),
            "get_rng_state": lambda device: self.offset,
            "set_rng_state": lambda state, device: setattr(self, "offset", state),
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", lambda _, p: self.serving.remove(p), raising=False)
        monkeypatch.setattr(torch._C, "_cuda_releasePool", lambda *_: None, raising=False)

    @contextlib.contextmanager
    def _capture(self, graph, pool, stream, capture_error_mode):
        before, graph.pool, graph.stream = self.current, pool, stream
        self.current, self.capturing, self.generator_captures = stream, graph, True
        self.serving.add(pool)
        try:
            yield
        finally:
            self.capturing = None
        self.serving.remove(pool)
        self.current, self.generator_captures, graph.is_whole = before, False, True

    def is_valid(self, workspace):
        """Freed memory stays in its pool while a graph holds that."""
        return not workspace.is_freed or any(g.is_whole and g.pool == workspace.pool for g in self.graphs)

    def matmul(self):
        new = SimpleNamespace(pool=self.capturing and self.capturing.pool, is_freed=False)
        workspace = self.workspaces.setdefault(self.current, new)
        if self.capturing:
            self.capturing.uses.append(workspace)
        return []

    def draw(self):
        if self.generator_captures and not self.capturing:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
        self.offset += not self.capturing

    def synchronize(self):
        if self.capturing:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


def declared_names():
    """Those of `torch._C`, whether or not this build has CUDA."""
    return (Path(torch.__file__).parent / "_C/__init__.pyi").read_text()
