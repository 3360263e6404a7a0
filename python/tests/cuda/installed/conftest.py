"""These run on a GPU, and under scripts/with-runtime-double, where only copies move data."""

import gc

import pytest
import torch

import moorage

moorage.torch.install()


@pytest.fixture(autouse=True)
def pool():
    gc.collect()
    torch.cuda.init()
    moorage.torch.empty_cache()
    return moorage.torch.default_pool("cuda")
