"""Masked criteria, compared with the same criteria on the selected voxels."""

import pytest
import torch
from monai import losses
from torch import nn

from pipeline.training.masking import create_masked_criterion

CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 3.0])
SOFTMAX = {"softmax": True, "to_onehot_y": True}


def create_target(target_type):
    labels = torch.randint(3, (2, 1, 4, 5, 6))
    return {
        "indices": labels[:, 0],
        "labels": labels.float(),
        "channels": torch.rand(2, 3, 4, 5, 6),
        "binary": (labels > 0).float(),
    }[target_type]


@pytest.mark.parametrize(
    ("criterion", "target_type"),
    [
        (nn.L1Loss(), "channels"),
        (nn.MSELoss(reduction="sum"), "channels"),
        (nn.HuberLoss(reduction="none", delta=0.3), "channels"),
        (nn.SmoothL1Loss(), "channels"),
        (nn.BCEWithLogitsLoss(pos_weight=CLASS_WEIGHTS.view(3, 1, 1, 1)), "channels"),
        (nn.CrossEntropyLoss(), "indices"),
        (nn.CrossEntropyLoss(CLASS_WEIGHTS, ignore_index=1, label_smoothing=0.1), "indices"),
        (nn.CrossEntropyLoss(CLASS_WEIGHTS, reduction="none"), "indices"),
        (nn.CrossEntropyLoss(CLASS_WEIGHTS), "channels"),
        (nn.NLLLoss(reduction="sum"), "indices"),
        (losses.DiceLoss(**SOFTMAX, include_background=False, smooth_nr=0), "labels"),
        (losses.DiceLoss(sigmoid=True, squared_pred=True, jaccard=True), "channels"),
        (losses.DiceLoss(other_act=torch.exp, soft_label=True, reduction="none"), "channels"),
        (losses.GeneralizedDiceLoss(**SOFTMAX), "labels"),
        (losses.TverskyLoss(**SOFTMAX, alpha=0.3, beta=0.7), "labels"),
        (losses.DiceCELoss(**SOFTMAX, weight=CLASS_WEIGHTS, lambda_ce=0.5), "labels"),
        (losses.DiceCELoss(sigmoid=True), "binary"),
        (losses.FocalLoss(to_onehot_y=True, use_softmax=True, weight=CLASS_WEIGHTS), "labels"),
        (losses.FocalLoss(include_background=False, alpha=0.3, reduction="sum"), "channels"),
        (losses.DiceFocalLoss(**SOFTMAX, include_background=False, lambda_focal=2), "labels"),
        (losses.DiceFocalLoss(sigmoid=True, reduction="none"), "binary"),
    ],
)
def test_masked_criterion_equals_criterion_on_selected_voxels(criterion, target_type):
    torch.manual_seed(0)
    target, mask = create_target(target_type), torch.rand(2, 4, 5, 6) < 0.6
    output = torch.randn(2, 1 if target_type == "binary" else 3, 4, 5, 6)
    output = output.masked_fill(~mask[:, None], torch.nan).requires_grad_()

    def gather_voxels(tensor):
        voxels = tensor[mask] if tensor.ndim == 4 else tensor.movedim(1, -1)[mask].T
        return voxels[None, ..., None, None]

    def compute_masked_loss(mask):
        masked_target = target * (mask if target.ndim == 4 else mask[:, None])
        loss = create_masked_criterion(criterion)(output, masked_target, mask[:, None]).mean()
        return loss, *torch.autograd.grad(loss, output)

    expected_loss = criterion(gather_voxels(output), gather_voxels(target)).mean()
    expected_gradient = torch.autograd.grad(expected_loss, output)[0]
    torch.testing.assert_close(compute_masked_loss(mask), (expected_loss, expected_gradient))
    empty_loss, empty_gradient = compute_masked_loss(torch.zeros_like(mask))
    assert empty_loss == 0 and not empty_gradient.any()


def test_criterion_with_unknown_formula_has_no_masked_form():
    class RootLoss(nn.MSELoss):
        def forward(self, output, target):
            return super().forward(output, target).sqrt()

    assert create_masked_criterion(RootLoss()) is None
    assert create_masked_criterion(losses.FocalLoss(ignore_index=1)) is None
