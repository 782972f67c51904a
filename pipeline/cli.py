"""The command line.

Each command is declared by a function without a body: its signature defines the options, and its
docstring is the help text. Running the command passes the options, as keyword arguments, to the
function of the same name in `pipeline`.
"""

__lazy_modules__ = ["pipeline.config.loading"]

import atexit
import gc
import logging
import re
import sys
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand, TyperOption

import pipeline
from pipeline.config.loading import parse_overrides
from pipeline.core.errors import USER_ERRORS, PipelineError, RunInterruptedError, escape_text
from pipeline.runtime.lazy_monai import enable_lazy_monai
from pipeline.runtime.logs import get_log_level, set_log_level
from pipeline.runtime.signals import track_keyboard_interrupt

_format_warning = warnings.formatwarning
_COMMAND_NAMES = {"import_model": "import"}  # `import` is a keyword of Python.
# By command and option, the pattern of the values that may follow the option's first value.
_VARIADIC_PATTERNS = {
    "train": {"--gpu": r"\d+"},
    "resume": {"--gpu": r"\d+"},
    "import": {"--fold": r"\d+|all"},
    # A longer number, such as 007 or 4711, is the name of an input.
    "predict": {"--gpu": r"[1-9]?\d", "--model": r"[^-].*\.pth"},
}

app = typer.Typer(
    help="Train networks on medical volumes of any size in bounded memory.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "token_normalize_func": str.lower},
)

Declaration = Callable[..., None]
StringList = list[str] | None
ConfigOption = Annotated[Path, Option("--config", "-c", help="The YAML config.")]
OverridesOption = Annotated[
    StringList,
    Option("--set", metavar="KEY=VALUE", help="Override a config key: Trainer.epochs=2."),
]
CasesOption = Annotated[
    StringList, Option(help="Case names, a file of names or start:end; ~ excludes. Repeatable.")
]
SeriesOption = Annotated[
    StringList,
    Option(
        metavar="GROUP=PATTERN", help="Read this series of a DICOM export as GROUP. Repeatable."
    ),
]
GpuOption = Annotated[int | None, Option(help="The GPU to use. Default: the first, if any.")]
CpuOption = Annotated[
    int | None, Option(min=1, max=1, metavar="1", help="Use the CPU, in one process on all cores.")
]
MissingStructuresOption = Annotated[
    str | None,
    Option(metavar="absent|not-drawn", help="The status of a structure that a case lacks."),
]
SchedulerOption = Annotated[
    str | None, Option(metavar="ADDRESS", help="Run the cases on this dask scheduler's workers.")
]
MembersOption = Annotated[
    list[int] | None, Option("--member", min=0, metavar="N", help="Only this member. Repeatable.")
]
TrustCodeOption = Annotated[
    bool, Option("--trust-code", help="Run the code embedded in the model file.")
]
OverwriteOption = Annotated[
    bool, Option("-y", "--yes", help="Also replace or remove files that cannot be regenerated.")
]


class _StrictCommand(TyperCommand):
    """Rejects a repeated single-valued option, of which Typer would use the last value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, parameters = self.make_parser(ctx).parse_args(list(args))
        for option in parameters:
            is_repeatable = not isinstance(option, TyperOption) or option.multiple or option.is_flag
            if not is_repeatable and (use_count := parameters.count(option)) > 1:
                ctx.fail(f"{'/'.join(option.opts)} takes one value, but occurs {use_count} times")
        return super().parse_args(ctx, args)


def _declare_logging_options(
    verbose: Annotated[bool, Option("--verbose", help="Also print debug messages.")] = False,
    quiet: Annotated[bool, Option("--quiet", help="Print only warnings and errors.")] = False,
) -> None:
    """Declare the options that every command has."""


def _merge_flag(keyword_arguments: dict[str, Any], flag: str, option: str) -> None:
    """Replace the boolean `flag` by the value of `option`, which restricts it."""
    if value := keyword_arguments.pop(option, None):
        if keyword_arguments.get(flag) is False:
            names = f"--no-{flag} and --{option}".replace("_", "-")
            raise typer.BadParameter(f"{names} are mutually exclusive")
        keyword_arguments[flag] = value


def _parse_input_names(values: list[str]) -> dict[str, str]:
    input_names: dict[str, str] = {}
    for value in values:
        group, _, name = value.partition("=")
        if not (group and name):
            raise PipelineError(f"--input {value}: expected MODEL_GROUP=GROUP, such as CT_image=CT")
        if (other_name := input_names.setdefault(group, name)) != name:
            raise PipelineError(f"--input assigns both {other_name} and {name} to {group}")
    return input_names


def _parse_series_patterns(values: list[str]) -> dict[str, str]:
    """Return the pattern of each group. The values of a repeated group become alternatives."""
    patterns: dict[str, list[str]] = {}
    for value in values:
        group, _, pattern = value.partition("=")
        if not (group and pattern):
            raise PipelineError(f"--series {value}: expected GROUP=PATTERN, such as T2='t2*'")
        patterns.setdefault(group, []).append(pattern)
    return {group: "|".join(alternatives) for group, alternatives in patterns.items()}


def _import_command(name: str) -> Any:
    """Import a function of `pipeline` without garbage collection, which would take 0.25 s."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return getattr(pipeline, name)
    finally:
        gc.freeze()
        gc.unfreeze()  # The new objects are now in the oldest generation, which is rarely scanned.
        if was_enabled:
            gc.enable()


