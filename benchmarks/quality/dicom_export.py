"""Checks the DICOM results with other implementations: dcmqi, rt-utils and dciodvfy.

    pip install dcmqi rt-utils && apt-get install dicom3tools
    PYTHONPATH=tests python benchmarks/quality/dicom_export.py WORK

The phantom is oblique, and has holes, an island in a hole, overlapping segments, an empty segment
and frames that are not byte-aligned. The exit status is 1 if a mask differs or a file has an error.
"""

import argparse
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from dicom_export_helpers import create_labels, write_oblique_series
from rt_utils import RTStructBuilder

from pipeline.core.volume import ArrayVolume
from pipeline.io.dicom_export.formats import DICOM_FORMATS
from pipeline.io.dicom_export.source_series import SourceSeries, read_series_attributes
from pipeline.io.formats.registry import read_header
from pipeline.io.formats.segments import build_segments

SEGMENTS = build_segments([("Lésion", [1, 2]), ("core", [2]), ("empty", [3])], {})


def count_conformance_errors(path: Path) -> int:
    """Print the errors that dciodvfy reports for a file or a directory, and return their number."""
    errors = []
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        report = subprocess.run(["dciodvfy", file], capture_output=True).stderr
        errors += [line for line in report.splitlines() if line.startswith(b"Error")]
    for error in dict.fromkeys(errors):
        print(" ", error.decode(errors="replace"))
    return len(errors)


def read_with_dcmqi(path: Path, series_directory: Path) -> list[np.ndarray]:
    """Return the masks of the first two segments, on the grid that SimpleITK reads."""
    (output_directory := path.with_suffix(".dcmqi")).mkdir()
    arguments = ["--inputDICOM", path, "--outputDirectory", output_directory]
    subprocess.run(["segimage2itkimage", *arguments], check=True, capture_output=True)
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(series_directory))
    masks = [sitk.ReadImage(output_directory / f"{number}.nrrd") for number in (1, 2)]
    masks = [sitk.Resample(mask, image, interpolator=sitk.sitkNearestNeighbor) for mask in masks]
    return [sitk.GetArrayFromImage(mask) > 0 for mask in masks]


def read_with_rt_utils(path: Path, series_directory: Path) -> list[np.ndarray]:
    """Return the masks of the first two ROIs."""
    rtstruct = RTStructBuilder.create_from(str(series_directory), str(path))
    return [np.moveaxis(rtstruct.get_roi_mask_by_name(item.name), 2, 0) for item in SEGMENTS[:2]]


def check_results(work_directory: Path, labels: np.ndarray, readers: dict, **attributes) -> int:
    """Write `labels` in each format, and return the number of errors and differing voxels."""
    series_directory = write_oblique_series(work_directory / "source", 150.0 * labels, **attributes)
    header, failure_count = read_header(series_directory), 0
    series_attributes = read_series_attributes(series_directory, header.metadata)
    source = SourceSeries.from_metadata(header.metadata, series_attributes)
    variants = {
        "phantom": (labels, source),
        "empty": (0 * labels, source),
        "anonymous": (labels, replace(source, header=None)),
    }
    for name, dicom_format in DICOM_FORMATS.items():
        for variant, (voxels, series) in variants.items():
            path = work_directory / (variant + dicom_format.extension)
            voxels = voxels if dicom_format.role == "label" else 150.0 * voxels
            volume = ArrayVolume(voxels[None], header.grid, dicom_format.role)
            dicom_format.write_volume(volume, path, series, SEGMENTS)
            failure_count += (error_count := count_conformance_errors(path))
            print(f"{name}, {variant}: {error_count} errors in dciodvfy")
        if reader := readers.get(name):
            masks = reader(work_directory / f"phantom{dicom_format.extension}", series_directory)
            expected_masks = [segment.compute_mask(labels) for segment in SEGMENTS[:2]]
            failure_count += (voxel_count := np.not_equal(masks, expected_masks).sum())
            print(f"{name}: {voxel_count} voxels differ in {reader.__name__}")
    return failure_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", type=Path, help="a directory that does not exist yet")
    work_directory, labels = parser.parse_args().work_directory, create_labels()
    failure_count = check_results(work_directory / "seg", labels, {"dicom-seg": read_with_dcmqi})
    # rt-utils swaps Rows with Columns, and the two pixel spacings, so both pairs must be equal.
    square_labels = np.pad(labels, [(0, 0), (labels.shape[2] - labels.shape[1], 0), (0, 0)])
    readers = {"rtstruct": read_with_rt_utils}
    failure_count += check_results(
        work_directory / "rtstruct", square_labels, readers, PixelSpacing=[0.7, 0.7]
    )
    sys.exit(bool(failure_count))


if __name__ == "__main__":
    main()
