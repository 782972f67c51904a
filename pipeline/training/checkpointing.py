"""Saving, loading and pruning checkpoints. docs/formats.md describes the stored keys.

A checkpoint is a pair of files. `<name>.pth` contains the model, and `<name>_full.pth` also
contains the training state that `resume` needs. This module uses no collective operation.
"""

import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict, cast

from pipeline.core.errors import CorruptDataError, PipelineError
from pipeline.io.files import move_to_superseded, remove_partial_files
from pipeline.models.model_file import (
    ModelFile,
    Signature,
    StateDict,
    load_model,
    merge_models,
    save_model,
)
from pipeline.strategies import Member
from pipeline.strategies.ensemble import Ensemble
from pipeline.training.settings import RunSettings

logger = logging.getLogger(__name__)

type Retention = Literal["permanent", "recent", "best"]
"""A checkpoint is retained permanently, until two newer ones exist, or while it is the best."""
_FILE_NAME_PATTERN = re.compile(r"checkpoint_(\d+)(?:_step_(\d+))?(?:_member_(\d+))?(_full)?\.pth")


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """The state of a trainer between two steps, as the trainer passes it to `CheckpointManager`."""

    signature: Signature
    weights: StateDict
    trainer_state: dict[str, Any]
    step: int
    completed_epochs: int
    is_epoch_end: bool
    progress_fraction: float
    cycle_index: int
    is_finished: bool
    is_best: bool
    has_best_score: bool
    optimizer_name: str
    scheduler_names: Sequence[str]
    warmup_steps: int


class _RetentionState(TypedDict):
    """The stored checkpoint names that determine which files are pruned.

    Only a name in `temporary` is ever deleted, so resuming cannot delete a permanent checkpoint.
    """

    temporary: list[str]
    recent: list[str]
    best: str | None


class LoadedCheckpoint(NamedTuple):
    """The content of a full checkpoint. The properties describe its first member."""

    model: ModelFile
    training_state: Mapping[str, Any]

    @property
    def settings(self) -> RunSettings:
        return RunSettings.from_record(self.training_state["settings"])

    @property
    def trainer_state(self) -> dict[str, Any]:
        return dict(self.training_state["trainer_states"][0])

    @property
    def retention_state(self) -> _RetentionState:
        return cast(_RetentionState, self.training_state["ledgers"][0])


class CheckpointFile(NamedTuple):
    """The fields of a checkpoint's file name."""

    position: tuple[int, int]
    """The number of completed epochs, and the step, which is 0 at the end of an epoch."""
    model_index: int | None
    is_full: bool
    path: Path


