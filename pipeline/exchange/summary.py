"""The summary of a model file that `inspect` prints. It runs no code from the file."""

import logging
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from pipeline.config.dataset_schema import SourceGroupConfigs
from pipeline.config.instantiation import ClassResolver, validate_arguments
from pipeline.core.errors import PipelineError, add_error_context, escape_line
from pipeline.core.geometry import format_shape
from pipeline.core.units import format_bytes
from pipeline.data.chains import build_chains
from pipeline.inference.input_names import get_training_modalities
from pipeline.inference.records import compute_file_digest
from pipeline.models.model_file import (
    MODEL_FORMAT,
    UNKNOWN_SPACINGS,
    DatasetSignature,
    ModelFile,
    Signature,
    WindowSettings,
    load_archive,
    parse_model,
)
from pipeline.models.network import NETWORK_SEARCH_MODULES
from pipeline.runtime.console import log_table

logger = logging.getLogger(__name__)


def log_model_summary(path: Path) -> ModelFile:
    """Log what a user needs to know about the model file at `path`, and return its content."""
    with add_error_context(str(path)):
        model = parse_model(content := load_archive(path))
    signature, dataset = model.signature, model.signature.dataset
    task_text = "segments" if dataset.target.output_labels else "synthesizes the image"
    names = map(escape_line, (path, dataset.target.group, ", ".join(dataset.sources)))
    logger.info(f"%s {task_text} %s from %s.\n", *names)
    log_table(
        ["input", "role", "channels", "modality", "unit", "orientation"], _iter_inputs(dataset)
    )
    if dataset.target.output_labels:
        logger.info("")
        log_table(["label", "name", "color"], _iter_labels(dataset))
    rows = [
        *_iter_settings(model),
        *_iter_members(signature),
        *_iter_provenance(path, model, content),
    ]
    logger.info("")
    for key, value in rows:
        logger.info("%-16s %s", f"{key}:" if key else "", escape_line(value))
    command = f"pipeline predict SCANS --model {shlex.quote(str(path))} --output OUTPUT"
    logger.info("\nTo use it: %s", escape_line(command))
    if len(dataset.sources) > 1:
        logger.info("SCANS has a directory for each case, with a scan named after each input.")
    try:
        _resolve_untrusted_classes(signature)
    except PipelineError as error:
        logger.info("Note: %s", error)
    return model


def _resolve_untrusted_classes(signature: Signature) -> None:
    """Raise the PipelineError of `predict` for a class that requires `--trust-code`."""
    resolver = ClassResolver(Path(), is_trusted=False)
    factory = resolver.resolve_classpath(signature.model.classpath, NETWORK_SEARCH_MODULES)
    validate_arguments(resolver, factory, signature.model.arguments, 0, ())
    build_chains(signature.encodings[0], resolver)


def _iter_inputs(dataset: DatasetSignature) -> Iterator[list[object]]:
    for name, source in dataset.sources.items():
        modalities = ", ".join(get_training_modalities(name, source)) or "undeclared"
        orientations = ", ".join(source.orientations) or "unknown; used as stored"
        yield [
            name,
            source.role,
            source.channels,
            modalities,
            source.unit or "undeclared",
            orientations,
        ]


def _iter_labels(dataset: DatasetSignature) -> Iterator[list[object]]:
    def format_color(name: str) -> str:
        return f"#{bytes(dataset.label_colors[name]).hex()}" if name in dataset.label_colors else ""

    for label in dataset.target.output_labels:
        name = dataset.label_names.get(str(label), "" if label else "background")
        yield [label, name, format_color(name)]
    for name, labels in dataset.target.scoring.regions.items():
        yield ["+".join(map(str, labels)), f"{name} (region)", format_color(name)]


