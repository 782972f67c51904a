"""Collective operations between the ranks of a run. With one rank, they need no process group.

Every rank must call the same operations in the same order. The exception is `start_gradient_sum`,
which has a separate process group, so that its calls are ordered only relative to each other.
"""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from typing import Any, cast
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch import distributed as dist

from pipeline.core.errors import PipelineError, format_names
from pipeline.runtime.logs import set_log_level
from pipeline.runtime.resources import get_core_count

# The timeout must cover a running rank that is filling its cache or scoring full cases.
_COLLECTIVE_TIMEOUT = timedelta(hours=2)
# The references are weak, because Gloo joins the threads of a group only when it is freed.
_groups_by_name: WeakValueDictionary[str, Any] = WeakValueDictionary()


class RankCommunicationError(PipelineError):
    """A collective operation failed, usually because another rank has exited."""


@contextmanager
def join_process_group(device: torch.device) -> Iterator[None]:
    """Initialize the process group that torchrun's environment variables describe.

    An existing group is reused. Otherwise, all ranks except rank 0 log only errors afterwards.

    Args:
        device: The device of this rank, which selects the backend.

    Raises:
        PipelineError: If the process group cannot be initialized.
    """
    if dist.is_initialized():
        yield
        return
    if os.environ.get("OMP_NUM_THREADS", "1") == "1":  # This is torchrun's default.
        local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        torch.set_num_threads(max(1, get_core_count() // local_world_size))
    # Optimizers import this module. If they did so after the initialization, its default arguments
    # would retain a reference to the group, and Gloo's threads would abort the process by freeing
    # a tensor during interpreter shutdown.
    import_module("torch.distributed.nn")
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    try:
        dist.init_process_group(backend, timeout=_COLLECTIVE_TIMEOUT)
    except (RuntimeError, ValueError) as error:
        env_names = ("MASTER_ADDR", "MASTER_PORT", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
        assignments = (f"{name}={os.environ[name]}" for name in env_names if name in os.environ)
        raise PipelineError(
            f"cannot initialize the process group: {_format_torch_error(error)} "
            f"(with {format_names(assignments)})"
        ) from None
    if get_rank():
        set_log_level(logging.ERROR)
    yield
    all_gather_object(None)
    dist.destroy_process_group()


def get_rank() -> int:
    """Return the global rank of this process, which is 0 without a process group."""
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    """Return the number of ranks on all machines."""
    return dist.get_world_size() if dist.is_initialized() else 1


def all_gather_object[T](value: T) -> list[T]:
    """Return the `value` of every rank, in rank order."""
    values_by_rank = [value] * get_world_size()
    _run_collective(dist.all_gather_object, values_by_rank, value)
    return values_by_rank


def run_on_rank_zero[T](function: Callable[[], T]) -> T:
    """Call `function` on rank 0 only, and return its result on every rank."""
    broadcast_buffer = [None if get_rank() else function()]
    _run_collective(dist.broadcast_object_list, broadcast_buffer)
    return cast(T, broadcast_buffer[0])


def broadcast_tensor(tensor: Tensor) -> None:
    """Overwrite `tensor`, in any memory format, with its value on rank 0."""
    contiguous_tensor = tensor.contiguous()
    _run_collective(dist.broadcast, contiguous_tensor, 0)
    tensor.copy_(contiguous_tensor)


def all_reduce_max(values: Sequence[float]) -> list[float]:
    """Return the elementwise maximum of `values` over the ranks."""
    if get_world_size() == 1:
        return list(values)
    return start_all_reduce_max(values).wait_for_result().tolist()


@dataclass(frozen=True)
class PendingReduction:
    """An asynchronous all-reduce, which overwrites its tensor."""

    _tensor: Tensor
    _work: Any

    def wait_for_result(self) -> Tensor:
        """Return the reduced tensor. For a CUDA tensor, the current stream waits, not the host."""
        if self._work is not None:
            _run_collective(self._work.wait)
        return self._tensor


def start_all_reduce_max(values: Sequence[float]) -> PendingReduction:
    """Start computing the elementwise maximum of `values` over the ranks, on the host."""
    tensor = torch.tensor(values, dtype=torch.float64)
    work = _run_collective(dist.all_reduce, tensor, dist.ReduceOp.MAX, async_op=True)
    return PendingReduction(tensor, work)


def create_gradient_group(device: torch.device) -> None:
    """Create the process group of `start_gradient_sum` for `device`, unless it exists."""
    if get_world_size() > 1:
        if "gradients" not in _groups_by_name:
            group = _run_collective(dist.new_group, timeout=_COLLECTIVE_TIMEOUT)
            _groups_by_name["gradients"] = group
        # NCCL connects in the first operation, which must not block inside a backward pass.
        start_gradient_sum(torch.zeros(1, device=device)).wait_for_result()


def start_gradient_sum(tensor: Tensor) -> PendingReduction:
    """Start summing `tensor` over the ranks in place. `create_gradient_group` must precede this."""
    group = _groups_by_name["gradients"]
    work = _run_collective(dist.all_reduce, tensor, group=group, async_op=True)
    return PendingReduction(tensor, work)


def all_reduce_sum(tensor: Tensor) -> Tensor:
    """Return the elementwise sum of `tensor` over the ranks.

    The operation is differentiable, and `torch.compile` traces it as a functional collective.
    """
    return cast(Tensor, _AllReduceSum.apply(tensor)) if get_world_size() > 1 else tensor


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, tensor: Tensor) -> Tensor:
        reduced_tensor = tensor.clone(memory_format=torch.contiguous_format)
        _run_collective(dist.all_reduce, reduced_tensor)
        return reduced_tensor

    @staticmethod
    def backward(_context: Any, gradient: Tensor) -> Tensor:
        return all_reduce_sum(gradient)


def _run_collective(operation: Callable[..., Any], *arguments: object, **options: object) -> Any:
    """Call an `operation` of `torch.distributed`, or return None if there is only one rank."""
    try:
        return operation(*arguments, **options) if get_world_size() > 1 else None
    except RuntimeError as error:
        message = f"communication with another rank failed: {_format_torch_error(error)}"
        raise RankCommunicationError(message) from None


def _format_torch_error(error: Exception) -> str:
    """Return all lines before the C++ stack trace, joined. NCCL's first line omits the cause."""
    return " ".join(str(error).partition("Exception raised from")[0].split())
