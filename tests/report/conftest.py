import pytest

from tests.report.browsers import Chromium, Firefox


@pytest.fixture(scope="session", params=[Chromium, Firefox], ids=["chromium", "firefox"])
def started(request, tmp_path_factory):
    made = request.param.start(tmp_path_factory.mktemp("browser"))
    if made is None:
        pytest.skip(f"needs {request.param.__name__}")
    yield made
    made.close()


@pytest.fixture
def browser(started):
    """A window that is 900 pixels wide."""
    started.resize(900, 700)
    return started


@pytest.fixture
def chromium(browser):
    if not isinstance(browser, Chromium):
        pytest.skip("needs the DevTools protocol")
    return browser
