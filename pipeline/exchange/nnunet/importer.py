"""The conversion of an nnU-Net results directory to a model that predicts the same masks."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pipeline.config.dataset_schema import PatchConfig
from pipeline.core.errors import PipelineError, add_error_context, format_names
from pipeline.exchange.assembly import assemble_model
from pipeline.exchange.nnunet.labels import translate_labels
from pipeline.exchange.nnunet.network import (
    NETWORK_CLASSPATH,
    log_custom_trainer,
    translate_architecture,
    translate_state,
)
from pipeline.exchange.nnunet.postprocessing import find_filters, read_filters
from pipeline.exchange.nnunet.results import load_folds, resolve_configuration
from pipeline.exchange.nnunet.transforms import create_transforms
from pipeline.io.discovery.dataset_json import open_description, parse_channels
from pipeline.io.discovery.naming import infer_modality
from pipeline.io.files import read_json
from pipeline.models.model_file import ModelFile, ModelSignature, SourceSignature, WindowSettings
from pipeline.transforms import Canonical

logger = logging.getLogger(__name__)

_RASTER_READERS = ("NaturalImage2DIO", "Tiff3DIO")
_RAS_READERS = ("NibabelIOWithReorient", "SimpleITKIOWithReorient")
_READERS = ("SimpleITKIO", "NibabelIO", *_RAS_READERS, *_RASTER_READERS)


def import_results(
    directory: Path,
    fold_names: Sequence[str],
    checkpoint_name: str,
    orientation: str | None,
    postprocessing_path: Path | None,
) -> ModelFile:
    """Convert a results directory to a model that has one member for each fold.

    Args:
        directory: The directory that contains plans.json, dataset.json and the folds.
        fold_names: The folds to import. An empty sequence selects them as nnU-Net does.
        checkpoint_name: The name of the checkpoint file in each fold.
        orientation: The orientation of the training scans, or None if it is unknown.
        postprocessing_path: The post-processing file, or None to search `directory` for one.

    Raises:
        PipelineError: If a file is missing or invalid, or a setting has no equivalent.
    """
    if not (directory / "dataset.json").is_file():
        raise PipelineError(f"{directory} has a plans.json, but no dataset.json")
    with open_description(directory) as description, add_error_context("dataset.json"):
        target, label_names = translate_labels(description)
        if not (channel_names := list(parse_channels(description).values())):
            raise PipelineError("channel_names is missing or empty")
    folds = load_folds(directory, fold_names, checkpoint_name)
    trainer_name, configuration_name, mirror_axes = folds[0].settings
    with _open_plans(directory / "plans.json") as plans:
        configuration = _read_configuration(plans, configuration_name)
        arguments = translate_architecture(configuration, folds[0])
        arguments |= {"in_channels": len(channel_names), "out_channels": target.channels}
        channels_by_group = _group_channels(plans, configuration, channel_names)
        transforms = create_transforms(plans, configuration, channels_by_group, target.group)
        reader_name = plans["image_reader_writer"]
        # A 2D configuration has no entries for the first axis, whose spacing is not changed.
        patch_size = [1, *configuration["patch_size"]][-3:]
        spacing = [plans["original_median_spacing_after_transp"][0], *configuration["spacing"]][-3:]
        patch = PatchConfig(patch_size=patch_size, pad_value=0, sampling="random")
    orientations = _select_orientations(reader_name, orientation)
    sources = {
        group: _describe_source([channel_names[index] for index in channels], orientations)
        for group, channels in channels_by_group.items()
    }
    labels = target.list_foreground_labels()
    if postprocessing_path:
        filters = read_filters(postprocessing_path, labels)
    else:
        filters = find_filters(directory, labels)
    fold_text = f"fold{'s' * (len(folds) > 1)} {', '.join(fold.name for fold in folds)}"
    origin = f"nnU-Net {configuration_name} ({trainer_name}, {fold_text}, {checkpoint_name})"
    with add_error_context(origin):
        model = assemble_model(
            [translate_state(fold.state, arguments) for fold in folds],
            network=ModelSignature(
                classpath=NETWORK_CLASSPATH,
                arguments=arguments,
                patch=None,
                autocast=False,
                uses_cuda_float16=True,
                code={},
            ),
            sources=sources,
            transforms=transforms,
            target=target,
            label_names=label_names,
            patch=patch,
            spacings=[spacing, spacing],
            windows=WindowSettings(overlap=[0.5] * 3, convention="nnunet"),
            mirror_axes=[axis + 3 - arguments["spatial_dims"] for axis in mirror_axes],
            component_filters=filters,
            averages_logits=True,
            imported_from=origin,
        )
    log_custom_trainer(trainer_name)
    if not orientations and reader_name not in _RASTER_READERS:
        logger.warning(
            "Note: nnU-Net did not reorient the training scans, and does not record their "
            "orientation. Like nnU-Net, the model uses each scan as it is stored. To have scans "
            "reoriented instead, pass the training orientation, as in --orientation LPS."
        )
    return model


@contextmanager
def _open_plans(path: Path) -> Iterator[Mapping[str, Any]]:
    """Yield the content of plans.json, and report errors in the block as errors in that file."""
    plans = read_json(path)
    with add_error_context(str(path)):
        try:
            yield plans
        except KeyError as error:
            raise PipelineError(f"the key {error} is missing") from None
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            raise PipelineError(f"these are not valid plans of nnU-Net v2 ({error!r})") from None


def _read_configuration(plans: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Return the configuration `name`, unless it needs more than one network or a custom class."""
    configuration = resolve_configuration(plans, name)
    if previous_stage := configuration.get("previous_stage"):
        raise PipelineError(
            f"{name} is a cascade, whose input includes the prediction of {previous_stage}. "
            f"Cascades are not supported; import {previous_stage} or 3d_fullres instead."
        )
    if (label_manager := plans.get("label_manager", "LabelManager")) != "LabelManager":
        raise PipelineError(f"label_manager {label_manager} is not supported, only LabelManager")
    if (reader_name := plans["image_reader_writer"]) not in _READERS:
        raise PipelineError(
            f"image_reader_writer {reader_name} is not supported, only {format_names(_READERS)}"
        )
    return configuration


