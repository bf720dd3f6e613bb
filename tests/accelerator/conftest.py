"""These tests run on this machine's accelerator, or on its CPU if it has none."""

import pytest

from rl_core.device import Device


@pytest.fixture(scope="session")
def device():
    found = Device.find()
    found.activate()
    return found


@pytest.fixture(params=["bfloat16", "float32"])
def dtype(request):
    return request.param
