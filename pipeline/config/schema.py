"""The schema of a config's root, of `Trainer` and of `strategy`.

Field names are config keys. docs/reference.md is generated from the field docstrings of this
module, of `dataset_schema` and of `model_schema`.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
from pydantic import Field, PlainValidator, PrivateAttr

from pipeline.config.dataset_schema import DatasetConfig
from pipeline.config.fields import (
    ArgumentValue,
    ConfigSection,
    FileName,
    NonNegativeInt,
    Number,
    PositiveInt,
    SectionWithArguments,
    String,
    StringList,
    create_validator,
)
from pipeline.config.model_schema import ModelConfig
from pipeline.core.units import parse_seconds

_Duration = Annotated[Any, create_validator(parse_seconds)]


class DataLogEntry(NamedTuple):
    """A parsed entry of `data_log`."""

    tensor_name: str
    summary_type: str
    sample_count: int

    @staticmethod
    def from_string(text: str) -> "DataLogEntry":
        tensor_name, summary_type, count_text = ["", "", *text.rsplit("/", 2)][-3:]
        is_valid = tensor_name and summary_type in ("IMAGE", "IMAGES", "VIDEO", "SIGNAL")
        if not (is_valid and count_text.isdecimal() and 1 <= int(count_text) <= 64):
            raise ValueError(
                f"'{text}' is not <group or output>/<IMAGE, IMAGES, VIDEO or SIGNAL>/<1 to 64 "
                "samples>, such as CT/IMAGES/4"
            )
        return DataLogEntry(tensor_name, summary_type, int(count_text))


_DATA_LOG_VALIDATOR = create_validator(lambda entries: [*map(DataLogEntry.from_string, entries)])


class EarlyStoppingConfig(ConfigSection):
    monitor: StringList = []
    """The score is the sum of these logged metrics, such as `dice`. If the list is empty, the score
    is the loss."""
    patience: PositiveInt = 10
    """Training stops after this many consecutive validations without an improvement."""
    min_delta: Annotated[Number, Field(ge=0)] = 0
    """A score counts as an improvement only if it is better by more than this value."""
    mode: Literal["min", "max"] | None = None
    """The score is minimized or maximized. With null, Dice is maximized and all other metrics are
    minimized."""


def _parse_compile_mode(value: Any) -> bool | Literal["auto"]:
    if value == "auto":
        return "auto"
    try:
        return pydantic.TypeAdapter(bool).validate_python(value)
    except pydantic.ValidationError:
        raise ValueError("expected true, false or auto") from None


class TrainerConfig(ConfigSection):
    train_name: FileName = "TRAIN_01"
    """The run's checkpoint and statistics directories have this name."""
    manual_seed: Annotated[NonNegativeInt, Field(lt=1 << 63)] | None = None
    """The seed determines the split, the initial weights and the patches. With null, a random seed
    is generated and recorded."""
    epochs: PositiveInt = 100
    """Each member is trained for this many epochs."""
    steps_per_epoch: PositiveInt | None = None
    """With random sampling, an epoch has this many steps. With null, it has 250."""
    max_time: _Duration = None
    """Each member is trained for at most this long, such as `20min`. The schedule uses the
    elapsed fraction of this duration whenever it exceeds the completed fraction of the steps."""
    it_validation: PositiveInt | None = None
    """Validation, with its checkpoint and early stopping, runs at this interval in steps. With
    null, it runs once per epoch."""
    whole_case_validation: bool = False
    """If true, each validation also scores full cases, as `predict` would. The final validation
    summary always does."""
    tune_windows: bool = True
    """If true, training ends by selecting the fastest prediction windows that score no worse on the
    held-out cases. If false, the model predicts with patches that overlap by half."""
    tune_postprocessing: bool = True
    """If true, training ends by selecting the connected-component filters that clearly improve the
    held-out cases and would not change the references. If false, the model has no filter."""
    tune_mirroring: bool = True
    """If true, training ends by selecting the mirror axes that clearly improve the held-out cases.
    Each one doubles the prediction time. If false, the model predicts without mirroring."""
    save_validation: bool = True
    """If true, a finished run writes the predictions of its held-out cases, their metrics and their
    report to `validation/` in its directory."""
    plot_progress: bool = True
    """If true, the learning curves are drawn in `progress.png` in the run's directory, and in the
    validation report."""
    EarlyStopping: EarlyStoppingConfig | None = None
    """With this section, training stops when the score no longer improves, and the model has the
    weights with the best score."""
    save_checkpoint_mode: Literal["BEST", "ALL"] = "BEST"
    """`BEST` retains the checkpoint with the best score and the two latest. `ALL` retains every
    checkpoint."""
    checkpoint_every: _Duration = "10min"
    """An additional checkpoint is saved when this much time has elapsed since the last one."""
    ema_decay: Annotated[Number, Field(ge=0, lt=1)] = 0
    """If above 0, an exponential moving average of the weights with this decay is validated and
    saved for `predict`."""
    data_log: Annotated[StringList, _DATA_LOG_VALIDATOR] = []
    """These tensors are logged to TensorBoard. Each entry has the form
    `<group or output>/<IMAGE, IMAGES, VIDEO or SIGNAL>/<samples>`."""
    autocast: bool = False
    """If true, training uses mixed precision in bfloat16. Without bfloat16 support, a GPU uses
    float16 and a CPU uses float32."""
    compile: Annotated[bool | Literal["auto"], PlainValidator(_parse_compile_mode)] = "auto"
    """If true, the networks and their losses are compiled with `torch.compile`, which delays the
    first step. `auto` compiles on a CUDA device if the run is long enough to amortize the delay."""
    channels_last: bool | None = None
    """If true, training uses the channels-last memory format. With null, it does so on a CPU and
    with `autocast`, for each network that supports the format."""
    cudnn_benchmark: bool | None = None
    """If true, cuDNN times its convolution algorithms for each input shape, and uses the fastest.
    With null, it does so unless `patch_size` contains 0, which makes the shapes vary."""
    allow_tf32: bool | None = None
    """If true, an NVIDIA GPU may compute float32 convolutions and matrix products in TF32, which
    has a 10-bit mantissa. With null, torch's default applies: only convolutions use TF32."""
    deterministic: bool = False
    """If true, training uses only deterministic algorithms, and `cudnn_benchmark` is disabled. An
    operation without a deterministic implementation is an error."""
    gradient_checkpoints: StringList = []
    """The activations of the modules at these paths are recomputed in the backward pass, to save
    memory."""
    gpu_checkpoints: StringList = []
    """The main network is split at these module paths, and each part runs on the rank's next
    GPU."""
    Model: ModelConfig | None = None
    """This section has `classpath` and a subsection named after the class. It is optional only for
    `pipeline.loader`."""
    Dataset: DatasetConfig
    """This section selects the cases, and defines how they are converted to batches."""

    def find_conflicts(self) -> Iterator[str]:
        if self.steps_per_epoch and self.Dataset.Patch.sampling == "grid":
            yield f"steps_per_epoch {self.steps_per_epoch} requires `sampling: random`"


