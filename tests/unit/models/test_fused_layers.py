"""The fused layers and blocks for a CPU, compared with torch's and MONAI's in float64."""

import copy
import multiprocessing
import subprocess
import sys

import pytest
import torch
from monai.networks.blocks import UnetUpBlock
from monai.networks.nets import DynUNet, UNet
from torch import nn

from pipeline.models.layers import apply_memory_format
from pipeline.models.nnunet import NnUNet
from pipeline.models.winograd import convolve_winograd


@pytest.fixture(params=[1, 2])
def thread_count(request):
    previous_count = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(previous_count)


def compute_results(module, inputs, order):
    """Return the output, the buffers and the gradients of a loss with derivatives below `order`."""
    inputs = inputs.clone().requires_grad_(order > 0)
    with torch.set_grad_enabled(order > 0):
        output = module(inputs).mul_(2)  # An activation may modify the output in place.
    if order == 0:
        return [output, inputs]
    coefficients = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    loss = (output * coefficients).square().sum()
    if order == 2:
        loss = torch.autograd.grad(loss, inputs, create_graph=True)[0].square().sum()
    return [output, *module.buffers(), *torch.autograd.grad(loss, [inputs, *module.parameters()])]


def assert_matches_reference(module, inputs, order, tolerance=1e-5):
    expected_tensors = compute_results(copy.deepcopy(module).double(), inputs.double(), order)
    module = apply_memory_format(copy.deepcopy(module), is_channels_last=True)
    for actual, expected in zip(
        compute_results(module, inputs, order), expected_tensors, strict=True
    ):
        assert actual.shape == expected.shape
        assert (actual - expected).double().norm() <= tolerance * expected.double().norm()


def create_dynunet(norm_name, spatial_dims=3):
    torch.manual_seed(0)
    kernel_sizes = [[1, 3, 3][-spatial_dims:], 3, 3]
    strides = [1, [1, 2, 2][-spatial_dims:], 2]
    network = DynUNet(
        spatial_dims, 1, 3, kernel_sizes, strides, strides[1:], [16, 16, 16], norm_name=norm_name
    )
    with torch.no_grad():
        for tensor in (*network.parameters(), *network.buffers()):
            if tensor.ndim == 1:
                tensor.uniform_(0.5, 1.5)
    return network


@pytest.mark.parametrize("shape", [(1, 1, 1), (8, 12, 5), (13, 22, 75)])
def test_winograd_convolution_equals_torch(shape, thread_count):
    torch.manual_seed(0)
    inputs = [torch.randn(2, *shape, channel_count).movedim(-1, 1) for channel_count in (9, 4)]
    weight, bias = torch.randn(10, 13, 3, 3, 3), torch.randn(10)
    expected = nn.functional.conv3d(torch.cat(inputs, 1), weight, bias, padding=1)
    actual = convolve_winograd(inputs, weight, bias, negative_slope=0.1)
    torch.testing.assert_close(actual, nn.functional.leaky_relu(expected, 0.1), atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    "arguments", [(3, 2, 1, 1), ((1, 2, 2), (1, 2, 2)), ((4, 2, 5), 3, (1, 0, 3), (0, 2, 1), 2)]
)
@pytest.mark.parametrize("channel_count", [6, 42])
def test_transposed_convolution_equals_torch(arguments, channel_count):
    layer = nn.ConvTranspose3d(4, channel_count, *arguments)
    assert_matches_reference(layer, torch.randn(1, 4, 3, 4, 9), 0)


def test_large_decoder_block_equals_monai():
    torch.manual_seed(0)
    block = UnetUpBlock(3, 8, 64, 3, 1, 2, "batch").eval()
    inputs = torch.randn(1, 8, 4, 14, 14), torch.randn(1, 8, 28, 28, 64).movedim(-1, 1)
    with torch.no_grad():
        expected = block(*inputs)
        actual = apply_memory_format(block, is_channels_last=True)(*inputs)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "norm_name", ["batch", "instance", ("instance", {"affine": True}), ("group", {"num_groups": 2})]
)
@pytest.mark.parametrize(("is_training", "order"), [(True, 1), (False, 0), (False, 1), (True, 2)])
def test_dynunet_equals_monai(norm_name, is_training, order):
    network = create_dynunet(norm_name).train(is_training)
    assert_matches_reference(network, torch.randn(2, 1, 8, 12, 16), order, tolerance=1e-4)


