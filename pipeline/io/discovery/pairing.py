"""Pairing segmentation files with the images that they refer to."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline.core.errors import PipelineError
from pipeline.core.geometry import Grid
from pipeline.io.discovery.dataset import LABEL_GROUP, SourceDataset
from pipeline.io.discovery.dicom_index import Series
from pipeline.io.discovery.naming import infer_role
from pipeline.io.discovery.series_patterns import describe_ambiguity
from pipeline.io.formats.nrrd import NrrdReader
from pipeline.io.formats.registry import get_scan_extension, get_scan_stem, read_header
from pipeline.io.segmentations.registry import is_segmentation, read_segmentation_header
from pipeline.io.segmentations.rules import normalize_structure_name
from pipeline.io.sources import (
    ScanSource,
    Source,
    StructureSource,
    find_common_path,
    get_source_path,
)


@dataclass(frozen=True)
class CaseImage:
    """An image of a case. `series` is None unless it is DICOM."""

    group: str
    source: ScanSource
    series: Series | None


type SeriesBySource = Mapping[Source, Series]


def list_images(dataset: SourceDataset, case: str, series: SeriesBySource) -> list[CaseImage]:
    """Return the scans of `case` that are not label maps, including those of ambiguous groups."""
    return [
        CaseImage(group, source, series.get(source))
        for group, sources in sorted(dataset.files[case].items())
        for source in sources
        if not isinstance(source, StructureSource) and infer_role(group, dataset.roles) != "label"
    ]


def find_referenced_series(
    segmentations: Iterable[Series], images: Iterable[Series]
) -> dict[Series, Series]:
    """Map each segmentation to the image whose UIDs it references most often, if there is one."""
    images_by_uid: dict[str, list[Series]] = {}
    for image in images:
        for uid in (image.uid, *image.files_by_instance_uid):
            images_by_uid.setdefault(uid, []).append(image)
    references = {}
    for segmentation in segmentations:
        reference_counts = Counter(
            image
            for uid in sorted(segmentation.referenced_uids)
            for image in images_by_uid.get(uid, ())
            if not _has_other_patient(segmentation, image)
        )
        if reference_counts:
            references[segmentation] = reference_counts.most_common(1)[0][0]
    return references


def find_images(segmentation: Series, images: Sequence[CaseImage]) -> list[CaseImage]:
    """Return the image that `segmentation` references, or else those in its frame of reference."""
    references = find_referenced_series(
        [segmentation], filter(None, (item.series for item in images))
    )
    if references:
        return [image for image in images if image.series is references[segmentation]][:1]
    candidates = [
        image
        for image in images
        if not (image.series and _has_conflict(segmentation, image.series))
    ]
    if len(candidates) > 1:
        first_grid, *grids = (_read_grid(image.source) for image in candidates)
        if first_grid and all(grid and grid.is_equivalent(first_grid) for grid in grids):
            return candidates[:1]
    return candidates


def add_label_groups(
    dataset: SourceDataset,
    segmentations_by_case: Mapping[str, Sequence[Series]],
    series: SeriesBySource,
    group: str | None = None,
) -> None:
    """Add the RTSTRUCT and SEG files of each case as label groups.

    Args:
        dataset: The dataset, which has the images already.
        segmentations_by_case: The segmentation files.
        series: The series of each DICOM image in `dataset`.
        group: The name of the group. The default is "label" if only one image group has
            segmentations, and otherwise `<image group>_label`.
    """
    pairs = [
        (case, images, segmentations)
        for case, case_segmentations in segmentations_by_case.items()
        for images, segmentations in _pair_case(dataset, case, case_segmentations, series).items()
    ]
    has_one_group = len({images[0].group for _, images, _ in pairs}) == 1
    segmentations_by_group: dict[tuple[str, str], list[Series]] = {}
    for case, (image, *other_images), segmentations in pairs:
        name = group or (LABEL_GROUP if has_one_group else f"{image.group}_{LABEL_GROUP}")
        add_structure_source(dataset, case, name, segmentations, image.source)
        (candidates := segmentations_by_group.setdefault((case, name), [])).extend(segmentations)
        if len(candidates) > len(segmentations):
            dataset.errors_by_group[case, name] = _describe_versions(name, candidates)
        if other_images:
            message = _describe_ambiguous_image(segmentations[0], [image, *other_images])
            dataset.errors_by_group[case, name] = message


def add_structure_source(
    dataset: SourceDataset,
    case: str,
    group: str,
    segmentations: Sequence[Series],
    image: ScanSource | None,
) -> None:
    """Add files as one label map. If a structure name repeats, they are versions, and an error."""
    paths = sorted(path for segmentation in segmentations for path in segmentation.files)
    dataset.add_scan(case, group, StructureSource(find_common_path(paths), tuple(paths), image))
    name_counts = Counter(name for item in segmentations for name in item.structure_names)
    if max(name_counts.values(), default=0) > 1:
        dataset.errors_by_group[case, group] = _describe_versions(group, segmentations)
    if any(map(segmentations[0].patient.is_disclosed_by, name_counts)):
        dataset.warnings.append(
            f"A structure name in {paths[0]} contains the patient's name or birth date. A store "
            "and its models record that name, unless --structures omits the structure."
        )


def pair_files_by_grid(dataset: SourceDataset) -> None:
    """Assign an image to each 3D Slicer segmentation and each set of masks. They have no UIDs."""
    _convert_slicer_files(dataset)
    for case, groups in dataset.files.items():
        for sources in groups.values():
            for index, source in enumerate(sources):
                if isinstance(source, StructureSource) and source.image is None:
                    image = _find_aligned_image(source, list_images(dataset, case, {}))
                    sources[index] = replace(source, image=image)


def _pair_case(
    dataset: SourceDataset, case: str, segmentations: Sequence[Series], series: SeriesBySource
) -> dict[tuple[CaseImage, ...], list[Series]]:
    """Group the segmentations by their candidate images, and skip those that have none."""
    images = list_images(dataset, case, series)
    references = find_referenced_series(
        segmentations, filter(None, (item.series for item in images))
    )
    segmentations_by_image: dict[tuple[CaseImage, ...], list[Series]] = {}
    for segmentation in segmentations:
        candidates = find_images(segmentation, images)
        has_missing_reference = segmentation.referenced_uids and segmentation not in references
        if has_missing_reference:  # It may belong to another image, so valid references override.
            candidates = [item for item in candidates if item.series not in references.values()]
        if not candidates:
            dataset.skip_files(
                "they refer to no image of their case", segmentation, segmentation.files
            )
            continue
        segmentations_by_image.setdefault(tuple(candidates), []).append(segmentation)
        if has_missing_reference and len(candidates) == 1 and candidates[0].series:
            dataset.warnings.append(
                f"{segmentation} references a series that the dataset lacks. It is paired with "
                f"{candidates[0].series}, the only image that can be in its frame of reference."
            )
    return segmentations_by_image


def _describe_versions(group: str, segmentations: Sequence[Series]) -> str:
    problem = f"{len(segmentations)} segmentation files could be the group '{group}'"
    return describe_ambiguity(group, segmentations, problem)


def _describe_ambiguous_image(segmentation: Series, images: Sequence[CaseImage]) -> str:
    problem = f"{segmentation} references none of the {len(images)} images of the case"
    if len(candidates := [image.series for image in images if image.series]) < len(images):
        return f"{problem}, whose grids differ. Keep only its image in the case's directory."
    return describe_ambiguity("image", candidates, problem)


def _convert_slicer_files(dataset: SourceDataset) -> None:
    """Read each .seg.nrrd as named structures, and other NRRD files if their values require it."""
    for group in {group for groups in dataset.files.values() for group in groups}:
        source_lists = [groups[group] for groups in dataset.files.values() if group in groups]
        first_sources = (sources[0] for sources in source_lists)
        is_image = infer_role(group, dataset.roles) == "image"
        needs_names = not is_image and _has_inconsistent_segments(first_sources)
        for sources in source_lists:
            if not isinstance(path := sources[0], Path):
                continue
            has_slicer_suffix = get_scan_stem(path).lower().endswith(".seg")
            if (needs_names or has_slicer_suffix) and _is_slicer_file(path):
                sources[0] = StructureSource(path, (path,), None)
                dataset.roles[group] = "label"


def _has_inconsistent_segments(sources: Iterable[Source]) -> bool:
    """Return whether the Slicer files among `sources` have layers, or differ in their segments."""
    segment_sets = set()
    for source in filter(_is_slicer_file, sources):
        structures = read_segmentation_header(get_source_path(source)).structures
        segments = {(normalize_structure_name(item.name), item.value) for item in structures}
        has_repeated_name = len(dict(segments)) < len(segments)
        if has_repeated_name or any(item.layer for item in structures):
            return True
        segment_sets.add(frozenset(segments))
    return len(segment_sets) > 1


def _is_slicer_file(source: Source) -> bool:
    is_nrrd = get_scan_extension(source) in NrrdReader.extensions
    return is_nrrd and isinstance(source, Path) and is_segmentation(source)


def _find_aligned_image(source: StructureSource, images: Sequence[CaseImage]) -> ScanSource | None:
    """Return the only image, or else the first one whose voxels are aligned with `source`.

    If there is none among several, the structures keep the grid of their first file.
    """
    if len(images) > 1 and (grid := _read_grid(source.files[0])):
        for image in images:
            image_grid = _read_grid(image.source)
            if image_grid and grid.compute_integer_index_map(image_grid) is not None:
                return image.source
        return source.files[0]
    return images[0].source if images else None


def _read_grid(source: ScanSource) -> Grid | None:
    with suppress(PipelineError, OSError):  # Opening the scan reports the error.
        return read_header(source).grid
    return None


def _has_other_patient(segmentation: Series, image: Series) -> bool:
    return len({segmentation.patient.patient_id, image.patient.patient_id} - {None}) > 1


def _has_conflict(segmentation: Series, image: Series) -> bool:
    frame_uids = {segmentation.frame_of_reference_uid, image.frame_of_reference_uid} - {""}
    return len(frame_uids) > 1 or _has_other_patient(segmentation, image)
