"""The files of an nnU-Net results directory: its folds, their checkpoints, and its plans."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.core.errors import PipelineError, add_error_context, format_names, suggest_name
from pipeline.io.files import read_json
from pipeline.models.checkpoints import load_checkpoint
from pipeline.models.model_file import StateDict
from pipeline.models.state_dicts import unwrap_state_dict

logger = logging.getLogger(__name__)

DEFAULT_CHECKPOINT_NAME = "checkpoint_final.pth"
_FOLD_PATTERN = re.compile(r"fold_([0-9]+|all)")
# A results directory is <Dataset>/<trainer>__<plans>__<configuration>, within nnUNet_results.
_PARENT_PATTERNS = ("", "*/", "*/*/")


class TrainingSettings(NamedTuple):
    """The entries of a checkpoint that affect prediction. They must be equal in all folds."""

    trainer_name: str
    configuration_name: str
    mirror_axes: Sequence[int]
    """The spatial axes of the network's input along which prediction mirrors."""


class Fold(NamedTuple):
    """The content of one fold's checkpoint, without the state of its training."""

    name: str
    settings: TrainingSettings
    state: StateDict
    network_class_name: str | None
    """The class of the trained network, if the fold's debug.json records it."""


def find_results_directory(path: Path) -> Path | None:
    """Return the results directory that is `path`, is within it, or has it as a fold.

    Raises:
        PipelineError: If `path` contains several, or one of nnU-Net 1.
    """
    if _FOLD_PATTERN.fullmatch(path.name) and (path.parent / "plans.json").is_file():
        return path.parent
    for parent_pattern in _PARENT_PATTERNS:
        directories = sorted(file.parent for file in path.glob(f"{parent_pattern}plans.json"))
        if len(directories) > 1:  # A directory of predictions has a copy of plans.json too.
            directories = [entry for entry in directories if _list_folds(entry)] or directories
        if len(directories) > 1:
            names = format_names(directory.relative_to(path) for directory in directories)
            raise PipelineError(f"{path} contains several models; pass one of them: {names}")
        if directories:
            return directories[0]
        if any(path.glob(f"{parent_pattern}plans.pkl")):
            raise PipelineError(f"{path} has a model of nnU-Net 1 (plans.pkl); expected nnU-Net v2")
    return None


def select_folds(path: Path, directory: Path, folds: Sequence[int | str]) -> list[str]:
    """Return the names of `folds`, or else that of the fold whose directory is `path`."""
    names = list(dict.fromkeys(str(fold).removeprefix("fold_") for fold in folds))
    if path.parent != directory or not (match := _FOLD_PATTERN.fullmatch(path.name)):
        return names
    if names not in ([], [match[1]]):
        raise PipelineError(f"--fold {format_names(names)} contradicts the directory {path}")
    return [match[1]]


def load_folds(directory: Path, names: Sequence[str], checkpoint_name: str) -> list[Fold]:
    """Load the folds `names`. By default, they are the numbered ones, or else `fold_all`.

    Raises:
        PipelineError: If a checkpoint is missing or invalid, or the folds differ in their settings.
    """
    if not (available_names := _list_folds(directory)):
        raise PipelineError(f"{directory} has no directory such as fold_0 or fold_all")
    for name in names:
        if name not in available_names:
            raise PipelineError(f"--fold {name}: the folds are {format_names(available_names)}")
    if not names:
        names = _select_default_folds(directory, available_names, checkpoint_name)
    first_fold, *_ = folds = [_load_fold(directory, name, checkpoint_name) for name in names]
    for fold in folds:
        if fold.settings != first_fold.settings:
            raise PipelineError(
                f"the folds are not from one training: fold {first_fold.name} has "
                f"{first_fold.settings}, and fold {fold.name} has {fold.settings}"
            )
    return folds


def resolve_configuration(plans: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Return the configuration `name` of `plans`, with the keys that it inherits."""
    configurations, configuration, visited_names = (
        plans["configurations"],
        dict[str, Any](),
        list[str](),
    )
    while name is not None:
        if name not in configurations:
            raise PipelineError(f"no configuration '{name}'. {suggest_name(name, configurations)}")
        if name in visited_names:
            raise PipelineError(f"inherits_from forms a cycle of {format_names(visited_names)}")
        visited_names.append(name)
        configuration = configurations[name] | configuration
        name = configurations[name].get("inherits_from")
    return configuration


def _list_folds(directory: Path) -> list[str]:
    matches = (_FOLD_PATTERN.fullmatch(path.name) for path in directory.iterdir() if path.is_dir())
    return sorted((match[1] for match in matches if match), key=lambda name: name.zfill(8))


def _select_default_folds(directory: Path, names: list[str], checkpoint_name: str) -> list[str]:
    finished_names = [n for n in names if (directory / f"fold_{n}" / checkpoint_name).is_file()]
    selected_names = [name for name in finished_names if name != "all"] or finished_names
    if not selected_names:
        return names[:1]  # Loading it reports the missing file.
    if unfinished_names := [name for name in names if name not in finished_names]:
        message = "Note: these folds have no %s, and are not imported: %s"
        logger.warning(message, checkpoint_name, format_names(unfinished_names))
    if selected_names != finished_names:
        logger.info("To import fold_all instead of the numbered folds, pass --fold all.")
    return selected_names


def _load_fold(directory: Path, name: str, checkpoint_name: str) -> Fold:
    fold_directory = directory / f"fold_{name}"
    if not (path := fold_directory / checkpoint_name).is_file():
        file_names = format_names(sorted(file.name for file in fold_directory.glob("*.pth")))
        raise PipelineError(
            f"{fold_directory} has no {checkpoint_name}. Its checkpoints, of which --checkpoint "
            f"selects one, are: {file_names}"
        )
    checkpoint = load_checkpoint(path)
    with add_error_context(str(path)):
        state = unwrap_state_dict(checkpoint)
        try:
            settings = TrainingSettings(
                str(checkpoint["trainer_name"]),
                str(checkpoint["init_args"]["configuration"]),
                sorted(map(int, checkpoint.get("inference_allowed_mirroring_axes") or ())),
            )
        except (LookupError, TypeError, ValueError) as error:
            raise PipelineError(f"not a checkpoint of nnU-Net v2 ({error!r})") from None
    return Fold(name, settings, state, _read_network_class_name(fold_directory / "debug.json"))


def _read_network_class_name(path: Path) -> str | None:
    content = read_json(path) if path.is_file() else None
    name = content.get("network") if isinstance(content, dict) else None
    is_wrapper = name in ("OptimizedModule", "DistributedDataParallel")
    return name if isinstance(name, str) and name.isidentifier() and not is_wrapper else None
