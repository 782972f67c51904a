"""Tests of batching, weight residency, errors and compilation, against plain torch modules."""

import logging

import pytest
import torch
from member_helpers import SmallUNet, create_ensemble, predict_with_flips
from torch import nn

from pipeline import PipelineError
from pipeline.inference import compilation, members
from pipeline.models import network
from pipeline.runtime.logs import capture_log_messages

WINDOW_SHAPE = (4, 6, 8)


def create_windows(window_count=3, shape=WINDOW_SHAPE):
    return torch.randn(window_count, 1, *shape, generator=torch.Generator().manual_seed(1))


@pytest.fixture
def batch_sizes(monkeypatch):
    """The batch size of each call of a `SmallUNet`."""
    sizes, forward = [], SmallUNet.forward

    def record_size(module, image):
        sizes.append(len(image))
        return forward(module, image)

    monkeypatch.setattr(SmallUNet, "forward", record_size)
    return sizes


@pytest.mark.parametrize("mirror_axes", [(), (1,), (0, 1, 2)])
@pytest.mark.parametrize("free_bytes", [0, 1 << 30], ids=["swapped", "resident"])
def test_each_member_equals_its_module(monkeypatch, mirror_axes, free_bytes):
    monkeypatch.setattr(members, "get_free_device_memory", lambda _: free_bytes)
    networks, modules = create_ensemble(member_count=3, mirror_axes=mirror_axes)
    windows = (create_windows() * 10).abs().to(torch.uint16)
    for index in (2, 0, 1, 0):
        expected = predict_with_flips(modules[index], windows, [axis + 2 for axis in mirror_axes])
        torch.testing.assert_close(networks.predict_batch(index, [windows]), expected)


def test_resident_members_do_not_reload_their_weights(monkeypatch):
    monkeypatch.setattr(members, "get_free_device_memory", lambda _: 1 << 30)
    networks, _ = create_ensemble(member_count=2)
    monkeypatch.delattr(nn.Module, "load_state_dict")
    assert not torch.equal(*(networks.predict_batch(index, [create_windows()]) for index in (0, 1)))


@pytest.mark.parametrize(
    ("shape", "expected_sizes"), [((32, 32, 16), [16]), ((32, 48, 48), [2] * 4)]
)
def test_windows_and_flips_share_calls(batch_sizes, shape, expected_sizes):
    networks, (module,) = create_ensemble(mirror_axes=(0, 1, 2))
    windows = create_windows(networks.get_batch_size(shape), shape)
    output = networks.predict_batch(0, [windows])
    assert batch_sizes == expected_sizes  # There is no dry run.
    torch.testing.assert_close(output, predict_with_flips(module, windows, (2, 3, 4)))


@pytest.mark.parametrize(
    ("autocast", "mirror_axes", "expected_dtype"),
    [(False, (), torch.float32), (True, (), torch.bfloat16), (True, (0,), torch.float32)],
)
def test_only_a_model_with_autocast_computes_in_16_bits(
    monkeypatch, autocast, mirror_axes, expected_dtype
):
    monkeypatch.setattr(network, "select_autocast_dtype", lambda _: torch.bfloat16)
    networks, (module,) = create_ensemble(
        lambda: nn.Conv3d(1, 3, 3, padding=1), mirror_axes=mirror_axes, autocast=autocast
    )
    output = networks.predict_batch(0, [create_windows()])
    expected = predict_with_flips(module, create_windows(), [2] * len(mirror_axes))
    assert output.dtype == expected_dtype
    assert torch.allclose(output.float(), expected, atol=1e-5) != autocast
    torch.testing.assert_close(output.float(), expected, atol=0.03, rtol=0)


def test_2d_network_is_flipped_only_in_its_plane():
    networks, (module,) = create_ensemble(
        lambda: nn.Conv2d(1, 3, 3, padding=1), mirror_axes=(1, 2), patch_size=[4, 1, 8]
    )
    windows = create_windows(shape=(4, 1, 8))
    expected = predict_with_flips(module, windows[:, :, :, 0], [3])[:, :, :, None]
    torch.testing.assert_close(networks.predict_batch(0, [windows]), expected)


