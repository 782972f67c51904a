"""The export of each member's network as an ONNX file, with the description beside them."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from pipeline.core.errors import PipelineError, format_exception
from pipeline.core.geometry import format_shape
from pipeline.io.migration import Record
from pipeline.models.network import Network

INPUT_NAME, OUTPUT_NAME = "input", "output"
OPSET_VERSION = 18
_EXAMPLE_EXTENT = 64  # The length of an axis whose `patch_size` is 0.
_MAX_FILE_BYTES = 2**31 - 2**24  # Protocol buffers are limited to 2 GiB.
_LIBRARY_LOGGERS = ("torch.onnx", "torch.export", "torch._export", "onnxscript", "onnx_ir")


class _MainOutput(nn.Module):
    """Maps the concatenated inputs of a network to its main output."""

    def __init__(self, module: nn.Module, channel_counts: Sequence[int]) -> None:
        super().__init__()
        self.module, self._channel_counts = module, list(channel_counts)
        self._network = Network(module, torch.device("cpu"), autocast=False)

    def forward(self, input: Tensor) -> Tensor:
        is_split = len(self._channel_counts) > 1
        return self._network(input.split(self._channel_counts, 1) if is_split else [input])[0]


def list_onnx_files(path: Path, member_count: int) -> list[Path]:
    """Return the file of each member. The first is `path`."""
    return [path, *(path.with_stem(f"{path.stem}_{index}") for index in range(1, member_count))]


def describe_onnx_interface(description: Record) -> Record:
    """Return the names and the axes of the tensors. An axis of variable length has a name."""
    network, members = description["network"], description["members"]
    axes = [
        "zyx"[axis]
        if not length or any(member["windows"]["size_increments"][axis] for member in members)
        else length
        for axis, length in enumerate(network["patch_size"])
        if axis not in network["removed_axes"]
    ]
    return {
        "opset": OPSET_VERSION,
        "input_name": INPUT_NAME,
        "input_shape": ["batch", sum(network["input_channels"]), *axes],
        "output_name": OUTPUT_NAME,
        "output_shape": ["batch", len(description["output"]["fill_values"]), *axes],
    }


def write_onnx_file(module: nn.Module, description: Record, path: Path) -> None:
    """Convert `module` to ONNX in float32, without the metadata of the exporting machine.

    Raises:
        PipelineError: If torch cannot convert the network for every window that it receives.
    """
    network, axes = description["network"], describe_onnx_interface(description)["input_shape"]
    # torch treats a length of 1 as a constant, also in a feature map, so the example is larger.
    lengths = {"batch": 2}
    lengths |= {
        a: 2 * (n or _EXAMPLE_EXTENT) for a, n in zip("zyx", network["patch_size"], strict=True)
    }
    example = torch.empty([lengths.get(axis, axis) for axis in axes])  # Tracing reads no value.
    variable_axes = {dim: axis for dim, axis in enumerate(axes) if isinstance(axis, str)}
    module = _MainOutput(module, network["input_channels"]).eval()
    try:
        with _suppress_library_messages(), torch.no_grad():
            program: Any = torch.onnx.export(
                module,
                (example,),
                input_names=[INPUT_NAME],
                output_names=[OUTPUT_NAME],
                opset_version=OPSET_VERSION,
                dynamic_shapes=(variable_axes,),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
        summary = format_exception(cause).partition("\n")[0]
        raise PipelineError(f"torch cannot convert the network to ONNX: {summary}") from error
    model = program.model
    input_shape = model.graph.inputs[0].shape
    if fixed_axes := [axis for dim, axis in variable_axes.items() if input_shape.is_static(dim)]:
        raise PipelineError(f"torch can convert the network only with a fixed {fixed_axes[0]} size")
    if len(variable_axes) > 1:
        patch_shape = [lengths[axis] // 2 if axis in lengths else axis for axis in axes]
        _check_traced_graph(module, program.exported_program, patch_shape)
    weight_bytes = sum(value.const_value.nbytes for value in model.graph.initializers.values())
    if weight_bytes > _MAX_FILE_BYTES:
        raise PipelineError("the weights exceed the 2 GiB that an ONNX file can hold")
    _clear_metadata(model)
    program.save(path, external_data=False)


@torch.no_grad()
def _check_traced_graph(module: nn.Module, program: ExportedProgram, shape: Sequence[int]) -> None:
    """Raise a PipelineError unless `program` equals `module` on a batch of `shape`.

    Tracing follows only the branches that the example's shape selects, and ONNX has no guards.
    """
    graph: Any = program.module(check_guards=False)
    graph.validate_inputs = False
    batch = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    try:
        expected = module(batch.clone())
        tolerance = 1e-3 * float(expected.abs().max())
        torch.testing.assert_close(graph(batch), expected, rtol=0, atol=tolerance)
    except (AssertionError, RuntimeError) as error:
        raise PipelineError(
            "the network's operations depend on the window size, which varies in this model, so "
            f"ONNX would compute another output for a batch of {format_shape(shape)}. Use "
            "--format bundle."
        ) from error


def _clear_metadata(model: Any) -> None:
    """Remove the stack traces, which contain paths, and all other annotations of torch."""
    owners = [model, *model.functions.values()]
    for graph in (*model.graphs(), *(function.graph for function in model.functions.values())):
        owners += [graph, *graph.inputs, *graph.initializers.values()]
        for node in graph.all_nodes():
            owners += [node, *node.outputs]
    for owner in owners:
        owner.metadata_props.clear()
        owner.doc_string = None


@contextmanager
def _suppress_library_messages() -> Iterator[None]:
    """Hide the exporter's notes on its own internals, such as the absence of torchvision."""
    levels = {logger: logger.level for logger in map(logging.getLogger, _LIBRARY_LOGGERS)}
    try:
        for logger in levels:
            logger.setLevel(logging.CRITICAL)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
