import pytest

import moorage


@pytest.fixture(autouse=True)
def pool():
    moorage.torch.install(cpu=True)
    return moorage.torch.default_pool("cpu")
