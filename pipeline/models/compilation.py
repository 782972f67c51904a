"""The parts of `torch.compile`'s requirements and errors that training and prediction share."""

import logging
from typing import Any

import torch

from pipeline.core.errors import format_exception

logger = logging.getLogger(__name__)

_MIN_TRITON_CAPABILITY = (7, 0)


def supports_compilation(device: torch.device) -> bool:
    """Return whether `device` is a CUDA device that Triton supports."""
    is_cuda = device.type == "cuda"
    return is_cuda and torch.cuda.get_device_capability(device) >= _MIN_TRITON_CAPABILITY


def format_compile_error(error: Exception) -> str:
    """Return the first paragraph of `error`. torch appends instructions for debugging it."""
    logger.debug("Compilation failed", exc_info=error)
    summary = " ".join(format_exception(error).partition("\n\n")[0].split())
    return f"torch.compile failed with {summary}"


def is_eager() -> bool:
    """Return whether the running code is neither compiled nor traced."""
    jit: Any = torch.jit  # `is_tracing` has no type annotations.
    return not (torch.compiler.is_compiling() or jit.is_tracing())
