"""Data-parallel training: equal initial weights, averaged gradients and synchronized batch norm.

DistributedDataParallel is not used because it expects one backward pass for each forward pass. A
step may have one for each loss group, tile and network, and the parameters in use depend on which
losses are active.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.core.errors import PipelineError
from pipeline.models.layers import convert_module, replace_modules
from pipeline.runtime.distributed import (
    PendingReduction,
    all_reduce_sum,
    broadcast_tensor,
    create_gradient_group,
    get_world_size,
    run_on_rank_zero,
    start_all_reduce_max,
    start_gradient_sum,
)

BUCKET_BYTES = 16 << 20
# The gradients of the first layers are computed last, so nothing overlaps their reduction.
_FIRST_BUCKET_BYTES = 1 << 20


def broadcast_weights(module: nn.Module) -> None:
    """Copy the state of `module` from rank 0 to all ranks.

    Each machine loads a local copy of `initial_weights`. The copies may differ, and averaging the
    gradients would neither detect nor correct that.
    """
    if get_world_size() > 1:
        for tensor in module.state_dict().values():
            if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor):
                broadcast_tensor(tensor)


class GradientReducer:
    """Averages gradients over the ranks in buckets, concurrently with the backward pass.

    A bucket is launched once all of its gradients are complete and all preceding buckets have been
    launched, so every rank launches the same sequence, whichever parameters it has used. The order
    is that in which rank 0 completed the buckets in the first reduction. The contents of the
    buckets never change, so a resumed run rounds its sums identically.

    Every rank must construct the reducer. With one rank, its methods do nothing.

    Args:
        parameters: The trainable parameters of one network, in the order of their registration.
        bucket_bytes: The size at which a bucket is full. A parameter is never split.
    """

    def __init__(self, parameters: Sequence[Tensor], bucket_bytes: int = BUCKET_BYTES) -> None:
        self._parameters = list(parameters) if get_world_size() > 1 else []
        self._buckets = _create_buckets(self._parameters, bucket_bytes)[::-1]
        self._is_order_final, self._hooks = False, ExitStack()
        self._lock = threading.Lock()  # Autograd runs the hooks on one thread for each device.
        self._pending_parameter_ids: list[set[int]] = []
        self._completed_indices: list[int] = []
        self._reductions: list[PendingReduction] = []
        if self._parameters:
            create_gradient_group(self._parameters[0].device)

    @property
    def launched_bucket_count(self) -> int:
        """The number of buckets that have been launched since the last `finish_reduction`."""
        return len(self._reductions)

    def start_reduction(self) -> None:
        """Launch buckets during the next backward pass, the last before `finish_reduction`.

        This call is optional, and the ranks may differ in whether they make it.
        """
        self._hooks.close()
        self._pending_parameter_ids = [set(map(id, bucket)) for bucket in self._buckets]
        for bucket_index, bucket in enumerate(self._buckets):
            hook = partial(self._record_gradient, bucket_index)
            for parameter in bucket:
                self._hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))

    def finish_reduction(self) -> None:
        """Replace the gradient of each parameter by its mean over the ranks.

        A parameter that no rank used retains `grad=None`, so that the optimizer skips it.
        """
        if not self._parameters:
            return
        self._hooks.close()
        while len(self._reductions) < len(self._buckets):
            self._launch_next_bucket()
        self._allocate_missing_gradients()
        for bucket, reduction in zip(self._buckets, self._reductions, strict=True):
            means = reduction.wait_for_result()
            for parameter, mean in zip(bucket, _split_buffer(means, bucket), strict=True):
                if parameter.grad is not None:
                    parameter.grad.copy_(mean)
        if not self._is_order_final:
            completed_indices = run_on_rank_zero(lambda: self._completed_indices)
            indices = dict.fromkeys([*completed_indices, *range(len(self._buckets))])
            self._buckets, self._is_order_final = [self._buckets[index] for index in indices], True
        self._reductions, self._completed_indices = [], []

    def _record_gradient(self, bucket_index: int, parameter: Tensor) -> None:
        with self._lock:
            if bucket_index < len(self._reductions):
                raise PipelineError(
                    f"a parameter of shape {tuple(parameter.shape)} received a gradient after its "
                    "reduction over the ranks had started. A module may be calling backward()."
                )
            pending_ids = self._pending_parameter_ids[bucket_index]
            pending_ids.discard(id(parameter))
            if not pending_ids:
                self._completed_indices.append(bucket_index)
            while len(self._reductions) in self._completed_indices:
                self._launch_next_bucket()

    @torch.no_grad()
    def _launch_next_bucket(self) -> None:
        bucket, device = self._buckets[len(self._reductions)], self._parameters[0].device
        element_count = sum(parameter.numel() for parameter in bucket)
        buffer = torch.zeros(element_count, dtype=bucket[0].dtype, device=device)
        for parameter, view in zip(bucket, _split_buffer(buffer, bucket), strict=True):
            if parameter.grad is not None:
                view.copy_(parameter.grad)
        self._reductions.append(start_gradient_sum(buffer.div_(get_world_size())))

    def _allocate_missing_gradients(self) -> None:
        """Allocate a gradient for each parameter that only other ranks have used."""
        has_gradient = [parameter.grad is not None for parameter in self._parameters]
        usage_reduction = start_all_reduce_max(has_gradient)
        if not all(has_gradient):  # Otherwise, only the other ranks may need the result.
            usage_flags = usage_reduction.wait_for_result().tolist()
            for parameter, is_used in zip(self._parameters, usage_flags, strict=True):
                if is_used and parameter.grad is None:
                    parameter.grad = torch.empty_like(parameter)


def _create_buckets(parameters: Sequence[Tensor], bucket_bytes: int) -> list[list[Tensor]]:
    """Partition `parameters` into consecutive lists, each with a single dtype."""
    buckets: list[list[Tensor]] = []
    available_bytes = 0
    for parameter in parameters:
        if available_bytes <= 0 or parameter.dtype != buckets[-1][0].dtype:
            available_bytes = bucket_bytes if buckets else min(bucket_bytes, _FIRST_BUCKET_BYTES)
            buckets.append([])
        buckets[-1].append(parameter)
        available_bytes -= parameter.nbytes
    return buckets


def _split_buffer(buffer: Tensor, bucket: Sequence[Tensor]) -> list[Tensor]:
    """Return a contiguous view for each parameter, because the ranks' memory formats may differ."""
    segments = buffer.split([parameter.numel() for parameter in bucket])
    return [segment.view_as(parameter) for segment, parameter in zip(segments, bucket, strict=True)]


