"""The Muon optimizer for convolutions, which orthogonalizes the update of each layer.

The method is Keller Jordan's. `torch.optim.Muon` accepts only matrices, needs a second optimizer
for the other parameters, and computes in bfloat16, which most CPUs emulate.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor
from torch.optim.adamw import adamw

# The quintic polynomial has a steep slope at 0, and its iterates then stay within 0.5 of 1.
_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
_NEWTON_SCHULZ_ITERATIONS = 5
# Updates are scaled to the typical RMS of Adam's, so that one learning rate suits both methods.
_ADAM_UPDATE_RMS = 0.2
_MIN_MUON_CHANNELS = 8


class Muon(torch.optim.Optimizer):
    """Muon for convolution kernels and matrices, and Adam for the other parameters.

    Adam updates biases, normalization layers, and layers with fewer than 8 input or output
    channels, such as the first and the last layer. Layers of one shape are updated as one batch.

    A step reads no value on the host. The learning rate of a group may be a scalar tensor, and the
    optimizer follows the protocol of torch's fused optimizers: if the attribute `found_inf` is a
    nonzero tensor, the step changes no parameter and no state, and if `grad_scale` is a tensor,
    the gradients are divided by it.

    Args:
        params: The parameters to optimize.
        lr: The learning rate of both methods.
        momentum: The Nesterov momentum of Muon, and `beta1` of Adam.
        weight_decay: The decoupled weight decay. It does not apply to the parameters of Adam.
    """

    _step_supports_amp_scaling = True  # `torch.amp.GradScaler` reads this attribute.

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: Annotated[float, Field(ge=0)] = 1e-2,
        momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9,
        weight_decay: Annotated[float, Field(ge=0)] = 0.01,
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            batches = defaultdict[tuple[Any, ...], list[Tensor]](list)
            for tensor in (tensor for tensor in group["params"] if tensor.grad is not None):
                uses_muon = tensor.ndim > 1 and min(tensor.shape[:2]) >= _MIN_MUON_CHANNELS
                muon_shape = tensor.shape if uses_muon else None
                batches[tensor.device, tensor.dtype, muon_shape].append(tensor)
            inputs = [getattr(self, name, None) for name in ("found_inf", "grad_scale")]
            for (device, _, muon_shape), parameters in batches.items():
                lr, found_inf, grad_scale = (
                    value.to(device) if isinstance(value, Tensor) else value
                    for value in (group["lr"], *inputs)
                )
                apply_update = self._apply_muon_update if muon_shape else self._apply_adam_update
                apply_update(parameters, group | {"lr": lr}, found_inf, grad_scale)

    def _apply_muon_update(
        self,
        parameters: list[Tensor],
        group: dict[str, Any],
        found_inf: Tensor | None,
        grad_scale: Tensor | None,
    ) -> None:
        for parameter in parameters:
            if not (state := self.state[parameter]):
                state["mean"] = torch.zeros_like(parameter)
        means = [self.state[parameter]["mean"] for parameter in parameters]
        gradients: list[Any] = [parameter.grad for parameter in parameters]
        lr, momentum = group["lr"], group["momentum"]

        # The batch has the memory order of the parameters, so that no operation transposes it.
        channel_axis = -1 if parameters[0].stride(1) == 1 else 1
        batch = torch.stack([gradient.movedim(1, channel_axis) for gradient in gradients])

        def unbind_layers(matrices: Tensor) -> list[Tensor]:
            return [tensor.movedim(channel_axis, 1) for tensor in matrices.view_as(batch)]

        batch.mul_(1 - momentum if grad_scale is None else (1 - momentum) / grad_scale)
        mean_decay = momentum
        if found_inf is not None:
            should_skip = found_inf.bool()
            batch.masked_fill_(should_skip, 0)
            lr, mean_decay = (torch.where(should_skip, *pair) for pair in ((0, lr), (1, momentum)))
        directions = unbind_layers(batch)
        torch._foreach_mul_(means, mean_decay)
        torch._foreach_add_(means, directions)
        torch._foreach_add_(directions, means, alpha=momentum)  # This is Nesterov's correction.

        updates = orthogonalize_matrix(batch.flatten(2)).contiguous()
        updates.mul_(lr * (_ADAM_UPDATE_RMS * max(updates.shape[1:]) ** 0.5))
        torch._foreach_mul_(parameters, 1 - lr * group["weight_decay"])
        torch._foreach_sub_(parameters, unbind_layers(updates))

    def _apply_adam_update(
        self,
        parameters: list[Tensor],
        group: dict[str, Any],
        found_inf: Tensor | None,
        grad_scale: Tensor | None,
    ) -> None:
        for parameter in parameters:
            if not (state := self.state[parameter]):
                mean, square = torch.zeros_like(parameter), torch.zeros_like(parameter)
                state.update(mean=mean, square=square, step=torch.zeros((), device=mean.device))
            # `load_state_dict` does not move step counters to the device of their parameter.
            state["step"] = state["step"].to(parameter.device)
        means, squares, steps = (
            [self.state[tensor][key] for tensor in parameters] for key in ("mean", "square", "step")
        )
        gradients: list[Any] = [parameter.grad for parameter in parameters]
        options = {"lr": group["lr"], "beta1": group["momentum"], "beta2": 0.95, "eps": 1e-8}
        options |= {"weight_decay": 0.0, "amsgrad": False, "maximize": False, "fused": True}
        # The scaler sums the flags of all devices, and the fused kernel accepts only 0 and 1.
        options["found_inf"] = None if found_inf is None else found_inf.bool().float()
        adamw(parameters, gradients, means, squares, [], steps, grad_scale=grad_scale, **options)


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """Compute CUDA's matrix products in full float32 precision."""
    backend = torch.backends.cuda.matmul
    if was_enabled := backend.fp32_precision == "tf32":
        backend.allow_tf32 = False
    try:
        yield
    finally:
        if was_enabled:
            backend.allow_tf32 = True


# The iteration amplifies the rounding error of a small eigenvalue by up to 3.4445 ** 8, and it
# diverges if the result is a large negative value.
@_disable_tf32()
def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix` with singular values near 1, computed by Newton-Schulz iteration.

    The iteration runs on the Gram matrix, which is 27 times smaller for a 3 x 3 x 3 kernel.

    Args:
        matrix: One matrix, or a batch of matrices along axis 0.
    """
    if matrix.ndim == 2:
        return orthogonalize_matrix(matrix[None])[0]
    if matrix.shape[1] > matrix.shape[2]:
        return orthogonalize_matrix(matrix.mT).mT
    matrix = matrix / torch.linalg.matrix_norm(matrix, keepdim=True).clamp(min=1e-12)
    (linear, cubic, quintic), gram = _NEWTON_SCHULZ_COEFFICIENTS, matrix @ matrix.mT

    def compute_factor(gram: Tensor) -> Tensor:
        factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        factor.diagonal(dim1=1, dim2=2).add_(linear)
        return factor

    product = factor = compute_factor(gram)
    for _ in range(_NEWTON_SCHULZ_ITERATIONS - 1):
        gram = factor @ gram @ factor
        factor = compute_factor(gram)
        product = factor @ product
    return product @ matrix
