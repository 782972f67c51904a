"""The model file, which contains the weights and metadata that `predict` requires.

docs/formats.md describes its layout. The alias of a field is its stored key.
"""

import operator
import pickle
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat

from pipeline.config.dataset_schema import PatchConfig, SourceGroupConfigs
from pipeline.config.fields import ConfigSection, FileName, validate_section
from pipeline.config.model_schema import ModelPatchConfig
from pipeline.core.errors import CorruptDataError, PipelineError, add_error_context, format_names
from pipeline.core.volume import Role
from pipeline.io.files import write_atomically
from pipeline.io.migration import Record, StoredFormat
from pipeline.io.pet_units import UNCONVERTED
from pipeline.metrics.scoring import ScoringRules
from pipeline.models.network import FinalActivation
from pipeline.strategies.patients import PatientRule


def _migrate_from_version_1(record: Record) -> Record:
    """Add the dataset keys of version 2, with the values that describe a version 1 model."""
    dataset = record["signature"]["dataset"]
    dataset["patients"] = {}
    for source in dataset["sources"].values():
        source["modalities"] = []
    for source in record["signature"]["encodings"][0].values():
        if (chain := source["groups_dest"].get(dataset["target"]["group"])) is not None:
            is_standardized = {"Standardize": {"inverse": False}} in chain["transforms"]
            dataset["target"]["scoring"]["is_standardized"] = is_standardized
    return record


def _migrate_from_version_2(record: Record) -> Record:
    """Give each member the half-overlapping windows that version 2 implies."""
    record["signature"]["windows"] = [None] * len(record["signature"]["encodings"])
    return record


def _migrate_from_version_3(record: Record) -> Record:
    """Record that version 3 read DICOM PET in the unit of its files, and has no colors."""
    record["signature"]["dataset"].setdefault("label_colors", {})
    for source in record["signature"]["dataset"]["sources"].values():
        source["unit"] = UNCONVERTED
    return record


# The default of each key that version 5 adds describes version 4.
MODEL_FORMAT = StoredFormat(
    "model", [_migrate_from_version_1, _migrate_from_version_2, _migrate_from_version_3, dict]
)
"""The format of model files and checkpoints."""
StateDict = Mapping[str, Any]
_THREE_AXES = Field(min_length=3, max_length=3)
_OMITTED_IF_DEFAULT = Field(exclude_if=operator.not_)
_Color = Annotated[list[Annotated[int, Field(ge=0, le=255)]], Field(min_length=3, max_length=3)]


UNKNOWN_SPACINGS = [[1e-6] * 3, [1e6] * 3]
"""The `spacings` of an imported model that records none. Every scan is within this range."""
Inversion = Literal["logits", "probabilities", "labels"]
PaddingMode = Literal["constant", "edge", "reflect", "wrap"]


class TargetSpec(ConfigSection):
    """Defines the meaning of the network's output channels. It is the stored form of a `Task`."""

    group: FileName
    channels: int
    class_by_label: Annotated[dict[int, int], Field(alias="classes")] = {}
    """The class index of each training label. It is empty for an image target."""
    output_labels: Annotated[list[int], Field(alias="written")] = []
    """The label value of each class in a prediction."""
    region_matrix: Annotated[list[list[int]], Field(alias="codes")] = []
    """For independent sigmoid channels, entry [i][j] is 1 if class i activates channel j."""
    region_labels: dict[int, int] = {}
    """If not empty, the label of each sigmoid channel. A voxel has that of the last entry whose
    channel exceeds 0.5, and not that of the most probable row of `region_matrix`."""
    threshold: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """The probability above which a sigmoid channel is positive."""
    inversion: Inversion | None = None
    """If not None, these values are resampled to the scan's grid as by MONAI's `Invertd`: labels by
    nearest neighbor, and the others linearly."""
    ignore_label: int | None = None
    one_hot: bool = False
    final_activation: Annotated[FinalActivation, Field(alias="ending")] = None
    """The network's last operation, if the network returns probabilities."""
    fill_value: Annotated[float, Field(alias="least")] = 0.0
    """The minimum of an image target, which is predicted outside the network's input."""
    scoring: ScoringRules = ScoringRules()

    def list_foreground_labels(self) -> list[int]:
        """Return the non-zero values of a predicted label map, in ascending order."""
        return sorted(filter(None, self.output_labels))


