"""The model that a fine-tuning run starts from, and the cost of training its network."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from pipeline.config.instantiation import ClassResolver, get_offline_arguments
from pipeline.config.model_schema import NetworkConfig
from pipeline.config.yaml_text import dump_yaml, parse_yaml
from pipeline.core.errors import PipelineError, add_error_context, format_names
from pipeline.core.geometry import Shape
from pipeline.data.chains import TransformChain, TransformChains, build_chains
from pipeline.data.patches import get_singleton_axes
from pipeline.io.files import write_atomically
from pipeline.models.checkpoints import load_checkpoint
from pipeline.models.model_file import ModelFile, Signature, parse_model
from pipeline.models.network import NETWORK_SEARCH_MODULES, Network, build_module_preserving_rng
from pipeline.models.tiling import Tiling
from pipeline.planning.network_specs import NetworkCost

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SourceModel:
    """A model file whose network and transforms have been checked against the allowlist.

    Attributes:
        path: The model file.
        model: Its content.
        resolver: Resolves its class paths.
        factory: The class or function that creates its network.
        chains: The fitted transform chains of its first member.
    """

    path: Path
    model: ModelFile
    resolver: ClassResolver
    factory: Any
    chains: TransformChains

    @property
    def signature(self) -> Signature:
        return self.model.signature

    @property
    def input_chains(self) -> list[TransformChain]:
        """The chains of the inputs, in the order of the network's input channels."""
        return [chain for chain in self.chains.values() if chain.is_input]

    @property
    def arguments(self) -> dict[str, Any]:
        """The network's arguments, with those that prevent a download of other weights."""
        return self._disable_downloads(self.factory, self.signature.model.arguments)

    def _disable_downloads(self, factory: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
        offline_arguments = {**arguments, **get_offline_arguments(factory)}
        for name, value in arguments.items():
            if isinstance(value, dict) and "classpath" in value:
                nested_class = self.resolver.resolve_classpath(value["classpath"], ["torch.nn"])
                offline_arguments[name] = self._disable_downloads(nested_class, value)
        return offline_arguments

    def build_network(
        self, arguments: Mapping[str, Any], device: torch.device, use_autocast: bool
    ) -> Network:
        """Return the network for `arguments`, with random weights."""
        tile_config, tiling = self.signature.model.patch, None
        if tile_config:
            tiling = Tiling(tile_config, get_singleton_axes(self.signature.dataset.patch))
        module = build_module_preserving_rng(self.resolver, self.factory, arguments, str(self.path))
        return Network(module, device, use_autocast, tiling)

    def extract_code(self, directory: Path) -> None:
        """Write the model's Python files to the `directory` of a config, which imports them there.

        Raises:
            PipelineError: If one of the files exists with other content.
        """
        code = self.signature.model.code if self.resolver.is_trusted else {}
        contents = {directory / name: text.encode("latin-1") for name, text in code.items()}
        for path, content in contents.items():
            if path.exists() and path.read_bytes() != content:
                raise PipelineError(
                    f"{path} differs from the file of that name in {self.path}. Pass an --output "
                    "in another directory."
                )
        for path, content in contents.items():
            if not path.exists():
                with write_atomically(path) as partial_path:
                    partial_path.write_bytes(content)
                logger.info("Wrote %s, which is part of the model's code.", path)


@contextmanager
def open_source_model(path: Path, is_trusted: bool) -> Iterator[SourceModel]:
    """Load a model file. If `is_trusted`, its code is importable until the context exits.

    Raises:
        PipelineError: If the file is invalid, or needs code that is not trusted.
    """
    if path.is_dir():
        raise PipelineError(
            f"--from-model {path} is a directory. Pass a model file, or convert the model of "
            "another tool with `pipeline import`."
        )
    if not isinstance(content := load_checkpoint(path), dict) or "signature" not in content:
        raise PipelineError(
            f"{path} is not a pipeline model file, so it describes no network or preprocessing. "
            "Convert the directory of an nnU-Net model or a MONAI bundle with `pipeline import`, "
            "or set a state dict as initial_weights in a config with its network."
        )
    with add_error_context(str(path)):
        model = parse_model(content)
    signature = model.signature
    with TemporaryDirectory() as directory:
        with add_error_context(str(path)):
            code, classpath = signature.model.code, signature.model.classpath
            resolver = ClassResolver.from_embedded_sources(code, Path(directory), is_trusted)
            factory = resolver.resolve_classpath(classpath, NETWORK_SEARCH_MODULES)
            chains = build_chains(signature.encodings[0], resolver)
            _check_config_values(signature)
        yield SourceModel(path, model, resolver, factory, chains)


def _check_config_values(signature: Signature) -> None:
    """Reject what would have another meaning in a config, in which any class may be named."""
    reserved_keys = {*NetworkConfig.model_fields, "ModelPatch"} - {"dim"}
    if conflicts := sorted(reserved_keys.intersection(signature.model.arguments)):
        raise PipelineError(f"the network's arguments {format_names(conflicts)} are config keys")
    values = [signature.model.arguments, signature.to_dict()["encodings"][0]]
    if parse_yaml(dump_yaml(values)) != values:
        raise PipelineError("the arguments of the network or its transforms have no YAML form")


def measure_network_cost(
    build_network: Callable[[torch.device, bool], Network], input_shapes: Sequence[Shape]
) -> NetworkCost:
    """Trace a network on inputs of `input_shapes`, without allocating them if that is possible.

    Raises:
        PipelineError: If the network rejects the inputs.
    """
    try:
        return _trace_network(build_network(torch.device("meta"), False), input_shapes)
    except PipelineError as error:  # The network may read the values of a tensor.
        logger.debug("Tracing the network on the CPU, because %s", error)
    return _trace_network(build_network(torch.device("cpu"), False), input_shapes)


def _trace_network(network: Network, input_shapes: Sequence[Shape]) -> NetworkCost:
    module, element_count = network.module, 0

    def count_elements(tensor: Tensor) -> None:
        nonlocal element_count
        element_count += 0 if isinstance(tensor, nn.Parameter) else tensor.numel()

    inputs = [torch.zeros(1, *shape, device=network.device) for shape in input_shapes]
    with FlopCounterMode(display=False) as counter:
        network.run_inference(inputs, count_elements)
    return NetworkCost(
        counter.get_total_flops(),
        element_count,
        sum(parameter.numel() for parameter in module.parameters()),
        any(getattr(layer, "track_running_stats", False) for layer in module.modules()),
        [name for name, child in module.named_children() if list(child.parameters())],
    )
