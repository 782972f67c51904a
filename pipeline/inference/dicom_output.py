"""The requirements of the DICOM formats of `predict`, and the source series of each case."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from pipeline.core.errors import PipelineError, format_names
from pipeline.core.volume import Volume
from pipeline.inference.case_inputs import CaseInputs
from pipeline.inference.model_ensemble import ModelEnsemble
from pipeline.inference.records import CompletionRecord, PredictionManifest
from pipeline.io.dicom_export.formats import DICOM_FORMATS, DicomFormat
from pipeline.io.dicom_export.source_series import SourceSeries, read_series_attributes
from pipeline.io.discovery.naming import infer_modality
from pipeline.io.formats.dicom import DicomReader
from pipeline.io.formats.registry import get_reader, read_header
from pipeline.io.sources import DicomSeries, ScanSource, StructureSource
from pipeline.io.store.store import Store
from pipeline.models.model_file import DatasetSignature
from pipeline.tasks import create_task

logger = logging.getLogger(__name__)


def check_dicom_format(
    dicom_format: DicomFormat, ensemble: ModelEnsemble, case_inputs: Mapping[str, CaseInputs]
) -> None:
    """Reject a format that does not suit the model's target, or cases that are not DICOM."""
    if problem := _describe_unsuitable_target(dicom_format, ensemble.datasets[0]):
        raise PipelineError(f"--format {dicom_format.name}: {problem}")
    group, invalid_cases = next(iter(ensemble.sources)), []
    for case, inputs in case_inputs.items():
        with suppress(PipelineError):  # An invalid case reports its error when it is predicted.
            if not _is_dicom_input(inputs, group):
                invalid_cases.append(case)
    if invalid_cases:
        raise PipelineError(
            f"--format {dicom_format.name}: the input '{group}' of {format_names(invalid_cases)} "
            "is not DICOM, or its store has no record of the DICOM files. The result must refer "
            "to the source's study and images. Predict from the DICOM files, or select another "
            "--format."
        )


def find_input_scan(inputs: CaseInputs, group: str) -> ScanSource | None:
    """Return the files of an input, or None for a store whose source cannot be found."""
    name = inputs.input_names[group]
    if isinstance(inputs.source, Store):
        return inputs.source.find_source_scan(inputs.case, name)
    source = inputs.source.get_source(inputs.case, name)
    return source.image if isinstance(source, StructureSource) else source


def load_source_series(inputs: CaseInputs, group: str, volume: Volume) -> SourceSeries:
    """Return the series of `volume`, with the patient's attributes if its files can be found."""
    scan, metadata = find_input_scan(inputs, group), inputs.get_metadata(group, volume)
    if scan and (isinstance(inputs.source, Store) or not metadata.dicom_frames):
        # The files take precedence, because a new de-identification changes only their headers.
        metadata = read_header(scan).metadata
    attributes = read_series_attributes(scan, metadata) if scan else None
    return SourceSeries.from_metadata(metadata, attributes)


def warn_about_missing_patients(
    manifest: PredictionManifest, output_directory: Path, cases: Iterable[str]
) -> None:
    """Name the cases whose DICOM results have empty patient attributes."""
    anonymous_cases = []
    for case in cases:
        files = manifest.locate_case(output_directory, case)
        record = CompletionRecord.read_record(files.record_directory)
        if record and record.dicom and record.dicom.header_fingerprint is None:
            anonymous_cases.append(case)
    if anonymous_cases:
        logger.warning(
            "The results of %s have no patient name, ID or birth date, because a store holds none "
            "and its DICOM files were not found. They have the UIDs of the study and the images, "
            "but a PACS or viewer may reject them or list them under an unnamed patient. To add "
            "the attributes, restore the store's source and run this command again, or predict "
            "from the DICOM files.",
            format_names(anonymous_cases),
        )


def _describe_unsuitable_target(dicom_format: DicomFormat, dataset: DatasetSignature) -> str | None:
    target, role = dataset.target, create_task(dataset.target).role
    if role != dicom_format.role:
        names = " or ".join(name for name in DICOM_FORMATS if DICOM_FORMATS[name].role == role)
        return f"the model predicts {'labels' if role == 'label' else 'an image'}; use {names}"
    if role == "label":
        return None
    expectation = "expected a model that predicts a CT in Hounsfield units, but"
    if (modality := infer_modality(None, [target.group])) not in (None, "CT"):
        return f"{expectation} its target '{target.group}' is {modality}"
    if target.channels != 1:
        return f"{expectation} its target has {target.channels} channels"
    return f"{expectation} it predicts z-scores" if target.scoring.is_standardized else None


def _is_dicom_input(inputs: CaseInputs, group: str) -> bool:
    if scan := find_input_scan(inputs, group):
        return isinstance(scan, DicomSeries) or isinstance(get_reader(scan), DicomReader)
    source, name = inputs.source, inputs.input_names[group]
    return isinstance(source, Store) and bool(source.get_metadata(inputs.case, name).dicom_frames)
