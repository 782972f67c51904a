"""The layout of a run's output directory, its locks, and the replacement of an earlier run."""

import logging
import shutil
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import Any, Literal, TypedDict, cast

from pipeline.config.fields import validate_section
from pipeline.config.schema import EarlyStoppingConfig
from pipeline.config.yaml_text import dump_yaml
from pipeline.core.errors import PipelineError, add_error_context, format_exception, format_names
from pipeline.evaluation.learning_curves import write_learning_curves
from pipeline.inference.records import compute_file_digest
from pipeline.io import files
from pipeline.io.migration import Record, StoredFormat
from pipeline.strategies import Member
from pipeline.strategies.ensemble import Ensemble
from pipeline.strategies.split_file import write_split_file
from pipeline.training.case_scoring import ScoresByCase
from pipeline.training.checkpointing import list_checkpoint_files
from pipeline.training.metric_logging import METRICS_FILE_NAME
from pipeline.training.model_selection import WeightSelection
from pipeline.training.settings import RunSettings, compute_json_digest
from pipeline.training.validation_files import (
    VALIDATION_DIRECTORY_NAME,
    list_user_files,
    read_validation_manifest,
)

logger = logging.getLogger(__name__)

type RunMode = Literal["create", "overwrite", "resume"]
_SETTINGS_FILE_NAME, _WRITERS_FILE_NAME = "settings.json", ".writers"
_CONFIG_FILE_NAME, _SPLIT_FILE_NAME = "config.yml", "split_indices.json"
_STOPPING_KEYS = ("epochs", "max_time", "EarlyStopping")


class MemberOutcome(TypedDict):
    """The stored record of a finished member, `models/member_<index>.json`.

    Attributes:
        plan: The values of the config keys that determined when training stopped.
        step: The number of completed steps.
        code: The digest of each local source file, by relative path.
        scores: The held-out scores of each of the member's models.
        selections: One record for each model whose weights are not those of the last step.
    """

    plan: dict[str, Any]
    step: int
    code: dict[str, str]
    scores: list[ScoresByCase]
    selections: list[WeightSelection]


def _migrate_to_explicit_keys(record: Record) -> Record:
    """Convert format 1, which had a positional `plan` and English phrases as the keys of `code`."""
    stopping_settings = zip(("epochs", "max_time", "EarlyStopping"), record["plan"], strict=True)
    digests = {key.removeprefix("the file "): digest for key, digest in record["code"].items()}
    return record | {"plan": dict(stopping_settings), "code": digests}


def _add_selections(record: Record) -> Record:
    return record | {"selections": []}


OUTCOME_FORMAT = StoredFormat("member record", [_migrate_to_explicit_keys, _add_selections])


