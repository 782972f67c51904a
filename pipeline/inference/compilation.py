"""Compiles the networks of a prediction once that saves time, and checks them against eager."""

import copy
import logging
import math
import threading
from collections import Counter
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from pipeline.core.geometry import Shape
from pipeline.models.compilation import format_compile_error, supports_compilation
from pipeline.models.network import Network

logger = logging.getLogger(__name__)

MIN_COMPILED_VOXELS = 1 << 34
"""An estimate of the work whose speedup repays one compilation: 8,192 windows of 128³."""
# The relative errors that rounding explains. The first allows for TF32.
_FLOAT32_TOLERANCE, _AUTOCAST_TOLERANCE = 0.005, 0.03
# Tracing patches `nn.Module` and sets flags for all threads, so other devices' threads wait for it.
_compilation_lock = threading.Lock()


class BatchCompiler:
    """Runs batches of frequent shapes with compiled networks, and all other batches eagerly.

    The choice depends on the declared work and never on a timing, so a rerun makes the same choice.

    Args:
        device: The device of the networks. Nothing is compiled unless Triton supports it.
    """

    def __init__(self, device: torch.device) -> None:
        self._is_enabled = supports_compilation(device)
        self._voxel_counts = Counter[Shape]()
        self._compiled_networks: dict[tuple[Network, Shape], Network] = {}

    def expect_batches(self, batch_shape: Shape, batch_count: float) -> None:
        """Declare future batches. `batch_shape` is the shape of an input without its channels."""
        self._voxel_counts[batch_shape] += round(batch_count * math.prod(batch_shape))

    def run_network(self, network: Network, inputs: Sequence[Tensor]) -> Tensor:
        """Return the main output of `network`, which has a 16-bit dtype with autocast.

        If compiled code fails or differs from the eager code, this and all later calls run
        eagerly, and a warning states the cause.
        """
        batch_shape = (len(inputs[0]), *inputs[0].shape[2:])
        with _compilation_lock:
            is_frequent = self._voxel_counts[batch_shape] >= MIN_COMPILED_VOXELS
        if not (self._is_enabled and is_frequent):
            return _compute_main_output(network, inputs)
        if compiled_network := self._compiled_networks.get((network, batch_shape)):
            try:
                return _compute_main_output(compiled_network, inputs)
            except Exception as error:  # A failed guard causes another compilation.
                self._disable_compilation(format_compile_error(error))
            return _compute_main_output(network, inputs)
        # An error that is not due to compilation is raised here. A network may modify its input.
        expected = _compute_main_output(network, [tensor.clone() for tensor in inputs])
        with _compilation_lock:
            self._compile_network(network, batch_shape, inputs, expected)
        return expected

    def _compile_network(
        self, network: Network, batch_shape: Shape, inputs: Sequence[Tensor], expected: Tensor
    ) -> None:
        if not self._compiled_networks:
            logger.info("Compiling the network, which is faster for the remaining windows.")
        compiled_network = copy.copy(network)
        try:
            # Without `deterministic`, Inductor selects the order of a reduction by timing.
            module = torch.compile(network.module, dynamic=False, options={"deterministic": True})
            compiled_network.module = cast(nn.Module, module)
            difference = _compute_main_output(compiled_network, inputs) - expected
        except Exception as error:
            return self._disable_compilation(format_compile_error(error))
        error_norm, norm = (tensor.norm(dtype=torch.float32) for tensor in (difference, expected))
        is_float32 = network.compute_dtype == torch.float32
        if not error_norm <= norm * (_FLOAT32_TOLERANCE if is_float32 else _AUTOCAST_TOLERANCE):
            cause = f"the compiled output differs from the eager one by {error_norm / norm:.1%}"
            return self._disable_compilation(cause)
        self._compiled_networks[network, batch_shape] = compiled_network

    def _disable_compilation(self, cause: str) -> None:
        logger.warning("Note: prediction continues without compilation, because %s.", cause)
        self._is_enabled = False


def _compute_main_output(network: Network, inputs: Sequence[Tensor]) -> Tensor:
    return network.compute_outputs(inputs)[""][0]
