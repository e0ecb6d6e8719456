"""What a CUDA graph can hold, and what capturing one leaves behind."""

import pytest
import torch
from torch.nn import functional as F

import graphsurgeon as gs
from graphsurgeon._train.compile import cuda_graphs, cuda_pool
from graphsurgeon._train.compile.cuda_pool import CudaPool
from tests.compile.twins import assert_same_step
from tests.cuda.fake_runtime import Runtime, declared_names
from tests.cuda.stand_ins import cuda_kernels
from tests.oracle import assert_close, ran_a_graph

CPU = torch.device("cpu")
on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")


@pytest.fixture
def runtime(monkeypatch):
    cuda_pool._capture_stream.cache_clear()
    yield Runtime(monkeypatch)
    cuda_pool._capture_stream.cache_clear()


def test_the_private_names_exist():
    assert all(f"def {name}(device" in declared_names() for name in ("_cuda_endAllocateToPool", "_cuda_releasePool"))


@pytest.mark.parametrize("ended", range(3))
def test_graphs_share_one_stream_and_outlive_each_other(runtime, ended):
    replays = [CudaPool(CPU).capture(runtime.matmul)[0] for _ in range(3)]
    assert len(runtime.streams) == 1
    replays.pop(ended).__self__.reset()
    for replay in replays:
        replay()


def test_a_failed_capture_leaves_the_generator_the_stream_and_the_allocator_as_they_were(runtime):
    with pytest.raises(RuntimeError, match="not permitted"):
        CudaPool(CPU).capture(lambda: (runtime.draw(), runtime.synchronize()))
    assert (runtime.offset, runtime.current, runtime.serving) == (0, runtime.default, set())
    runtime.draw()


@on_a_gpu
def test_a_failed_capture_on_a_gpu():
    x, state = torch.ones(3, device="cuda"), torch.cuda.get_rng_state()
    with pytest.raises(RuntimeError):
        CudaPool(x.device).capture(lambda: [torch.rand_like(x).sum().cpu()])
    found = torch.rand_like(x)
    torch.cuda.set_rng_state(state)
    assert_close(found, torch.rand_like(x), 0)


@on_a_gpu
def test_graphs_outlive_each_other_on_a_gpu():
    a, b = torch.randn(64, 32768, device="cuda").bfloat16(), torch.randn(32768, 64, device="cuda").bfloat16()
    graphs = [CudaPool(a.device).capture(lambda: [a @ b]) for _ in range(3)]
    del graphs[::2]
    torch.cuda.empty_cache()
    graphs[0][0]()
    assert_close(graphs[0][1], [a @ b], 1e-2)


@pytest.fixture
def never_captured(device, monkeypatch):
    monkeypatch.setitem(cuda_graphs.POOLS, device, lambda _: pytest.fail("it tried to capture the step"))


WAITING = {
    "_linalg_eigh": lambda x: torch.linalg.eigvalsh(x @ x.T),
    "_linalg_svd": torch.linalg.svdvals,
    "linalg_matrix_exp": torch.linalg.matrix_exp,
    "linalg_inv_ex": lambda x: torch.linalg.inv_ex(x)[0],
    "normal": lambda x: x * torch.normal(x.detach(), x.detach().abs()),
    "index_put": lambda x: x.index_put((x[:, 0] > 0,), x.detach()[0]),
    "index_fill": lambda x: x.index_fill(0, torch.zeros(1, dtype=torch.long, device=x.device), x.detach()[1, 1]),
}


@pytest.mark.usefixtures("never_captured")
@pytest.mark.parametrize("name", WAITING)
def test_a_kernel_that_waits_is_known_beforehand(name, device):
    x = torch.randn(3, 3, device=device, dtype=torch.float64, requires_grad=True)
    step = gs.compile(WAITING[name], cuda_graphs=True)
    for _ in range(4):
        assert_same_step(step, WAITING[name], (x,), [x])
    assert ran_a_graph(step)
    assert f"runs `{name}`, which waits for the device" in step.gs_report.refused[0]


@pytest.mark.usefixtures("never_captured")
def test_neither_half_is_captured_if_attention_keeps_its_seed_on_the_host(device):
    def attend(x):
        if torch.overrides.has_torch_function([x]):
            return torch.overrides.handle_torch_function(attend, [x], x)
        return torch.ops.aten._scaled_dot_product_efficient_attention(x, x, x, None, True, 0.5)[0]

    def loss(x):
        return attend(x * 2)

    attend.__module__ = F.__name__  # One torch function, which shows only its output.
    x, step = torch.randn(1, 2, 8, 8, device=device), gs.compile(loss, cuda_graphs=True)
    with cuda_kernels():
        for seed in range(4):
            assert_close(*[(torch.manual_seed(seed), each(x))[1] for each in (step, loss)], 1e-5)
    assert "keeps the seed of its dropout on the host" in step.gs_report.refused[0]


@on_a_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_attention_trains_under_cuda_graphs(rate, dtype):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=rate)

    x, step = (
        torch.randn(1, 2, 8, 8, device="cuda", dtype=dtype, requires_grad=True),
        gs.compile(attend, cuda_graphs=True),
    )
    for _ in range(5):
        assert_same_step(step, attend, (x,), [x], 1e-2)
