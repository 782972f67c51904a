"""The writing of the manifest and of each case's prediction to the output directory."""

import logging
import tempfile
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from pipeline.core.errors import FatalError, PipelineError, format_names
from pipeline.core.geometry import Grid
from pipeline.core.volume import Volume
from pipeline.data.digests import compute_value_digest, has_patient_keys, matches_any_key
from pipeline.inference.case_inputs import CaseInputs
from pipeline.inference.dicom_output import find_input_scan, load_source_series
from pipeline.inference.inputs import SourceVolumes
from pipeline.inference.model_ensemble import ModelEnsemble
from pipeline.inference.options import PredictionOptions
from pipeline.inference.predictor import CasePredictor
from pipeline.inference.records import (
    CaseFiles,
    CompletionRecord,
    DicomRecord,
    PredictionManifest,
    compute_file_digest,
    publish_files,
)
from pipeline.io.dicom_export.formats import DicomFormat
from pipeline.io.dicom_export.source_series import SourceSeries
from pipeline.io.files import remove_partial_files
from pipeline.io.formats.raster import RASTER_EXTENSIONS, RasterReader
from pipeline.io.formats.registry import get_output_extension, is_interleaved_format, write_scan
from pipeline.io.formats.segments import Segment, build_segments
from pipeline.io.migration import Record
from pipeline.io.store.comparison import compute_file_fingerprint
from pipeline.models.devices import select_devices
from pipeline.models.model_file import DatasetSignature
from pipeline.runtime.executors import CaseTask, ProgressCallback
from pipeline.runtime.resources import configure_cpu_allocator
from pipeline.runtime.stages import run_stages
from pipeline.tasks.base import PRIMARY_OUTPUT

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PredictionJob:
    """The parsed arguments of `predict`. They are pickled and sent to each dask worker."""

    options: PredictionOptions
    model_digests: list[str]
    case_inputs: Mapping[str, CaseInputs]
    output_directory: Path
    is_flat: bool
    extension: str | None
    """The extension of the output files. None selects it from the format of the input."""
    overwrite: bool
    dicom_format: DicomFormat | None = None
    """The format of the prediction, if it is DICOM. `extension` then applies only to the maps."""

    @contextmanager
    def open_writer(
        self, ensemble: ModelEnsemble, device: torch.device
    ) -> Iterator["PredictionWriter"]:
        """Set up this process to predict with `ensemble` on `device`."""
        if device.type == "cpu":
            configure_cpu_allocator()
        with ensemble.open_predictor(device) as predictor:
            yield PredictionWriter(self, ensemble, predictor)

    @contextmanager
    def open_worker_task(self, gpus: list[int], cpu: bool) -> Iterator[CaseTask[bool]]:
        """Load the models on a dask worker, and yield the function that predicts one case."""
        ensemble = ModelEnsemble(self.options)
        for path, client_digest in zip(self.options.model_paths, self.model_digests, strict=True):
            if (digest := compute_file_digest(path)) != client_digest:
                details = f"{digest} on a worker, but {client_digest} on the client"
                raise FatalError(f"{path} has a different digest: {details}")
        with self.open_writer(ensemble, select_devices(gpus, cpu)[0]) as writer:
            yield partial(run_stages, writer.write_case)


