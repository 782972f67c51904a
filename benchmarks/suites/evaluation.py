"""Compares the speed and the results of `evaluate` with those of MONAI's metrics."""

import json

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from benchmarks.context import (
    PIPELINE_COMMAND,
    PROGRAMS_DIRECTORY,
    BenchmarkContext,
    format_speedup,
)

WORKLOADS_BY_TITLE = {
    "400x512x512, 100 labels": ((400, 512, 512), 100),
    "48x56x40, 2 labels": ((48, 56, 40), 2),
}


def write_label_maps(output_directory, shape, label_count) -> None:
    """Write a reference and a prediction: synthetic organs under two small random deformations."""
    random_generator = np.random.default_rng(0)
    z, y, x = np.ogrid[-1:1:100j, -1:1:128j, -1:1:128j]
    body_mask = (y / 0.6) ** 2 + (x / 0.8) ** 2 + z**8 < 1
    body_indices = np.argwhere(body_mask)
    seed_indices = body_indices[
        random_generator.choice(len(body_indices), label_count, replace=False)
    ]
    seed_labels = np.zeros(body_mask.shape, np.uint8)
    seed_labels[tuple(seed_indices.T)] = range(1, label_count + 1)
    nearest_seeds = ndimage.distance_transform_edt(seed_labels == 0, return_indices=True)[1]
    organ_label_map = sitk.GetImageFromArray(seed_labels[tuple(nearest_seeds)] * body_mask)
    organ_label_map.SetSpacing([3.2, 3.2, 6.0])
    spacing = np.divide([409.6, 409.6, 600], shape[::-1]).tolist()
    for directory_name in ("reference", "prediction"):
        noise = random_generator.normal(0, 25, (*body_mask.shape, 3))
        displacement_field = sitk.GetImageFromArray(ndimage.gaussian_filter(noise, [3, 3, 3, 0]))
        displacement_field.CopyInformation(organ_label_map)
        transform = sitk.DisplacementFieldTransform(displacement_field)
        label_map = sitk.Resample(
            organ_label_map, shape[::-1], transform, sitk.sitkNearestNeighbor, (0, 0, 0), spacing
        )
        (output_directory / directory_name).mkdir()
        sitk.WriteImage(label_map, output_directory / directory_name / "case.nii.gz")


def measure_rows(context: BenchmarkContext):
    pipeline_command = [*PIPELINE_COMMAND, "evaluate", "prediction", "reference"]
    pipeline_command += ["--output", "scores"]
    monai_command = [
        context.get_executable("baselines"),
        PROGRAMS_DIRECTORY / "monai_evaluation.py",
    ]
    monai_command += ["prediction/case.nii.gz", "reference/case.nii.gz", "monai.json"]
    for title, (shape, label_count) in WORKLOADS_BY_TITLE.items():
        working_directory = context.create_empty_directory("label_maps")
        write_label_maps(working_directory, shape, label_count)
        pipeline_measurement = context.measure_command(pipeline_command, working_directory)
        monai_measurement = context.measure_command(monai_command, working_directory)
        actual_scores = json.loads((working_directory / "scores/metrics.json").read_text())[
            "cases"
        ]["case"]
        expected_scores = json.loads((working_directory / "monai.json").read_text())
        max_difference = max(
            abs(actual_scores[metric][label] - expected_score)
            for label, scores in expected_scores.items()
            for metric, expected_score in scores.items()
        )
        speedup = monai_measurement.elapsed_seconds / pipeline_measurement.elapsed_seconds
        context.add_speedup(f"`evaluate`, {title}, against MONAI", speedup)
        measurement_cells = [
            *pipeline_measurement.format_cells(),
            *monai_measurement.format_cells(),
        ]
        yield [title, *measurement_cells, format_speedup(speedup), f"{max_difference:.0e}"]


def run_suite(context: BenchmarkContext) -> None:
    header = ["Case", "pipeline, s", "MiB", "MONAI, s", "MiB", "Speedup", "Largest difference"]
    context.add_table("evaluation", header, measure_rows(context))
