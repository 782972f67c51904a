"""Trains models briefly with nnU-Net, and compares its masks with those of the imported models.

    python -m benchmarks.quality.nnunet_import HIPPOCAMPUS ACDC WORK [--only NAME]...

nnU-Net's results are cached in WORK. The exit status is 1 if a scan has too low an agreement.
"""

import argparse
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from benchmarks import nnunet_models
from benchmarks.context import PIPELINE_COMMAND, BenchmarkContext, ensure_directory
from benchmarks.nnunet_models import TrainingSettings

MIN_AGREEMENT = 0.995
TRAINING_CASE_COUNT, TEST_CASE_COUNT = 20, 3
# The header of each test scan is also scaled by these x, y, z factors, so that it is resampled.
SPACING_FACTORS = {"native": (1, 1, 1), "scaled": (1.13, 0.88, 1.3)}
HIPPOCAMPUS_LABELS = {"labels": {"background": 0, "anterior": 1, "posterior": 2}}
ACDC_LABELS = {"labels": {"background": 0, "RV": 1, "MLV": 2, "LVC": 3}}
ACDC_REGIONS = {
    "labels": {"background": 0, "heart": [1, 2, 3], "left": [2, 3], "cavity": 3},
    "regions_class_order": [1, 2, 3],
}
# The name of a model starts with that of its dataset.
SETTINGS_BY_MODEL = {
    "hippocampus_3d": TrainingSettings(
        "MRI", HIPPOCAMPUS_LABELS, "3d_fullres", fold_count=2, step_count=75
    ),
    "acdc_2d": TrainingSettings("MRI", ACDC_LABELS, "2d", step_count=400),
    "hippocampus_resenc": TrainingSettings(
        "MRI", HIPPOCAMPUS_LABELS, "3d_fullres", "nnUNetPlannerResEncM", step_count=75
    ),
    "acdc_regions": TrainingSettings("MRI", ACDC_REGIONS, "2d", step_count=400),
    "acdc_3d": TrainingSettings("MRI", ACDC_LABELS, "3d_fullres", step_count=100),
}


def run_nnunet(context: BenchmarkContext, name: str, directory: Path) -> None:
    """Train on the first cases, and predict the last ones with the defaults of nnU-Net."""
    source_directory = getattr(context.options, name.partition("_")[0])
    image_paths, label_paths = (
        sorted(source_directory.glob(f"{kind}Tr/*.nii.gz")) for kind in ("images", "labels")
    )
    cases = list(zip(image_paths, label_paths, strict=True))[:TRAINING_CASE_COUNT]
    nnunet_models.train_model(context, SETTINGS_BY_MODEL[name], cases, directory)
    (directory / "images").mkdir()
    for index, path in enumerate(image_paths[::-2][:TEST_CASE_COUNT]):  # ACDC has 2 per patient.
        for prefix, factors in SPACING_FACTORS.items():
            image = sitk.ReadImage(path)
            image.SetSpacing(np.multiply(image.GetSpacing(), factors).tolist())
            sitk.WriteImage(image, directory / f"images/{prefix}{index}_0000.nii.gz")
    paths = directory, directory / "images", directory / "expected"
    subprocess.run(nnunet_models.build_predict_command(context, *paths), check=True)


def run_pipeline(*arguments: object) -> None:
    subprocess.run([*PIPELINE_COMMAND, *map(str, arguments)], check=True)


def measure_agreement(directory: Path) -> float:
    """Import and predict. Return the lowest fraction of a scan's foreground with equal labels."""
    model_path, output_directory = directory / "model.pth", directory / "actual"
    model_path.unlink(missing_ok=True)
    shutil.rmtree(output_directory, ignore_errors=True)
    run_pipeline("import", nnunet_models.find_results(directory), "--output", model_path)
    options = "--model", model_path, "--output", output_directory, "--flat"
    run_pipeline("predict", directory / "images", *options)
    paths = sorted(directory.glob("expected/*.nii.gz"))
    counts = np.array([nnunet_models.compare_masks(output_directory / p.name, p) for p in paths])
    (differing_count, foreground_count), agreements = counts.sum(0), 1 - np.divide(*counts.T)
    print(
        f"{directory.name}: {differing_count} of {foreground_count} foreground voxels differ in "
        f"{len(counts)} scans; the lowest agreement is {agreements.min():.3%}",
        flush=True,
    )
    return float(agreements.min())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in ("hippocampus", "acdc", "work"):
        parser.add_argument(name, type=lambda text: Path(text).resolve())
    parser.add_argument("--only", action="append", choices=SETTINGS_BY_MODEL)
    parser.add_argument("--prepare", action="store_true", help="run only nnU-Net")
    options = parser.parse_args(namespace=argparse.Namespace(tiny=False))
    context = BenchmarkContext(None, options.work, options)
    directories = [
        ensure_directory(
            options.work / "nnunet_import" / name,
            partial(run_nnunet, context, name),
        )
        for name in options.only or SETTINGS_BY_MODEL
    ]
    if not options.prepare:
        agreements = list(map(measure_agreement, directories))
        sys.exit(0 if np.min(agreements) >= MIN_AGREEMENT else 1)


if __name__ == "__main__":
    main()
