"""The default loss of segmentation."""

import math

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pipeline.runtime.distributed import all_reduce_sum

_SMOOTHING = 1e-5
# This limits each float32 temporary of an eager call to 16 MiB.
_MAX_CHUNK_ELEMENTS = 1 << 22


class DiceCE(nn.Module):
    """The sum of cross-entropy and the Dice loss without the background, computed from logits.

    Both terms are pooled over the batch, and in training over all ranks, so a label that is
    absent from one patch incurs no separate Dice penalty.

    The arithmetic is float32, also for 16-bit logits. `torch.compile` fuses the conversion and the
    one-hot encoding into the sums. An eager call processes large logits in chunks, which the
    backward pass recomputes, so that neither is allocated for the full batch.

    Args:
        sigmoid: Whether each channel is an independent binary class. A single channel always is.
    """

    def __init__(self, sigmoid: bool = False) -> None:
        super().__init__()
        self.sigmoid = sigmoid

    def forward(self, logits: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the loss as a scalar.

        Args:
            logits: The output of the network, in any floating-point dtype and memory format.
            target: Class indices in one channel, or one channel per channel of `logits`.
            mask: One value per voxel of the batch, with or without a channel axis. Where it is 0,
                the values of `logits` and `target` have no effect, even if they are NaN.

        Raises:
            ValueError: If the channels are independent and `target` has another shape.
        """
        logits, target = logits.flatten(2), target.flatten(2)
        batch_size, channel_count, voxel_count = logits.shape
        if (self.sigmoid or channel_count == 1) and target.shape != logits.shape:
            message = f"sigmoid requires a target with {channel_count} channels"
            raise ValueError(f"{message}, got shape {tuple(target.shape)}")
        tensors = [logits, target]
        if mask is not None:
            tensors.append(mask.reshape(batch_size, 1, voxel_count).bool())
        if torch.compiler.is_compiling() or logits.numel() <= _MAX_CHUNK_ELEMENTS:
            sums = self._compute_sums(*tensors)
        else:
            chunk_voxels = math.ceil(_MAX_CHUNK_ELEMENTS / (batch_size * channel_count))
            chunk_sums = [
                checkpoint(
                    self._compute_sums, *chunks, use_reentrant=False, preserve_rng_state=False
                )
                for chunks in zip(
                    *(tensor.split(chunk_voxels, 2) for tensor in tensors), strict=True
                )
            ]
            sums = torch.stack(chunk_sums).sum(0)
        sums = all_reduce_sum(sums) if sums.requires_grad else sums
        intersection, cardinality = sums[2:].chunk(2)
        dice = (2 * intersection + _SMOOTHING) / (cardinality + _SMOOTHING)
        return sums[0] / sums[1].clamp(min=1) + 1 - dice.mean()

    def _compute_sums(self, logits: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the cross-entropy, the voxel count, the intersections and the cardinalities."""

        def apply_mask(tensor: Tensor) -> Tensor:
            return tensor if mask is None else torch.where(mask, tensor, 0)

        batch_size, channel_count, voxel_count = logits.shape
        dtype = torch.promote_types(logits.dtype, torch.float32)
        # With few channels, a reduction is vectorized only if the voxels are contiguous.
        logits, target = apply_mask(logits.contiguous().to(dtype)), target.to(dtype)
        if target.shape[1] == 1 and channel_count > 1:
            classes = torch.arange(channel_count, dtype=dtype, device=target.device)
            target = (target == classes.view(1, -1, 1)).to(dtype)
        target = apply_mask(target)
        if self.sigmoid or channel_count == 1:
            voxel_losses = nn.functional.binary_cross_entropy_with_logits(
                logits, target, reduction="none"
            )
            cross_entropy = apply_mask(voxel_losses).sum() / channel_count
            probabilities, channel_slice = apply_mask(logits.sigmoid()), slice(None)
        else:
            log_probabilities = logits.log_softmax(1)
            cross_entropy, channel_slice = -(log_probabilities * target).sum(), slice(1, None)
            probabilities = apply_mask(log_probabilities.exp())
        included_count = (
            logits.new_full((), batch_size * voxel_count) if mask is None else mask.sum()
        )
        intersection = (probabilities * target).sum((0, 2))[channel_slice]
        cardinality = (probabilities.sum((0, 2)) + target.sum((0, 2)))[channel_slice]
        scalars = torch.stack([cross_entropy, included_count.to(dtype)])
        return torch.cat([scalars, intersection, cardinality])