def test_rejected_window_is_named_and_changes_no_later_result():
    networks, _ = create_ensemble()
    expected = networks.predict_batch(0, [create_windows()])
    with pytest.raises(PipelineError, match="network fails on a window of 5x6x8"):
        networks.predict_batch(0, [create_windows(shape=(5, 6, 8))])
    networks.warm_up([create_windows(1)])
    assert torch.equal(networks.predict_batch(0, [create_windows()]), expected)


def test_output_of_another_shape_is_rejected():
    networks, _ = create_ensemble(lambda: nn.Conv3d(1, 3, 3))
    with pytest.raises(PipelineError, match=r"window of 4x6x8 .* to 3x3x2x4x6"):
        networks.predict_batch(0, [create_windows()])


def test_network_that_requires_channels_first_and_modifies_its_input():
    class FlatteningNetwork(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Conv3d(1, 2, 1), nn.Conv3d(2, 3, 3, padding=1))

        def forward(self, image):
            features = self.layers(image.mul_(2))
            return features.view(len(image), -1).softmax(1).view_as(features)

    networks, (module,) = create_ensemble(FlatteningNetwork, mirror_axes=(2,))
    output = networks.predict_batch(0, [create_windows()])
    torch.testing.assert_close(output, predict_with_flips(module, create_windows(), [4]))


@pytest.fixture
def run_compiled(monkeypatch):
    """A function that predicts three cases with a replacement of `torch.compile`."""
    shape = (32, 64, 64)  # A batch has two windows.
    monkeypatch.setattr(compilation, "supports_compilation", lambda _: True)
    monkeypatch.setattr(compilation, "MIN_COMPILED_VOXELS", 10 * 32 * 64 * 64)

    def predict_cases(compile_module):
        monkeypatch.setattr(torch, "compile", lambda module, **_: compile_module(module))
        networks, modules = create_ensemble(member_count=2)
        windows = create_windows(3, shape)
        expected_outputs = [predict_with_flips(module, windows) for module in modules]
        with capture_log_messages() as messages:
            for _ in range(3):
                for _ in modules:
                    networks.expect_windows(shape, len(windows))
                for index, expected in enumerate(expected_outputs):
                    outputs = [networks.predict_batch(index, [batch]) for batch in windows.split(2)]
                    torch.testing.assert_close(torch.cat(outputs), expected, atol=1e-4, rtol=1e-4)
        return [message for level, message in messages if level == logging.WARNING]

    return predict_cases


def test_full_batches_are_compiled_once_the_work_repays_it(monkeypatch, run_compiled):
    monkeypatch.setattr(members, "get_free_device_memory", lambda _: 1 << 30)
    compile_module, graphs, compiled_batch_sizes = torch.compile, [], []

    def backend(graph, example_inputs):
        def run_graph(*inputs):
            outputs = graph(*inputs)
            compiled_batch_sizes.append(len(outputs[0]))
            return outputs

        graphs.append(graph)
        return run_graph

    assert not run_compiled(lambda module: compile_module(module, backend=backend, fullgraph=True))
    assert compiled_batch_sizes == [2] * 4  # These are both members in the last two cases.
    assert len(graphs) == 1


def test_compiled_network_with_another_result_is_not_used(run_compiled):
    (warning,) = run_compiled(lambda module: lambda image: 1.1 * module(image))
    assert "differs from the eager one by 10.0%" in warning


@pytest.mark.parametrize("successful_call_count", [0, 1])
def test_compilation_failure_falls_back_to_eager(run_compiled, successful_call_count):
    remaining_calls = [None] * successful_call_count

    def run_module(module, image):
        remaining_calls.pop()
        return module(image)

    (warning,) = run_compiled(lambda module: lambda image: run_module(module, image))
    assert "torch.compile failed with IndexError" in warning
