"""The wrapper that provides one calling convention for all networks, in training and prediction."""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from pipeline.config.instantiation import ClassResolver, instantiate_component
from pipeline.config.model_schema import NetworkConfig
from pipeline.core.errors import PipelineError, add_error_context, format_exception, suggest_name
from pipeline.core.geometry import format_shape
from pipeline.models.devices import select_autocast_dtype
from pipeline.models.layers import apply_memory_format
from pipeline.models.tiling import NetworkOutputs, TileCallback, Tiling, detach_outputs

logger = logging.getLogger(__name__)

FinalActivation = Literal["sigmoid", "softmax"] | None
NETWORK_SEARCH_MODULES = ("monai.networks.nets", "torch.nn")
# These classes return their main output last. All other MONAI networks return it first.
_REVERSED_OUTPUT_CLASSES = {"BasicUNetPlusPlus"}


def build_module(
    resolver: ClassResolver, factory: Any, arguments: Mapping[str, Any], config_key: str
) -> nn.Module:
    """Call the network class or function `factory`. Errors are prefixed with `config_key`."""
    with add_error_context(config_key):
        sibling_keys = list(NetworkConfig.model_fields)
        module = instantiate_component(resolver, factory, arguments, sibling_keys=sibling_keys)
        if not isinstance(module, nn.Module):
            raise PipelineError(f"{factory.__name__} is not a torch.nn.Module: got {type(module)}")
    return module


def build_module_preserving_rng(
    resolver: ClassResolver, factory: Any, arguments: Mapping[str, Any], config_key: str
) -> nn.Module:
    """Call `build_module` without advancing torch's random generator for the initial weights."""
    with torch.random.fork_rng(devices=[]):
        return build_module(resolver, factory, arguments, config_key)


def load_weights(module: nn.Module, state: Mapping[str, Any]) -> None:
    """Load the state dict `state`, or raise a PipelineError if it does not match `module`."""
    try:
        module.load_state_dict(state)
    except (RuntimeError, TypeError) as error:
        raise PipelineError(f"the weights do not match the network: {error}") from None


