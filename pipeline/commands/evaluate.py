"""The `pipeline evaluate` command."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline.core.errors import PipelineError, add_error_context, suggest_name
from pipeline.core.volume import ROLES, Role
from pipeline.evaluation.evaluator import Evaluator
from pipeline.evaluation.matching import MatchedCases
from pipeline.evaluation.report import check_replaceable
from pipeline.io.paths import parse_store_path, require_local_path
from pipeline.io.segmentations.rules import MissingStatus, check_missing_status


def evaluate(
    predictions: str | Path,
    reference: str | Path,
    output: str | Path,
    *,
    cases: Sequence[str] = (),
    group: str | None = None,
    role: str | None = None,
    mask: str | None = None,
    missing_structures: MissingStatus | None = None,
    tolerance: float | None = None,
    data_range: float | None = None,
    compare: str | Path | None = None,
    infer_patients: bool = True,
    allow_other_inputs: bool = False,
    allow_edited: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Score predictions against references, and write metrics.json, metrics.csv and report.html.

    Args:
        predictions: An output directory of `predict`, a directory of scans, or one scan.
        reference: A store, a directory of scans, or one scan.
        output: The directory for metrics.json, metrics.csv and report.html.
        cases: Selectors of the cases to score. By default, all cases are scored.
        group: The reference group. The default is the model's target, or the only candidate.
        role: "label" or "image", if the predictions have no manifest that declares the role.
        mask: A label group of the reference, outside which no voxel is compared.
        missing_structures: Whether a named structure that a reference case lacks is "absent", or
            is "not-drawn" and therefore not scored. A status that a store declares overrides it.
        tolerance: The tolerance of surface Dice in millimeters. The default is 1.
        data_range: The data range of PSNR and SSIM. The default is that of each reference.
        compare: A second set of predictions, for a paired comparison on the same cases.
        infer_patients: Whether to group cases by PatientID and by naming conventions.
        allow_other_inputs: Whether to accept reference scans that differ from the model's inputs.
        allow_edited: Whether to accept predictions that were modified after `predict`.
        overwrite: Whether to replace scores that could not be computed again.

    Returns:
        The content of metrics.json.

    Raises:
        PipelineError: If an option is invalid, or any case cannot be scored. No file is written.
    """
    input_paths = filter(None, (predictions, reference, compare))
    absolute_paths = [str(parse_store_path(path).absolute()) for path in input_paths]
    check_replaceable(output := require_local_path(output), absolute_paths, overwrite)
    if role not in (None, *ROLES):
        raise PipelineError(f"--role {role}: {suggest_name(role or '', ROLES)}")
    check_missing_status(missing_structures)
    predictions, reference_path = require_local_path(predictions), parse_store_path(reference)
    match = MatchedCases.from_paths(
        predictions, reference_path, cases, group, role, infer_patients, missing_structures
    )
    _check_metric_option("--tolerance", tolerance, "label", match.role)
    _check_metric_option("--data-range", data_range, "image", match.role)
    baseline = None
    if compare is not None:
        with add_error_context("--compare"):
            baseline_path = require_local_path(compare)
            baseline = match.match_baseline(
                baseline_path, reference_path, infer_patients, missing_structures
            )
    evaluator = Evaluator(
        match, output, mask, tolerance, data_range, allow_other_inputs, allow_edited
    )
    results = evaluator.compute_results(absolute_paths, baseline)
    evaluator.write_results(results)
    return results


def _check_metric_option(option: str, value: float | None, option_role: Role, role: Role) -> None:
    if value is not None and role != option_role:
        raise PipelineError(f"{option} is for the role {option_role}, not for the role {role}")
    if value is not None and not 0 < value < math.inf:
        raise PipelineError(f"{option} {value}: expected a finite number above 0")
