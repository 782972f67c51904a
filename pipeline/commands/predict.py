"""The `pipeline predict` command."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

import torch

from pipeline.core.errors import PipelineError, format_case_errors, suggest_name
from pipeline.inference.case_inputs import CaseInputs, find_case_inputs
from pipeline.inference.dicom_output import check_dicom_format, warn_about_missing_patients
from pipeline.inference.model_ensemble import ModelEnsemble
from pipeline.inference.options import PredictionOptions
from pipeline.inference.records import PredictionManifest, compute_file_digest
from pipeline.inference.writer import PredictionJob
from pipeline.io.dicom_export.formats import DICOM_FORMATS, DicomFormat
from pipeline.io.discovery.dataset import SourceDataset
from pipeline.io.discovery.series_patterns import check_series_patterns
from pipeline.io.files import check_output_directory, lock_directory
from pipeline.io.formats.registry import OUTPUT_EXTENSIONS
from pipeline.io.paths import StorePath, parse_store_path, require_local_path
from pipeline.io.sources import get_source_path
from pipeline.models.devices import select_devices, to_gpu_list
from pipeline.runtime.executors import open_executor
from pipeline.runtime.resources import enable_huge_pages
from pipeline.runtime.stages import map_staged_cases, run_stages

logger = logging.getLogger(__name__)


def predict(
    input: str | Path | Sequence[str | Path],
    model: str | Path | Sequence[str | Path],
    output: str | Path,
    *,
    cases: Sequence[str] = (),
    inputs: Mapping[str, str] | None = None,
    members: Sequence[int] = (),
    combine: str = "mean",
    probabilities: bool = False,
    uncertainty: Sequence[str] = (),
    mirror: bool | str | None = None,
    largest_component: bool | str | None = None,
    min_component_size: float | None = None,
    window: Sequence[int] | None = None,
    overlap: float | None = None,
    format: str | None = None,
    flat: bool = False,
    memory_budget: str | float | None = None,
    trust_code: bool = False,
    gpu: int | Sequence[int] | None = None,
    cpu: bool = False,
    scheduler: str | None = None,
    overwrite: bool = False,
    ignore_modality: bool = False,
    series: Mapping[str, str] | None = None,
) -> dict[str, Path]:
    """Predict each case of scan files, directories or stores. Up-to-date cases are skipped.

    Args:
        input: The path of a scan, a directory or a store, or a list of such paths.
        model: The model file or checkpoint, or a list of them, which form an ensemble.
        output: The output directory, which contains one subdirectory per case unless `flat` is set.
        cases: The case selectors. The default selects all cases.
        inputs: The group to read for each input of the model that has another name in `input`,
            such as {"CT_image": "CT"}.
        members: The indices of the members to use, counted through all models in order. The default
            selects all members.
        combine: The rule that combines the members: "mean", "median" or "vote".
        probabilities: Whether to also write the class probabilities.
        uncertainty: The maps to also write: "deviation", "entropy" or "mutual_information".
        mirror: The axes over whose flips the output is averaged, such as "zy". True means "zyx",
            and False means none. The default is the setting that the model stores.
        largest_component: Whether to retain only the largest connected component of each label, or
            a comma-separated list of what to retain it of: "foreground", label values and region
            names. The default is the setting that the model stores.
        min_component_size: The volume in mm³ below which a connected component of a label is
            removed. 0 removes none. The default is the setting that the model stores.
        window: The z, y, x size of a window. The default with `overlap` is the training patch.
            Without both, the windows are those that the model stores.
        overlap: The fraction by which adjacent windows overlap. The default with `window` is 0.5.
        format: The extension of the output files, or for DICOM inputs "dicom-seg", "rtstruct" or
            "dicom" (a synthetic CT). The default depends on the input's format.
        flat: Whether to write each prediction to `output` itself, named after its case.
        memory_budget: The memory budget of the process, such as "4GiB".
        trust_code: Whether the model file may run its embedded code and import any class.
        gpu: The index of the GPU, or several indices among which the cases are distributed. The
            default is CUDA's GPU 0, Apple's MPS or the CPU.
        cpu: Whether to predict on the CPU.
        scheduler: The address or file of a dask scheduler. Its workers predict the cases, each on
            a device of its host.
        overwrite: Whether to replace files that were edited, or that were predicted from a
            different scan with the same case name.
        ignore_modality: Whether to accept inputs whose declared modality or PET unit differs from
            that of the training cases.
        series: For a DICOM export, the pattern that selects the series of each group, such as
            {"T2": "t2_tse*"}. By default, each modality is a group.

    Returns:
        The path of each case's prediction, by case name.

    Raises:
        PipelineError: If an argument is invalid, or a case fails. The remaining cases are
            predicted before the error for a failed case is raised.
    """
    enable_huge_pages()
    input_paths, output, gpus = _parse_inputs(input), require_local_path(output), to_gpu_list(gpu)
    check_series_patterns(series or {})
    options = PredictionOptions.parse(
        model,
        members=members,
        combine=combine,
        probabilities=probabilities,
        uncertainty=uncertainty,
        mirror=mirror,
        largest_component=largest_component,
        min_component_size=min_component_size,
        window=window,
        overlap=overlap,
        inputs=inputs,
        memory_budget=memory_budget,
        trust_code=trust_code,
        ignore_modality=ignore_modality,
    )
    extension, dicom_format = _parse_format(format)
    if scheduler is not None:  # A worker may have a different working directory.
        if len(gpus) > 1:
            raise PipelineError(f"--gpu {gpus}: with --scheduler, each worker uses one GPU")
        input_paths, output = [path.absolute() for path in input_paths], output.absolute()
        options = replace(options, model_paths=[path.absolute() for path in options.model_paths])
    # With remote workers, this process only validates the models and writes the manifest.
    devices = [torch.device("cpu")] if scheduler is not None else select_devices(gpus, cpu)
    if budget_bytes := options.settings.budget_bytes:
        settings = replace(options.settings, budget_bytes=budget_bytes // len(devices))
        options = replace(options, settings=settings)
    ensemble = ModelEnsemble(options)
    ensemble.settings.log_stored_settings()
    case_inputs = find_case_inputs(input_paths, cases, ensemble, series)
    if dicom_format:
        check_dicom_format(dicom_format, ensemble, case_inputs)
    check_output_directory(output, PredictionManifest.FILE)
    if flat:
        _check_inputs_are_outside(output, case_inputs)
    model_digests = list(map(compute_file_digest, options.model_paths))
    job = PredictionJob(
        options, model_digests, case_inputs, output, flat, extension, overwrite, dicom_format
    )
    return _run_job(job, ensemble, devices, scheduler, gpus, cpu)


def _run_job(
    job: PredictionJob,
    ensemble: ModelEnsemble,
    devices: Sequence[torch.device],
    scheduler: str | None,
    gpus: list[int],
    cpu: bool,
) -> dict[str, Path]:
    """Predict the cases of `job` on `devices`, or on the workers of `scheduler`."""
    output, cases = job.output_directory, list(job.case_inputs)
    with ExitStack() as stack:
        executor = stack.enter_context(open_executor(scheduler))
        writers = [stack.enter_context(job.open_writer(ensemble, device)) for device in devices]
        stack.enter_context(lock_directory(output))
        writers[0].write_manifest()
        tasks = [writer.write_case for writer in writers]
        if executor.is_remote:
            case_results = executor.map_cases(
                "Predicting",
                cases,
                partial(run_stages, tasks[0]),
                worker_count=1,
                shared_directory=output,
                task_factory=partial(job.open_worker_task, gpus, cpu),
            )
        else:
            # The memory budget covers only one open case per device.
            overlap_stages = len(cases) > 1 and job.options.settings.budget_bytes is None
            case_results = map_staged_cases("Predicting", cases, tasks, overlap_stages)
    predicted_count, errors = sum(case_results.results.values()), case_results.errors
    skipped_count = len(case_results.results) - predicted_count
    skipped_text = f", {skipped_count} finished earlier" if skipped_count else ""
    logger.info("%s: %d predicted%s, %d failed", output, predicted_count, skipped_text, len(errors))
    if job.dicom_format:
        warn_about_missing_patients(writers[0].manifest, output, case_results.results)
    if errors:
        raise PipelineError(format_case_errors(errors, "could not be predicted"))
    return {case: writers[0].get_prediction_path(case) for case in cases}


def _parse_format(value: str | None) -> tuple[str | None, DicomFormat | None]:
    """Return the extension or the DICOM format that `--format` selects."""
    name = (value or "").lower().lstrip(".").removeprefix("ome.")
    if not value or name in DICOM_FORMATS:
        return None, DICOM_FORMATS.get(name)
    if f".{name}" not in OUTPUT_EXTENSIONS:
        valid_names = [*(extension[1:] for extension in OUTPUT_EXTENSIONS), *DICOM_FORMATS]
        raise PipelineError(f"--format {value}: {suggest_name(name, valid_names)}")
    return f".{name}", None


def _parse_inputs(value: object) -> list[StorePath]:
    # A SimpleITK image is also iterable, so only these containers are treated as lists.
    is_list = isinstance(value, list | tuple | set | Iterator)
    paths = []
    for item in cast(Iterable[object], value) if is_list else [value]:
        if not isinstance(item, str | os.PathLike):
            raise PipelineError(
                f"input: expected a path or a list of paths, got {type(item).__name__}. To predict "
                "an image in memory, use pipeline.Predictor(model).predict(image)."
            )
        paths.append(parse_store_path(os.fspath(item)))
    if not paths:
        raise PipelineError("input: expected at least one path, got an empty list")
    return paths


def _check_inputs_are_outside(output: Path, case_inputs: Mapping[str, CaseInputs]) -> None:
    """Reject an input in `output`, which a prediction of the same name would replace."""
    output_directory = output.resolve()
    for case, inputs in case_inputs.items():
        paths = [inputs.source.path]
        if isinstance(inputs.source, SourceDataset):
            paths = [
                get_source_path(scan)
                for scans in inputs.source.files[case].values()
                for scan in scans
            ]
        for path in (path for path in paths if isinstance(path, Path)):
            locations = path.resolve(), path.parent.resolve()  # `path` may be a link.
            if any(location.is_relative_to(output_directory) for location in locations):
                raise PipelineError(
                    f"--flat: the input {path} is inside {output}, where a prediction could "
                    "replace it. Specify a different --output."
                )
