"""The model files of one prediction: their members, their compatibility and their inputs."""

import itertools
import logging
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from pipeline.config.instantiation import ClassResolver
from pipeline.core.errors import PipelineError, format_names, suggest_name
from pipeline.core.volume import SourceMetadata, Volume
from pipeline.data.patches import get_singleton_axes
from pipeline.inference.input_names import (
    describe_missing_inputs,
    get_training_modalities,
    infer_input_names,
)
from pipeline.inference.options import PredictionOptions
from pipeline.inference.postprocessing import filter_components
from pipeline.inference.predictor import CasePredictor
from pipeline.inference.stored_settings import ResolvedSettings
from pipeline.io.discovery.naming import are_modalities_compatible
from pipeline.io.formats.base import ScratchVolume
from pipeline.io.pet_units import (
    ACTIVITY_UNIT,
    SUV,
    UNCONVERTED,
    convert_pet_values,
    get_unit,
    infer_unit,
)
from pipeline.models.model_file import DatasetSignature, ModelFile, SourceSignature, load_model
from pipeline.tasks import create_task

logger = logging.getLogger(__name__)


class ModelEnsemble:
    """Loads the selected members of one or more model files, which predict together.

    Attributes:
        models: Each model that has a selected member, by path.
        datasets: The dataset signature of each of `models`.
        sources: The input groups of all models. The outputs have the grid of the first one.
        settings: The mirroring and the component filters that are in effect.

    Raises:
        PipelineError: If a file is invalid, the models are incompatible, or an option does not
            apply to them.
    """

    def __init__(self, options: PredictionOptions) -> None:
        self.options = options
        self.models = _load_members(options.model_paths, options.member_indices)
        self.datasets = [model.signature.dataset for model in self.models.values()]
        self.sources: dict[str, SourceSignature] = {}
        for dataset in self.datasets:
            self.sources |= {**dataset.sources, **self.sources}
        self._logged_messages: set[str] = set()
        self._check_compatibility()
        self._check_options()
        self.settings = ResolvedSettings(options, [m.signature for m in self.models.values()])

    @contextmanager
    def open_predictor(self, device: torch.device) -> Iterator[CasePredictor]:
        """Build the networks on `device`. Trusted code is extracted until the context exits."""
        with ExitStack() as stack:
            models, is_trusted = [], self.options.trust_code
            for path, model in self.models.items():
                logger.debug("Loading %d members of %s on %s", len(model.states), path, device)
                code, directory = model.signature.model.code, path  # A file contains no modules.
                if code and is_trusted:
                    directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                resolver = ClassResolver.from_embedded_sources(code, directory, is_trusted)
                models.append((model, resolver))
            yield CasePredictor(models, device, self.options.settings)

    def postprocess_prediction(self, prediction: ScratchVolume) -> None:
        """Apply the component filters in place."""
        filter_components(prediction, self.settings.component_filters)

    def infer_inputs(
        self, names: Collection[str], descriptions: Mapping[str, str] | None = None
    ) -> dict[str, str]:
        """Return the result of `match_inputs`, in which a name may be missing from `names`."""
        input_names = {group: self.options.input_names.get(group, group) for group in self.sources}
        fixed_groups = {*self.options.input_names, *(self.sources.keys() & names)}
        for dataset in self.datasets:
            fixed_names = {input_names[group] for group in fixed_groups & dataset.sources.keys()}
            sources = {key: dataset.sources[key] for key in dataset.sources.keys() - fixed_groups}
            unused_names = set(names) - fixed_names - {dataset.target.group}
            matches = infer_input_names(sources, unused_names, descriptions or {})
            input_names |= matches
            fixed_groups |= matches.keys()
        return input_names

    def match_inputs(
        self, names: Collection[str], descriptions: Mapping[str, str] | None = None
    ) -> dict[str, str]:
        """Return the entry of `names` to read for each of `sources`, and log automatic matches.

        Args:
            names: The groups that the inputs have.
            descriptions: The modality that dataset.json declares, by entry of `names`.

        Raises:
            PipelineError: If a group has no unambiguous match.
        """
        input_names = self.infer_inputs(names, descriptions)
        for dataset in self.datasets:
            if any(input_names[group] not in names for group in dataset.sources):
                raise PipelineError(describe_missing_inputs(dataset.sources, input_names, names))
        matches = ", ".join(
            f"{name} as {group}"
            for group, name in input_names.items()
            if name != self.options.input_names.get(group, group)
        )
        if matches and matches not in self._logged_messages:
            self._logged_messages.add(matches)
            logger.info("Reading %s. To read another group, pass --input.", matches)
        return input_names

    def check_modality(self, group: str, modality: str | None) -> None:
        """Reject an input whose declared `modality` differs from those of the training cases."""
        if self.options.ignore_modality or not modality:
            return
        for source in filter(None, (dataset.sources.get(group) for dataset in self.datasets)):
            if _are_disjoint([modality], modalities := get_training_modalities(group, source)):
                raise PipelineError(
                    f"the header, file name or dataset.json of the input '{group}' declares "
                    f"{modality}, and the model was trained on {format_names(modalities)}. "
                    "If that is intended, or the declaration is wrong, pass --ignore-modality."
                )

    def match_unit(self, group: str, volume: Volume, metadata: SourceMetadata) -> Volume:
        """Return a PET input in the unit of the training cases. Other inputs are not changed.

        Raises:
            PipelineError: If the input has another unit, and `metadata` allows no conversion.
        """
        if volume.role == "label":
            return volume
        sources = (dataset.sources[group] for dataset in self.datasets if group in dataset.sources)
        expected = next((source.unit for source in sources if source.unit), None)
        result = convert_pet_values(volume, use_suv=expected in (SUV, None))
        actual = get_unit(metadata if result is volume else result.metadata)
        if expected == UNCONVERTED:
            if metadata.suv_factor:
                self._log_once(f"'{group}' is read in {actual}, as in the model's training.")
        elif not expected:
            if actual:
                self._log_once(f"'{group}' is in {actual}. The model's unit is unknown.")
        elif not actual:
            if expected not in (SUV, ACTIVITY_UNIT):
                self._log_once(f"'{group}' declares no unit. The model expects {expected}.")
            elif (unit := infer_unit([volume])) not in (expected, None):
                problem = f"the values of '{group}' suggest {unit}"
                self._reject_unit(problem, expected, "Convert the values, or pass DICOM files")
        elif actual != expected and (actual != UNCONVERTED or expected == SUV):
            hint = "Correct the headers, or prepare an older store with --suv"
            self._reject_unit(f"the unit of '{group}' is {actual}", expected, hint)
        return result

    def _reject_unit(self, problem: str, expected_unit: str, hint: str) -> None:
        message = f"{problem}, and the model was trained on {expected_unit}."
        if not self.options.ignore_modality:
            raise PipelineError(
                f"{message} {hint}. To use the values as they are, pass --ignore-modality."
            )
        self._log_once(message)

    def _log_once(self, note: str) -> None:
        if note not in self._logged_messages:
            self._logged_messages.add(note)
            logger.warning("Note: %s", note)

    def _check_compatibility(self) -> None:
        """Reject models whose outputs, or whose inputs of the same name, differ in meaning."""
        datasets = dict(zip(self.models, self.datasets, strict=True))
        for paths in itertools.combinations(datasets, 2):
            first, second = (datasets[path] for path in paths)
            first_values, second_values = _describe_interface(first), _describe_interface(second)
            for group in first.sources.keys() & second.sources.keys():
                pair = [get_training_modalities(group, d.sources[group]) for d in (first, second)]
                if _are_disjoint(*pair) and not self.options.ignore_modality:
                    key = f"modality of the input '{group}'"
                    first_values[key], second_values[key] = map(format_names, pair)
            for key, value in first_values.items():
                if (other_value := second_values.get(key, value)) != value:
                    raise PipelineError(
                        f"the models cannot form an ensemble, because they differ in the {key}: "
                        f"{value} in {paths[0]}, and {other_value} in {paths[1]}"
                    )

    def _check_options(self) -> None:
        options, windows = self.options, self.options.settings.manual_windows
        for group, name in options.input_names.items():
            if group not in self.sources:
                raise PipelineError(
                    f"--input {group}={name}: the model has no input '{group}'. "
                    + suggest_name(group, self.sources)
                )
        for path, dataset in zip(self.models, self.datasets, strict=True):
            is_filtered = options.largest_component or options.min_component_size
            if is_filtered and create_task(dataset.target).role != "label":
                option = "largest-component" if options.largest_component else "min-component-size"
                raise PipelineError(f"--{option} requires labels, but {path} predicts an image")
            for axis in get_singleton_axes(dataset.patch):
                if windows and windows.size and (length := windows.size[axis]) != 1:
                    raise PipelineError(
                        f"--window: expected the size 1 along {'zyx'[axis]}, because {path} was "
                        f"trained on slices; got {length}"
                    )