def _group_channels(
    plans: Mapping[str, Any], configuration: Mapping[str, Any], channel_names: Sequence[str]
) -> dict[str, list[int]]:
    """Return the channels of each input file, under the group name that `prepare` gives it."""
    indices = list(range(len(channel_names)))
    has_colors = "".join(name[:1] for name in channel_names).lower() in ("rgb", "rgba")
    has_colors |= set(configuration["normalization_schemes"]) == {"RGBTo01Normalization"}
    is_color_image = has_colors and plans["image_reader_writer"] in _RASTER_READERS
    if len(indices) == 1 or (is_color_image and len(indices) in (3, 4)):
        return {"image": indices}
    return {f"image_{index:04}": [index] for index in indices}


def _describe_source(channel_names: Sequence[str], orientations: list[str]) -> SourceSignature:
    modality = infer_modality(None, [" ".join(channel_names)])
    return SourceSignature(
        role="image",
        channels=len(channel_names),
        orientations=orientations,
        modalities=[modality] if modality else [],
    )


def _select_orientations(reader_name: str, orientation: str | None) -> list[str]:
    """Return the orientation in which the scans reached the network, if it is known."""
    if orientation is None:
        return ["RAS"] if reader_name in _RAS_READERS else []
    try:
        code = Canonical(orientation=orientation.upper()).orientation
    except ValueError as error:
        raise PipelineError(f"--{error}") from None
    if reader_name in _RAS_READERS and code != "RAS":
        raise PipelineError(f"--orientation {code}: {reader_name} reoriented every scan to RAS")
    return [code]