class Network:
    """Calls a module on a list of tensors, and returns a list of float32 heads.

    The first head is the main output, and the remaining heads are deep-supervision outputs.

    Args:
        module: The module, which is moved to `device`.
        device: The device of the inputs.
        autocast: Whether to compute in a 16-bit dtype, if `device` supports one.
        tiling: If not None, the module runs on the tiles of each batch.
        channels_last: Whether to use the channels-last format. None selects the faster format.

    Attributes:
        module: The module. `select_memory_format` may replace it.
        compute_dtype: The dtype of autocast, which float32 disables.
        forward_context: Returns a context manager that encloses each call of the module.
        has_auxiliary_outputs: Whether the last call returned values that are not heads, in which
            case the first value is not necessarily the main output.
        final_activations: The last operation of the module, keyed by `module.training`.
    """

    def __init__(
        self,
        module: nn.Module,
        device: torch.device,
        autocast: bool,
        tiling: Tiling | None = None,
        channels_last: bool | None = None,
    ) -> None:
        self._channels_last = channels_last
        self.module, self.device, self.tiling = module.to(device), device, tiling
        self.compute_dtype = select_autocast_dtype(device) if autocast else torch.float32
        self.forward_context: Callable[[], AbstractContextManager[object]] = nullcontext
        self.has_auxiliary_outputs = False
        self.final_activations: dict[bool, FinalActivation] = {}
        self._required_input_count = sum(
            parameter.default is parameter.empty
            and parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
            for parameter in inspect.signature(module.forward).parameters.values()
        )
        class_names = {base.__name__ for base in type(module).__mro__}
        self._is_output_reversed = bool(class_names & _REVERSED_OUTPUT_CLASSES)
        self._hooked_paths: set[str] = set()
        self._hook_outputs: NetworkOutputs = {}

    @property
    def prefers_channels_last(self) -> bool:
        """Whether the channels-last format is requested, or faster: on a CPU or with autocast."""
        if self._channels_last is not None:
            return self._channels_last
        return self.device.type == "cpu" or self.compute_dtype != torch.float32

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [head.float() for head in self.compute_outputs(inputs)[""]]

    def compute_outputs(
        self, inputs: Sequence[Tensor], tile_callback: TileCallback | None = None
    ) -> NetworkOutputs:
        """Return the module's heads, and the last output of each hooked submodule that ran.

        With autocast, the tensors may have a 16-bit dtype.
        """
        inputs = [move_to_device(tensor, self.device).float() for tensor in inputs]
        if self.tiling:
            return self.tiling.run_tiles(inputs, self._call_module, tile_callback)
        return self._call_module(inputs)

    def get_submodule(self, path: str, additional_names: Sequence[str] = ()) -> nn.Module:
        """Return the callable submodule at `path`, whose components are separated by ":".

        Raises:
            PipelineError: If `path` is not found. The message also lists `additional_names`.
        """
        modules: dict[str, nn.Module] = {
            name.replace(".", ":"): module
            for name, module in self.module.named_modules(remove_duplicate=False)
            if name and type(module).forward is not nn.Module.forward
        }
        if path not in modules:
            valid_names = [*additional_names, *modules]
            hint = suggest_name(path, valid_names)
            raise PipelineError(
                f"there is no module '{path}'. {hint if hint.startswith('Did') else ''} "
                f"The valid names are: {', '.join(valid_names)}"
            )
        return modules[path]

    def register_output_hook(self, path: str, additional_names: Sequence[str] = ()) -> None:
        """Make `compute_outputs` also return the output of the submodule at `path`."""
        if path not in self._hooked_paths:
            submodule = self.get_submodule(path, additional_names)
            submodule.register_forward_hook(partial(self._record_output, path))
            self._hooked_paths.add(path)

    def run_inference(
        self, inputs: Sequence[Tensor], pack_hook: Callable[[Tensor], None] = lambda _: None
    ) -> Tensor:
        """Return the main output in evaluation mode, without saving any activations.

        `pack_hook` receives each tensor that a backward pass would require.
        """
        self.module.eval()
        with _translate_errors(inputs), saved_tensors_hooks(pack_hook, lambda packed: packed):
            return self(inputs)[0].detach()

    def select_memory_format(self, inputs: Sequence[Tensor]) -> None:
        """Use channels-last if it is preferred, and a dry run on `inputs` succeeds.

        If gradients are enabled, the dry run is in training mode and includes a backward pass.
        """
        if self.prefers_channels_last:
            self.module = apply_memory_format(self.module, is_channels_last=True)
            try:
                return self._dry_run_module(inputs)
            except PipelineError as error:
                # `Tensor.view` requires the default format. An unrelated error is raised below.
                logger.debug("Using the channels-first memory format, because %s", error)
                apply_memory_format(self.module, is_channels_last=False)
        self._dry_run_module(inputs)
        if self._channels_last:
            raise PipelineError(
                "Trainer.channels_last: the network fails in this memory format. Set it to null."
            )

    def _dry_run_module(self, inputs: Sequence[Tensor]) -> None:
        """Run the module without side effects, retaining the graph of one tile at a time."""

        def run_backward(outputs: NetworkOutputs) -> NetworkOutputs:
            if outputs[""][0].requires_grad:
                outputs[""][0].sum().backward()
            return detach_outputs(outputs)

        self.module.train(torch.is_grad_enabled())
        inputs = [tensor.detach() for tensor in inputs]
        try:
            with _translate_errors(inputs), preserve_buffers(self.module):
                run_backward(self.compute_outputs(inputs, lambda tile: run_backward(tile.outputs)))
        finally:
            self.module.eval().zero_grad()

    def _call_module(self, inputs: Sequence[Tensor]) -> NetworkOutputs:
        if len(inputs) > 1 and self._required_input_count <= 1:
            inputs = [torch.cat(list(inputs), dim=1)]
        dtype = None if self.compute_dtype == torch.float32 else self.compute_dtype
        self._hook_outputs.clear()
        with torch.autocast(self.device.type, dtype, dtype is not None), self.forward_context():
            raw_output = self.module(*inputs)
        if self._is_output_reversed:
            raw_output = raw_output[::-1] if isinstance(raw_output, list) else raw_output
        heads, output_count = _extract_heads(raw_output, inputs[0].ndim)
        self.has_auxiliary_outputs = len(heads) < output_count
        if heads[0].requires_grad and not torch.compiler.is_compiling():
            self.final_activations[self.module.training] = _detect_final_activation(heads[0])
        outputs = {"": heads, **self._hook_outputs}
        self._hook_outputs.clear()
        return outputs

    def _record_output(self, path: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        # The heads are copied because the next layer may modify them in place.
        self._hook_outputs[path] = [head.clone() for head in _extract_heads(output, 5)[0]]


def move_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`. Only CUDA can copy from unpinned memory asynchronously."""
    return tensor.to(device, non_blocking=device.type == "cuda")


@contextmanager
def preserve_buffers(module: nn.Module) -> Iterator[None]:
    """Restore the buffers of `module` on exit, which discards updates of running statistics."""
    saved_buffers = [
        (submodule, name, buffer, buffer.clone())
        for submodule in module.modules()
        for name, buffer in submodule.named_buffers(recurse=False, remove_duplicate=False)
    ]
    try:
        yield
    finally:
        for submodule, name, buffer, saved_value in saved_buffers:
            buffer.data.copy_(saved_value)
            if getattr(submodule, name, None) is not buffer:
                setattr(submodule, name, buffer)


@contextmanager
def _translate_errors(inputs: Sequence[Tensor]) -> Iterator[None]:
    """Convert the network's exceptions to user errors that name the shapes of `inputs`."""
    input_shapes = " and ".join(format_shape(tensor.shape) for tensor in inputs)
    try:
        yield
    except PipelineError:
        raise
    except torch.OutOfMemoryError:
        raise MemoryError(
            f"the device is out of memory for a batch of {input_shapes}. In training, reduce "
            "batch_size or patch_size, or use autocast or gradient_checkpoints."
        ) from None
    except ImportError as error:
        raise PipelineError(format_exception(error)) from error
    except Exception as error:
        hint = "Check its channels and dimensions, and that its strides divide patch_size."
        if "inplace operation" in str(error):
            hint = "A module under gradient_checkpoints must not change its input in place."
        raise PipelineError(
            f"the network fails on a batch of {input_shapes} (batch, channels, patch): "
            f"{format_exception(error)}. {hint}"
        ) from error


def _detect_final_activation(output: Tensor) -> FinalActivation:
    """Inspect the last autograd node of `output` that changes values."""
    node = output.grad_fn
    while node is not None and node.name().startswith(("ToCopy", "Clone", "View", "Squeeze")):
        node = node.next_functions[0][0]
    node_name = node.name() if node is not None else ""
    if node_name.startswith("Sigmoid"):
        return "sigmoid"
    return "softmax" if node_name.startswith("Softmax") else None


def _extract_heads(output: Any, ndim: int) -> tuple[list[Tensor], int]:
    """Return the heads in `output`, and the number of its elements that are not None.

    The heads are the main output and the deep-supervision outputs, each with `ndim` dimensions.
    MONAI's networks return them stacked or in a list, and some append auxiliary values.
    """
    if isinstance(output, Tensor):
        return list(output.unbind(1)) if output.ndim == ndim + 1 else [output], 1
    main_head, *elements = output.values() if isinstance(output, Mapping) else output
    tensors = (element for element in elements if isinstance(element, Tensor))
    heads = [head for head in tensors if (head.ndim, head.shape[:2]) == (ndim, main_head.shape[:2])]
    return [main_head, *heads], 1 + sum(element is not None for element in elements)
