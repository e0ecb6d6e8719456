import pytest

from graphsurgeon._memory import rehearsal, timing


@pytest.fixture(autouse=True)
def counted_prices(monkeypatch):
    """No test hangs on a clock."""
    monkeypatch.setattr(rehearsal, "measured_seconds", lambda key, kernel, *_: timing.counted_seconds(kernel))
