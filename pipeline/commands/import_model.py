"""The command `pipeline import`."""

__lazy_modules__ = [
    "pipeline.exchange.export.bundle",
    "pipeline.exchange.bundle.importer",
    "pipeline.exchange.nnunet.importer",
    "pipeline.exchange.nnunet.results",
    "pipeline.models.model_file",
]

import logging
from collections.abc import Sequence
from pathlib import Path

from pipeline.core.errors import PipelineError
from pipeline.exchange.bundle.importer import find_inference_config, import_bundle
from pipeline.exchange.export.bundle import SIGNATURE_FILE, read_exported_bundle
from pipeline.exchange.nnunet.importer import import_results
from pipeline.exchange.nnunet.results import (
    DEFAULT_CHECKPOINT_NAME,
    find_results_directory,
    select_folds,
)
from pipeline.io.files import check_output_file
from pipeline.io.paths import require_local_path
from pipeline.models.model_file import save_model

logger = logging.getLogger(__name__)


def import_model(
    path: str | Path,
    output: str | Path,
    *,
    folds: int | str | Sequence[int | str] = (),
    checkpoint: str | None = None,
    orientation: str | None = None,
    postprocessing: str | Path | None = None,
    overwrite: bool = False,
) -> Path:
    """Convert the model of another tool to one model file, without running any of its code.

    Args:
        path: A MONAI bundle, an nnU-Net v2 results directory, one of its folds, or a parent of
            exactly one results directory.
        output: The model file to write.
        folds: The folds to import, as numbers or "all". The default is every numbered fold that has
            the checkpoint, or else `fold_all`.
        checkpoint: The file name of each fold's checkpoint. The default is checkpoint_final.pth.
            For a bundle, it is a file in `models`, by default the one that its config loads.
        orientation: The orientation in which the training scans were stored, such as "LPS". Scans
            are then reoriented to it. By default, they are treated as the other tool treats them.
        postprocessing: A postprocessing.pkl or postprocessing.json. The default is the one in the
            results directory or in its cross-validation results, if there is one.
        overwrite: Whether to replace an existing `output`.

    Returns:
        The path of the model file.

    Raises:
        PipelineError: If `path` is not a supported model, or `output` exists.
    """
    path, output = require_local_path(path), require_local_path(output)
    _check_paths(path, output, overwrite)
    if (path / SIGNATURE_FILE).exists():
        if folds != () or checkpoint or orientation or postprocessing:
            raise PipelineError(f"{path} was exported by pipeline, so only --output applies to it")
        save_model(output, read_exported_bundle(path))
        logger.info("Imported %s as %s", path, output)
        return output
    if checkpoint is not None and Path(checkpoint).name != checkpoint:
        raise PipelineError(
            f"--checkpoint {checkpoint}: expected a file name within each fold, or within a "
            "bundle's directory models"
        )
    folds = [folds] if isinstance(folds, int | str) else folds
    if config_path := find_inference_config(path):
        if folds or postprocessing is not None:
            raise PipelineError(f"--fold and --postprocessing do not apply to the bundle {path}")
        model = import_bundle(config_path, checkpoint, orientation)
    elif directory := find_results_directory(path):
        model = import_results(
            directory,
            select_folds(path, directory, folds),
            checkpoint or DEFAULT_CHECKPOINT_NAME,
            orientation,
            None if postprocessing is None else require_local_path(postprocessing),
        )
    else:
        raise PipelineError(
            f"{path} is not an nnU-Net v2 results directory, which has plans.json, dataset.json "
            "and a directory such as fold_0, or a MONAI bundle, which has configs/inference.json "
            "or configs/inference.yaml"
        )
    save_model(output, model)
    logger.info("Imported %s as %s", model.signature.imported_from, output)
    if filters := model.signature.component_filters:
        logger.info("The model applies %s.", model.signature.dataset.describe_filters(filters))
    return output


def _check_paths(path: Path, output: Path, overwrite: bool) -> None:
    if not path.exists():
        raise PipelineError(f"{path} does not exist")
    if not path.is_dir():
        hint = "Extract it" if path.suffix == ".zip" else "A checkpoint alone is not sufficient"
        raise PipelineError(f"{path} is a file. {hint}: pass the directory of the model.")
    check_output_file(output, overwrite, "model.pth")
