"""The effects of `allow_tf32` and `deterministic` on a GPU."""

import pytest
import torch
from helpers import write_config
from torch.nn import functional

from pipeline.config.loading import load_config
from pipeline.core.errors import PipelineError
from pipeline.models.devices import configure_backends

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
# The relative error of a long dot product is about 3e-4 in TF32, and below 1e-5 in float32.
TF32_ERROR_THRESHOLD = 5e-5


def configure_from_keys(directory, **values):
    overrides = {f"Trainer.{key}": value for key, value in values.items()}
    return configure_backends(load_config(write_config(directory, overrides)).Trainer)


def compute_relative_error(operation, *shapes):
    generator = torch.Generator().manual_seed(0)
    operands = [torch.randn(shape, generator=generator) for shape in shapes]
    expected = operation(*(operand.double() for operand in operands))
    actual = operation(*(operand.cuda() for operand in operands)).cpu()
    return (actual - expected).norm() / expected.norm()


@pytest.mark.parametrize("allow_tf32", [None, False, True])
def test_matrix_product_uses_tf32_only_if_allowed(tmp_path, allow_tf32):
    has_tf32 = torch.cuda.get_device_capability()[0] >= 8
    with configure_from_keys(tmp_path, allow_tf32=allow_tf32):
        error = compute_relative_error(torch.matmul, (512, 512), (512, 512))
    assert (error > TF32_ERROR_THRESHOLD) == bool(allow_tf32 and has_tf32)


def test_convolution_has_float32_precision_without_tf32(tmp_path):
    with configure_from_keys(tmp_path, allow_tf32=False):
        error = compute_relative_error(functional.conv3d, (2, 32, 16, 16, 16), (32, 32, 3, 3, 3))
    assert error < TF32_ERROR_THRESHOLD


def test_deterministic_sums_are_bit_identical(tmp_path):
    values = torch.randn(1 << 20, device="cuda")
    indices = torch.randint(4, values.shape, device="cuda")
    with configure_from_keys(tmp_path, deterministic=True):
        sums = [values.new_zeros(4).index_add_(0, indices, values) for _ in range(5)]
    assert all(torch.equal(other_sum, sums[0]) for other_sum in sums)


def test_nondeterministic_backward_pass_is_rejected(tmp_path):
    image = torch.randn(1, 1, 4, 4, 4, device="cuda", requires_grad=True)
    with (
        pytest.raises(PipelineError, match=r"^Trainer.deterministic: .* avg_pool3d_backward"),
        configure_from_keys(tmp_path, deterministic=True),
    ):
        functional.avg_pool3d(image, 2).sum().backward()
