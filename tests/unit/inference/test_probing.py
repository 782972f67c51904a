"""Tests of the measured strides and receptive fields, against networks in which they are known."""

import pytest
import torch
from monai.networks.nets import UNet
from torch import nn

from pipeline.core.errors import PipelineError
from pipeline.inference.probing import NetworkProbe


def create_probe(network, patch_shape):
    @torch.no_grad()
    def predict_batch(inputs):
        try:
            return network.eval()(*inputs)
        except RuntimeError as error:
            raise PipelineError(str(error)) from None

    free_axes = [axis for axis, length in enumerate(patch_shape) if length > 1]
    return NetworkProbe(predict_batch, [torch.zeros(1, 1, *patch_shape)], free_axes)


def test_size_multiples_are_the_total_strides():
    network = UNet(3, 1, 2, (2, 2, 2, 2), ((1, 2, 2), (1, 2, 2), (2, 1, 2)))
    assert create_probe(network, (8, 16, 16)).find_size_multiples() == [2, 4, 8]


def test_axis_of_a_fixed_length_does_not_grow():
    assert create_probe(nn.Linear(8, 8), (1, 12, 8)).find_size_multiples() == [0, 1, 0]


def test_exact_overlap_is_twice_the_receptive_radius():
    network = nn.Sequential(
        nn.Conv3d(1, 4, (1, 3, 5), padding="same"),
        nn.BatchNorm3d(4),
        nn.LeakyReLU(),
        nn.Conv3d(4, 2, 3, padding="same", dilation=(1, 2, 1)),
    )
    settings = create_probe(network, (8, 16, 24)).find_exact_windows()
    assert (settings.overlap, settings.is_blended) == ([2 / 8, 6 / 16, 6 / 24], False)


def test_radius_of_a_strided_network_is_that_of_its_worst_position():
    network = nn.Sequential(nn.Conv3d(1, 2, 4, 4), nn.ConvTranspose3d(2, 2, 4, 4))
    assert create_probe(network, (16, 16, 16)).find_exact_windows().overlap == [6 / 16] * 3


@pytest.mark.parametrize(
    "layer", [nn.InstanceNorm3d(2), nn.GroupNorm(1, 2), nn.Conv3d(2, 2, (1, 1, 9), padding="same")]
)
def test_network_with_a_large_receptive_field_has_no_exact_windows(layer):
    network = nn.Sequential(nn.Conv3d(1, 2, 1), layer)
    assert create_probe(network, (16, 16, 16)).find_exact_windows() is None


def test_saturated_network_has_no_exact_windows():
    network = nn.Sequential(nn.Conv3d(1, 2, 9, padding="same"), nn.Threshold(1e9, 0))
    assert create_probe(network, (16, 16, 16)).find_exact_windows() is None


def test_sizes_are_probed_with_valid_labels():
    class LabelNetwork(nn.Module):
        def forward(self, labels):
            return nn.functional.one_hot(labels[:, 0].long(), 2).movedim(-1, 1)

    assert create_probe(LabelNetwork(), (8, 8, 8)).find_size_multiples() == [1, 1, 1]
