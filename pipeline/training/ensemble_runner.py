"""Trains the members of a run in sequence on one rank, and merges them into one model."""

import gc
import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from pipeline.config.loading import load_config
from pipeline.config.schema import Config
from pipeline.core.errors import PipelineError, format_names
from pipeline.io.files import hold_reader_lock
from pipeline.models.model_file import ModelFile, Signature, load_model, merge_models, save_model
from pipeline.runtime.distributed import get_rank, get_world_size, run_on_rank_zero
from pipeline.strategies import Member
from pipeline.strategies.ensemble import Ensemble
from pipeline.training import checkpointing, settings
from pipeline.training.builder import build_trainer
from pipeline.training.case_scoring import CaseScorer
from pipeline.training.checkpointing import CheckpointManager, LoadedCheckpoint
from pipeline.training.config_errors import report_all_errors
from pipeline.training.run_directory import MemberOutcome, RunDirectory, RunMode
from pipeline.training.run_results import report_unscored_model, write_run_results
from pipeline.training.settings import RunSettings
from pipeline.training.trainer import Trainer
from pipeline.training.window_tuning import tune_member

logger = logging.getLogger(__name__)

type Devices = Sequence[torch.device]
_SEED_KEY = "Trainer.manual_seed"
_MISMATCH_HINT = "Revert the change, or use this model as initial_weights in a new train_name."


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """The validated arguments of `pipeline.train`, in a form that can be sent to other ranks."""

    config_path: Path
    overrides: Mapping[str, Any]
    gpu_indices: Sequence[int]
    cpu_rank_count: int
    mode: RunMode
    should_serve_tensorboard: bool
    member_index: int | None
    checkpoints_directory: Path
    statistics_directory: Path
    checkpoint_path: Path | None


