"""DiceCE with masks and 16-bit logits, compared with its formula on the selected voxels."""

import pytest
import torch
from torch.nn import functional

from pipeline.tasks.losses import DiceCE


def compute_expected_loss(logits, target, mask, sigmoid):
    logits, target = (tensor.movedim(1, -1)[mask].double() for tensor in (logits, target))
    if sigmoid:
        cross_entropy = functional.binary_cross_entropy_with_logits(logits, target)
        probabilities = logits.sigmoid()
    else:
        classes = target[:, 0].long()
        cross_entropy = functional.cross_entropy(logits, classes)
        probabilities = logits.softmax(1)[:, 1:]
        target = functional.one_hot(classes, logits.shape[1])[:, 1:]
    dice = (2 * (probabilities * target).sum(0) + 1e-5) / ((probabilities + target).sum(0) + 1e-5)
    return (cross_entropy + 1 - dice.mean()).float()


def create_operands(shape, dtype, sigmoid):
    torch.manual_seed(0)
    logits = torch.randn(2, 3, *shape).to(dtype, memory_format=torch.channels_last_3d)
    target = torch.rand(2, 3, *shape).round() if sigmoid else torch.randint(3, (2, 1, *shape))
    return logits.requires_grad_(), target, torch.rand(2, *shape) < 0.7


@pytest.mark.parametrize("sigmoid", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_mask_equals_indexing_even_if_masked_values_are_invalid(dtype, sigmoid):
    logits, target, mask = create_operands((4, 5, 6), dtype, sigmoid)
    logits.detach().masked_fill_(~mask[:, None], torch.nan)
    target.masked_fill_(~mask[:, None], torch.nan if sigmoid else -100)
    losses = [
        DiceCE(sigmoid)(logits, target, mask[:, None]),
        compute_expected_loss(logits, target, mask, sigmoid),
    ]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in losses))


def test_empty_mask_gives_zero_loss_and_gradient():
    logits, target, mask = create_operands((4, 5, 6), torch.float32, sigmoid=False)
    loss = DiceCE()(logits, target, torch.zeros_like(mask))
    assert loss == 0
    assert not torch.autograd.grad(loss, logits)[0].any()


def test_large_logits_are_not_saved_in_float32():
    logits, target, mask = create_operands((80, 96, 96), torch.bfloat16, sigmoid=False)
    float32_sizes = []

    def record_size(tensor):
        float32_sizes.append(tensor.numel() if tensor.dtype == torch.float32 else 0)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        actual_loss = DiceCE()(logits, target.byte(), mask)
    assert max(float32_sizes) < 10
    losses = actual_loss, compute_expected_loss(logits, target, mask, sigmoid=False)
    torch.testing.assert_close(*losses)
    gradients = (torch.autograd.grad(loss * mask.sum(), logits) for loss in losses)
    torch.testing.assert_close(*gradients)


def test_loss_compiles_as_one_graph():
    logits, target, mask = create_operands((4, 5, 6), torch.bfloat16, sigmoid=False)
    compiled_loss = torch.compile(DiceCE(), backend="eager", fullgraph=True)
    expected_loss = compute_expected_loss(logits, target, mask, sigmoid=False)
    torch.testing.assert_close(compiled_loss(logits, target, mask), expected_loss)