def _register_command(declaration: Declaration, base: Declaration = lambda: None) -> Declaration:
    """Add a command that has the options of `declaration` and `base`, and the logging options.

    A common option has its definition from `declaration` and its position from `base`.
    """
    options, base_options = signature(declaration).parameters, signature(base).parameters
    parameters = {name: options[name] for name in options if name not in base_options}
    parameters |= {**base_options, **options, **signature(_declare_logging_options).parameters}

    def run_command(**arguments: Any) -> None:
        """Call the function of the Python API. Options that are None are omitted."""
        verbose, quiet = arguments.pop("verbose"), arguments.pop("quiet")
        if verbose and quiet:
            raise typer.BadParameter("--verbose and --quiet are mutually exclusive")
        keyword_arguments = {key: value for key, value in arguments.items() if value is not None}
        if settings := keyword_arguments.pop("settings", None):
            keyword_arguments["overrides"] = parse_overrides(settings)
        _merge_flag(keyword_arguments, "mirror", "mirror_axes")
        _merge_flag(keyword_arguments, "largest_component", "largest_component_of")
        if input_names := keyword_arguments.pop("input_names", None):
            keyword_arguments["inputs"] = _parse_input_names(input_names)
        if series := keyword_arguments.pop("series", None):
            keyword_arguments["series"] = _parse_series_patterns(series)
        if "no_infer_patients" in keyword_arguments:
            keyword_arguments["infer_patients"] = not keyword_arguments.pop("no_infer_patients")
        previous_level = get_log_level()
        set_log_level(logging.DEBUG if verbose else logging.WARNING if quiet else previous_level)
        try:
            _import_command(declaration.__name__)(**keyword_arguments)
        finally:
            set_log_level(previous_level)

    option_list = sorted(parameters.values(), key=lambda option: option.default is not option.empty)
    run_command.__signature__ = Signature(option_list)  # type: ignore[attr-defined]
    name = _COMMAND_NAMES.get(declaration.__name__, declaration.__name__)
    app.command(name, cls=_StrictCommand, help=declaration.__doc__)(run_command)
    return declaration


@_register_command
def demo(
    output_directory: Annotated[Path, Argument(metavar="[DIR]")] = Path("pipeline-demo"),
) -> None:
    """Generate phantoms, then prepare, train, predict and evaluate."""