class EnsembleRunner:
    """Trains the members of a run in sequence. A single network is an ensemble of one.

    Every rank creates a runner and calls `train_members`. The constructor resolves the config and
    compares it with the saved run and with the other ranks. It writes no file.

    Args:
        config: The config that `options` refers to.
        options: The options of the command.
        devices: The devices of this rank.
        rank_count: The number of ranks on all machines. 0 selects the world size.

    Raises:
        PipelineError: If the settings differ from the saved run or between the ranks.
    """

    def __init__(
        self, config: Config, options: TrainingOptions, devices: Devices, rank_count: int = 0
    ) -> None:
        run_path = options.checkpoints_directory / config.Trainer.train_name
        log_path = options.statistics_directory / config.Trainer.train_name
        checkpoints, saved_settings = run_on_rank_zero(lambda: _load_saved_run(run_path, options))
        config = _resolve_config(config, options, run_path, saved_settings)
        self._report_all_errors = partial(report_all_errors, options.config_path, options.overrides)
        with self._report_all_errors():
            ensemble = Ensemble.from_config(config)
        local_settings = RunSettings.from_ensemble(ensemble, rank_count or get_world_size())
        local_settings.check_rank_settings(ensemble.config, options.member_index)
        # The paths of initial_weights may still differ between the ranks.
        run_settings = run_on_rank_zero(lambda: local_settings)
        for previous_settings in saved_settings:
            run_settings.check_same_run(previous_settings, _MISMATCH_HINT)
        member = None if (index := options.member_index) is None else ensemble.get_member(index)
        if member and member.snapshots > 1:
            raise PipelineError(f"--member {index}: one job trains all snapshots. Omit the option.")
        if member and checkpoints and member.index not in checkpoints:
            raise PipelineError(f"{options.checkpoint_path} is not a checkpoint of member {index}")
        self.run_directory = RunDirectory(
            run_path, log_path, ensemble, run_settings, member, options.mode
        )
        self._ensemble, self._devices, self._requested_checkpoints = ensemble, devices, checkpoints
        cache_directory = self.run_directory.prediction_cache_directory
        self._case_scorer = CaseScorer(ensemble, devices[0], run_path, cache_directory)

    def train_members(self) -> None:
        """Train this job's members, and write the final model if all members are finished."""
        directory = self.run_directory
        with directory.locks:
            for store in self._ensemble.case_index.stores:
                if isinstance(store.path, Path):
                    directory.locks.enter_context(hold_reader_lock(store.path))
            # Locking creates the directory, so a new run locks only after the trainer's checks.
            is_new_run = not directory.path.exists()
            run_on_rank_zero(directory.check_conflicts if is_new_run else directory.lock_members)
            if description := self._ensemble.grouping_description:
                logger.info("%s", description)
            for member in directory.members:
                self._train_member(member)
            self._finish_ensemble()

    def _train_member(self, member: Member) -> None:
        directory = self.run_directory
        manager = CheckpointManager(
            directory.checkpoint_directory, self._ensemble, member, directory.settings
        )
        checkpoint, is_finished = self._find_resume_point(member, manager)
        if is_finished:
            self._check_source_files(member)
            logger.info("%s is already finished.", self._format_title(member))
            return
        signature = checkpoint.model.signature if checkpoint else None
        with self._report_all_errors():
            trainer = build_trainer(
                self._ensemble, member, self._devices, resumed_signature=signature
            )
        self._prepare_trainer(trainer, checkpoint, manager)
        del checkpoint  # Release the memory-mapped file.
        self._log_start(trainer)
        # The weights change after each validation, so its predictions are not cached.
        trainer.train(manager, directory, replace(self._case_scorer, cache_directory=None))

        (model, selections), step = trainer.select_model(), trainer.progress.step
        del trainer
        gc.collect()  # The data cache must be freed before scoring and before the next member.
        run_on_rank_zero(lambda: save_model(directory.get_model_path(member), model))
        with report_unscored_model(directory.get_model_path(member)):
            run_on_rank_zero(lambda: directory.prediction_cache_directory.mkdir(exist_ok=True))
            tuned_model, scores = tune_member(self._case_scorer, member, model)
        if any(tuned_model.signature.windows):
            run_on_rank_zero(lambda: save_model(directory.get_model_path(member), tuned_model))
        stop_settings, digests = directory.stopping_settings, _compute_code_digests(model.signature)
        outcome = MemberOutcome(
            plan=stop_settings, step=step, code=digests, scores=scores, selections=selections
        )
        run_on_rank_zero(lambda: directory.write_outcome(member, outcome))

    def _check_source_files(self, member: Member) -> None:
        """Reject changes to the code of a finished member, because the last stages run it."""
        directory, source_directory = self.run_directory, self._ensemble.resolver.directory
        (outcome,) = run_on_rank_zero(lambda: directory.read_outcomes([member]))
        sources = {
            name: path.read_bytes().decode("latin-1")
            for name in outcome["code"]
            if (path := source_directory / name).is_file()
        }
        self._check_code_digests(outcome["code"], _compute_source_digests(sources))

    def _check_code_digests(self, saved_digests: dict[str, str], digests: dict[str, str]) -> None:
        hint = f"{self.run_directory.path} has copies of the saved code. {_MISMATCH_HINT}"
        settings.check_values_match("the source files", saved_digests, digests, hint)

    def _find_resume_point(
        self, member: Member, manager: CheckpointManager
    ) -> tuple[LoadedCheckpoint | None, bool]:
        """Return the checkpoint to resume from, if any, and whether the member is finished."""
        if (directory := self.run_directory).mode != "resume":
            return None, False
        outcome = run_on_rank_zero(lambda: directory.read_current_outcome(member))
        checkpoint = self._requested_checkpoints.get(member.index)
        if outcome and not (checkpoint or run_on_rank_zero(manager.has_full_checkpoint)):
            return None, True
        if checkpoint := checkpoint or run_on_rank_zero(manager.load_latest_checkpoint):
            directory.settings.check_same_run(checkpoint.settings, _MISMATCH_HINT)
            return checkpoint, bool(outcome and outcome["step"] == checkpoint.trainer_state["step"])
        if run_on_rank_zero((model_path := directory.get_model_path(member)).exists):
            raise PipelineError(
                f"{self._format_title(member)} is finished, and {directory.checkpoint_directory} "
                "has no checkpoint to resume from. To continue training, start a run with another "
                f"train_name and {model_path} as its initial_weights."
            )
        return None, False

    def _prepare_trainer(
        self, trainer: Trainer, checkpoint: LoadedCheckpoint | None, manager: CheckpointManager
    ) -> None:
        """Restore and check `trainer`, and only then modify the run directory."""
        directory, member = self.run_directory, trainer.member
        digests, is_resuming = _compute_code_digests(trainer.signature), directory.mode == "resume"
        if checkpoint:
            self._check_code_digests(_compute_code_digests(checkpoint.model.signature), digests)
            _restore_trainer(trainer, checkpoint)
            if "divergence" not in checkpoint.trainer_state:  # Earlier releases did not store it.
                best_weights = run_on_rank_zero(lambda: manager.load_best_weights(checkpoint))
                trainer.restore_divergence(best_weights)
        else:
            trainer.check_probability_losses()
        # An interrupted run may finish as configured, but extending a finished run is checked.
        if not checkpoint or run_on_rank_zero(directory.get_outcome_path(member).exists):
            trainer.check_learning_rate()
        run_on_rank_zero(directory.lock_members)
        settings.check_ranks_match(digests)
        if is_resuming or directory.selected_member:
            other_members = [peer for peer in self._ensemble.members if peer is not member]
            for outcome in run_on_rank_zero(lambda: directory.read_outcomes(other_members)):
                self._check_code_digests(outcome["code"], digests)
        # If an earlier run would be replaced, `initialize_files` is deferred to the first write.
        if get_rank() == 0 and (is_resuming or not directory.list_conflicting_paths()):
            if is_resuming:
                directory.supersede_member(member)
            directory.initialize_files()
            if checkpoint:
                is_requested = member.index in self._requested_checkpoints
                manager.restore_state(checkpoint, trainer.create_checkpoint(), is_requested)

    def _finish_ensemble(self) -> None:
        """If all members are finished, write the final model and its results."""
        directory = self.run_directory
        with ExitStack() as stack:
            # The lock ensures that one of several concurrently finishing jobs reads all outcomes,
            # and that no job supersedes the final model while its results are written.
            run_on_rank_zero(lambda: stack.enter_context(directory.lock_shared_files()))
            learning_curves = None if get_rank() else directory.write_learning_curves()
            if pending_members := run_on_rank_zero(directory.list_pending_members):
                pending_indices = format_names(member.index for member in pending_members)
                logger.info("The final model still needs these members: %s", pending_indices)
                if directory.read_outcomes(pending_members):
                    logger.warning(
                        "Some pending members finished with other values of epochs, max_time or "
                        "EarlyStopping. Run `pipeline resume` for those members."
                    )
                return
            model = run_on_rank_zero(self._merge_members)
            write_run_results(directory, self._case_scorer, model, learning_curves)
            if directory.mode == "overwrite":
                run_on_rank_zero(directory.remove_superseded_results)
        logger.info("Wrote %s", directory.final_model_path)

    def _merge_members(self) -> ModelFile:
        directory, ensemble = self.run_directory, self._ensemble
        models = [load_model(directory.get_model_path(member)) for member in ensemble.members]
        first_digests, *other_digests = (_compute_code_digests(model.signature) for model in models)
        for digests in other_digests:
            hint = "The members were trained with different code. Retrain those that differ."
            settings.check_values_match("the source files", first_digests, digests, hint)
        final_model = merge_models(models)
        if len(models) > 1:
            # If a finished run is resumed, an interruption must not lose its selected settings.
            with suppress(PipelineError):
                signature = load_model(directory.final_model_path).signature
                final_model = final_model.replace_settings(
                    mirror_axes=signature.mirror_axes, component_filters=signature.component_filters
                )
            save_model(directory.final_model_path, final_model)
            checkpointing.merge_checkpoints(directory.checkpoint_directory, ensemble.model_count)
        return final_model

    def _format_title(self, member: Member) -> str:
        config, has_one_member = self._ensemble.config, len(self._ensemble.members) == 1
        label = self._ensemble.member_term
        return config.Trainer.train_name + ("" if has_one_member else f", {label} {member.index}")

    def _log_start(self, trainer: Trainer) -> None:
        network, member, progress = trainer.graph.main_network, trainer.member, trainer.progress
        parameter_count = sum(parameter.numel() for parameter in network.module.parameters())
        rank_count = get_world_size()
        device_text = f"{rank_count} ranks" if rank_count > 1 else format_names(self._devices)
        description = (
            f"{parameter_count:,} parameters on {device_text} in "
            f"{str(network.compute_dtype).removeprefix('torch.')}, {len(member.train)} training "
            f"and {len(member.validation)} validation cases, {progress.steps_per_epoch} steps per "
            f"epoch, seed {self._ensemble.config.Trainer.manual_seed}"
        )
        logger.info("%s: %s", self._format_title(member), description)
        if progress.elapsed_seconds >= progress.max_seconds:
            logger.warning("Note: Trainer.max_time has elapsed. Increase it to continue training.")
        if progress.step:
            logger.info("Resuming after step %d", progress.step)
        elif self.run_directory.mode == "resume":
            logger.info("No checkpoint exists yet, so training starts at step 0")


