"""The `pipeline export` command."""

import logging
import shlex
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from torch import nn

from pipeline.config.instantiation import ClassResolver
from pipeline.core.errors import PipelineError, format_names, suggest_name
from pipeline.exchange.export import bundle, onnx_files
from pipeline.exchange.export.bundle_network import NetworkTranslator
from pipeline.exchange.export.description import describe_model
from pipeline.io.files import check_output_directory, write_atomically, write_json
from pipeline.io.paths import require_local_path
from pipeline.models.model_file import ModelFile, StateDict, load_model
from pipeline.models.network import (
    NETWORK_SEARCH_MODULES,
    build_module_preserving_rng,
    load_weights,
)

logger = logging.getLogger(__name__)


def export(
    model: str | Path,
    *,
    format: str,
    output: str | Path,
    members: Sequence[int] = (),
    trust_code: bool = False,
    overwrite: bool = False,
) -> Path:
    """Write a model in a format that runs without this package and gives the same prediction.

    Args:
        model: A model file or checkpoint.
        format: `onnx` writes a file for each member and a JSON description of everything else.
            `bundle` writes a MONAI bundle.
        output: The .onnx file, or a directory for model.onnx. For a bundle, its directory.
        members: The indices of the members to export. An empty sequence selects all.
        trust_code: Whether to run the code that is embedded in the model file.
        overwrite: Whether to replace an earlier export.

    Returns:
        The ONNX file of the first member, or the directory of the bundle.

    Raises:
        PipelineError: If the output exists, or the format cannot reproduce the model. The message
            lists every cause.
    """
    writers = {"onnx": _export_onnx, "bundle": _export_bundle}
    if format not in writers:
        raise PipelineError(f"--format {format} is invalid. {suggest_name(format, writers)}")
    model_path, output_path = require_local_path(model), require_local_path(output)
    model_file = load_model(model_path)
    if members:
        model_file = model_file.select_members(sorted(set(members)))
    with tempfile.TemporaryDirectory() as directory:
        code = model_file.signature.model.code
        resolver = ClassResolver.from_embedded_sources(code, Path(directory), trust_code)
        result = writers[format](
            model_file, resolver, _Destination(output_path, model_path, overwrite)
        )
    if model_file.signature.model.autocast or model_file.signature.model.uses_cuda_float16:
        logger.info(
            "The export computes in float32; `predict` uses 16 bits where a device has them."
        )
    return result


class _Destination(NamedTuple):
    """The output of an export, and the rules for replacing what exists there."""

    path: Path
    model_path: Path
    overwrite: bool

    def check_paths(self, paths: Sequence[Path]) -> None:
        """Raise a PipelineError unless the export may create or replace each of `paths`."""
        existing_paths = [path for path in paths if path.exists()]
        for path in existing_paths:
            if self.model_path.resolve().is_relative_to(path.resolve()):
                raise PipelineError(f"writing {path} would delete {self.model_path}")
        if existing_paths and not self.overwrite:
            raise PipelineError(
                f"--output would replace {format_names(existing_paths)}. Pass -y to allow this."
            )


def _export_onnx(model: ModelFile, resolver: ClassResolver, destination: _Destination) -> Path:
    path = destination.path
    path = path if path.suffix.lower() == ".onnx" else path / "model.onnx"
    network_paths = onnx_files.list_onnx_files(path, len(model.states))
    destination.check_paths(paths := [*network_paths, path.with_suffix(".json")])
    if directories := list(filter(Path.is_dir, paths)):
        raise PipelineError(f"cannot write the file {directories[0]}, because it is a directory")
    description, problems = describe_model(model.signature, [path.name for path in network_paths])
    _check_problems(problems, "ONNX")
    description["network"] |= onnx_files.describe_onnx_interface(description)
    with ExitStack() as stack:  # No file is replaced until all are written.
        *partial_paths, json_path = (stack.enter_context(write_atomically(path)) for path in paths)
        for state, partial_path in zip(model.states, partial_paths, strict=True):
            module = _load_network(model, state, resolver)
            onnx_files.write_onnx_file(module, description, partial_path)
        write_json(json_path, description)
    logger.info("Wrote %s.", format_names(network_paths))
    logger.info("%s describes the steps before and after the network.", paths[-1])
    return path


def _export_bundle(model: ModelFile, resolver: ClassResolver, destination: _Destination) -> Path:
    check_output_directory(directory := destination.path, bundle.SIGNATURE_FILE)
    destination.check_paths([directory / name for name in bundle.BUNDLE_DIRECTORIES])
    weight_files = bundle.list_weight_files(len(model.states))
    description, problems = describe_model(model.signature, weight_files)
    input_count = len(description["network"]["input_volumes"])
    try:
        network = NetworkTranslator(model.signature.model, resolver, input_count)
        problems += network.problems
    except PipelineError as error:
        problems.append(str(error))
    _check_problems(problems, "a MONAI bundle")
    for state in model.states:
        _load_network(model, state, resolver)
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=directory) as staging_directory:
        bundle.write_bundle(model, description, network, Path(staging_directory))
        for name in bundle.BUNDLE_DIRECTORIES:  # Other entries, such as results, are retained.
            with write_atomically(directory / name) as partial_path:
                Path(staging_directory, name).rename(partial_path)
    if not (license_path := directory / "LICENSE").exists():
        license_path.write_text(bundle.LICENSE_TEXT, encoding="utf-8")
    logger.info(
        "Wrote %s; see its docs/README.md. Run it with:\npython -m monai.bundle run "
        "--config_file %s --dataset_dir SCANS --output_dir OUTPUT",
        directory,
        shlex.quote(str(directory / "configs/inference.json")),
    )
    return directory


def _check_problems(problems: Sequence[str], format_name: str) -> None:
    if problems:
        heading = f"the model cannot be exported as {format_name} without changing its predictions:"
        raise PipelineError("\n  ".join([heading, *problems]))


def _load_network(model: ModelFile, state: StateDict, resolver: ClassResolver) -> nn.Module:
    signature = model.signature.model
    factory = resolver.resolve_classpath(signature.classpath, NETWORK_SEARCH_MODULES)
    module = build_module_preserving_rng(resolver, factory, signature.arguments, "model")
    load_weights(module, state)
    return module