class ComponentFilter(ConfigSection):
    """Removes some connected components of a union of labels from a prediction."""

    labels: Annotated[list[int], Field(min_length=1)]
    min_size: PositiveFloat | None = None
    """Components below this volume in mm³ are removed. None removes all but the largest one."""
    stage: Annotated[NonNegativeInt, _OMITTED_IF_DEFAULT] = 0
    """The filter is evaluated on the result of the filters that have a lower stage."""
    keeps_ties: Annotated[bool, _OMITTED_IF_DEFAULT] = False
    """Whether all components of the largest size are retained, and not only the first."""


class SourceSignature(ConfigSection):
    """Describes one source group that prediction requires."""

    role: Role
    channels: int
    orientations: list[str]
    """The orientations of the training cases before their transforms, the most frequent first.
    If they are unknown, the list is empty, and a scan is used in its stored orientation."""
    modalities: list[str]
    """The modalities that the training cases declare, as `infer_modality` returns them."""
    unit: str | None = None
    """The unit of the training cases if they are DICOM PET, as `get_unit` returns it."""


class DatasetSignature(ConfigSection):
    """Describes the data on which the model was trained."""

    sources: dict[str, SourceSignature]
    """The source groups from which the inputs are computed, the reference group first."""
    spacings: list[list[float]]
    """The minimum and the maximum training spacing, each as z, y, x."""
    patch: PatchConfig
    target: TargetSpec
    label_names: dict[str, str]
    label_colors: dict[str, _Color] = {}
    """The red, green and blue components that the source files give a label or region, by name."""
    training_keys: Annotated[list[list[str]], Field(alias="trained_on")]
    """For each member, the hashed keys of its training cases and their patients."""
    patient_rule: Annotated[PatientRule, Field(alias="patients")]

    def collect_training_keys(self) -> set[str]:
        """Return the union of `training_keys` over all members."""
        return {key for member_keys in self.training_keys for key in member_keys}

    def describe_filters(self, filters: Iterable[ComponentFilter]) -> str:
        """Return a phrase that lists `filters`."""
        names = {tuple(ids): f"region {name}" for name, ids in self.target.scoring.regions.items()}
        names[tuple(self.target.list_foreground_labels())] = "the foreground"
        phrases = []
        for entry in filters:
            name = names.get(tuple(entry.labels), f"label {'+'.join(map(str, entry.labels))}")
            if entry.min_size is None:
                phrases.append(f"a largest-component filter for {name}")
            else:
                phrases.append(f"a minimum component size of {entry.min_size:g} mm³ for {name}")
        return ", ".join(phrases)


class ModelSignature(ConfigSection):
    """Describes how the network is instantiated and called."""

    classpath: str
    arguments: dict[str, Any]
    patch: ModelPatchConfig | None
    autocast: bool
    uses_cuda_float16: Annotated[bool, _OMITTED_IF_DEFAULT] = False
    """Whether the network runs with float16 autocast on a CUDA device, whatever `autocast` is."""
    code: dict[str, str]
    """The content of each local file that the config imported, decoded as Latin-1."""


WindowConvention = Literal["pipeline", "nnunet", "monai"]


class WindowSettings(ConfigSection):
    """The windows that training or import has set for a member. Each list is in z, y, x order."""

    overlap: Annotated[list[Annotated[float, Field(ge=0, lt=1)]], _THREE_AXES] | None
    """The minimum overlap of neighboring windows, as a fraction of the training patch. None means
    the half-overlapping patches of a member without settings, of which some are skipped."""
    convention: WindowConvention = "pipeline"
    """The tool whose positions and weights the windows have. Only `pipeline` enlarges windows."""
    is_blended: bool = True
    """Whether the weights rise gradually across the overlap, and not in one step at its center.
    With another convention, whether they are Gaussian, and not constant."""
    max_voxels: Annotated[int, Field(ge=0, le=1 << 24)] = 0
    """A window may grow beyond the training patch, up to this size."""
    size_multiples: Annotated[list[NonNegativeInt], _THREE_AXES] = [0, 0, 0]
    """The increments by which a window may grow. With 0, an axis has the length of the patch."""
    body_threshold: float | None = None
    """Voxels are background if they are not near or between first-input values above this."""
    has_first_pass: bool = False
    """Whether voxels are background unless non-overlapping patches find foreground near them."""
    case_count: NonNegativeInt = 0
    """The number of held-out cases on which these windows scored no worse."""
    relative_cost: float | None = None
    """The network's work on those cases, as a fraction of that with half-overlapping patches."""


