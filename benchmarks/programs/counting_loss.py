"""A loss that reports each training step to the progress counter."""

from monai.losses import DiceCELoss
from progress_counter import increment_counter

WARMUP_STEP_COUNT = 5


class CountingLoss(DiceCELoss):
    def __init__(self):
        super().__init__(to_onehot_y=True, softmax=True)
        self.step_count = 0

    def forward(self, output, target):
        if output.requires_grad:
            self.step_count += 1
            if self.step_count > WARMUP_STEP_COUNT:
                increment_counter(1)
        return super().forward(output, target)
