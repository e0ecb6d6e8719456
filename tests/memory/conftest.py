import pytest

from graphsurgeon._train.memory import backward_log, timing


@pytest.fixture(autouse=True)
def counted_prices(monkeypatch):
    """No test hangs on a clock."""
    monkeypatch.setattr(backward_log, "measured_seconds", lambda key, kernel, *_: timing.counted_seconds(kernel))