@pytest.mark.parametrize("order", [0, 1])
def test_2d_dynunet_equals_monai(order):
    network = create_dynunet("batch", spatial_dims=2).train(order > 0)
    assert_matches_reference(network, torch.randn(2, 1, 32, 36), order, tolerance=1e-4)


@pytest.mark.parametrize("norm", ["batch", "instance"])
@pytest.mark.parametrize("adn_ordering", ["NDA", "AN"])
@pytest.mark.parametrize("order", [0, 1])
def test_unet_equals_monai(norm, adn_ordering, order):
    torch.manual_seed(0)
    options = {"num_res_units": 1, "norm": norm, "bias": False, "adn_ordering": adn_ordering}
    network = UNet(3, 1, 3, (8, 16), (2,), **options).train(order > 0)
    assert_matches_reference(network, torch.randn(2, 1, 16, 32, 32), order, tolerance=1e-3)


@pytest.mark.parametrize("order", [0, 1])
def test_nnunet_equals_its_unfused_layers(order):
    torch.manual_seed(0)
    network = NnUNet(3, 1, 3, [16, 16], [3, 3], [1, 2], [2, 2], [2], bias=False).train(order > 0)
    assert_matches_reference(network, torch.randn(1, 1, 8, 16, 16), order, tolerance=1e-3)


def test_instance_norm_is_accurate_with_a_large_mean():
    inputs = (torch.randn(2, 9, 30, 31, 8) + 1000).movedim(-1, 1)
    assert_matches_reference(nn.InstanceNorm3d(8, affine=True), inputs, order=0, tolerance=1e-4)


def test_hooks_inside_a_block_receive_the_unfused_output():
    network, outputs = create_dynunet("batch").eval(), []
    network.upsamples[0].conv_block.norm1.register_forward_hook(
        lambda *args: outputs.append(args[2].clone())
    )
    inputs = torch.randn(1, 1, 4, 12, 16)
    with torch.no_grad():
        network(inputs)
        apply_memory_format(network, is_channels_last=True)(inputs)
    expected, actual = outputs
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_results_are_reproducible_and_independent_of_the_batch(thread_count):
    network = apply_memory_format(create_dynunet("instance"), is_channels_last=True)
    inputs = torch.randn(3, 1, 8, 20, 24)
    first, second = (compute_results(network, inputs, order=1) for _ in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    with torch.no_grad():
        torch.testing.assert_close(network(inputs)[1:2], network(inputs[1:2]), atol=1e-5, rtol=0)


@pytest.mark.parametrize("shape", [(2, 8, 6, 6, 6), (2, 16, 2, 6, 6)])
def test_invalid_input_shape_raises_the_error_of_torch(shape):
    layer = apply_memory_format(nn.Conv3d(16, 16, 3), is_channels_last=True)
    with pytest.raises(RuntimeError, match=r"channels|Kernel size"):
        layer(torch.zeros(shape))


def test_channels_first_format_disables_the_kernels():
    network = apply_memory_format(create_dynunet("batch"), is_channels_last=True)
    network, outputs = apply_memory_format(network, is_channels_last=False), []
    network.input_block.register_forward_hook(lambda *args: outputs.append(args[2]))
    outputs.append(network(torch.randn(2, 1, 4, 12, 16)))
    assert all(output.is_contiguous() for output in outputs)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("thread_count", [1], indirect=True)
def test_forked_process_runs_a_layer_after_its_parent(thread_count):
    inputs = torch.randn(1, 16, 16, 16, 8).movedim(-1, 1)
    arguments = nn.InstanceNorm3d(8), inputs, 0
    assert_matches_reference(*arguments)
    context = multiprocessing.get_context("fork")
    process = context.Process(target=assert_matches_reference, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == 0


def test_starting_numba_preserves_the_state_of_the_process():
    program = """
import multiprocessing, psutil, torch
from pipeline.models.cpu_kernels import is_available
torch.set_num_threads(1)
torch.ones(1 << 16).sum()
is_available()
assert torch.get_num_threads() == 1
assert multiprocessing.get_start_method(allow_none=True) is None
assert not psutil.Process().children()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
