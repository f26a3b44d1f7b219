import pytest


@pytest.fixture(autouse=True)
def close_everything():
    from decodekit_widgets import viewer

    yield
    for opened in list(viewer._open):
        opened.close()
