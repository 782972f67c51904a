"""The writer of a synthetic CT, as a series of CT Image files."""

__lazy_modules__ = ["pydicom.uid"]

import logging
from pathlib import Path

import numpy as np
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian

from pipeline.core.errors import PipelineError
from pipeline.core.volume import Volume
from pipeline.io.dicom_export.source_series import (
    SourceSeries,
    build_item,
    build_plane_attributes,
    read_plane,
    save_dataset,
)

logger = logging.getLogger(__name__)

_MIN_EXPECTED_RANGE_HU = 100


def write_ct_series(
    volume: Volume, directory: Path, source: SourceSeries, _segments: object
) -> None:
    """Create `directory` with one file for each plane, rounded to whole Hounsfield units.

    Raises:
        PipelineError: If a value is NaN or does not fit in 16 bits.
    """
    dataset = source.build_series_attributes("CT", "Synthetic CT")
    dataset.update(
        build_item(
            SOPClassUID=CTImageStorage,
            ImageType=["DERIVED", "SECONDARY", "AXIAL"],
            DerivationDescription="Predicted by a neural network",
            PatientPosition=source.header.get("PatientPosition") if source.header else None,
            Laterality=None,
            KVP=None,
            AcquisitionNumber=None,
            RescaleIntercept=0,
            RescaleSlope=1,
            RescaleType="HU",
            WindowCenter=40,
            WindowWidth=400,
        )
    )
    directory.mkdir()
    bounds = []
    for z, frame in enumerate(source.find_nearest_frames(volume.grid.shape[0])):
        plane = np.rint(read_plane(volume, z))
        bounds += [plane.min(), plane.max()]
        if not np.abs(plane).max() <= np.iinfo(np.int16).max:
            raise PipelineError(
                f"slice {z} has values from {plane.min():g} to {plane.max():g}; expected "
                "Hounsfield units that fit in 16 bits. Select another --format."
            )
        dataset.update(build_plane_attributes(volume.grid, z))
        dataset.InstanceNumber, dataset.SourceImageSequence = z + 1, [source.build_reference(frame)]
        dataset.set_pixel_data(plane.astype(np.int16), "MONOCHROME2", 16)  # Renews the UID.
        save_dataset(dataset, directory / f"{z + 1:05}.dcm", ExplicitVRLittleEndian)
    if max(bounds) - min(bounds) < _MIN_EXPECTED_RANGE_HU:
        logger.warning(
            "A synthetic CT has values only from %d to %d. If they are not Hounsfield units, "
            "rounding them to integers has lost precision; select another --format.",
            min(bounds),
            max(bounds),
        )