class CheckpointManager:
    """Writes, finds and deletes the checkpoint files of one member. Only rank 0 calls it.

    Args:
        directory: The checkpoint directory, which all members share.
        ensemble: The run. If it has a single model, file names have no member index.
        member: The member whose checkpoints are managed.
        settings: The run settings that each full checkpoint stores.
    """

    def __init__(
        self, directory: Path, ensemble: Ensemble, member: Member, settings: RunSettings
    ) -> None:
        self._directory, self._member, self._settings = directory, member, settings.to_record()
        self._should_retain_all = ensemble.config.Trainer.save_checkpoint_mode == "ALL"
        self._model_indices = member.model_indices if ensemble.model_count > 1 else [None]
        self._retention_state = _RetentionState(temporary=[], recent=[], best=None)

    def save_checkpoint(self, checkpoint: Checkpoint, retention: Retention) -> None:
        """Write `checkpoint`, and then delete the checkpoints whose retention has expired."""
        state, name = self._retention_state, self._format_name(checkpoint)
        if checkpoint.is_best:
            state["best"] = name
        if retention != "best":
            state["recent"] = [*dict.fromkeys([*state["recent"], name])][-2:]
        self._mark_name_permanent(name)
        if retention == "best" or (retention == "recent" and not self._should_retain_all):
            state["temporary"].append(name)
        if checkpoint.is_finished:
            self._mark_name_permanent(state["best"])
        model = ModelFile(checkpoint.signature, [checkpoint.weights])
        _save_file_pair(self._get_path(name), model, self._build_training_state(checkpoint))
        for expired_name in set(state["temporary"]) - {state["best"], *state["recent"]}:
            logger.debug("Deleting %s, whose retention has expired", expired_name)
            state["temporary"].remove(expired_name)
            for file_stem in (expired_name, f"{expired_name}_full"):
                self._get_path(file_stem).unlink(missing_ok=True)

    def has_full_checkpoint(self) -> bool:
        """Return whether a full checkpoint exists, without checking its integrity."""
        return any(file.is_full for file in self._list_files())

    def load_latest_checkpoint(self) -> LoadedCheckpoint | None:
        """Return the latest valid full checkpoint, or None if the member has no checkpoint files.

        Raises:
            PipelineError: If the member has checkpoint files, but no valid full checkpoint.
        """
        files = self._list_files()
        for path in (file.path for file in reversed(files) if file.is_full):
            try:
                return _load_full_checkpoint(path)
            except CorruptDataError as error:
                logger.warning("Note: %s. Using the previous checkpoint.", error)
        if files:
            raise PipelineError(
                f"{self._directory} has no valid _full checkpoint to resume from. Restart the run "
                "with `pipeline train -y`."
            )
        return None

    def find_best_path(self) -> Path | None:
        """Return the path of the best-scoring checkpoint, or None if it is not on disk."""
        path = self._get_path(self._retention_state["best"])
        return path if path.exists() else None

    def load_best_weights(self, checkpoint: LoadedCheckpoint) -> dict[int, StateDict]:
        """Return the best weights up to `checkpoint` by step, or `{}` if they are not on disk."""
        best_step = checkpoint.trainer_state["scoreboard"]["record"]["best_step"]
        with suppress(PipelineError):
            model = load_model(self._get_path(checkpoint.retention_state["best"]))
            return {best_step: model.states[0]}
        return {}

    def restore_state(
        self, source: LoadedCheckpoint, checkpoint: Checkpoint, should_retain_source: bool
    ) -> None:
        """Restore the retention state, and move later checkpoints to a superseded directory.

        Args:
            source: The checkpoint that the trainer has loaded.
            checkpoint: The trainer's state after loading `source`.
            should_retain_source: Whether `source` becomes permanent.
        """
        self._retention_state, name = source.retention_state, self._format_name(checkpoint)
        position = checkpoint.completed_epochs, 0 if checkpoint.is_epoch_end else checkpoint.step
        later_paths = [file.path for file in self._list_files() if file.position > position]
        # A later checkpoint may have marked a temporary name of `source` as permanent.
        if later_paths or self._should_retain_all:
            self._retention_state["temporary"] = []
        if should_retain_source:
            self._mark_name_permanent(name)
        if not checkpoint.has_best_score:  # A change of the monitored metric has reset the score.
            self._mark_name_permanent(self._retention_state["best"])
        move_to_superseded(later_paths)
        for index in self._model_indices:
            pattern = "*" if index is None else f"*_member_{index}[._]*"
            remove_partial_files(self._directory, pattern)
        if _get_full_path(path := self._get_path(name)).exists() and not path.exists():
            save_model(path, source.model)

    def _mark_name_permanent(self, name: str | None) -> None:
        if name in (temporary_names := self._retention_state["temporary"]):
            temporary_names.remove(name)

    def _build_training_state(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Build the stored record. Its optimizer state shares tensors with `trainer_states`."""
        main_phase, warmup_steps = checkpoint.trainer_state["phases"][0], checkpoint.warmup_steps
        default_scheduler = "cyclic_cosine" if self._member.snapshots > 1 else "linear_decay"
        scheduler_state = main_phase["schedulers"] or {"share": checkpoint.progress_fraction}
        warmup_state = {"step": min(warmup_steps, checkpoint.step)} if warmup_steps else None
        return {
            "settings": self._settings,
            "members": [self._member.index],
            "epochs": [checkpoint.completed_epochs],
            "optimizer_signature": checkpoint.optimizer_name,
            "epoch_scheduler_signature": "+".join(checkpoint.scheduler_names) or default_scheduler,
            "warmup_scheduler_signature": "linear" if warmup_steps else None,
            "optimizer_states": [main_phase["optimizer"]],
            "epoch_scheduler_states": [scheduler_state],
            "warmup_scheduler_states": [warmup_state],
            "trainer_states": [checkpoint.trainer_state],
            "ledgers": [self._retention_state],
        }

    def _list_files(self) -> list[CheckpointFile]:
        files = list_checkpoint_files(self._directory)
        return [file for file in files if file.model_index in self._model_indices]

    def _format_name(self, checkpoint: Checkpoint) -> str:
        step_suffix = "" if checkpoint.is_epoch_end else f"_step_{checkpoint.step}"
        model_index = self._model_indices[checkpoint.cycle_index]
        member_suffix = "" if model_index is None else f"_member_{model_index}"
        return f"checkpoint_{checkpoint.completed_epochs}{step_suffix}{member_suffix}"

    def _get_path(self, name: str | None) -> Path:
        return self._directory / f"{name}.pth"


def list_checkpoint_files(directory: Path) -> list[CheckpointFile]:
    """Return the checkpoint files of all members, ordered by epoch and step."""
    files = []
    for path in directory.glob("checkpoint_*"):
        if match := _FILE_NAME_PATTERN.fullmatch(path.name):
            epoch, step, index_text, full_suffix = match.groups()
            position, index = (int(epoch), int(step or 0)), int(index_text) if index_text else None
            files.append(CheckpointFile(position, index, bool(full_suffix), path))
    return sorted(files, key=lambda file: (file.position, file.path))


def load_member_checkpoints(path: Path) -> dict[int, LoadedCheckpoint]:
    """Load the full checkpoint of the pair that `path` belongs to, split by member index."""
    full_path = _get_full_path(path)
    model, state = _load_full_checkpoint(full_path if full_path.exists() else path)
    checkpoints = {}
    for offset, member_index in enumerate(state["members"]):
        member_state = {**state, **{key: [state[key][offset]] for key in _list_member_keys(state)}}
        checkpoints[member_index] = LoadedCheckpoint(model.select_members([offset]), member_state)
    return checkpoints


def merge_checkpoints(directory: Path, model_count: int) -> None:
    """Write an ensemble checkpoint for each epoch at which every member has a permanent one."""
    paths_by_epoch: dict[int, dict[int, Path]] = {}
    for (epoch, step), model_index, is_full, path in list_checkpoint_files(directory):
        if is_full and model_index is not None and not step:
            paths_by_epoch.setdefault(epoch, {})[model_index] = path
    for epoch, member_paths in paths_by_epoch.items():
        path = directory / f"checkpoint_{epoch}.pth"
        latest_mtime = max(member_path.stat().st_mtime_ns for member_path in member_paths.values())
        is_up_to_date = path.exists() and path.stat().st_mtime_ns > latest_mtime
        if len(member_paths) < model_count or is_up_to_date:
            continue
        with suppress(CorruptDataError):
            checkpoints = [_load_full_checkpoint(member_paths[i]) for i in sorted(member_paths)]
            name_lists = (checkpoint.retention_state["temporary"] for checkpoint in checkpoints)
            if not any(f"{path.stem}_member_{i}" in names for i, names in enumerate(name_lists)):
                move_to_superseded(filter(Path.exists, (path, _get_full_path(path))))
                models, states = zip(*checkpoints, strict=True)
                member_keys = _list_member_keys(states[0])
                merged_values = {key: [state[key][0] for state in states] for key in member_keys}
                _save_file_pair(path, merge_models(models), {**states[0], **merged_values})


def _list_member_keys(training_state: Mapping[str, Any]) -> list[str]:
    """Return the keys whose values are per-member lists. The other values are shared."""
    return [key for key in training_state if key != "settings" and not key.endswith("_signature")]


def _get_full_path(path: Path) -> Path:
    return path if path.stem.endswith("_full") else path.with_name(f"{path.stem}_full.pth")


def _load_full_checkpoint(path: Path) -> LoadedCheckpoint:
    model = load_model(path)
    if model.training_state is None:
        raise PipelineError(f"{path} has no training state. Resume from a *_full.pth checkpoint.")
    return LoadedCheckpoint(model._replace(training_state=None), model.training_state)


def _save_file_pair(path: Path, model: ModelFile, training_state: dict[str, Any]) -> None:
    """Write the full checkpoint first, because the model file can be recreated from it."""
    save_model(_get_full_path(path), model._replace(training_state=training_state))
    save_model(path, model)
