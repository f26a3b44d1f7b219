import pytest


@pytest.fixture(autouse=True)
def close_everything():
    from decodekit_widgets import display

    yield
    for opened in list(display._open):
        opened.close()
