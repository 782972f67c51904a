import pytest

from pipeline.planning.budget import Hardware


@pytest.fixture
def fixed_hardware(monkeypatch):
    """Make `Hardware.from_device` return a 2-core CPU, so that plans are host-independent."""

    def describe_cpu(device, flops_per_second):
        return Hardware("2 CPU cores", flops_per_second, 4 << 30, is_gpu=False, use_autocast=False)

    monkeypatch.setattr(Hardware, "from_device", describe_cpu)
