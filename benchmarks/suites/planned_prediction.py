"""Compares `predict` with MONAI and nnU-Net on models that `init` plans and `train` trains.

The datasets and the models are cached. docs/performance.md describes the method.
"""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import predictors
from benchmarks.body_scans import BodyScan
from benchmarks.context import (
    PIPELINE_COMMAND,
    BenchmarkContext,
    Measurement,
    ensure_directory,
    format_speedup,
)

TITLES_BY_WORKLOAD = {
    "acdc": "ACDC",
    "hippocampus": "Hippocampus",
    "body_3": "Body CT, 3 classes",
    "body_25": "Body CT, 25 classes",
}
_BODY_CASE_COUNT, _BODY_HELD_OUT_COUNT = 8, 2
# Each value is a shape and a spacing. The training cases are coarser, to be scored quickly.
_BODY_GEOMETRIES = ((48, 137, 137), (3.0, 3.0, 3.0)), ((400, 512, 512), (1.0, 0.8, 0.8))
_TINY_BODY_GEOMETRIES = ((16, 40, 40), (10.0, 10.0, 10.0)), ((24, 50, 50), (8.0, 8.0, 8.0))
_TINY_TRAINING_TIME, _TINY_HELD_OUT_COUNT = "3s", 1
# The baselines neither mirror nor filter components.
_TRAINING_OPTIONS = [
    "--set=Trainer.Dataset.validation=held_out.txt",
    "--set=Trainer.tune_mirroring=false",
    "--set=Trainer.tune_postprocessing=false",
]


class Workload(NamedTuple):
    """A training dataset, and the directory whose `images` are predicted and scored by `labels`."""

    dataset_directory: Path
    held_out_cases: Sequence[str]
    training_time: str
    test_directory: Path


def link_test_cases(dataset_directory: Path, case_names: Sequence[str], directory: Path) -> None:
    """Link cases of a dataset in the layout of nnU-Net or of the Decathlon."""
    for name in case_names:
        (image_path,) = dataset_directory.glob(f"imagesTr/{name}[._]*")
        source_paths = {
            directory / f"images/{name}_0000.nii.gz": image_path,
            directory / f"labels/{name}.nii.gz": dataset_directory / f"labelsTr/{name}.nii.gz",
        }
        for link_path, source_path in source_paths.items():
            link_path.parent.mkdir(parents=True, exist_ok=True)
            link_path.symlink_to(source_path)


def write_body_cases(context: BenchmarkContext, class_count: int, directory: Path) -> None:
    geometries = _TINY_BODY_GEOMETRIES if context.is_tiny else _BODY_GEOMETRIES
    training_scan, test_scan = (BodyScan(*geometry, class_count) for geometry in geometries)
    texture_paths = sorted(context.sarcoma_directory.glob("*/CT_image.nii.gz"))
    for index, texture_path in enumerate(texture_paths[:_BODY_CASE_COUNT]):
        paths = (directory / f"dataset/case{index}/{group}.nii.gz" for group in ("CT", "SEG"))
        training_scan.write_case(*paths, index, texture_path)
    paths = directory / "images/body_0000.nii.gz", directory / "labels/body.nii.gz"
    test_scan.write_case(*paths, _BODY_CASE_COUNT, texture_paths[0])  # case0 is held out.


def get_workload(context: BenchmarkContext, name: str) -> Workload:
    options, directory = context.options, context.cache_directory / "data" / name
    if name.startswith("body"):
        ensure_directory(directory, partial(write_body_cases, context, int(name.split("_")[1])))
        case_names = [f"case{index}" for index in range(_BODY_HELD_OUT_COUNT)]
        return Workload(directory / "dataset", case_names, "2min", directory)
    if name == "acdc":
        folds = json.loads((options.acdc / "splits_final.json").read_text())
        dataset_directory, case_names, training_time = options.acdc, folds[0]["val"], "10min"
    else:
        case_names = options.hippocampus_fold.read_text().split()
        dataset_directory, training_time = options.hippocampus, "2min"
    case_names = case_names[: _TINY_HELD_OUT_COUNT if context.is_tiny else None]
    ensure_directory(directory, partial(link_test_cases, dataset_directory, case_names))
    return Workload(dataset_directory, case_names, training_time, directory)