class RunDirectory:
    """Manages the files of a run for one job. Only rank 0 calls the methods that write.

    Jobs with the same settings may share the directory if they train different members.

    Args:
        path: The directory `<checkpoints_dir>/<train_name>`.
        statistics_directory: The log directory `<statistics_dir>/<train_name>`.
        ensemble: All members of the run.
        settings: The settings of this job.
        selected_member: The only member that this job trains, or None if it trains all of them.
        mode: Whether this job starts a new run, may replace an earlier run, or continues one.

    Attributes:
        members: The members that this job trains.
        stopping_settings: The config values that determine when training stops.
        locks: The exit stack of this job's locks. Closing it releases them.
        is_initialized: Whether `initialize_files` has completed.
    """

    def __init__(
        self,
        path: Path,
        statistics_directory: Path,
        ensemble: Ensemble,
        settings: RunSettings,
        selected_member: Member | None,
        mode: RunMode,
    ) -> None:
        self.path, self.statistics_directory, self.mode = path, statistics_directory, mode
        self.ensemble, self.settings, self.selected_member = ensemble, settings, selected_member
        self.members = [selected_member] if selected_member else ensemble.members
        self.final_model_path, self.scores_path = path / "models/final.pth", path / "scores.json"
        self.checkpoint_directory, self._model_directory = path / "checkpoints", path / "models"
        self.validation_directory = path / VALIDATION_DIRECTORY_NAME
        self._curves_path = path / "progress.png"
        self.prediction_cache_directory = path / ".prediction_cache"
        trainer_values = ensemble.config.to_dict()["Trainer"]
        self.stopping_settings = {key: trainer_values[key] for key in _STOPPING_KEYS}
        self.locks, self.is_initialized, self._has_member_locks = ExitStack(), False, False
        self._superseded_directory: Path | None = None

    @staticmethod
    def read_settings(run_path: Path) -> RunSettings | None:
        """Return the saved settings of the run in `run_path`, or None if there is no run."""
        if not (path := run_path / _SETTINGS_FILE_NAME).exists():
            return None
        record = files.read_json(path)
        with add_error_context(str(path)):
            return RunSettings.from_record(record)

    def get_model_path(self, member: Member) -> Path:
        """Return the path of the member's model, which for a single member is the final model."""
        member_path = self.get_outcome_path(member).with_suffix(".pth")
        return member_path if len(self.ensemble.members) > 1 else self.final_model_path

    def get_outcome_path(self, member: Member) -> Path:
        return self.final_model_path.with_name(f"member_{member.index}.json")

    def get_log_directory(self, member: Member) -> Path:
        subdirectory = f"member_{member.index}" if len(self.ensemble.members) > 1 else ""
        return self.statistics_directory / subdirectory

    def check_conflicts(self) -> None:
        """Raise a PipelineError if this job would replace files that `mode` protects, or inputs."""
        if self.selected_member and self._has_other_members(self.selected_member):
            remedy = "To restart all members, remove the directory, or pass -y and omit --member."
            with add_error_context(str(self.path)):
                self.settings.check_same_run(self.read_settings(self.path), remedy)
        if self.mode == "resume":
            return
        model_config = self.ensemble.config.Trainer.Model
        definitions = model_config.get_network_definitions() if model_config else {}
        for key, definition in definitions.values():
            weights_path = definition.network.initial_weights
            if weights_path and self.path.resolve() in Path(weights_path).resolve().parents:
                raise PipelineError(
                    f"{key}.initial_weights: this run would replace {weights_path}. Choose "
                    "another train_name."
                )
        if self.mode == "create" and (paths := self.list_conflicting_paths()):
            raise PipelineError(
                f"{paths[0]} is from an earlier run. Pass -y to replace that run, continue it "
                "with `pipeline resume`, or choose another train_name."
            )

    def lock_members(self) -> None:
        """Lock this job's members exclusively until `locks` is closed. This method is idempotent.

        Raises:
            PipelineError: If another job is training one of them, if a job with other settings is
                running, or if `check_conflicts` fails.
        """
        if self._has_member_locks:
            return
        files.check_output_directory(self.path, _SETTINGS_FILE_NAME)
        with self.lock_shared_files():
            if not self.settings.is_same_run(self._read_writer_settings()):
                for lock_path in self.path.glob(".lock_*"):
                    lock_suffix = lock_path.name.removeprefix(".lock")
                    with files.lock_directory(self.path, lock_suffix=lock_suffix):
                        pass  # Locking fails while a job with other settings is running.
                files.write_json(self.path / _WRITERS_FILE_NAME, self.settings.to_record())
            for member in self.members:
                member_lock = files.lock_directory(self.path, lock_suffix=f"_{member.index}")
                self.locks.enter_context(member_lock)
        self.check_conflicts()
        self._has_member_locks = True

    def lock_shared_files(self) -> AbstractContextManager[None]:
        """Return the blocking lock that protects the files that all members share."""
        return files.lock_directory(self.path, blocking=True)

    def initialize_files(self) -> None:
        """Replace an earlier run, and record the settings, splits and config, once per job.

        Call this method just before the first log or checkpoint is written, so that a job that
        fails during setup leaves an earlier run intact. The checkpoints and logs of that run are
        removed, but its finished models are only moved.
        """
        if self.is_initialized:
            return
        with self.lock_shared_files():
            if self.mode != "resume":
                paths, model_directory = self.list_conflicting_paths(), self._model_directory
                self._supersede_results([path for path in paths if path.parent == model_directory])
                for path in paths:
                    files.remove_path(path)
            self._write_run_records()
        self.is_initialized = True

    def supersede_member(self, member: Member) -> None:
        """Move the results that training `member` further would invalidate."""
        with self.lock_shared_files():
            self._supersede_results([self.get_outcome_path(member), self.get_model_path(member)])

    def has_outdated_validation(self) -> bool:
        """Return whether the validation directory has the predictions of another model file."""
        manifest = read_validation_manifest(self.validation_directory)
        return bool(
            manifest and manifest.model_digest != compute_file_digest(self.final_model_path)
        )

    def supersede_validation_directory(self) -> None:
        """Move the validation directory, if it exists. The caller holds `lock_shared_files`."""
        if self.validation_directory.exists():
            directory = files.create_superseded_directory(self._model_directory)
            files.move_to_superseded([self.validation_directory], directory)

    def remove_superseded_results(self) -> None:
        """Remove all superseded results or, with a selected member, those that this job moved.

        Results are retained if the user edited their validation directory. The caller holds
        `lock_shared_files`.
        """
        for directory in sorted(self._model_directory.glob("superseded_*")):
            if self.selected_member and directory != self._superseded_directory:
                continue
            if paths := list_user_files(directory / VALIDATION_DIRECTORY_NAME):
                names = format_names((path.relative_to(directory) for path in paths), 4)
                logger.warning(
                    "Retained %s, because it has edited or added files: %s", directory, names
                )
            else:
                files.remove_path(directory)

    def list_conflicting_paths(self) -> list[Path]:
        """Return the existing models, checkpoints and logs that a new run of this job replaces.

        If the saved settings differ from this job's, these are the files of all members.
        """
        member, checkpoints = self.selected_member, list_checkpoint_files(self.checkpoint_directory)
        if member is None or not self.settings.is_same_run(self.read_settings(self.path)):
            paths = [self.final_model_path, *self._model_directory.glob("member_*")]
            paths.append(self._curves_path)
            paths += (checkpoint.path for checkpoint in checkpoints)
            paths += self.checkpoint_directory.glob("superseded_*")
            log_directories = [self.statistics_directory]
            log_directories += self.statistics_directory.glob("member_*")
        else:
            model_indices = {None, *member.model_indices}
            paths = [self.get_model_path(member), self.get_outcome_path(member)]
            paths += (file.path for file in checkpoints if file.model_index in model_indices)
            log_directories = [self.get_log_directory(member)]
        for directory in log_directories:
            paths += (directory / METRICS_FILE_NAME, *directory.glob("events.out.tfevents.*"))
        return [path for path in paths if path.exists()]

    def read_outcomes(self, members: Iterable[Member]) -> list[MemberOutcome]:
        """Return the outcomes of those `members` that finished under any stopping settings."""
        saved_members = (member for member in members if self.get_model_path(member).exists())
        paths = filter(Path.exists, map(self.get_outcome_path, saved_members))
        return list(map(_read_outcome, paths))

    def read_current_outcome(self, member: Member) -> MemberOutcome | None:
        """Return the member's outcome if it finished under this job's stopping settings."""
        outcomes = self.read_outcomes([member])
        return outcomes[0] if outcomes and outcomes[0]["plan"] == self.stopping_settings else None

    def list_pending_members(self) -> list[Member]:
        """Return the members of the run that have not finished under these stopping settings."""
        return [member for member in self.ensemble.members if not self.read_current_outcome(member)]

    def get_result_path(self) -> Path:
        """Return the path of the final model, or of this job's model while members are pending."""
        is_complete = not self.list_pending_members()
        return self.final_model_path if is_complete else self.get_model_path(self.members[0])

    def write_outcome(self, member: Member, outcome: MemberOutcome) -> None:
        files.write_json(self.get_outcome_path(member), OUTCOME_FORMAT.add_version(outcome))

    def write_learning_curves(self) -> bytes | None:
        """Draw the logs of all members in progress.png, and return it. A failure is only logged."""
        if not self.ensemble.config.Trainer.plot_progress:
            return None
        member_term = self.ensemble.member_term
        log_paths = {
            f"{member_term} {member.index}": self.get_log_directory(member) / METRICS_FILE_NAME
            for member in self.ensemble.members
        }
        try:
            return write_learning_curves(self._curves_path, log_paths)
        except Exception as error:
            logger.warning("Cannot write %s: %s", self._curves_path, format_exception(error))
            return None

    def _has_other_members(self, member: Member) -> bool:
        paths = set(self._model_directory.glob("member_*.pth")) - {self.get_model_path(member)}
        indices = {file.model_index for file in list_checkpoint_files(self.checkpoint_directory)}
        return bool(paths or indices - {None, *member.model_indices})

    def _supersede_results(self, member_paths: Sequence[Path]) -> None:
        """Move the final model, its results and `member_paths` to `models/superseded_<n>`.

        Call this method before `_write_run_records` replaces the config of those results.
        """
        result_paths = [self.validation_directory, self.scores_path]
        candidate_paths = dict.fromkeys([*result_paths, self.final_model_path, *member_paths])
        paths = [path for path in candidate_paths if path.exists()]
        if paths and self._superseded_directory is None:
            self._superseded_directory = files.create_superseded_directory(self._model_directory)
            for file_name in (_CONFIG_FILE_NAME, _SPLIT_FILE_NAME):
                with suppress(FileNotFoundError):
                    shutil.copyfile(self.path / file_name, self._superseded_directory / file_name)
        files.move_to_superseded(paths, self._superseded_directory)

    def _write_run_records(self) -> None:
        """Write the settings, the splits, and the config and code that reproduce the run."""
        ensemble, is_recorded = self.ensemble, False
        with suppress(PipelineError):  # An unreadable record is replaced.
            is_recorded = self.settings.is_same_run(self.read_settings(self.path))
        # A matching record is not upgraded: a running job of an earlier release may still read it.
        if not is_recorded:
            files.write_json(self.path / _SETTINGS_FILE_NAME, self.settings.to_record())
        split_path, cases = self.path / _SPLIT_FILE_NAME, ensemble.study.cases
        write_split_file(split_path, cases, ensemble.encoding_cases, ensemble.members)
        # A run whose config is in this directory reads these files, and must not change them.
        if ensemble.config.directory.resolve() != self.path.resolve():
            contents = {_CONFIG_FILE_NAME: dump_yaml(ensemble.config.to_dict()).encode()}
            for name, content in (contents | ensemble.resolver.read_local_sources()).items():
                with files.write_atomically(self.path / name) as temporary_path:
                    temporary_path.write_bytes(content)

    def _read_writer_settings(self) -> RunSettings | None:
        """Return the settings of the jobs that last locked members, or None if they are unknown."""
        path = self.path / _WRITERS_FILE_NAME
        with suppress(PipelineError):  # Format 1 stored only the digest of settings.json.
            settings_record = files.read_json(self.path / _SETTINGS_FILE_NAME)
            if files.read_text(path) == compute_json_digest(settings_record):
                return self.read_settings(self.path)
        with suppress(PipelineError):
            return RunSettings.from_record(files.read_json(path))
        return None


def _read_outcome(path: Path) -> MemberOutcome:
    record = files.read_json(path)
    with add_error_context(str(path)):
        plan = (record := OUTCOME_FORMAT.upgrade_record(record))["plan"]
        # Validation adds the defaults of the keys that the writing release did not have.
        if early_stopping := plan["EarlyStopping"]:
            plan["EarlyStopping"] = validate_section(EarlyStoppingConfig, early_stopping).to_dict()
    return cast(MemberOutcome, record)