def _load_saved_run(
    run_path: Path, options: TrainingOptions
) -> tuple[dict[int, LoadedCheckpoint], list[RunSettings]]:
    """Return the requested checkpoints by member index, and the saved settings to compare with."""
    if options.mode != "resume":
        return {}, []
    saved_settings = list(filter(None, [RunDirectory.read_settings(run_path)]))
    if options.checkpoint_path is not None:
        checkpoints = checkpointing.load_member_checkpoints(options.checkpoint_path)
        return checkpoints, [next(iter(checkpoints.values())).settings, *saved_settings]
    if not saved_settings:
        raise PipelineError(f"there is no run in {run_path}. Start one with `pipeline train`.")
    return {}, saved_settings


def _resolve_config(
    config: Config, options: TrainingOptions, run_path: Path, saved_settings: Sequence[RunSettings]
) -> Config:
    """Apply the former defaults and the seed of the saved run, or else the seed of rank 0."""
    is_resuming, has_seed = options.mode == "resume", not config.is_seed_generated
    settings.check_ranks_match({"resume": is_resuming, f"{_SEED_KEY} is set": has_seed})
    previous_settings = saved_settings[0] if is_resuming else None
    if options.member_index is not None and options.mode == "create":  # A run may already exist.
        previous_settings = run_on_rank_zero(lambda: RunDirectory.read_settings(run_path))
    if previous_settings and (former_defaults := previous_settings.find_former_defaults(config)):
        logger.warning("Note: the run uses the defaults that it started with: %s", former_defaults)
        config = load_config(options.config_path, {**options.overrides, **former_defaults})
    if has_seed:
        return config
    if options.member_index is not None and not is_resuming:
        raise PipelineError(f"--member needs {_SEED_KEY}, so that all jobs use the same splits")
    seed = saved_settings[0].config[_SEED_KEY] if is_resuming else config.Trainer.manual_seed
    return config.replace_seed(run_on_rank_zero(lambda: int(seed or 0)))


def _restore_trainer(trainer: Trainer, checkpoint: LoadedCheckpoint) -> None:
    trainer.load_state_dict(checkpoint.trainer_state)
    # Only the saved signature lists the cases that the initial weights were trained on.
    trainer.signature.dataset.training_keys[:] = checkpoint.model.signature.dataset.training_keys
    if (progress := trainer.progress).step > progress.total_steps:
        raise PipelineError(
            f"Trainer.epochs: {progress.epoch_count} equals {progress.total_steps} steps, but the "
            f"checkpoint is already at step {progress.step}. Increase Trainer.epochs."
        )


def _compute_code_digests(signature: Signature) -> dict[str, str]:
    """Return the digest of each source file that `signature` embeds, by relative path."""
    return _compute_source_digests(signature.model.code)


def _compute_source_digests(sources: Mapping[str, str]) -> dict[str, str]:
    return {path: settings.compute_json_digest(source) for path, source in sources.items()}