class Signature(ConfigSection):
    """All metadata of a model file."""

    dataset: DatasetSignature
    model: ModelSignature
    encodings: list[SourceGroupConfigs]
    """For each member, `groups_src` with the fitted parameters of its transforms."""
    windows: list[WindowSettings | None]
    """For each member, its windows. None means training patches that overlap by half."""
    mirror_axes: list[Annotated[int, Field(ge=0, le=2)]] = []
    """The axes of z, y, x over whose flips each member's output is averaged."""
    component_filters: list[ComponentFilter] = []
    """The filters of the combined prediction. Formats 1 and 2 have no filters and no mirroring."""
    padding_mode: PaddingMode = "constant"
    """How a scan that is smaller than a window is padded, as the `mode` of `numpy.pad`."""
    averages_logits: bool = False
    """Whether the mean of the members is that of their logits, and not of their probabilities."""
    imported_from: str | None = None
    """A description of the other tool's model that `import` converted, without a path. As in that
    tool, every scan is then reoriented to the first of `orientations`."""
    software: dict[str, str] = {}
    """The versions with which the model was trained or imported. Formats 1 to 4 have none."""


class ModelFile(NamedTuple):
    """The content of a model file or checkpoint."""

    signature: Signature
    states: Sequence[StateDict]
    """The state dict of each member."""
    training_state: Mapping[str, Any] | None = None
    """The state that `resume` requires. It is None except in a full checkpoint."""

    def select_members(self, indices: Sequence[int]) -> "ModelFile":
        """Return a model that has only the members at `indices`."""
        for index in indices:
            if not 0 <= index <= (last_index := len(self.states) - 1):
                raise PipelineError(f"there is no member {index}; expected 0 to {last_index}")
        content = self.signature.to_dict()
        member_lists = (
            (content, "encodings"),
            (content, "windows"),
            (content["dataset"], "trained_on"),
        )
        for section, key in member_lists:
            section[key] = [section[key][index] for index in indices]
        states = [self.states[index] for index in indices]
        return ModelFile(validate_section(Signature, content), states)

    def replace_windows(self, windows: Sequence[WindowSettings | None]) -> "ModelFile":
        """Return a model whose members have `windows`."""
        return self.replace_settings(windows=list(windows))

    def replace_settings(self, **fields: object) -> "ModelFile":
        """Return a model whose signature has these values of `fields`."""
        return self._replace(signature=self.signature.model_copy(update=fields))


def merge_models(models: Sequence[ModelFile]) -> ModelFile:
    """Return the ensemble of `models`, which must be members of one run."""
    content = models[0].signature.to_dict()
    content["encodings"] = [groups for model in models for groups in model.signature.encodings]
    content["windows"] = [windows for model in models for windows in model.signature.windows]
    datasets, dataset_record = [model.signature.dataset for model in models], content["dataset"]
    spacings = np.concatenate([dataset.spacings for dataset in datasets])
    dataset_record["trained_on"] = [keys for dataset in datasets for keys in dataset.training_keys]
    dataset_record["spacings"] = [spacings.min(axis=0).tolist(), spacings.max(axis=0).tolist()]
    for group, source_record in dataset_record["sources"].items():
        sources = [dataset.sources[group] for dataset in datasets]
        orientations = (orientation for source in sources for orientation in source.orientations)
        modalities = {modality for source in sources for modality in source.modalities}
        source_record["orientations"] = list(dict.fromkeys(orientations))
        source_record["modalities"] = sorted(modalities)
    states = [state for model in models for state in model.states]
    return ModelFile(validate_section(Signature, content), states)


def get_software_versions() -> dict[str, str]:
    """Return the versions of this package and of the libraries that compute a prediction."""
    names = {"pipeline": "volume-pipeline", "torch": "torch", "monai": "monai", "numpy": "numpy"}
    return {
        key: next((entry.version for entry in metadata.distributions(name=name)), "unknown")
        for key, name in names.items()
    }


