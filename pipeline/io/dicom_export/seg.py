"""The writer of DICOM SEG, with one binary segment for each label or region."""

__lazy_modules__ = ["importlib.metadata", "pydicom", "pydicom.uid"]

import tempfile
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import IO

import numpy as np
from pydicom import Dataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid

from pipeline.core.geometry import GRID_TOLERANCE, Grid
from pipeline.core.statistics import Array, encode_run_lengths
from pipeline.core.volume import Volume
from pipeline.io.dicom_export.source_series import (
    REQUIRED_KEYWORDS,
    SERIES_NUMBER,
    SOFTWARE_NAME,
    SourceSeries,
    build_item,
    build_plane_attributes,
    read_plane,
    save_dataset,
)
from pipeline.io.formats.dicom import UID_KEYWORDS
from pipeline.io.formats.segments import Segment


def write_seg(
    volume: Volume, path: Path, source: SourceSeries, segments: Sequence[Segment]
) -> None:
    """Write a label map as a SEG file that omits empty frames. Memory holds one plane at a time."""
    plane_count, row_count, column_count = volume.grid.shape
    plane_labels = [_list_labels(read_plane(volume, z)) for z in range(plane_count)]
    occupancy = np.array(
        [[segment.compute_mask(labels).any() for segment in segments] for labels in plane_labels]
    )
    occupancy[0, 0] |= not occupancy.any()  # A valid file has at least one frame.
    dataset = _build_header(volume.grid, occupancy, segments)
    dataset.update(source.build_series_attributes("SEG", "Automatic segmentation"))
    dataset.Rows, dataset.Columns = row_count, column_count
    labels = [label for segment in segments for label in segment.labels]
    dataset.SegmentsOverlap = "NO" if len(set(labels)) == len(labels) else "YES"
    frame_keys = _set_references(dataset, source, plane_count)
    masks = (segments[index].compute_mask(read_plane(volume, z)) for index, z in frame_keys)
    with (
        tempfile.TemporaryDirectory(dir=path.parent) as scratch_directory,
        Path(scratch_directory, "frames").open("w+b") as pixel_file,
    ):
        _write_bits(pixel_file, masks)
        pixel_file.seek(0)
        dataset.add_new("PixelData", "OB", pixel_file)
        save_dataset(dataset, path, ExplicitVRLittleEndian)


def _list_labels(plane: Array) -> Array:
    return np.unique(encode_run_lengths(plane)[2])


def _build_header(grid: Grid, occupancy: Array, segments: Sequence[Segment]) -> "Dataset":
    """Return a SEG of 1 x 1 frames, with a frame where `occupancy[z, segment index]` is true.

    highdicom needs all pixels in memory, and the headers of the source files, which a store does
    not have. So it gets one pixel for each frame, and placeholder images whose UID is `z`.
    """
    import highdicom
    from pydicom.sr.codedict import codes

    software_version = version("volume-pipeline")
    algorithm = highdicom.AlgorithmIdentificationSequence(
        SOFTWARE_NAME, codes.DCM.ArtificialIntelligence, software_version
    )
    descriptions = [
        highdicom.seg.SegmentDescription(
            segment_number=number,
            segment_label=segment.name,
            segmented_property_category=codes.SCT.Tissue,
            segmented_property_type=codes.SCT.Tissue,
            algorithm_type="AUTOMATIC",
            algorithm_identification=algorithm,
            display_color=highdicom.color.CIELabColor.from_rgb(*segment.color),
        )
        for number, segment in enumerate(segments, 1)
    ]
    common_attributes = dict.fromkeys(REQUIRED_KEYWORDS) | {"Rows": 1, "Columns": 1}
    common_attributes |= dict.fromkeys(UID_KEYWORDS, "0") | {"SOPClassUID": CTImageStorage}
    images = [build_plane_attributes(grid, z) for z in range(grid.shape[0])]
    for z, image in enumerate(images):
        image.update(build_item(**common_attributes, SOPInstanceUID=str(z)))
        image.SpacingBetweenSlices = image.SliceThickness
    return highdicom.seg.Segmentation(
        source_images=images,
        pixel_array=occupancy[:, None, None],
        segmentation_type="BINARY",
        segment_descriptions=descriptions,
        series_instance_uid=generate_uid(None),
        series_number=SERIES_NUMBER,
        sop_instance_uid=generate_uid(None),
        instance_number=1,
        manufacturer=SOFTWARE_NAME,
        manufacturer_model_name=SOFTWARE_NAME,
        software_versions=software_version,
        device_serial_number="0",
        content_label="SEGMENTATION",
    )


def _set_references(
    dataset: "Dataset", source: SourceSeries, plane_count: int
) -> list[tuple[int, int]]:
    """Replace the references to placeholders, and return each frame's segment index and z."""
    frame_keys, items = [], []
    for groups in dataset.PerFrameFunctionalGroupsSequence:
        items.append(item := groups.DerivationImageSequence[0].SourceImageSequence[0])
        segment_number, _ = groups.FrameContentSequence[0].DimensionIndexValues
        frame_keys.append((segment_number - 1, int(item.ReferencedSOPInstanceUID)))
    frames = source.find_nearest_frames(plane_count)
    for item, (_, z) in zip(items, frame_keys, strict=True):  # Segments may share an item.
        item.update(source.build_reference(frames[z]))
        item.SpatialLocationsPreserved = "YES" if abs(frames[z].z - z) <= GRID_TOLERANCE else "NO"
    instances = {frame.instance_uid: frame._replace(frame_number=None) for frame in source.frames}
    (series_item,) = dataset.ReferencedSeriesSequence
    series_item.SeriesInstanceUID = source.uids["SeriesInstanceUID"]
    series_item.ReferencedInstanceSequence = list(map(source.build_reference, instances.values()))
    dataset.SourceImageSequence = list(map(source.build_reference, instances.values()))
    return frame_keys


def _write_bits(file: IO[bytes], masks: Iterable[Array]) -> None:
    """Pack `masks` with no padding between them, to an even number of bytes."""
    bits = np.empty(0, bool)
    for mask in masks:
        bits = np.concatenate([bits, mask.ravel()])
        whole_words, bits = np.split(bits, [len(bits) // 16 * 16])
        file.write(np.packbits(whole_words, bitorder="little").tobytes())
    file.write(np.packbits(np.pad(bits, (0, -len(bits) % 16)), bitorder="little").tobytes())
