"""The networks of a model's members, and their forward pass on batches of windows."""

import itertools
import logging
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from pipeline.config.instantiation import ClassResolver
from pipeline.core.errors import PipelineError, add_error_context, format_exception
from pipeline.core.geometry import Shape, format_shape
from pipeline.data.loader import squeeze_singleton_axes, unsqueeze_singleton_axes
from pipeline.data.patches import get_singleton_axes
from pipeline.data.transfer import DeviceTransfer
from pipeline.inference.compilation import BatchCompiler
from pipeline.models.devices import get_free_device_memory, translate_mps_errors
from pipeline.models.layers import apply_memory_format
from pipeline.models.model_file import ModelFile, ModelSignature, StateDict
from pipeline.models.network import (
    NETWORK_SEARCH_MODULES,
    Network,
    build_module_preserving_rng,
    load_weights,
)
from pipeline.models.tiling import Tiling

logger = logging.getLogger(__name__)

# Smaller windows and their flips are batched up to these totals.
_MAX_BATCH_VOXELS, _MAX_CUDA_BATCH_VOXELS = 1 << 18, 2 * 128**3
_MAX_WEIGHT_FRACTION = 0.25  # Of the device's free memory, for the weights of all members.


class MemberNetworks:
    """Runs any member of one model on a device. It is not thread-safe.

    On a GPU with enough memory, each member has its own network. Otherwise the members share one
    network, into which their weights are copied from the memory-mapped model file.

    Inputs are host tensors, one per input group, with the axes window, channel, z, y, x.

    Args:
        model: The model file.
        device: The device of the networks and of their outputs.
        resolver: Resolves the class path of the network.
        mirror_axes: The axes of z, y, x over whose flips the output of each window is averaged.

    Raises:
        PipelineError: If the network cannot be built, or a member's weights do not match it.
    """

    def __init__(
        self,
        model: ModelFile,
        device: torch.device,
        resolver: ClassResolver,
        mirror_axes: Sequence[int] = (),
    ) -> None:
        self._device, self._states = device, model.states
        self._singleton_axes = get_singleton_axes(model.signature.dataset.patch)
        self._spatial_axes = [axis for axis in range(3) if axis not in self._singleton_axes]
        dims = [dim for dim, axis in enumerate(self._spatial_axes, 2) if axis in mirror_axes]
        dim_subsets = (itertools.combinations(dims, length) for length in range(len(dims) + 1))
        self._flip_dims = list(itertools.chain(*dim_subsets))  # The first flips no axis.
        self._compiler = BatchCompiler(device)
        self._transfer = DeviceTransfer(device, pin_memory=True) if device.type == "cuda" else None

        max_weight_bytes = _MAX_WEIGHT_FRACTION * get_free_device_memory(device)
        is_resident = sum(map(_compute_state_bytes, model.states)) < max_weight_bytes
        self._networks = [
            self._create_network(model.signature.model, resolver)
            for _ in range(len(model.states) if is_resident else 1)
        ]
        self._loaded_member_indices: dict[Network, int] = {}
        for member_index in reversed(range(len(model.states))):  # Validate every state dict.
            self._load_member(member_index)
        self._set_memory_format(self._networks[0].prefers_channels_last)

    def warm_up(self, inputs: Sequence[Tensor]) -> None:
        """Run a full batch of copies of one window, so that its memory use can be measured.

        The call is optional, and changes no result.
        """
        batch_size = self.get_batch_size(window_shape := tuple(inputs[0].shape[2:]))
        batch = [torch.cat([tensor] * batch_size) for tensor in inputs]
        self._predict_flips(0, batch, self._flip_dims[: self._get_flips_per_call(window_shape)])

    def get_batch_size(self, window_shape: Shape) -> int:
        """Return the number of windows per batch, which does not depend on the free memory."""
        return self._get_call_capacity(window_shape) // self._get_flips_per_call(window_shape)

    def expect_windows(self, window_shape: Shape, window_count: int) -> None:
        """Declare the windows that one member will predict in the next case."""
        call_size = self.get_batch_size(window_shape) * self._get_flips_per_call(window_shape)
        batch_shape = (call_size, *(window_shape[axis] for axis in self._spatial_axes))
        self._compiler.expect_batches(batch_shape, window_count * len(self._flip_dims) / call_size)

    def predict_batch(self, member_index: int, inputs: Sequence[Tensor]) -> Tensor:
        """Return a member's output on the device, averaged over the flips of each window.

        With autocast and without flips, it may have a 16-bit dtype.

        Raises:
            PipelineError: If the network rejects the shape of the windows, or changes it.
            MemoryError: If the GPU is out of memory.
        """
        return self._predict_flips(member_index, inputs, self._flip_dims)

    @torch.no_grad()
    def _predict_flips(
        self, member_index: int, inputs: Sequence[Tensor], flip_dims: Sequence[tuple[int, ...]]
    ) -> Tensor:
        network, window_shape = self._load_member(member_index), tuple(inputs[0].shape[2:])
        if self._transfer:
            inputs = self._transfer.copy_arrays(inputs)
        inputs = [tensor.to(self._device).float() for tensor in inputs]
        inputs = [squeeze_singleton_axes(tensor, self._singleton_axes) for tensor in inputs]
        if len(flip_dims) == 1:
            output = self._run_network(network, inputs, window_shape)
            return unsqueeze_singleton_axes(output, self._singleton_axes)
        total: Tensor | None = None
        for call_dims in itertools.batched(flip_dims, self._get_flips_per_call(window_shape)):
            batch = [torch.cat([tensor.flip(dims) for dims in call_dims]) for tensor in inputs]
            outputs = self._run_network(network, batch, window_shape).chunk(len(call_dims))
            for dims, output in zip(call_dims, outputs, strict=True):
                output = output.flip(dims)  # This is a copy, also if `dims` is empty.
                total = output.float() if total is None else total.add_(output)
            del outputs, output  # Free them before the next forward pass.
        assert total is not None
        return unsqueeze_singleton_axes(total.div_(len(flip_dims)), self._singleton_axes)

    def _run_network(self, network: Network, inputs: list[Tensor], window_shape: Shape) -> Tensor:
        try:
            output = self._run_with_format_fallback(network, inputs)
        except (PipelineError, MemoryError):
            raise
        except torch.OutOfMemoryError:
            raise MemoryError(
                f"the device is out of memory for {len(inputs[0])} windows of "
                f"{format_shape(window_shape)} (z, y, x). Pass a smaller --window, or --cpu."
            ) from None
        except Exception as error:
            raise PipelineError(
                f"the network fails on a window of {format_shape(window_shape)} (z, y, x): "
                f"{format_exception(error)}. Its strides must divide the size of the window."
            ) from error
        if (len(output), output.shape[2:]) != (len(inputs[0]), inputs[0].shape[2:]):
            raise PipelineError(
                f"the network does not preserve a window of {format_shape(window_shape)} (z, y, x)"
                f": it maps a batch of {format_shape(inputs[0].shape)} to "
                f"{format_shape(output.shape)}. Its strides must divide the size of the window."
            )
        return output

    def _run_with_format_fallback(self, network: Network, inputs: list[Tensor]) -> Tensor:
        """Run `network`, and switch to the channels-first format if only that format works."""
        if not self._is_channels_last:
            return self._compiler.run_network(network, inputs)
        try:  # The inputs are copied, because a network may modify them before it fails.
            return self._compiler.run_network(network, [tensor.clone() for tensor in inputs])
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:  # `Tensor.view` requires the channels-first format.
            logger.debug("Trying the channels-first format, because %s", format_exception(error))
        self._set_memory_format(is_channels_last=False)
        try:
            return self._compiler.run_network(network, inputs)
        except BaseException:
            self._set_memory_format(is_channels_last=True)
            raise

    def _get_call_capacity(self, window_shape: Shape) -> int:
        """Return the maximum number of windows and flips in one call of the network."""
        max_voxels = _MAX_CUDA_BATCH_VOXELS if self._device.type == "cuda" else _MAX_BATCH_VOXELS
        return max(1, max_voxels // math.prod(window_shape))

    def _get_flips_per_call(self, window_shape: Shape) -> int:
        """Return a power of 2, which divides the flip count, so that all calls have one shape."""
        capacity = self._get_call_capacity(window_shape)
        return min(len(self._flip_dims), 1 << (capacity.bit_length() - 1))

    def _create_network(self, signature: ModelSignature, resolver: ClassResolver) -> Network:
        with add_error_context("model"):
            factory = resolver.resolve_classpath(signature.classpath, NETWORK_SEARCH_MODULES)
        module = build_module_preserving_rng(resolver, factory, signature.arguments, "model")
        module.eval()
        tiling = Tiling(signature.patch, self._singleton_axes) if signature.patch else None
        with translate_mps_errors(self._device):
            network = Network(module, self._device, signature.autocast, tiling)
        if signature.uses_cuda_float16 and self._device.type == "cuda":
            network.compute_dtype = torch.float16
        return network

    def _load_member(self, member_index: int) -> Network:
        """Return the network of a member, after loading its weights if the network is shared."""
        network = self._networks[member_index % len(self._networks)]
        if self._loaded_member_indices.get(network) != member_index:
            self._loaded_member_indices.pop(network, None)  # The copy may be interrupted.
            load_weights(network.module, self._states[member_index])
            self._loaded_member_indices[network] = member_index
        return network

    def _set_memory_format(self, is_channels_last: bool) -> None:
        self._is_channels_last = is_channels_last
        for network in self._networks:
            network.module = apply_memory_format(network.module, is_channels_last)


def _compute_state_bytes(state: StateDict) -> int:
    values = state.values() if isinstance(state, Mapping) else ()
    return sum(value.nbytes for value in values if isinstance(value, Tensor))
