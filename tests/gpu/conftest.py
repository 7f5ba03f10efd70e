import pytest

from fedseg.support.devices import count_usable_gpus


@pytest.fixture(scope="session", autouse=True)
def require_gpu():
    if not count_usable_gpus("auto"):
        pytest.skip("needs a GPU")