@_register_command
def prepare(
    source: Annotated[
        Path | None, Argument(help="<case>/<group>.mha, a DICOM export, nnU-Net, BIDS and so on.")
    ] = None,
    output: Annotated[Path | None, Option(help="The store. Default: SOURCE.zarr.")] = None,
    labels: Annotated[StringList, Option("--label", metavar="GROUP", help="A label map.")] = None,
    images: Annotated[StringList, Option("--image", metavar="GROUP", help="An image.")] = None,
    series: SeriesOption = None,
    structures: Annotated[
        Path | None, Option(metavar="FILE", help="The structures to store, with their synonyms.")
    ] = None,
    missing_structures: MissingStructuresOption = None,
    suv: Annotated[
        bool | None, Option("--suv/--no-suv", help="Store DICOM PET in SUV. Default: yes.")
    ] = None,
    config: Annotated[
        Path | None, Option(help="Match chunks to its patch size; precompute its chains.")
    ] = None,
    settings: OverridesOption = None,
    workers: Annotated[int | None, Option(min=1, help="Cases to convert in parallel.")] = None,
    scheduler: SchedulerOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Convert scans to a chunked store. A rerun converts only the cases that changed."""


@_register_command
def inspect(
    store: Annotated[
        Path | None, Argument(metavar="[STORE|MODEL]", help="A store, or a model file.")
    ] = None,
    config: Annotated[Path | None, Option("--config", "-c", help="Show its memory plan.")] = None,
    settings: OverridesOption = None,
    verify: Annotated[bool, Option("--verify", help="Read and check every voxel.")] = False,
    report: Annotated[
        Path | None,
        Option(metavar="DIR", help="Write a page with overlays, distributions and outliers."),
    ] = None,
) -> None:
    """Show a store's cases, what a model needs and predicts, or a run's memory plan."""


@_register_command
def init(
    store: Annotated[Path, Argument(help="A store written by `pipeline prepare`.")],
    output: Annotated[Path, Option(help="The config to write.")] = Path("Config.yml"),
    inputs: Annotated[
        StringList,
        Option("--input", metavar="GROUP", help="Repeatable. Default: all other images."),
    ] = None,
    target: Annotated[
        str | None, Option(metavar="GROUP", help="The target. Default: the only label map.")
    ] = None,
    time: Annotated[str, Option(help="The training time per fold, such as 2min or 1d.")] = "20min",
    folds: Annotated[
        int | None, Option(metavar="N", help="Cross-validate on N random folds.")
    ] = None,
    splits: Annotated[
        Path | None, Option(metavar="FILE", help="Use the folds of nnU-Net's splits_final.json.")
    ] = None,
    gpu: GpuOption = None,
    cpu: CpuOption = None,
    gpu_memory: Annotated[
        str | None, Option(help="Plan for another machine's GPU of this size, such as 24GiB.")
    ] = None,
    speed: Annotated[
        str | None,
        Option(help="The GFLOP/s that a config records, or `measure` to time the device again."),
    ] = None,
    from_model: Annotated[
        Path | None, Option(metavar="MODEL", help="Plan the fine-tuning of this model file.")
    ] = None,
    trust_code: Annotated[
        bool, Option("--trust-code", help="Run the code embedded in --from-model, and extract it.")
    ] = False,
    overwrite: Annotated[bool, Option("-y", "--yes", help="Replace an existing config.")] = False,
) -> None:
    """Write a config that is planned for the data, the device and the time budget."""


@_register_command
def train(
    config: ConfigOption,
    settings: OverridesOption = None,
    gpu: Annotated[
        list[int] | None,
        Option(metavar="N...", help="One rank on each of these GPUs. Default: the first, if any."),
    ] = None,
    cpu: Annotated[int | None, Option(min=1, metavar="N", help="Run N ranks on the CPU.")] = None,
    overwrite: Annotated[
        bool, Option("-y", "--yes", help="Replace a run of the same name.")
    ] = False,
    tensorboard: Annotated[
        bool, Option("-tb", "--tensorboard", help="Serve TensorBoard on a free loopback port.")
    ] = False,
    member: Annotated[
        int | None, Option(min=0, metavar="N", help="Train only this member, counted from 0.")
    ] = None,
    checkpoints_dir: Annotated[Path, Option(help="The model directory.")] = Path("Checkpoints"),
    statistics_dir: Annotated[Path, Option(help="The log directory.")] = Path("Statistics"),
) -> None:
    """Train a network, or an ensemble, on patches streamed from a store."""


@partial(_register_command, base=train)
def resume(
    model: Annotated[Path | None, Option(help="A checkpoint. Default: the last valid one.")] = None,
    overwrite: Annotated[
        bool, Option("-y", "--yes", expose_value=False, help="Ignored: nothing is removed.")
    ] = False,
) -> None:
    """Resume an interrupted run, or extend a finished one."""


@_register_command
def predict(
    input: Annotated[list[Path], Argument(help="Scans, directories of scans or cases, or stores.")],
    model: Annotated[
        list[Path],
        Option(metavar="FILE...", help="A run's models/final.pth, or an ensemble of them."),
    ],
    output: Annotated[Path, Option(help="The directory for <case>/<target group> files.")],
    cases: CasesOption = None,
    input_names: Annotated[
        StringList,
        Option(
            "--input", metavar="MODEL_GROUP=GROUP", help="Read GROUP as this input. Repeatable."
        ),
    ] = None,
    series: SeriesOption = None,
    members: MembersOption = None,
    combine: Annotated[str, Option(help="Combine members by mean, median or vote.")] = "mean",
    probabilities: Annotated[
        bool, Option("--probabilities", help="Also write each class's probability.")
    ] = False,
    uncertainty: Annotated[
        StringList,
        Option(metavar="MAP", help="Also write deviation, entropy or mutual_information."),
    ] = None,
    mirror: Annotated[
        bool | None,
        Option("--mirror/--no-mirror", help="Average over mirrored windows. Default: the model's."),
    ] = None,
    mirror_axes: Annotated[
        str | None, Option(metavar="AXES", help="Mirror only along these axes, such as zy.")
    ] = None,
    largest_component: Annotated[
        bool | None,
        Option(
            "--largest-component/--no-largest-component",
            help="Retain each label's largest component only. Default: the model's.",
        ),
    ] = None,
    largest_component_of: Annotated[
        str | None,
        Option(metavar="NAMES", help="Do so only for these, such as foreground or 1,3."),
    ] = None,
    min_component_size: Annotated[
        float | None,
        Option(metavar="MM3", help="Remove smaller components; 0 for none. Default: the model's."),
    ] = None,
    window: Annotated[
        tuple[int, int, int] | None,
        Option(metavar="Z Y X", help="The window size. Default: the model's."),
    ] = None,
    overlap: Annotated[
        float | None,
        Option(metavar="FRACTION", help="The overlap of adjacent windows. Default: the model's."),
    ] = None,
    format: Annotated[
        str | None,
        Option(
            help="mha, nii, nii.gz, nrrd or zarr; for DICOM inputs also dicom-seg, rtstruct or "
            "dicom (a synthetic CT). Default: the input's."
        ),
    ] = None,
    flat: Annotated[
        bool, Option("--flat", help="Write <case>.<extension>, without a directory per case.")
    ] = False,
    memory_budget: Annotated[str | None, Option(help="The memory limit, such as 2GiB.")] = None,
    trust_code: TrustCodeOption = False,
    gpu: Annotated[
        list[int] | None,
        Option(
            metavar="N...", help="Share the cases among these GPUs. Default: the first, if any."
        ),
    ] = None,
    cpu: CpuOption = None,
    scheduler: SchedulerOption = None,
    ignore_modality: Annotated[
        bool, Option("--ignore-modality", help="Accept inputs that declare another modality.")
    ] = False,
    overwrite: OverwriteOption = False,
) -> None:
    """Predict full cases, and write each result on the grid of its input."""


@_register_command
def evaluate(
    predictions: Annotated[Path, Argument(help="The output of predict, or a mask directory.")],
    reference: Annotated[Path, Argument(help="A dataset, a store or a directory of masks.")],
    output: Annotated[Path, Option(help="The directory for the metrics and the report.")],
    cases: CasesOption = None,
    group: Annotated[str | None, Option(help="The reference group, if ambiguous.")] = None,
    role: Annotated[str | None, Option(help="label or image, if ambiguous.")] = None,
    mask: Annotated[
        str | None, Option(metavar="GROUP", help="Score only inside this group of the reference.")
    ] = None,
    missing_structures: MissingStructuresOption = None,
    tolerance: Annotated[
        float | None, Option(help="The surface Dice tolerance in mm. Default: 1.")
    ] = None,
    data_range: Annotated[
        float | None, Option(help="The range for PSNR and SSIM. Default: each reference's range.")
    ] = None,
    compare: Annotated[
        Path | None, Option(metavar="PREDICTIONS", help="A second set, to compare case by case.")
    ] = None,
    no_infer_patients: Annotated[
        bool, Option("--no-infer-patients", help="Do not group cases by inferred patient.")
    ] = False,
    allow_other_inputs: Annotated[
        bool, Option("--allow-other-inputs", help="Accept reference scans other than the inputs.")
    ] = False,
    allow_edited: Annotated[
        bool, Option("--allow-edited", help="Accept predictions that were changed afterwards.")
    ] = False,
    overwrite: OverwriteOption = False,
) -> None:
    """Score predictions by overlap, surface and volume; or images by MAE, PSNR and SSIM."""


@_register_command
def import_model(
    path: Annotated[Path, Argument(help="An nnU-Net v2 results directory or a MONAI bundle.")],
    output: Annotated[Path, Option(help="The model file to write.")],
    folds: Annotated[
        StringList,
        Option("--fold", metavar="N|all", help="Repeatable. Default: every numbered fold."),
    ] = None,
    checkpoint: Annotated[
        str | None,
        Option(metavar="NAME", help="The weights file in a fold or in a bundle's models."),
    ] = None,
    orientation: Annotated[
        str | None,
        Option(metavar="CODE", help="Reorient scans to that of the training scans, such as LPS."),
    ] = None,
    postprocessing: Annotated[
        Path | None, Option(metavar="FILE", help="A postprocessing.pkl outside the directory.")
    ] = None,
    overwrite: Annotated[bool, Option("-y", "--yes", help="Replace an existing model.")] = False,
) -> None:
    """Convert the model of another tool to a model file."""


@_register_command
def export(
    model: Annotated[Path, Argument(help="A run's models/final.pth, or an imported model.")],
    format: Annotated[str, Option(metavar="onnx|bundle", help="ONNX, or a MONAI bundle.")],
    output: Annotated[Path, Option(help="The .onnx file, or the directory of the bundle.")],
    members: MembersOption = None,
    trust_code: TrustCodeOption = False,
    overwrite: Annotated[bool, Option("-y", "--yes", help="Replace an earlier export.")] = False,
) -> None:
    """Write a model as ONNX or as a MONAI bundle, which run without pipeline."""


@_register_command
def benchmark(
    config: ConfigOption,
    settings: OverridesOption = None,
    memory_cap: Annotated[str | None, Option(help="The memory limit, such as 8GiB.")] = None,
    loader_only: Annotated[bool, Option("--loader-only", help="Run without the network.")] = False,
    output: Annotated[Path | None, Option(help="A directory for memory.json and a plot.")] = None,
    gpu: GpuOption = None,
    cpu: CpuOption = None,
) -> None:
    """Run a config without saving a model, and measure its throughput and memory over time."""


def _expand_variadic_options(arguments: list[str]) -> list[str]:
    """Rewrite `--gpu 0 1` as `--gpu 0 --gpu 1`, because Typer has no variadic options."""
    patterns = _VARIADIC_PATTERNS.get(arguments[0].lower() if arguments else "", {})
    expanded_arguments: list[str] = []
    for argument in arguments:
        option = "".join(expanded_arguments[-2:-1])
        is_additional_value = option in patterns and re.fullmatch(patterns[option], argument)
        expanded_arguments += [option, argument] if is_additional_value else [argument]
    return expanded_arguments


def _skip_exit_garbage_collection() -> None:
    """Skip the garbage collection at exit, which costs half a second for torch's objects.

    Triton's bindings must be collected, or nanobind reports them on stderr as leaked.
    """
    if "triton" not in sys.modules:
        gc.freeze()


def _format_escaped_warning(*arguments: Any, **options: Any) -> str:
    return escape_text(_format_warning(*arguments, **options))


def _print_escaped_traceback(_type: object, error: BaseException, _traceback: object) -> None:
    print(escape_text("".join(traceback.format_exception(error))), end="", file=sys.stderr)


def main() -> None:
    """Run the command line, and report user errors without a traceback."""
    enable_lazy_monai()
    warnings.formatwarning = _format_escaped_warning
    atexit.register(_skip_exit_garbage_collection)
    try:
        with track_keyboard_interrupt():
            app(_expand_variadic_options(sys.argv[1:]), prog_name="pipeline")
    except RunInterruptedError as interruption:
        print(f"Interrupted: {interruption}", file=sys.stderr)
        sys.exit(128 + interruption.args[1])
    except USER_ERRORS as error:
        sys.exit(escape_text(f"Error: {error}"))
    except Exception:
        sys.excepthook = _print_escaped_traceback  # Set here, because `app` replaces the hook.
        raise
