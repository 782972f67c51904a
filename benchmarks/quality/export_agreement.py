"""Compares the exports of a model that has one input with `pipeline.Predictor`.

    PYTHONPATH=tests python -m benchmarks.quality.export_agreement MODEL SCAN...

The ONNX files run in OpenVINO, through the tests' client of the description. The bundle runs under
`python -m monai.bundle run`, in a process that cannot import `pipeline`.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from onnx_client import predict_onnx

import pipeline


def run_bundle(model_path: Path, scan_paths: list[Path], directory: Path) -> list[np.ndarray]:
    """Export the bundle to `directory`, and return its mask for each scan."""
    bundle = pipeline.export(model_path, format="bundle", output=directory / "bundle")
    (directory / "scans").mkdir()
    for index, path in enumerate(scan_paths):
        shutil.copyfile(path, directory / f"scans/{index}{''.join(path.suffixes)}")
    (directory / "sitecustomize.py").write_text("import sys\nsys.modules['pipeline'] = None\n")
    command = [sys.executable, "-m", "monai.bundle", "run", "--dataset_dir", "scans"]
    command += ["--config_file", str(bundle / "configs/inference.json")]
    environment = os.environ | {"PYTHONPATH": str(directory)}
    subprocess.run(command, cwd=directory, env=environment, check=True, stdout=subprocess.DEVNULL)
    paths = (directory / f"eval/{index}_pred.nii.gz" for index in range(len(scan_paths)))
    return [sitk.GetArrayFromImage(sitk.ReadImage(path)) for path in paths]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("scans", type=Path, nargs="+")
    arguments = parser.parse_args()
    predictor = pipeline.Predictor(arguments.model, cpu=1)
    expected_masks = [sitk.GetArrayFromImage(predictor.predict(path)) for path in arguments.scans]
    with tempfile.TemporaryDirectory() as directory:
        onnx_path = pipeline.export(arguments.model, format="onnx", output=directory)
        description_path = onnx_path.with_suffix(".json")
        masks_by_format = {
            "ONNX": [predict_onnx(description_path, [path]) for path in arguments.scans],
            "bundle": run_bundle(arguments.model, arguments.scans, Path(directory)),
        }
    foreground_count = sum(map(np.count_nonzero, expected_masks))
    for name, masks in masks_by_format.items():
        error_count = sum(map(np.count_nonzero, map(np.not_equal, masks, expected_masks)))
        print(f"{name}: {error_count:,} voxels differ; the foreground has {foreground_count:,}")


if __name__ == "__main__":
    main()