def train_model(context: BenchmarkContext, workload: Workload, directory: Path) -> None:
    (directory / "held_out.txt").write_text("\n".join(workload.held_out_cases))
    training_time = _TINY_TRAINING_TIME if context.is_tiny else workload.training_time
    for arguments in (
        ["prepare", workload.dataset_directory, "--output", "store.zarr"],
        ["init", "store.zarr", "--time", training_time, "--cpu", 1],
        ["train", "--config", "Config.yml", "--cpu", 1, *_TRAINING_OPTIONS],
    ):
        context.measure_command([*PIPELINE_COMMAND, *arguments], directory)
    (context.scratch_directory / "log.txt").rename(directory / "train.log")


def prepare_suite(context: BenchmarkContext) -> dict[str, tuple[Path, Path]]:
    """Return the model and test directory of each selected workload, creating them if needed."""
    options, paths_by_workload = context.options, {}
    dataset_options = {
        "acdc": {"--acdc": options.acdc},
        "hippocampus": {
            "--hippocampus": options.hippocampus,
            "--hippocampus-fold": options.hippocampus_fold,
        },
    }
    for name in options.workload or TITLES_BY_WORKLOAD:
        if not all((paths := dataset_options.get(name, {})).values()):
            print(f"Skipping {name}, which requires {' and '.join(paths)}", flush=True)
            continue
        workload = get_workload(context, name)
        model_path = context.get_model(name, partial(train_model, context, workload))
        paths_by_workload[name] = model_path, workload.test_directory
    return paths_by_workload


def measure_workload(
    context: BenchmarkContext, model_path: Path, test_directory: Path
) -> dict[str, list[float]]:
    """Return the seconds, the peak bytes and the Dice of each program."""
    model, results = predictors.export_model(model_path, context.scratch_directory), {}
    label_paths = sorted((test_directory / "labels").iterdir())
    for program, run_program in {
        "pipeline": partial(predictors.run_pipeline, context, model_path),
        "MONAI": partial(predictors.run_monai, context, model),
        "nnU-Net": partial(predictors.run_nnunet, context, model),
    }.items():
        measurement, paths = run_program(test_directory / "images")
        results[program] = [*measurement, predictors.compute_mean_dice(paths, label_paths)]
        print(f"({program}: {measurement.elapsed_seconds:.1f} s)", flush=True)
    return results


def measure_rows(context: BenchmarkContext) -> Iterator[list[object]]:
    """Measure the selected workloads, and reuse the saved results of the others."""
    paths_by_workload = prepare_suite(context)
    for name, title in TITLES_BY_WORKLOAD.items():
        result_path = context.results_directory / f"planned_prediction.{name}.json"
        if name in paths_by_workload:
            result_path.write_text(json.dumps(measure_workload(context, *paths_by_workload[name])))
        elif not result_path.exists():
            continue
        results = json.loads(result_path.read_text())
        pipeline_seconds, pipeline_bytes, _ = results["pipeline"]
        speedup = min(results["MONAI"][0], results["nnU-Net"][0]) / pipeline_seconds
        context.add_speedup(f"`predict`, planned, {title}, against the fastest", speedup)
        for program, (seconds, peak_bytes, dice) in results.items():
            cells = [program, *Measurement(seconds, peak_bytes).format_cells(), f"{dice:.4f}"]
            ratios = (
                format_speedup(seconds / pipeline_seconds),
                f"{pipeline_bytes / peak_bytes:.2f}",
            )
            yield [title, *cells, "", ""] if program == "pipeline" else ["", *cells, *ratios]


def run_suite(context: BenchmarkContext) -> None:
    header = ["Workload", "Program", "Seconds", "MiB", "Dice", "Speedup", "Memory ratio"]
    context.add_table("planned prediction", header, measure_rows(context))
