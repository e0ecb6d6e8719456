import gc

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from tests.invariants import check_every_pass
from tests.searches import is_drawn

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Hypothesis also draws the constants of whatever modules are loaded, so examples would depend on the order of tests.
providers.is_local_module_file = lambda _: False
torch.set_num_threads(1)  # The models are tiny, and the tests run in parallel.
check_every_pass()


def pytest_collection_modifyitems(config, items):
    def is_kept(item):
        return not (item.get_closest_marker("search") and hasattr(item, "callspec")) or is_drawn(item.name)

    if any("::" in argument for argument in config.args):
        return  # A test that is asked for by name runs.
    config.hook.pytest_deselected(items=[item for item in items if not is_kept(item)])
    items[:] = filter(is_kept, items)


def pytest_collection_finish():
    """Each full collection, and each search of the heap, would go through the half million objects of the imports."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(
    params=["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA"))]
)
def device(request):
    return request.param