def save_model(path: Path, model: ModelFile) -> None:
    """Write `model` to `path` atomically and durably.

    Raises:
        PipelineError: If the write fails, or the file would not load with `weights_only=True`.
    """
    signature = model.signature.to_dict()
    content = MODEL_FORMAT.add_version({"signature": signature, "states": list(model.states)})
    if model.training_state is not None:
        content["training_state"] = model.training_state
    with write_atomically(path, is_durable=True) as partial_path:
        try:
            with partial_path.open("wb") as file:
                torch.save(content, file)
        except RuntimeError as error:  # torch wraps the OSError of the file.
            raise PipelineError(f"cannot write {path}: {error.__context__ or error}") from None
        if unsafe_globals := torch.serialization.get_unsafe_globals_in_checkpoint(partial_path):
            raise PipelineError(
                f"{path} would not load safely: a network, optimizer or scheduler state contains "
                f"{format_names(unsafe_globals)}. Store only tensors and built-in types."
            )


def verify_archive(path: Path) -> None:
    """Verify the checksums of a torch archive, which `torch.load` does not."""
    with zipfile.ZipFile(path) as archive:
        if entry_name := archive.testzip():
            raise CorruptDataError(f"the file is corrupt: checksum mismatch in {entry_name}")


def load_archive(path: Path) -> Any:
    """Verify a torch archive, and load it with memory-mapped tensors, without executing code."""
    if not path.is_file():
        raise PipelineError("no such file. Training writes <run>/models/final.pth.")
    try:
        verify_archive(path)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise PipelineError("the file must contain only tensors and built-in types") from None
    except (zipfile.BadZipFile, zlib.error, RuntimeError, LookupError, ValueError, EOFError):
        raise CorruptDataError("the file is truncated, or is not a pipeline model file") from None


def load_model(path: Path) -> ModelFile:
    """Read a model file or checkpoint, and migrate it to the current format.

    Raises:
        PipelineError: If the file is missing, corrupt, unsafe to load, or in a newer format.
    """
    with add_error_context(str(path)):
        return parse_model(load_archive(path))


def parse_model(content: Any) -> ModelFile:
    """Migrate and validate the content that `load_archive` returned."""
    content = MODEL_FORMAT.upgrade_record(content) if isinstance(content, dict) else {}
    if not {"signature", "states"} <= content.keys():
        raise PipelineError("not a pipeline model file: expected the keys signature and states")
    signature, states = validate_section(Signature, content["signature"]), content["states"]
    member_lists = signature.encodings, signature.windows, signature.dataset.training_keys
    member_counts = {len(member_list) for member_list in member_lists}
    has_target = all(
        any(signature.dataset.target.group in source.groups_dest for source in groups.values())
        for groups in signature.encodings
    )
    state_count = len(states) if isinstance(states, list) else 0
    if not (state_count and member_counts == {state_count} and has_target):
        details = f"{state_count} states, member counts {sorted(member_counts)}, {has_target=}"
        raise PipelineError(f"states, encodings, trained_on and target are inconsistent: {details}")
    for settings in filter(None, signature.windows):
        _check_windows(settings, signature.dataset)
    target = signature.dataset.target
    labels = target.list_foreground_labels()
    order, channels = target.region_labels, set(range(target.channels))
    if order and not (order.keys() <= channels and set(order.values()) == set(labels)):
        raise PipelineError(f"region_labels {order} must assign {labels} to the output channels")
    for entry in signature.component_filters:
        if not set(entry.labels) <= set(labels):
            raise PipelineError(f"component_filters: labels {entry.labels} are not all in {labels}")
    return ModelFile(signature, states, content.get("training_state"))


def _check_windows(settings: WindowSettings, dataset: DatasetSignature) -> None:
    if settings.convention == "pipeline" and max(settings.overlap or [0]) > 0.5:
        raise PipelineError(f"windows: overlap {settings.overlap} must not exceed 0.5")
    can_skip_windows = settings.has_first_pass or settings.body_threshold is not None
    if can_skip_windows and not dataset.target.output_labels:
        raise PipelineError("windows: has_first_pass and body_threshold require a label target")
    multiples, patch_size = settings.size_multiples, dataset.patch.patch_size
    if any(step and length <= 1 for step, length in zip(multiples, patch_size, strict=True)):
        raise PipelineError(
            f"windows: size_multiples {multiples} must be 0 where patch_size {patch_size} is 0 or 1"
        )
