"""Compares both MR-to-CT example configs with a constant prediction, on the sarcoma dataset.

    python benchmarks/quality/synthesis.py SARCOMA WORK

The constant is the median of each held-out CT, which minimizes the mean absolute error.
"""

import argparse
from pathlib import Path

import numpy as np
import SimpleITK as sitk

import pipeline

CONFIGS_DIRECTORY = Path(__file__).parents[2] / "configs"


def compute_constant_error(reference_path: Path, prediction_path: Path) -> float:
    """Return the mean absolute error of the reference's median, on the prediction's grid."""
    reference_image, predicted_image = (
        sitk.ReadImage(reference_path),
        sitk.ReadImage(prediction_path),
    )
    voxels = sitk.GetArrayFromImage(
        sitk.Resample(reference_image, predicted_image, defaultPixelValue=np.nan)
    )
    return np.nanmean(np.abs(voxels - np.nanmedian(voxels)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "dataset_directory", type=Path, help="<case>/CT_image.nii.gz and MR_T1_image.nii.gz"
    )
    parser.add_argument(
        "work_directory", type=lambda path: Path(path).resolve(), help="a new directory"
    )
    options = parser.parse_args()
    store_path = pipeline.prepare(
        options.dataset_directory, options.work_directory / "sarcoma.zarr"
    )
    errors_by_method = {}
    for config_name in ("synthesis", "synthesis_gan"):
        model_path = pipeline.train(
            CONFIGS_DIRECTORY / f"{config_name}.yml",
            {"Trainer.Dataset.dataset_filenames": [store_path]},
            checkpoints_dir=options.work_directory / "Checkpoints",
            statistics_dir=options.work_directory / "Statistics",
        )
        output_directory = options.work_directory / config_name
        prediction_paths = pipeline.predict(store_path, model_path, output_directory)
        scores = pipeline.evaluate(
            output_directory, store_path, options.work_directory / f"{config_name} scores"
        )
        errors_by_method[config_name] = {
            case_name: case_scores["mae"]["all"]
            for case_name, case_scores in scores["cases"].items()
            if not case_scores["trained_on"]
        }
    errors_by_method["constant"] = {
        case_name: compute_constant_error(
            options.dataset_directory / case_name / "CT_image.nii.gz", prediction_paths[case_name]
        )
        for case_name in errors_by_method["synthesis"]
    }
    for method, errors_by_case in errors_by_method.items():
        case_errors = ", ".join(
            f"{case_name} {error:.0f}" for case_name, error in errors_by_case.items()
        )
        print(f"| {method} | {np.mean(list(errors_by_case.values())):.0f} HU | {case_errors} |")


if __name__ == "__main__":
    main()
