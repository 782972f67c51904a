"""The members' networks on a GPU, compared with plain modules on the CPU."""

import logging

import pytest
import torch
from member_helpers import create_ensemble, predict_with_flips

from pipeline import PipelineError
from pipeline.inference import compilation, members
from pipeline.runtime.logs import capture_log_messages

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

WINDOW_SHAPE = (128, 128, 128)


def assert_output_close(output, expected, autocast):
    assert output.is_cuda
    assert (output.float().cpu() - expected).norm() <= (
        0.03 if autocast else 0.005
    ) * expected.norm()


@pytest.mark.parametrize("autocast", [False, True])
def test_resident_and_swapped_members_are_identical(monkeypatch, autocast):
    options = {"member_count": 3, "mirror_axes": (0, 2), "device": "cuda:0", "autocast": autocast}
    resident_networks, modules = create_ensemble(**options)
    monkeypatch.setattr(members, "get_free_device_memory", lambda _: 0)
    swapped_networks, _ = create_ensemble(**options)
    windows = torch.randint(-100, 100, (3, 1, 16, 24, 32), dtype=torch.int16)
    for index in (2, 0, 1):
        output = resident_networks.predict_batch(index, [windows])
        assert_output_close(output, predict_with_flips(modules[index], windows, (2, 4)), autocast)
        torch.testing.assert_close(swapped_networks.predict_batch(index, [windows]), output)


def test_large_windows_are_batched_without_synchronization():
    networks, _ = create_ensemble(member_count=2, device="cuda:0", autocast=True)
    assert networks.get_batch_size(WINDOW_SHAPE) == 2
    windows = torch.randn(2, 1, *WINDOW_SHAPE)
    networks.warm_up([windows[:1]])
    torch.cuda.set_sync_debug_mode("error")
    try:
        networks.predict_batch(1, [windows])
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_rejected_window_is_named():
    networks, _ = create_ensemble(device="cuda:0", autocast=True)
    with pytest.raises(PipelineError, match="window of 5x6x8"):
        networks.predict_batch(0, [torch.zeros(1, 1, 5, 6, 8)])


@pytest.mark.parametrize("autocast", [False, True])
def test_compiled_members_equal_their_modules(autocast):
    networks, modules = create_ensemble(member_count=2, device="cuda:0", autocast=autocast)
    networks.expect_windows(WINDOW_SHAPE, compilation.MIN_COMPILED_VOXELS // 128**3)
    windows = torch.randn(2, 1, *WINDOW_SHAPE)
    with capture_log_messages() as messages:
        for index in (0, 1, 0, 1):
            expected = predict_with_flips(modules[index], windows)
            assert_output_close(networks.predict_batch(index, [windows]), expected, autocast)
    assert [level for level, _ in messages] == [logging.INFO], messages
