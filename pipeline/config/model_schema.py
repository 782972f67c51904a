"""The schema of `Trainer.Model`: its networks, criteria, optimizers and schedulers."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, ConfigDict, Field, PlainValidator

from pipeline.config.dataset_schema import TileConfig
from pipeline.config.fields import (
    ArgumentValue,
    ComponentConfigs,
    ConfigSection,
    FileName,
    Integer,
    NonEmptyStrings,
    NonNegativeInt,
    Number,
    PositiveInt,
    SectionWithArguments,
    String,
    StringList,
    UnknownKeysError,
    to_list,
)
from pipeline.core.errors import suggest_name

MAIN_OUTPUT_NAME = "output"
"""The name of the tensor that the main network returns for the input groups."""
_TRAINING_KEYS = ("optimizer", "schedulers", "warmup_steps", "nb_batch_per_step", "gradient_clip")
_LabelValues = Annotated[list[PositiveInt], BeforeValidator(to_list), Field(min_length=1)]
_ChannelIndices = Annotated[list[NonNegativeInt], Field(min_length=1)]


class OptimizerConfig(SectionWithArguments):
    name: String = "AdamW"
    """The optimizer is `Muon`, a torch or MONAI optimizer, or a class path. All other keys are its
    arguments."""


def _parse_interval(value: Any) -> Any:
    if value not in ("epoch", "step") and not (type(value) is int and value > 0):
        raise ValueError("expected epoch, step or a positive number of steps")
    return value


class SchedulerConfig(SectionWithArguments):
    nb_step: NonNegativeInt = 0
    """The scheduler is stepped this many times before the next one starts. The last scheduler runs
    until training ends."""
    interval: Annotated[Literal["epoch", "step"] | int, PlainValidator(_parse_interval)] = "epoch"
    """The scheduler is stepped after each epoch, after each update, or at this interval in steps.
    All other keys are its arguments."""


class LossWeightConfig(SectionWithArguments):
    nb_step: NonNegativeInt = 0
    """The scheduler sets the loss weight for this many steps before the next one starts. The last
    scheduler runs until training ends."""


class CriterionConfig(SectionWithArguments):
    is_loss: bool = True
    """If false, the criterion is only logged. Keys that are not in this table are its arguments."""
    group: NonNegativeInt = 0
    """Losses with the same group number are summed for one backward pass."""
    start: NonNegativeInt = 0
    """The criterion is active from this step. Steps are counted from 0."""
    stop: NonNegativeInt | None = None
    """The criterion is active up to and including this step."""
    accumulation: bool = False
    """If true, the loss is backpropagated after each tile of the network's `Patch`, so that only
    the graph of one tile is in memory."""
    schedulers: ComponentConfigs = []
    """These schedulers set the loss weight. Each is `Constant: {value}` or
    `CosineAnnealing: {start_value, eta_min, t_max}`."""

    def find_conflicts(self) -> Iterator[str]:
        if self.stop is not None and self.stop < self.start:
            yield f"stop ({self.stop}) is less than start ({self.start})"
        if not self.is_loss and (self.accumulation or self.group or self.schedulers):
            yield "group, accumulation and schedulers require `is_loss: true`"


class TargetCriteriaConfig(ConfigSection):
    criterions_loader: Annotated[ComponentConfigs, Field(min_length=1)]
    """Each entry is a criterion, named by its class path. Write a list to repeat a criterion."""


class OutputCriteriaConfig(ConfigSection):
    targets_criterions: Annotated[dict[String, TargetCriteriaConfig], Field(min_length=1)]
    """Each key is a target: a group, another output, a number or `None`. `CT;MASK` passes two
    tensors."""


_CriteriaByOutput = Annotated[dict[String, OutputCriteriaConfig], Field(min_length=1)]


class ModelPatchConfig(TileConfig):
    patch_combine: Literal["Mean", "Cosinus", "Gaussian"] | None = None
    """This function weights overlapping tiles. Null is equivalent to `Mean`."""


class NetworkConfig(SectionWithArguments):
    optimizer: OptimizerConfig = OptimizerConfig()
    """This section configures the optimizer, which is AdamW by default. Keys that are not in this
    table are arguments of the network."""
    schedulers: ComponentConfigs = []
    """These learning-rate schedulers run in sequence. Without any, the learning rate decays
    linearly to zero."""
    warmup_steps: NonNegativeInt = 0
    """The learning rate increases linearly to its scheduled value over this many steps."""
    nb_batch_per_step: PositiveInt = 1
    """Each update averages the gradients of this many batches."""
    gradient_clip: Annotated[Number, Field(gt=0)] | None = None
    """The norm of the gradient is clipped to this value."""
    initial_weights: String | None = None
    """The weights are initialized from this model file, checkpoint or state dict. A state dict may
    be nested under a key such as `model` or `state_dict`, and may have the prefix `module.`."""
    initial_input_channels: list[NonNegativeInt | _ChannelIndices] | None = None
    """For each input channel, this is the input channel of `initial_weights` whose weights it
    receives, or a list of those to sum. Weights that are repeated n times are divided by n."""
    initial_output_channels: list[NonNegativeInt | None] | None = None
    """For each output channel, this is the output channel of `initial_weights` whose weights it
    receives, or null for random weights."""
    freeze: StringList = []
    """The modules at these paths are not trained, and their running statistics do not change."""
    outputs_criterions: _CriteriaByOutput | None = None
    """Each key is `output` or a module path. With null, the loss is Dice plus cross-entropy for a
    label map, and L1 for an image."""
    output_names: dict[String, String] = {}
    """Each entry defines an alias for `output` or for a module path."""
    passes: dict[FileName, NonEmptyStrings] = {}
    """Each entry is an additional forward pass. It maps the name of the result to the names of the
    input tensors."""
    Patch: ModelPatchConfig | None = None
    """This section splits each patch into tiles for the forward pass, and blends their outputs."""
    dim: Literal[2, 3] | None = None
    """The number of spatial dimensions is checked against the patch, and is passed to a network
    that has a `dim` or `spatial_dims` parameter."""
    regions: dict[String, _LabelValues] = {}
    """Each entry is a set of labels, and sets may overlap. The network has one output channel per
    region, in this order."""
    ignore_label: Integer | None = None
    """Voxels with this label are excluded from all losses and metrics."""

    def find_conflicts(self) -> Iterator[str]:
        for key in ("initial_input_channels", "initial_output_channels"):
            if getattr(self, key) is not None and not self.initial_weights:
                yield f"{key} requires initial_weights"
        if self.ignore_label == 0:
            yield "ignore_label: 0 is the background; use another value"
        if any(self.ignore_label in labels for labels in self.regions.values()):
            yield f"the ignore_label {self.ignore_label} is part of a region"


class NetworkDefinition(ConfigSection):
    """A network's class path, and a `NetworkConfig` under the name of that class."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, NetworkConfig] = Field(init=False)

    classpath: String
    """The network is a library class such as `monai.networks.nets:UNet`, `file:Class` for a
    `file.py` beside the config, or a network file such as `UNet.yml`."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_section_name(cls, content: Any) -> Any:
        if isinstance(content, dict) and isinstance(classpath := content.get("classpath"), str):
            valid_keys = [get_class_name(classpath), *cls.model_fields]
            hint = f"The network's settings belong under '{valid_keys[0]}'."
            if unknown_keys := [key for key in content if key not in valid_keys]:
                raise UnknownKeysError(
                    {key: f"{suggest_name(str(key), valid_keys)} {hint}" for key in unknown_keys}
                )
        return content

    @property
    def network(self) -> NetworkConfig:
        return self.__pydantic_extra__.get(get_class_name(self.classpath)) or NetworkConfig()


class ModelConfig(NetworkDefinition):
    networks: dict[FileName, NetworkDefinition] = {}
    """Each entry is an auxiliary network that is used only in training, such as a discriminator. It
    has the same structure as `Model`."""

    def find_conflicts(self) -> Iterator[str]:
        for network_name, definition in self.networks.items():
            key_path = f"networks.{network_name}.{get_class_name(definition.classpath)}"
            network, default_config = definition.network, NetworkConfig()
            if not network.passes:
                yield f"{key_path}.passes: this key is required to call the network"
            if network.regions or network.ignore_label:
                yield f"{key_path}: regions and ignore_label require the main network"
            for key in _TRAINING_KEYS if not network.outputs_criterions else ():
                if getattr(network, key) != getattr(default_config, key):
                    yield f"{key_path}.{key}: this key requires outputs_criterions"

    def get_network_definitions(self) -> dict[str, tuple[str, NetworkDefinition]]:
        """Map each network's name to its key path and definition, the main network ("") first."""
        return {"": (f"Trainer.Model.{get_class_name(self.classpath)}", self)} | {
            name: (f"Trainer.Model.networks.{name}.{get_class_name(entry.classpath)}", entry)
            for name, entry in self.networks.items()
        }


class NetworkFileConfig(ConfigSection):
    """The contents of a network file, such as UNet.yml."""

    classpath: String
    """This is the class path of the network."""
    arguments: dict[str, ArgumentValue] = {}
    """These are the default arguments, which the network's section in the config overrides."""
    output_names: dict[String, String] = {}
    """Each entry defines an alias for `output` or for a module path."""


def is_network_file(classpath: str) -> bool:
    return classpath.lower().endswith((".yml", ".yaml"))


def get_class_name(classpath: str) -> str:
    """Return the last component of a class path, or the stem of a network file."""
    if is_network_file(classpath):
        return re.split(r"[/\\|]", classpath.rpartition(".")[0])[-1]
    return re.split("[.:]", classpath)[-1]
