"""Writers of synthetic RTSTRUCT, DICOM SEG and 3D Slicer files, and a reader of their masks."""

from pathlib import Path

import nrrd
import numpy as np
import pydicom
from scan_helpers import build_dicom_item
from scipy.spatial.transform import Rotation

from pipeline.core.geometry import Grid, apply_affine, build_affine
from pipeline.io.segmentations.registry import open_structure_masks

SHAPE = (8, 13, 15)
AXIAL_GRID = Grid(SHAPE, build_affine([[0, 0, 0.7], [0, 0.9, 0], [2.5, 0, 0]], (-20, 31, 100)))
OBLIQUE_GRID = Grid(
    SHAPE, build_affine(Rotation.from_rotvec([0.3, -0.5, 0.2]).as_matrix()) @ AXIAL_GRID.affine
)
TILTED_GRID = Grid(SHAPE, AXIAL_GRID.affine @ build_affine([[1, 0, 0], [0.6, 1, 0], [0, 0, 1]]))
GRIDS = {"axial": AXIAL_GRID, "oblique": OBLIQUE_GRID, "tilted": TILTED_GRID}


def read_masks(path, grid=AXIAL_GRID, **options):
    """Return the boolean mask of each structure by name, and all warnings as one string."""
    with open_structure_masks(Path(path), grid, Path(), **options) as masks:
        assert all(mask.grid is grid for mask in masks)
        warnings = " ".join(warning for mask in masks for warning in mask.warnings)
        return {mask.structure.name: mask.load_voxels()[0] == 1 for mask in masks}, warnings


def write_dicom_file(path, sop_class_uid, syntax=pydicom.uid.ExplicitVRLittleEndian, **attributes):
    dataset = build_dicom_item(SOPClassUID=sop_class_uid, SOPInstanceUID="2.25.7", **attributes)
    dataset.file_meta = pydicom.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as(path, enforce_file_format=True)
    return Path(path)


def build_contour(z, vertices, grid=AXIAL_GRID, contour_type="CLOSED_PLANAR"):
    """Return a contour whose `vertices` are the y, x indices on the plane `z` of `grid`."""
    indices = np.column_stack([np.broadcast_to(z, len(vertices)), vertices])
    points = apply_affine(grid.affine, indices).round(3)
    return build_dicom_item(ContourGeometricType=contour_type, ContourData=points.ravel().tolist())


def write_rtstruct(contours_by_name, path="RS.dcm", **attributes):
    rois, items = [], []
    for number, (name, contours) in enumerate(contours_by_name.items(), 1):
        rois.append(build_dicom_item(ROINumber=number, ROIName=name))
        items.append(build_dicom_item(ReferencedROINumber=number, ROIDisplayColor=[255, number, 0]))
        if contours:
            items[-1].ContourSequence = contours
    sequences = {"StructureSetROISequence": rois, "ROIContourSequence": items[::-1]}
    sop_class_uid = pydicom.uid.RTStructureSetStorage
    return write_dicom_file(path, sop_class_uid, Modality="RTSTRUCT", **sequences | attributes)


def write_seg(masks_by_name, grid=AXIAL_GRID, path="SEG.dcm", measures=None, **attributes):
    """Write the non-empty planes of each mask as 1-bit frames, in descending order."""
    frames, frame_items = [], []
    for number, mask in enumerate(masks_by_name.values(), 1):
        for z in np.flatnonzero(mask.any(axis=(1, 2)))[::-1]:
            position = apply_affine(grid.affine, [z, 0, 0]).round(4).tolist()
            frames.append(mask[z])
            frame_items.append(
                build_dicom_item(
                    PlanePositionSequence=[build_dicom_item(ImagePositionPatient=position)],
                    SegmentIdentificationSequence=[
                        build_dicom_item(ReferencedSegmentNumber=number)
                    ],
                )
            )
    orientation = (grid.affine[:3, :3] / grid.spacing).T[[2, 1]].round(7).ravel().tolist()
    measures = {"PixelSpacing": grid.spacing[1:].round(6).tolist(), **(measures or {})}
    shared_item = build_dicom_item(
        PlaneOrientationSequence=[build_dicom_item(ImageOrientationPatient=orientation)],
        PixelMeasuresSequence=[build_dicom_item(**measures)],
    )
    defaults = {
        "Modality": "SEG",
        "SegmentationType": "BINARY",
        "SegmentSequence": [
            build_dicom_item(SegmentNumber=number, SegmentLabel=name)
            for number, name in enumerate(masks_by_name, 1)
        ],
        "SharedFunctionalGroupsSequence": [shared_item],
        "PerFrameFunctionalGroupsSequence": frame_items,
        "NumberOfFrames": len(frames),
        "Rows": grid.shape[1],
        "Columns": grid.shape[2],
        "PhotometricInterpretation": "MONOCHROME2",
        "PixelData": np.packbits(frames, bitorder="little").tobytes(),
        **dict.fromkeys(["SamplesPerPixel", "BitsAllocated", "BitsStored"], 1),
        **dict.fromkeys(["HighBit", "PixelRepresentation"], 0),
    }
    return write_dicom_file(path, pydicom.uid.SegmentationStorage, **defaults | attributes)


def write_slicer_segmentation(layers, segments, grid=AXIAL_GRID, path="x.seg.nrrd", **fields):
    """Write z, y, x layers. Each segment is a name, a layer and a label value."""
    voxels, directions = np.array(layers, "u1").T, grid.affine[:3, :3].T[::-1]
    if len(layers) > 1:
        voxels, directions = np.moveaxis(voxels, 3, 0), np.insert(directions, 0, np.nan, axis=0)
    fields |= {"space": "LPS", "space directions": directions, "space origin": grid.affine[:3, 3]}
    for index, segment in enumerate(segments):
        for key, value in zip(("Name", "Layer", "LabelValue"), segment, strict=True):
            fields[f"Segment{index}_{key}"] = str(value)
    nrrd.write(str(path), voxels if len(layers) > 1 else voxels[..., 0], fields)
    return Path(path)