def _load_members(paths: Sequence[Path], member_indices: Sequence[int]) -> dict[Path, ModelFile]:
    """Load the members at `member_indices`, which count through all files. Empty selects all."""
    models, member_count = {}, 0
    for path in paths:
        model, first_index = load_model(path), member_count
        member_count += len(model.states)
        indices = [i - first_index for i in member_indices if first_index <= i < member_count]
        if indices or not member_indices:
            models[path] = model.select_members(indices) if indices else model
    for index in member_indices:
        if not 0 <= index < member_count:
            message = f"--member: there is no member {index}; expected 0 to {member_count - 1}"
            raise PipelineError(message)
    return models


def _describe_interface(dataset: DatasetSignature) -> dict[str, object]:
    """Return the properties that must be equal in all models that have them."""
    target, scoring = dataset.target, dataset.target.scoring
    properties: dict[str, object] = {
        "role of the target": create_task(target).role,
        "labels": target.output_labels,
        **{
            f"name of label {label}": repr(dataset.label_names.get(str(label)))
            for label in filter(None, target.output_labels)
        },
        "merged labels": scoring.label_mapping,
        "ignored labels": scoring.ignored_labels,
        "regions": scoring.regions,
        "region encoding": target.region_matrix,
        "standardization of the target": scoring.is_standardized,
    }
    if not target.output_labels:
        properties["channel count of the target"] = target.channels
    for group, source in dataset.sources.items():
        properties[f"role of the input '{group}'"] = source.role
        properties[f"channel count of the input '{group}'"] = source.channels
        if source.unit:
            unit = SUV if source.unit == SUV else "the unit of the files"
            properties[f"unit of the input '{group}'"] = unit
    return properties


def _are_disjoint(modalities: Sequence[str], other_modalities: Sequence[str]) -> bool:
    """Return whether both lists declare modalities, and no two of them are compatible."""
    pairs = list(itertools.product(modalities, other_modalities))
    return bool(pairs) and not any(itertools.starmap(are_modalities_compatible, pairs))