def _check_pattern(pattern: str) -> None:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None


class StrategyConfig(SectionWithArguments):
    strategy_type: String = "single"
    """The strategy is a built-in one or a class path. Keys that are not in this table are its
    arguments."""
    weight_init: Literal[
        "default",
        "uniform",
        "normal",
        "xavier_uniform",
        "xavier_normal",
        "kaiming_uniform",
        "kaiming_normal",
    ] = "default"
    """This function of `torch.nn.init` initializes the weights of convolutional and linear layers.
    With `default`, the network's initialization is retained."""
    weight_init_params: dict[str, ArgumentValue] | None = None
    """These arguments are passed to the `weight_init` function."""
    bias_init: Literal["zeros", "ones"] | None = None
    """The biases of convolutional and linear layers are initialized to this value. With null, the
    network's initialization is retained."""
    checkpoint_interval: PositiveInt | None = None
    """A checkpoint is saved and retained at this interval in epochs. With null, one is saved at
    each validation."""
    infer_patients: bool = True
    """If true, cases are assigned to patients by DICOM's PatientID and by names such as
    `sub-01_ses-2`. The cases of a patient are never separated by a split."""
    patient_pattern: Annotated[String | None, create_validator(_check_pattern)] = None
    """Cases belong to one patient if this regular expression, or its group 1, matches the same
    text in their names."""
    case_table: String | None = None
    """This CSV file has a header and one row per case."""
    case_column: String | None = None
    """This column of `case_table` has the case names. With null, the column that contains the most
    case names is used."""
    patient_column: String | None = None
    """Cases with the same value in this column belong to one patient."""
    stratify_column: String | None = None
    """Each split has approximately the same distribution of the values in this column."""

    def find_conflicts(self) -> Iterator[str]:
        if self.weight_init_params and self.weight_init == "default":
            yield "weight_init_params requires a weight_init other than `default`"
        has_value_column = self.patient_column or self.stratify_column
        if self.case_table and not has_value_column:
            yield "case_table requires patient_column or stratify_column"
        if not self.case_table and (self.case_column or has_value_column):
            yield "case_column, patient_column and stratify_column require case_table"


class Config(ConfigSection):
    """The root of a config. `load_config` creates one from a file."""

    Trainer: TrainerConfig
    """This section configures the data, the model and the training loop."""
    strategy: StrategyConfig = StrategyConfig()
    """This section defines the members to train, their splits and their initialization."""
    _directory: Path = PrivateAttr(default_factory=Path.cwd)
    _is_seed_generated: bool = False

    @property
    def directory(self) -> Path:
        """The directory of the config file, from which local modules are imported."""
        return self._directory

    @property
    def is_seed_generated(self) -> bool:
        """Whether the file has no `manual_seed`, so that a random seed was generated."""
        return self._is_seed_generated

    def replace_seed(self, seed: int) -> "Config":
        """Return a copy with the seed that another rank or an earlier run generated."""
        trainer_config = self.Trainer.model_copy(update={"manual_seed": seed})
        return self.model_copy(update={"Trainer": trainer_config})
