import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Hypothesis also draws the constants of whatever modules are loaded, so examples would depend on the order of tests.
providers.is_local_module_file = lambda _: False
torch.set_num_threads(1)  # The models are tiny, and the tests run in parallel.


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(
    params=["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA"))]
)
def device(request):
    return request.param
