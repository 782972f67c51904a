"""The results of a finished run: its post-processing, scores.json and its validation directory."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from pipeline.io.files import write_json
from pipeline.io.store.volume import READ_ERRORS
from pipeline.models.model_file import ModelFile, save_model
from pipeline.runtime.distributed import get_rank, run_on_rank_zero
from pipeline.strategies import Member
from pipeline.strategies.ensemble import Ensemble
from pipeline.training.case_scoring import CaseScorer, SharedError, summarize_scores
from pipeline.training.ensemble_tuning import tune_ensemble
from pipeline.training.model_selection import WeightSelection, format_selection
from pipeline.training.run_directory import RunDirectory
from pipeline.training.validation_writer import ValidationWriter

logger = logging.getLogger(__name__)


def write_run_results(
    directory: RunDirectory,
    scorer: CaseScorer,
    saved_model: ModelFile,
    learning_curves: bytes | None,
) -> None:
    """Select the final model's post-processing, and write its scores and validation directory.

    Every rank calls this function, while rank 0 holds the lock of the run's shared files.

    Args:
        directory: A run whose members are all finished.
        scorer: The scorer of that run.
        saved_model: The content of its final.pth.
        learning_curves: The PNG for the report. Only the value of rank 0 is used.
    """
    ensemble, trainer_config = directory.ensemble, directory.ensemble.config.Trainer
    run_on_rank_zero(lambda: directory.prediction_cache_directory.mkdir(exist_ok=True))
    outcomes = run_on_rank_zero(lambda: directory.read_outcomes(ensemble.members))
    member_scores = [scores for outcome in outcomes for scores in outcome["scores"]]
    selections = [selection for outcome in outcomes for selection in outcome["selections"]]
    # The file has the previous selection if a finished run is resumed.
    model = saved_model.replace_settings(mirror_axes=[], component_filters=[])
    with report_unscored_model(directory.final_model_path):
        cases_by_members = scorer.group_held_out_cases(model)
        summary = scorer.summarize_ensemble(model, member_scores, cases_by_members)
        tuning_result = tune_ensemble(scorer, model, cases_by_members)
    if tuning_result:
        model = tuning_result.model
        summary["rows"]["after selection"] = summarize_scores(tuning_result.scores)
    if model.signature != saved_model.signature:
        run_on_rank_zero(lambda: save_model(directory.final_model_path, model))
    summary["selections"] = selections
    summary |= model.signature.model_dump(include={"windows", "mirror_axes", "component_filters"})
    run_on_rank_zero(lambda: write_json(directory.scores_path, summary))
    scorer.log_summary(summary)
    for selection in selections:
        logger.warning("%s", format_selection(selection))
    if trainer_config.EarlyStopping and summary["rows"] and not selections:
        logger.warning("Early stopping used the validation cases, so scores are biased upward.")
    if get_rank() == 0 and directory.has_outdated_validation():
        directory.supersede_validation_directory()
    if trainer_config.save_validation and cases_by_members:
        writer = ValidationWriter(directory, scorer, model, cases_by_members)
        selected_settings = _list_selected_settings(ensemble, model, selections)
        try:
            writer.write_directory(selected_settings, learning_curves)
        except SharedError as error:  # The model and its scores are saved.
            logger.warning(
                "%s is incomplete. `pipeline resume` retries without training, and "
                "`Trainer.save_validation: false` omits the directory. The cause: %s",
                directory.validation_directory,
                error,
            )
    if get_rank() == 0:
        shutil.rmtree(directory.prediction_cache_directory, ignore_errors=True)


def _list_selected_settings(
    ensemble: Ensemble, model: ModelFile, selections: Sequence[WeightSelection]
) -> list[str]:
    """Return the names of the settings of `model` that were selected on held-out cases."""
    members: Sequence[Member] = [ensemble.get_member(entry["member"]) for entry in selections]
    if ensemble.config.Trainer.EarlyStopping:  # Earlier releases did not record its selections.
        members = ensemble.members
    is_selected = {
        "weights": any(member.validation for member in members),
        "windows": any(windows and windows.case_count for windows in model.signature.windows),
        "mirroring": bool(model.signature.mirror_axes),
        "post-processing": bool(model.signature.component_filters),
    }
    return [name for name in is_selected if is_selected[name]]


@contextmanager
def report_unscored_model(model_path: Path) -> Iterator[None]:
    """Extend the message of a read error, to state that the model at `model_path` is usable."""
    try:
        yield
    except READ_ERRORS as error:
        raise type(error)(
            f"{error} {model_path} is fully trained and saved, but not scored. Score it with "
            "`pipeline predict` and `pipeline evaluate`, or restore the data that it was trained "
            "on and run `pipeline resume`."
        ) from None
