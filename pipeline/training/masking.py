"""Applies criteria to the voxels of a mask.

The masked value of a criterion is its value on one sample that contains the selected voxels of the
entire batch, or 0 if the mask is empty. `select_voxels` builds that sample for any criterion, but
its shape depends on the mask. `create_masked_criterion` returns an equivalent with fixed shapes
for the criteria whose formula is known.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.tasks.losses import DiceCE

type MaskedCriterion = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes an output, a target that is 0 outside the mask, and a boolean mask with one channel."""

_ELEMENTWISE_CRITERIA = (
    nn.BCELoss,
    nn.BCEWithLogitsLoss,
    nn.HuberLoss,
    nn.L1Loss,
    nn.MSELoss,
    nn.SmoothL1Loss,
)


def select_voxels(tensor: Tensor, mask: Tensor) -> Tensor:
    """Gather the voxels of a batch where `mask` is true into one sample with one row."""
    voxels = tensor.movedim(1, 0)[:, mask[:, 0]]
    return voxels.reshape(1, *voxels.shape, *[1] * (tensor.ndim - 3))


def encode_one_hot(labels: Tensor, class_count: int) -> Tensor:
    """Convert class indices with one channel to `class_count` float32 channels."""
    classes = torch.arange(class_count, device=labels.device)
    return (labels == classes.view(-1, *[1] * (labels.ndim - 2))).float()


def create_masked_criterion(criterion: Any) -> MaskedCriterion | None:
    """Return the masked form of `criterion`, or None if it requires `select_voxels`.

    Types must match exactly, because a subclass may compute another formula.
    """
    criterion_type = type(criterion)
    if isinstance(criterion, DiceCE):
        return criterion
    if criterion_type in _ELEMENTWISE_CRITERIA:
        return partial(_compute_elementwise, _copy_unreduced(criterion), criterion.reduction)
    if criterion_type in (nn.CrossEntropyLoss, nn.NLLLoss):
        return partial(_compute_cross_entropy, _copy_unreduced(criterion), criterion.reduction)
    # MONAI's classes are identified by name, because importing MONAI takes seconds.
    is_monai = criterion_type.__module__.startswith("monai.losses.")
    if not is_monai or getattr(criterion, "ignore_index", None) is not None:
        return None
    match criterion_type.__name__:
        case "DiceLoss" | "GeneralizedDiceLoss" | "TverskyLoss":
            overlap_criterion = copy.copy(criterion)
            overlap_criterion.sigmoid = overlap_criterion.softmax = False
            overlap_criterion.other_act, overlap_criterion.to_onehot_y = None, False
            return partial(_compute_overlap, criterion, overlap_criterion)
        case "FocalLoss":
            return partial(_compute_focal, _copy_unreduced(criterion), criterion.reduction)
        case "DiceCELoss":
            parts = criterion.dice, criterion.cross_entropy, criterion.binary_cross_entropy
            masked_parts = [create_masked_criterion(part) for part in parts]
            if all(masked_parts):
                return partial(_compute_dice_cross_entropy, criterion, masked_parts)
        case "DiceFocalLoss":
            masked_parts = list(map(create_masked_criterion, (criterion.dice, criterion.focal)))
            return partial(_compute_dice_focal, criterion, masked_parts)
    return None


def _copy_unreduced(criterion: Any) -> Any:
    """Return a copy of `criterion` that shares its buffers, and returns a value for each voxel."""
    unreduced_criterion = copy.copy(criterion)
    unreduced_criterion.reduction = "none"
    return unreduced_criterion


def _compute_elementwise(
    criterion: Any, reduction: str, output: Tensor, target: Tensor, mask: Tensor
) -> Tensor:
    # Unlike a product, `where` also excludes NaN and infinity from the value and the gradient.
    loss_sum = torch.where(mask, criterion(torch.where(mask, output, 0), target), 0).sum()
    return (
        loss_sum if reduction == "sum" else loss_sum / (mask.sum() * output.shape[1]).clamp(min=1)
    )


def _compute_cross_entropy(
    criterion: Any, reduction: str, output: Tensor, target: Tensor, mask: Tensor
) -> Tensor:
    losses, mask = criterion(torch.where(mask, output, 0), target), mask[:, 0]
    loss_sum, voxel_weights = torch.where(mask, losses, 0).sum(), mask
    if reduction == "sum":
        return loss_sum
    if reduction == "mean" and not target.is_floating_point():
        voxel_weights = mask & (target != criterion.ignore_index)
        if criterion.weight is not None:
            voxel_weights = voxel_weights * criterion.weight[target]
    return loss_sum / torch.where(mask.any(), voxel_weights.sum(), 1)


def _encode_target(criterion: Any, output: Tensor, target: Tensor) -> Tensor:
    """Apply the `to_onehot_y` option of a MONAI criterion."""
    if not criterion.to_onehot_y or output.shape[1] == 1:
        return target
    if target.shape[1] != 1:
        raise ValueError(f"to_onehot_y requires 1 target channel, got {target.shape[1]}")
    return encode_one_hot(target.long(), output.shape[1])


def _compute_focal(
    criterion: Any, reduction: str, output: Tensor, target: Tensor, mask: Tensor
) -> Tensor:
    losses = torch.where(mask, criterion(torch.where(mask, output, 0), target), 0)
    # MONAI's `sum` is the sum over the channels of the mean over the voxels.
    return losses.sum() / (mask.sum() * (1 if reduction == "sum" else losses.shape[1])).clamp(min=1)


def _compute_overlap(
    criterion: Any, overlap_criterion: Any, output: Tensor, target: Tensor, mask: Tensor
) -> Tensor:
    """Apply the activations of `criterion` first, so that masked voxels add 0 to every sum."""
    target = _encode_target(criterion, output, target)
    output, channel_count = torch.where(mask, output, 0), output.shape[1]
    output = output.sigmoid() if criterion.sigmoid else output
    output = output.softmax(1) if criterion.softmax and channel_count > 1 else output
    output = output if criterion.other_act is None else criterion.other_act(output)
    pooled_tensors = [
        torch.where(mask, tensor, 0).transpose(0, 1).flatten(1)[None] for tensor in (output, target)
    ]
    return torch.where(mask.any(), overlap_criterion(*pooled_tensors), 0)


def _compute_dice_cross_entropy(
    criterion: Any, masked_parts: list[Any], output: Tensor, target: Tensor, mask: Tensor
) -> Any:
    compute_dice, compute_entropy, compute_binary_entropy = masked_parts
    if output.shape[1] == 1:
        entropy = compute_binary_entropy(output, target, mask)
    else:
        entropy = compute_entropy(
            output, target[:, 0].long() if target.shape[1] == 1 else target, mask
        )
    return (
        criterion.lambda_dice * compute_dice(output, target, mask) + criterion.lambda_ce * entropy
    )


def _compute_dice_focal(
    criterion: Any, masked_parts: list[Any], output: Tensor, target: Tensor, mask: Tensor
) -> Any:
    target = _encode_target(criterion, output, target)
    dice, focal = (compute_part(output, target, mask) for compute_part in masked_parts)
    return criterion.lambda_dice * dice + criterion.lambda_focal * focal