class PredictionWriter:
    """Writes the manifest of an output directory, and the prediction of each outdated case."""

    def __init__(
        self, job: PredictionJob, ensemble: ModelEnsemble, predictor: CasePredictor
    ) -> None:
        self._job, self._ensemble, self._predictor = job, ensemble, predictor
        self._directory, self._input_group = job.output_directory, next(iter(ensemble.sources))
        self._training_keys = [dataset.collect_training_keys() for dataset in ensemble.datasets]
        self._dicom_segments = _build_segments(ensemble.datasets[0], use_regions=True)
        self.manifest = self._create_manifest()

    def get_prediction_path(self, case: str) -> Path:
        """Return the path of the prediction of `case`."""
        files = self.manifest.locate_case(self._directory, case)
        return files.get_path(self._get_file_names(case)[PRIMARY_OUTPUT])

    def write_manifest(self) -> None:
        """Add the cases of the job to the manifest of the output directory.

        Raises:
            PipelineError: If the directory has predictions of a different model or options.
        """
        manifest, directory = self.manifest, self._directory
        old_manifest = PredictionManifest.read_record(directory)
        if old_manifest and old_manifest.has_case_records(directory):
            hint = "Specify a different --output."
            if old_manifest.model_digest != manifest.model_digest:
                raise PipelineError(f"{directory} contains another model's predictions. {hint}")
            if old_manifest.is_flat != manifest.is_flat:
                usage = "with" if old_manifest.is_flat else "without"
                raise PipelineError(f"{directory} was predicted {usage} --flat. {hint}")
            old_values = {key: old_manifest.options.get(key) for key in manifest.options}
            if keys := [key for key in old_values if old_values[key] != manifest.options[key]]:
                old_options = format_names([f"--{key} ({old_values[key]})" for key in keys])
                raise PipelineError(f"{directory} was predicted with another {old_options}. {hint}")
            # Failed cases remain listed, so that `evaluate` reports them as missing.
            cases = sorted({*old_manifest.cases, *manifest.cases})
            uses_reference = old_manifest.inputs_use_reference or manifest.inputs_use_reference
            fields = {"cases": cases, "inputs_use_reference": uses_reference}
            manifest = manifest.model_copy(update=fields)
        manifest.write_record(directory)

    def write_case(
        self, case: str, report_progress: ProgressCallback
    ) -> Generator[None, None, bool]:
        """Predict `case` as a `StagedTask`. Return False if its files were already up to date."""
        inputs, overwrite = self._job.case_inputs[case], self._job.overwrite
        files = self.manifest.locate_case(self._directory, case)
        remove_partial_files(files.record_directory)
        identities = inputs.get_identities()
        header_scan = self._job.dicom_format and find_input_scan(inputs, self._input_group)
        header_fingerprint = compute_file_fingerprint(header_scan) if header_scan else None
        if old_record := CompletionRecord.read_record(files.record_directory):
            has_same_inputs = old_record.input_identities == identities
            # The source of a store may have been restored, or its headers may have been edited.
            old_fingerprint = old_record.dicom and old_record.dicom.header_fingerprint
            has_same_header = header_fingerprint in (None, old_fingerprint)
            if has_same_inputs and has_same_header and self._has_all_outputs(files, old_record):
                logger.debug("Skipping %s, because its prediction is up to date", case)
                report_progress(1)
                return False
            old_record = old_record.add_missing_digests(files)
            if not has_same_inputs and old_record.source == inputs.get_source_path():
                # If this run fails, the outdated prediction must not be scored for the new input.
                outdated_record = old_record.model_copy(update={"is_complete": False})
                outdated_record.write_record(files.record_directory)
        with ExitStack() as stack:
            volumes = inputs.open_volumes(self._ensemble, self._directory, stack)
            scan, series = volumes[self._input_group], None
            record = self._create_record(inputs, identities, volumes)
            if self._job.dicom_format:
                series = load_source_series(inputs, self._input_group, scan)
                dicom_record = self._create_dicom_record(scan.grid, series, header_fingerprint)
                record = record.model_copy(update={"dicom": dicom_record})
            if old_record and not (overwrite or record.has_same_scan(old_record)):
                raise PipelineError(
                    f"{files.directory} contains the prediction for {old_record.source}, which has "
                    "the same name. Specify a different --output, or pass -y to replace it."
                )
            is_interleaved = is_interleaved_format(self.get_prediction_path(case))
            report_progress(0)  # Raise on cancellation, before the inputs are transformed.
            open_case = stack.enter_context(
                self._predictor.open_case(case, volumes, self._directory)
            )
            yield
            try:
                context = self._predictor.predict_case(open_case, is_interleaved, report_progress)
                outputs = stack.enter_context(context)
            except torch.OutOfMemoryError as error:
                raise MemoryError(str(error)) from None
            yield
            self._ensemble.postprocess_prediction(outputs[PRIMARY_OUTPUT])
            report_progress(0)  # Raise on cancellation, before any file is written.
            staged_paths = self._stage_outputs(files, outputs, scan, series, stack)
            report_progress(0)
            publish_files(staged_paths, files, record, old_record, overwrite)
        return True

    def _create_manifest(self) -> PredictionManifest:
        job, datasets = self._job, self._ensemble.datasets
        reference_groups = [
            preprocessor.chains[0][dataset.target.group].source_group
            for preprocessor, dataset in zip(self._predictor.preprocessors, datasets, strict=True)
        ]
        input_names = (inputs.input_names.values() for inputs in job.case_inputs.values())
        input_groups = set(self._ensemble.sources).union(*input_names)
        member_keys = [keys for dataset in datasets for keys in dataset.training_keys]
        return PredictionManifest(
            model_digest=" ".join(job.model_digests),
            options=self._ensemble.settings.describe_result_options(),
            is_flat=job.is_flat,
            group=datasets[0].target.group,
            reference_group=reference_groups[0],
            input_group=self._input_group,
            inputs_use_reference=not input_groups.isdisjoint(reference_groups),
            has_training_keys=all(member_keys),
            has_patient_keys=all(map(has_patient_keys, member_keys)),
            role=self._predictor.task.role,
            label_names=datasets[0].label_names,
            scoring=datasets[0].target.scoring,
            cases=sorted(job.case_inputs),
        )

    def _get_file_names(self, case: str) -> dict[str, str]:
        """Return the recorded file names of the prediction and of each map, by output name."""
        inputs, group = self._job.case_inputs[case], self.manifest.group
        extension = self._job.extension or get_output_extension(inputs.get_file_path())
        names = {}
        for name, spec in self._predictor.combiner.output_specs.items():
            # The raster formats store only label maps, and reject --format for another prediction.
            is_requested = name == PRIMARY_OUTPUT and self._job.extension
            needs_fallback = extension in RASTER_EXTENSIONS and spec.role != "label"
            suffix = (
                RasterReader.output_extension if needs_fallback and not is_requested else extension
            )
            names[name] = "_".join(filter(None, [group, name])) + suffix
        if dicom_format := self._job.dicom_format:
            names[PRIMARY_OUTPUT] = group + dicom_format.extension
        return names

    def _has_all_outputs(self, files: CaseFiles, record: CompletionRecord) -> bool:
        file_names = self._get_file_names(files.case).values()
        return (
            record.is_complete
            and all(name in record.files and files.get_path(name).exists() for name in file_names)
            and not (self._job.overwrite and record.has_modified_files(files))
        )

    def _stage_outputs(
        self,
        files: CaseFiles,
        outputs: Mapping[str, Volume],
        scan: Volume,
        series: SourceSeries | None,
        stack: ExitStack,
    ) -> dict[str, Path]:
        """Write `outputs` to a directory that `stack` removes; return paths by file name."""
        files.record_directory.mkdir(parents=True, exist_ok=True)
        staging_directory = tempfile.TemporaryDirectory(".partial", ".new.", files.record_directory)
        staging_path = Path(stack.enter_context(staging_directory))
        metadata = self._job.case_inputs[files.case].get_metadata(self._input_group, scan)
        segments = [
            {"name": name, "label_value": label, "layer": 0, "color": color}
            for name, (label,), color in _build_segments(self._ensemble.datasets[0])
        ]
        file_names, dicom_format = self._get_file_names(files.case), self._job.dicom_format
        for output_name, volume in outputs.items():
            path = staging_path / file_names[output_name]
            if dicom_format and series and output_name == PRIMARY_OUTPUT:
                dicom_format.write_volume(volume, path, series, self._dicom_segments)
            else:
                write_scan(volume, path, replace(metadata, segments=segments))
        return {name: staging_path / name for name in file_names.values()}

    def _create_dicom_record(
        self, grid: Grid, series: SourceSeries, header_fingerprint: Record | None
    ) -> DicomRecord:
        return DicomRecord(
            shape=list(grid.shape),
            affine=grid.affine.tolist(),
            frames=list(map(list, series.frames)),
            labels_by_segment={name: list(labels) for name, labels, _ in self._dicom_segments},
            header_fingerprint=header_fingerprint,
        )

    def _create_record(
        self, inputs: CaseInputs, identities: dict[str, object], volumes: SourceVolumes
    ) -> CompletionRecord:
        """Describe the inputs of a case, and their relation to the training cases of any model."""
        hashes = [inputs.get_metadata(*item).patient_hash for item in volumes.items()]
        patient_keys, training_patient_keys, is_training_scan = set[str](), set[str](), False
        for dataset, keys in zip(self._ensemble.datasets, self._training_keys, strict=True):
            patient_keys |= (case_keys := dataset.patient_rule.compute_keys(inputs.case, hashes))
            training_patient_keys |= case_keys & keys
            group, source = next(iter(dataset.sources.items()))
            is_training_scan |= matches_any_key(volumes[group], keys, source.orientations)
        digests = {volume: compute_value_digest(volume) for volume in set(volumes.values())}
        spacings = (item.get_resampled_spacing(volumes) for item in self._predictor.preprocessors)
        return CompletionRecord(
            source=inputs.get_source_path(),
            input_identities=identities,
            input_digests={group: digests[volume] for group, volume in volumes.items()},
            is_training_scan=is_training_scan,
            patient_keys=sorted(patient_keys),
            training_patient_keys=sorted(training_patient_keys),
            resampled_spacing=next(filter(None, spacings), None),
        )


def _build_segments(dataset: DatasetSignature, use_regions: bool = False) -> list[Segment]:
    """Return a segment for each region if `use_regions` and there are any, else for each label."""
    named_labels = [*dataset.target.scoring.regions.items()] if use_regions else []
    named_labels = named_labels or [
        (dataset.label_names.get(str(label), f"label {label}"), [label])
        for label in dataset.target.list_foreground_labels()
    ]
    return build_segments(named_labels, dataset.label_colors)
