"""The validation directory of a run: the prediction of each held-out case, and their report."""

__lazy_modules__ = [
    "pipeline.evaluation.evaluator",
    "pipeline.evaluation.matching",
    "pipeline.evaluation.report",
]

import itertools
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from pipeline.core.errors import add_error_context
from pipeline.data.indexed_store import IndexedStore
from pipeline.evaluation.evaluator import Evaluator
from pipeline.evaluation.matching import MatchedCases
from pipeline.evaluation.report import REPORT_FILES
from pipeline.inference.case_inputs import CaseInputs
from pipeline.inference.model_ensemble import ModelEnsemble
from pipeline.inference.options import PredictionOptions
from pipeline.inference.records import PredictionManifest, compute_file_digest
from pipeline.inference.writer import PredictionJob, PredictionWriter
from pipeline.io.files import remove_partial_files
from pipeline.models.model_file import ModelFile
from pipeline.runtime.distributed import get_rank, run_on_rank_zero
from pipeline.runtime.executors import track_progress
from pipeline.runtime.stages import run_stages
from pipeline.training.case_scoring import CasesByMembers, CaseScorer, share_errors
from pipeline.training.run_directory import RunDirectory
from pipeline.training.validation_files import (
    MEMBER_OPTION,
    ValidationRecord,
    is_complete,
    list_user_files,
    read_validation_manifest,
)

logger = logging.getLogger(__name__)


class ValidationWriter:
    """Writes the validation directory with the code of `predict` and `evaluate`.

    Every rank creates a writer and calls `write_directory`, while rank 0 holds the lock of the
    run's shared files.

    Args:
        run_directory: A run whose final model is saved, and that has no other model's predictions.
        scorer: The scorer of that run, whose cache has the predictions that it already computed.
        model: The final model.
        cases_by_members: The held-out cases, by the indices of the members that predict them.
    """

    def __init__(
        self,
        run_directory: RunDirectory,
        scorer: CaseScorer,
        model: ModelFile,
        cases_by_members: CasesByMembers,
    ) -> None:
        self._run_directory, self._scorer, self._model = run_directory, scorer, model
        self._directory = run_directory.validation_directory
        self._cases_by_members = cases_by_members
        self._cases = sorted(itertools.chain(*cases_by_members.values()))
        self._case_index = run_directory.ensemble.case_index
        model_path = run_directory.final_model_path
        self._model_digest = run_on_rank_zero(lambda: compute_file_digest(model_path))

    def write_directory(
        self, selected_settings: Sequence[str], learning_curves: bytes | None
    ) -> None:
        """Write the predictions and the report, unless the directory is complete and up to date.

        Args:
            selected_settings: The settings of the model that were selected on the held-out cases.
            learning_curves: The PNG for the report. Only the value of rank 0 is used.

        Raises:
            SharedError: If a file cannot be computed or written.
        """
        with share_errors():
            should_write = get_rank() == 0 and self._prepare_directory()
        if not run_on_rank_zero(lambda: should_write):
            return
        paths = self._write_predictions(selected_settings)
        with share_errors():
            if get_rank() == 0:
                paths += self._write_report(learning_curves)
                ValidationRecord.from_paths(self._directory, paths).write_record(self._directory)

    def _prepare_directory(self) -> bool:
        """Supersede the files that cannot be reused, and return whether any must be written."""
        has_manifest = read_validation_manifest(self._directory) is not None
        if has_manifest and is_complete(self._directory):
            return False
        if not has_manifest or list_user_files(self._directory):
            self._run_directory.supersede_validation_directory()
        self._directory.mkdir(exist_ok=True)
        remove_partial_files(self._directory)
        return True

    def _write_predictions(self, selected_settings: Sequence[str]) -> list[Path]:
        """Predict the cases on the ranks of rank 0's machine, and return the paths of all files."""
        # The other machines need not share a file system with rank 0.
        writer_count = run_on_rank_zero(lambda: int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        rank, paths = get_rank(), list[Path]()
        with track_progress("Writing predictions", len(self._cases)) as advance_progress:
            for indices, cases in self._cases_by_members.items():
                with share_errors():
                    writer = self._create_writer(indices, cases) if rank < writer_count else None
                    if writer and rank == 0 and not paths:
                        self._write_manifest(writer.manifest, selected_settings)
                # The ranks synchronize after each batch, so that an idle one does not time out.
                for batch in itertools.batched(cases, writer_count):
                    with share_errors():
                        if writer and rank < len(batch):
                            with add_error_context(f"case {batch[rank]}"):
                                run_stages(writer.write_case, batch[rank], lambda _: None)
                    advance_progress(batch[-1], len(batch))
                paths += map(writer.get_prediction_path, cases) if writer else ()
        return paths

    def _create_writer(self, indices: Sequence[int], cases: Sequence[str]) -> PredictionWriter:
        """Return the writer that `predict` has for these members and its default options."""
        model_path = self._run_directory.final_model_path
        options = PredictionOptions.parse(model_path, members=indices, ignore_modality=True)
        ensemble = ModelEnsemble(options)
        groups = {group: group for group in ensemble.sources}
        paths = {case: self._case_index.find_store(case, next(iter(groups))).path for case in cases}
        stores = {path: IndexedStore(self._case_index, path) for path in set(paths.values())}
        job = PredictionJob(
            options,
            [self._model_digest],
            {case: CaseInputs(stores[paths[case]], case, groups) for case in cases},
            self._directory,
            is_flat=False,
            extension=None,
            overwrite=False,
        )
        predictor = self._scorer.create_predictor(ensemble.models[model_path])
        return PredictionWriter(job, ensemble, predictor)

    def _write_manifest(
        self, manifest: PredictionManifest, selected_settings: Sequence[str]
    ) -> None:
        fields: Mapping[str, object] = {
            "cases": self._cases,
            "options": manifest.options | {"member": MEMBER_OPTION},
            "selected_on_cases": list(selected_settings),
        }
        manifest.model_copy(update=fields).write_record(self._directory)

    def _write_report(self, learning_curves: bytes | None) -> list[Path]:
        """Write the files of `evaluate` if the target has a reference, and return their paths."""
        if not self._scorer.has_reference(self._model):
            logger.info("Wrote %d predictions in %s", len(self._cases), self._directory)
            return []
        store_paths = [store.path for store in self._case_index.stores]
        reference = IndexedStore(self._case_index, store_paths[0])
        match = MatchedCases.from_paths(self._directory, reference, (), None, None)
        evaluator = Evaluator(match, self._directory)
        paths = [str(path.absolute()) for path in (self._directory, *store_paths)]
        evaluator.write_results(evaluator.compute_results(paths), learning_curves)
        return [self._directory / name for name in REPORT_FILES]
