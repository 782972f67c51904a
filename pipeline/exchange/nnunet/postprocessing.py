"""The translation of nnU-Net's postprocessing.pkl or postprocessing.json to component filters."""

import pickle
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pipeline.core.errors import PipelineError, add_error_context, format_names
from pipeline.io.files import read_json
from pipeline.models.checkpoints import NUMPY_GLOBALS
from pipeline.models.model_file import ComponentFilter

_FILE_NAMES = ("postprocessing.pkl", "postprocessing.json")
_FUNCTION_MODULE = "nnunetv2.postprocessing.remove_connected_components"
_FUNCTION_NAME = "remove_all_but_largest_component_from_segmentation"


class _RestrictedUnpickler(pickle.Unpickler):
    """Loads NumPy numbers, and the name of nnU-Net's function instead of the function."""

    def find_class(self, module_name: str, name: str) -> Any:
        if (module_name, name) == (_FUNCTION_MODULE, _FUNCTION_NAME):
            return name
        if (qualified_name := f"{module_name}.{name}") not in NUMPY_GLOBALS:
            raise PipelineError(f"{qualified_name} is not supported, only {_FUNCTION_NAME}")
        return NUMPY_GLOBALS[qualified_name]


def find_filters(directory: Path, labels: Collection[int]) -> list[ComponentFilter]:
    """Return the filters of a results directory or of its cross-validation, if it has any.

    Raises:
        PipelineError: If several files specify different filters.
    """
    filters_by_path = {}
    for parent in [directory, *sorted(directory.glob("crossval_results_folds_*"))]:
        if path := next(filter(Path.is_file, (parent / name for name in _FILE_NAMES)), None):
            filters_by_path[path] = read_filters(path, labels)
    filters = next(iter(filters_by_path.values()), [])
    if any(other_filters != filters for other_filters in filters_by_path.values()):
        paths = format_names(filters_by_path)
        raise PipelineError(f"these files differ; select one with --postprocessing: {paths}")
    return filters


def read_filters(path: Path, labels: Collection[int]) -> list[ComponentFilter]:
    """Return the filters of a file, for a model that predicts the foreground `labels`.

    Raises:
        PipelineError: If the file is invalid, or has a step that is not nnU-Net's own.
    """
    if not path.is_file():
        raise PipelineError(f"--postprocessing {path}: no such file")
    with add_error_context(str(path)):
        try:
            unions = [_parse_step(*step) for step in zip(*_load_steps(path), strict=True)]
        except (PipelineError, OSError):
            raise
        except Exception as error:  # An invalid pickle can raise an exception of any type.
            raise PipelineError(f"not a post-processing file of nnU-Net ({error!r})") from None
        filters, stage, stage_labels = [], 0, set[int]()
        for union in unions:
            if union.isdisjoint(labels):
                raise PipelineError(f"the model predicts none of the labels {sorted(union)}")
            # Each step sees the result of the previous ones, which matters only for shared labels.
            if union & stage_labels:
                stage, stage_labels = stage + 1, set()
            stage_labels |= union
            union_labels = sorted(union.intersection(labels))
            filters.append(ComponentFilter(labels=union_labels, stage=stage, keeps_ties=True))
    return filters


def _load_steps(path: Path) -> Any:
    """Return the list of function names, and the list of their keyword arguments."""
    if path.suffix.lower() == ".json":
        content = read_json(path)
        return content["postprocessing_fns"], content["postprocessing_kwargs"]
    with path.open("rb") as file:
        return _RestrictedUnpickler(file).load()


def _parse_step(function_name: str, arguments: dict[str, Any]) -> set[int]:
    """Return the union of labels whose largest component the step retains."""
    if function_name != _FUNCTION_NAME:
        raise PipelineError(f"{function_name} is not supported, only {_FUNCTION_NAME}")
    for key, value in arguments.items():
        if key != "labels_or_regions" and (key, value) != ("background_label", 0):
            raise PipelineError(f"the argument {key}={value!r} is not supported")
    return _flatten_labels(arguments["labels_or_regions"])


def _flatten_labels(value: Any) -> set[int]:
    if isinstance(value, list | tuple):
        return {label for element in value for label in _flatten_labels(element)}
    return {int(value)}