def create_compile_backend(
    backend_name: str = "inductor", bucket_bytes: int = BUCKET_BYTES
) -> str | Callable[..., Any]:
    """Return a `backend` for `torch.compile` whose backward pass overlaps `GradientReducer`.

    A compiled graph returns all of its gradients at once. With several ranks, the graph is
    therefore compiled in segments, by the same pass as under DistributedDataParallel.

    Args:
        backend_name: The backend that compiles each segment, or the full graph with one rank.
        bucket_bytes: The size of the parameters at which a segment ends.
    """

    def compile_segments(
        graph: torch.fx.GraphModule, inputs: list[Tensor], options: Mapping[str, Any] | None = None
    ) -> Any:
        # torch has no public interface to this pass, and importing it takes several seconds.
        from torch._dynamo import lookup_backend
        from torch._dynamo.backends.distributed import DDPOptimizer

        compile_segment: Callable[..., Any] = lookup_backend(backend_name)
        if backend_name == "inductor":
            compile_segment = partial(compile_segment, config_patches=options)
        return DDPOptimizer(bucket_bytes, compile_segment, bucket_bytes).compile_fn(graph, inputs)

    return compile_segments if get_world_size() > 1 else backend_name


def convert_sync_batch_norm(module: nn.Module) -> nn.Module:
    """Return `module` with batch norm layers that compute statistics over the global batch."""
    if get_world_size() == 1:
        return module
    return replace_modules(nn.SyncBatchNorm.convert_sync_batchnorm(module), _add_cpu_support)


def _add_cpu_support(layer: nn.Module) -> nn.Module:
    return convert_module(layer, _SyncBatchNorm) if type(layer) is nn.SyncBatchNorm else layer


class _SyncBatchNorm(nn.SyncBatchNorm):
    """This subclass adds training on the CPU and in one compiled graph, which torch's lacks."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or (input.is_cuda and not torch.compiler.is_compiling()):
            return super().forward(input)
        values, axes = input.float(), [0, *range(2, input.ndim)]
        value_count = all_reduce_sum(values.new_full((), values.numel() // values.shape[1]))
        mean = all_reduce_sum(values.sum(axes, keepdim=True)) / value_count
        deviations = values - mean
        variance = all_reduce_sum(deviations.square().sum(axes, keepdim=True)) / value_count
        if self.running_mean is not None and self.running_var is not None:
            assert self.num_batches_tracked is not None
            self.num_batches_tracked += 1
            momentum = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
            sample_variance = variance.detach().flatten() * value_count / (value_count - 1)
            self.running_mean.lerp_(mean.detach().flatten(), momentum)
            self.running_var.lerp_(sample_variance, momentum)
        output = deviations * (variance + self.eps).rsqrt()
        if self.weight is not None:
            output = output * self.weight.view_as(mean)
        return (output if self.bias is None else output + self.bias.view_as(mean)).to(input.dtype)