def _iter_settings(model: ModelFile) -> Iterator[tuple[str, str]]:
    signature, dataset, network = model.signature, model.signature.dataset, model.signature.model
    if not dataset.target.output_labels:
        unit_text = "z-scores" if dataset.target.scoring.is_standardized else "image values"
        yield "Output", f"{unit_text}; channels: {dataset.target.channels}"
    spacings = dict.fromkeys(format_shape(spacing[::-1]) for spacing in dataset.spacings)
    spacing_text = f"{' to '.join(spacings)} mm (x, y, z of the network's input)"
    yield "Spacing", "unknown" if dataset.spacings == UNKNOWN_SPACINGS else spacing_text
    yield "Network", f"{network.classpath}({_format_arguments(network.arguments)})"
    tensors = model.states[0].values() if isinstance(model.states[0], Mapping) else ()
    value_count = sum(tensor.numel() for tensor in tensors if isinstance(tensor, Tensor))
    precision = "mixed precision" if network.autocast else "float32"
    precision += ", or in float16 on a CUDA device" * network.uses_cuda_float16
    yield "Weights", f"{value_count:,} values per member, computed in {precision}"
    patch_text = f"{format_shape(dataset.patch.patch_size)} (z, y, x)"
    patch_text += "; 0 is the full extent" * (0 in dataset.patch.patch_size)
    if slice_count := dataset.patch.extend_slice:
        patch_text += f", with {slice_count} neighboring slices"
    if signature.padding_mode != "constant":
        patch_text += f"; a smaller scan is padded in the mode {signature.padding_mode}"
    yield "Patch", patch_text
    if dataset.target.region_labels or dataset.target.threshold != 0.5:
        yield "Threshold", f"{dataset.target.threshold:g} for each sigmoid channel"
    is_averaged = len(model.states) > 1 and dataset.target.output_labels
    average = "logits" if signature.averages_logits else "probabilities"
    yield (
        "Members",
        f"{len(model.states)}" + (f", whose {average} are averaged" if is_averaged else ""),
    )
    yield "Mirroring", ", ".join("zyx"[axis] for axis in signature.mirror_axes) or "none"
    yield "Post-processing", dataset.describe_filters(signature.component_filters) or "none"


def _iter_members(signature: Signature) -> Iterator[tuple[str, str]]:
    """Yield the preprocessing and the windows, once for all members if theirs are equal."""
    lines_by_key = {
        "Preprocessing": [list(_iter_chains(encoding)) for encoding in signature.encodings],
        "Windows": [[_format_windows(settings)] for settings in signature.windows],
    }
    for key, member_lines in lines_by_key.items():
        lines = member_lines[0]
        if member_lines.count(lines) < len(member_lines):
            lines = [
                f"member {i}: {line}" for i, group in enumerate(member_lines) for line in group
            ]
        yield from ((key if index == 0 else "", line) for index, line in enumerate(lines))


def _iter_chains(encoding: SourceGroupConfigs) -> Iterator[str]:
    for source in encoding.values():
        for name, chain in source.groups_dest.items():
            entries = (*chain.transforms, *chain.patch_transforms)
            steps = [f"{entry.name}({_format_arguments(entry.arguments)})" for entry in entries]
            if chain.is_input:
                yield f"{name}: {', '.join(steps) or 'none'}"


def _format_windows(settings: WindowSettings | None) -> str:
    if settings is None or settings.overlap is None:
        phrases = ["patches that overlap by half"]
    else:
        overlaps = ", ".join(f"{fraction:.0%}" for fraction in settings.overlap)
        phrases = [f"an overlap of {overlaps} (z, y, x)"]
        if settings.convention != "pipeline":
            tool = {"nnunet": "nnU-Net", "monai": "MONAI"}[settings.convention]
            phrases.append(f"placed as in {tool}")
        elif settings.max_voxels and any(settings.size_multiples):
            phrases.append(f"enlarged to at most {settings.max_voxels:,} voxels")
    if settings and settings.body_threshold is not None:
        phrases.append("skipped outside the body")
    if settings and settings.has_first_pass:
        phrases.append("skipped where a first pass finds no foreground")
    return "; ".join(phrases)


def _iter_provenance(path: Path, model: ModelFile, content: Any) -> Iterator[tuple[str, str]]:
    signature = model.signature
    files = (f"{name} ({format_bytes(len(text))})" for name, text in signature.model.code.items())
    yield "Embedded code", ", ".join(files) or "none"
    origin = signature.imported_from
    yield "Origin", f"imported from {origin}" if origin else "trained with pipeline"
    if signature.dataset.collect_training_keys():
        yield "Training cases", "recorded as hashes, by which `evaluate` recognizes them"
    if model.training_state is not None:
        yield "Checkpoint", "has the training state, which names the cases; share final.pth instead"
    versions = signature.software.items()
    yield "Versions", ", ".join(f"{name} {version}" for name, version in versions) or "not recorded"
    size, digest = format_bytes(path.stat().st_size), compute_file_digest(path)
    yield "File", f"format {MODEL_FORMAT.check_version(content)}, {size}, SHA-256 {digest}"


def _format_arguments(arguments: Mapping[str, Any]) -> str:
    pairs = arguments.items()
    return ", ".join(f"{name}={_format_value(value)}" for name, value in pairs if value is not None)


def _format_value(value: Any) -> str:
    if isinstance(value, Sequence) and not isinstance(value, str):
        return f"[{', '.join(map(_format_value, value))}]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
