"""The training loop of one member: its steps, validations and checkpoints.

`pipeline.training.builder` creates the trainer, and `pipeline.training.step` defines one step.
"""

import copy
import logging
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from pipeline.config.schema import Config
from pipeline.core.errors import RunInterruptedError, add_error_context
from pipeline.data.data_module import DataModule
from pipeline.data.loader import Batch, Loader
from pipeline.io.store.access import StoreUnreachableError
from pipeline.io.store.volume import READ_ERRORS
from pipeline.models.model_file import ModelFile, Signature, StateDict, merge_models
from pipeline.runtime.distributed import (
    RankCommunicationError,
    all_reduce_max,
    get_rank,
    get_world_size,
    run_on_rank_zero,
)
from pipeline.runtime.signals import StopFlag, defer_stop_signals
from pipeline.strategies import Member
from pipeline.tasks import Task
from pipeline.training import checks
from pipeline.training.case_scoring import CaseScorer
from pipeline.training.checkpointing import Checkpoint, CheckpointManager, Retention
from pipeline.training.compilation import ForwardCompiler
from pipeline.training.coordination import RankCoordinator
from pipeline.training.graph import NetworkGraph
from pipeline.training.metric_logging import ImageLogger, MetricLogger
from pipeline.training.model_selection import NonFiniteError, WeightSelection
from pipeline.training.progress import MetricAccumulator, TrainingProgress, parse_time_limit
from pipeline.training.run_directory import RunDirectory
from pipeline.training.step import Phase, run_train_step
from pipeline.training.step_results import StepResultQueue
from pipeline.training.undrawn import ClassMaps
from pipeline.training.validation import Validator
from pipeline.training.weights import WeightTracker

logger = logging.getLogger(__name__)

_RESUME_HINT = "`pipeline resume` continues from that step."
# Reading the results of the steps waits for the device. These are the limits between two reads.
_READ_INTERVAL_SECONDS = 1.0
_MAX_UNREAD_STEPS = 64
PLOT_INTERVAL_SECONDS = 120.0


@dataclass(eq=False, repr=False, kw_only=True)
class Trainer:
    """Trains one member, and holds all of its state. Use `build_trainer` to create one."""

    config: Config
    member: Member
    data_module: DataModule
    training_loader: Loader
    graph: NetworkGraph
    task: Task
    class_maps: ClassMaps
    signature: Signature
    phases: Sequence[Phase]
    """The trained networks. The first is the main network."""
    progress: TrainingProgress
    compiler: ForwardCompiler
    step_results: StepResultQueue
    validator: Validator | None
    weight_tracker: WeightTracker
    image_logger: ImageLogger

    def __post_init__(self) -> None:
        self._has_failed = torch.zeros((), dtype=torch.bool, device=self.graph.main_network.device)
        self._training_metrics, self.last_logged_step = MetricAccumulator(), 0

    @property
    def is_finished(self) -> bool:
        tracker = self.weight_tracker
        if tracker.cycle_count > 1:
            return len(tracker.snapshots) == tracker.cycle_count
        return self.progress.completed_fraction >= 1 or tracker.early_stopping.should_stop

    @property
    def is_compiled(self) -> bool:
        """Whether the steps use compiled code. The first step decides this."""
        return self.compiler.is_enabled

    def check_probability_losses(self) -> None:
        """Reject a criterion of MONAI's Dice family that would be computed on logits."""
        checks.check_dice_activations(self.phases[0], self.task)

    def check_learning_rate(self) -> None:
        """Reject schedulers that set the learning rate to 0 for the last part of the run."""
        for phase in () if self.is_finished else self.phases:
            checks.check_scheduler_length(phase, self.progress)

    def train(
        self, checkpoint_manager: CheckpointManager, run_directory: RunDirectory, scorer: CaseScorer
    ) -> None:
        """Train from the current step until `is_finished`. Every rank must call this method.

        Args:
            checkpoint_manager: Writes this member's checkpoints.
            run_directory: The directory of the run. It is initialized before the first write.
            scorer: Computes the metrics for `whole_case_validation`.

        Raises:
            RunInterruptedError: On a stop signal, after a checkpoint has been saved.
            NonFiniteError: If a loss or a parameter is NaN or infinite.
        """
        progress, loader = self.progress, self.training_loader
        max_unsaved_seconds = parse_time_limit(self.config.Trainer.checkpoint_every)
        log_directory = run_directory.get_log_directory(self.member)
        self._metric_logger = MetricLogger(log_directory, progress, self.graph.main_network.device)
        if get_rank() == 0 and run_directory.is_initialized:
            self._metric_logger.truncate_log(self.last_logged_step)
        self._checkpoint_manager, self._run_directory = checkpoint_manager, run_directory
        self._case_scorer, self._is_step_incomplete = scorer, False
        # These are the step and the elapsed time of the last checkpoint.
        self._checkpoint_step, self._checkpoint_seconds = 0, progress.elapsed_seconds
        self._plot_time = time.perf_counter()
        start_time = time.perf_counter() - progress.elapsed_seconds
        self.set_training_mode(training=True)
        with self._handle_signals_and_errors() as stop_flag:
            coordinator = RankCoordinator(stop_flag, start_time)
            next_read_seconds = 0.0
            if progress.step:  # A signal may have interrupted the validation of this step.
                self._validate_and_log_if_due(stop_flag)
            while not self.is_finished:
                epoch_end_step = (progress.completed_epochs + 1) * progress.steps_per_epoch
                batches = loader.iterate_batches(progress.step, epoch_end_step)
                batches = self._metric_logger.measure_data_wait(batches)
                # If the read of any rank fails, this iterator raises on all ranks between steps.
                for batch in coordinator.iterate_batches(batches):
                    self._is_step_incomplete = True
                    self.train_step(batch)
                    # These values are equal on all ranks, which therefore take the same branches.
                    progress.elapsed_seconds, signal_number = coordinator.get_status()
                    if progress.elapsed_seconds >= next_read_seconds:
                        self.read_step_results()
                        next_read_seconds = progress.elapsed_seconds + _READ_INTERVAL_SECONDS
                    self.weight_tracker.take_snapshot_if_due()
                    self._is_step_incomplete = False

                    self._stop_if_signaled(signal_number)
                    patch_count = len(batch.cuts) * get_world_size()
                    self._metric_logger.record_step(self._training_metrics, patch_count)
                    self._validate_and_log_if_due(stop_flag)
                    if progress.elapsed_seconds - self._checkpoint_seconds >= max_unsaved_seconds:
                        self._save_checkpoint("recent")
                    if self.is_finished:
                        break
                    del batch  # The memory plan does not include it during the next read.
            loader.close()  # Closing waits for pending reads, during which a signal may arrive.
            self._stop_if_signaled(*all_reduce_max([stop_flag.signal]))
        self.compiler.release_memory()  # Scoring runs eagerly, and needs the device's memory.

    def train_step(self, batch: Batch) -> None:
        """Enqueue one training step on `batch`. Its errors may be raised by a later call."""
        with add_error_context(f"step {self.progress.step + 1}"):
            result = run_train_step(
                self.class_maps.add_to_batch(batch),
                self.graph,
                self.phases,
                self.weight_tracker,
                self.member.seed,
                self._has_failed,
                self.compiler.run_forward,
            )
        self.progress.step += 1
        self.step_results.add_result(self.progress.step, batch.cuts, result)
        # An optimizer that reads the error flag on the host has already waited for the device.
        has_waited = any(phase.optimizer.reads_error_flag for phase in self.phases)
        if has_waited or len(self.step_results) >= _MAX_UNREAD_STEPS:
            self.read_step_results()

    def read_step_results(self) -> None:
        """Wait for the enqueued steps, and accumulate their metrics. Every rank must call this.

        Raises:
            NonFiniteError: If the loss of a step was NaN or infinite.
            PipelineError: If a batch had a label for which the network has no class.
        """
        self.step_results.read_results(self._training_metrics)

    def set_training_mode(self, training: bool) -> None:
        """Set the mode of the trained networks. A network without a phase stays in eval mode."""
        trained_networks = {phase.network for phase in self.phases}
        for network in self.graph.networks.values():
            network.module.train(training and network in trained_networks)

    def _validate_and_log_if_due(self, stop_flag: StopFlag) -> None:
        """Log at each epoch end and validation, and save a checkpoint if one is due."""
        progress, tracker = self.progress, self.weight_tracker
        interval = self.config.Trainer.it_validation or progress.steps_per_epoch
        should_validate = self.is_finished or tracker.is_cycle_end or progress.step % interval == 0
        if self.last_logged_step == progress.step or not (should_validate or progress.is_epoch_end):
            return
        self.read_step_results()
        self._check_finite_parameters()
        metrics = self._metric_logger.collect_metrics(self._training_metrics)
        for phase in self.phases:
            metrics[f"train/{phase.metric_prefix}learning_rate"] = phase.optimizer.learning_rate
        if not (self.phases[0].optimizer.learning_rate or self.is_finished):
            logger.warning("Note: the learning rate is 0. A scheduler may be shorter than the run.")
        if should_validate:
            metrics |= self._run_validation(stop_flag)
            if (score := tracker.record_metrics(metrics)) is not None:
                for phase in self.phases:
                    phase.optimizer.schedulers.record_score(score, progress.schedule_position)
        if get_rank() == 0:
            self._run_directory.initialize_files()
            self._metric_logger.log_metrics(metrics)
            self._plot_progress_if_due()
        self._training_metrics, self.last_logged_step = MetricAccumulator(), progress.step

        epoch_interval = self.config.strategy.checkpoint_interval
        is_due = epoch_interval and progress.step % (epoch_interval * progress.steps_per_epoch) == 0
        if self.is_finished or tracker.is_cycle_end or is_due:
            self._save_checkpoint("permanent")
        elif should_validate and not epoch_interval:
            self._save_checkpoint("recent")
        elif tracker.early_stopping.best_step == progress.step:
            self._save_checkpoint("best")
        self._metric_logger.reset_throughput()

    def _plot_progress_if_due(self) -> None:
        """Refresh the learning curves of a long run. `EnsembleRunner` draws the final ones."""
        if time.perf_counter() - self._plot_time >= PLOT_INTERVAL_SECONDS:
            self._run_directory.write_learning_curves()
            self._plot_time = time.perf_counter()

    def _run_validation(self, stop_flag: StopFlag) -> dict[str, float]:
        """Return the validation metrics of the current weights, and log the `data_log` images."""
        step, tracker, metrics = self.progress.step, self.weight_tracker, {}
        loaders = {"train": self.training_loader}
        if self.validator:
            logger.debug("Validating on %d batches at step %d", len(self.validator.loader), step)
            self.training_loader.close()  # The memory budget covers the batches of only one loader.
            loaders["validation"] = self.validator.loader
        with self._use_evaluation_weights(tracker.current_weights):
            if self.validator:
                with add_error_context(f"the validation after step {step}"):
                    metrics = self.validator.compute_metrics(stop_flag)
            if get_rank() == 0 and self.config.Trainer.data_log:
                self._run_directory.initialize_files()
                for split, loader in loaders.items():
                    self.image_logger.log_images(self._metric_logger.writer, split, loader, step)
        if self.config.Trainer.whole_case_validation:
            model = ModelFile(self.signature, [tracker.current_weights])
            metrics |= self._case_scorer.compute_validation_metrics(self.member, model, stop_flag)
        self._stop_if_signaled(*all_reduce_max([stop_flag.signal]))
        return metrics

    @contextmanager
    def _use_evaluation_weights(self, weights: StateDict) -> Iterator[None]:
        """Temporarily switch to eval mode, with `weights` loaded into the main network."""
        module = self.graph.main_network.module
        training_weights = copy.deepcopy(module.state_dict())
        self.set_training_mode(training=False)
        module.load_state_dict(weights)
        try:
            yield
        finally:
            module.load_state_dict(training_weights)
        self.set_training_mode(training=True)

    def _stop_if_signaled(self, signal_number: float) -> None:
        if signal_number:
            self._save_checkpoint("permanent" if self.is_finished else "recent")
            raise self._create_interrupted_error(signal_number)

    def _create_interrupted_error(self, signal_number: float) -> RunInterruptedError:
        message = f"stopped after step {self.progress.step}, and saved a checkpoint."
        return RunInterruptedError(f"{message} {_RESUME_HINT}", int(signal_number))

    @contextmanager
    def _handle_signals_and_errors(self) -> Iterator[StopFlag]:
        """Defer stop signals, open the loader and the logs, and handle the errors of the loop."""
        first_step = self.progress.step
        with defer_stop_signals() as stop_flag, self.training_loader, self._metric_logger:
            try:
                yield stop_flag
            except NonFiniteError as error:  # All ranks raise it in the same step.
                if path := run_on_rank_zero(self._checkpoint_manager.find_best_path):
                    message = f"The best checkpoint is {path}, which `predict --model` accepts."
                    raise NonFiniteError(f"{error} {message}") from None
                raise
            except (*READ_ERRORS, RankCommunicationError) as error:
                # If another rank failed, the launcher sent the signal because of that failure.
                signal_number = stop_flag.signal if isinstance(error, READ_ERRORS) else 0
                if self.progress.step > first_step and not (get_rank() or self._is_step_incomplete):
                    self._save_after_error(error, signal_number)
                elif signal_number:
                    raise RunInterruptedError("stopped by a signal", signal_number) from None
                raise

    def _save_after_error(self, error: Exception, signal_number: int) -> None:
        """Save the last completed step without the other ranks, and report it with `error`."""
        # Saving the same step again would make a permanent checkpoint temporary.
        if self.progress.step != self._checkpoint_step:
            self.step_results.read_results(self._training_metrics, is_collective=False)
            self._check_finite_parameters()
            self._write_checkpoint("permanent" if self.is_finished else "recent")
        if signal_number:
            raise self._create_interrupted_error(signal_number) from None
        message = f"Step {self.progress.step} is saved. {_RESUME_HINT}"
        if not isinstance(error, StoreUnreachableError):
            message += " It needs the same data; for other data, use the checkpoint as the"
            message += " initial_weights of a run with another train_name."
        if isinstance(error, READ_ERRORS):
            raise type(error)(f"{error} {message}") from None
        logger.warning(message)

    def _check_finite_parameters(self) -> None:
        for network in self.graph.networks.values():
            if not all(parameter.isfinite().all() for parameter in network.module.parameters()):
                message = f"the weights are not finite after step {self.progress.step}."
                raise NonFiniteError(f"{message} Lower the learning rate.")

    def _save_checkpoint(self, retention: Retention) -> None:
        """Write a checkpoint on rank 0, while the other ranks wait."""
        self.read_step_results()
        self._check_finite_parameters()
        run_on_rank_zero(lambda: self._write_checkpoint(retention))
        self._checkpoint_seconds = self.progress.elapsed_seconds

    def _write_checkpoint(self, retention: Retention) -> None:
        self._run_directory.initialize_files()
        self._checkpoint_manager.save_checkpoint(self.create_checkpoint(), retention)
        self._checkpoint_step = self.progress.step

    def create_checkpoint(self) -> Checkpoint:
        """Return the current state as a checkpoint. Its tensors are not copies."""
        progress, tracker, optimizer = self.progress, self.weight_tracker, self.phases[0].optimizer
        return Checkpoint(
            signature=self.signature,
            weights=tracker.current_weights,
            trainer_state=self.state_dict(),
            step=progress.step,
            completed_epochs=progress.completed_epochs,
            is_epoch_end=progress.is_epoch_end,
            progress_fraction=progress.completed_fraction,
            cycle_index=tracker.get_cycle_index(progress.step),
            is_finished=self.is_finished,
            is_best=tracker.early_stopping.best_step == progress.step,
            has_best_score=tracker.early_stopping.best_score is not None,
            optimizer_name=type(optimizer.torch_optimizer).__name__,
            scheduler_names=optimizer.schedulers.names,
            warmup_steps=optimizer.config.warmup_steps,
        )

    def state_dict(self) -> dict[str, Any]:
        """Return all mutable state of the run. The keys are part of the stored format."""
        networks, metrics = self.graph.networks, self._training_metrics
        return self.weight_tracker.state_dict() | {
            "step": self.progress.step,
            "seconds": self.progress.elapsed_seconds,
            "networks": {name: network.module.state_dict() for name, network in networks.items()},
            "phases": [
                phase.optimizer.state_dict() | {"criteria": phase.objective.modules.state_dict()}
                for phase in self.phases
            ],
            "figures": [metrics.sums, dict(metrics.sample_counts)],
            "reported": self.last_logged_step,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        state = copy.deepcopy(state)  # The tensors of `state` are memory-mapped from its file.
        self.progress.step, self.progress.elapsed_seconds = state["step"], state["seconds"]
        for name, network in self.graph.networks.items():
            network.module.load_state_dict(state["networks"][name])
        for phase, phase_state in zip(self.phases, state["phases"], strict=True):
            phase.optimizer.load_state_dict(phase_state)
            phase.objective.modules.load_state_dict(phase_state["criteria"])
        self.weight_tracker.load_state_dict(state)
        (sums, sample_counts), self.last_logged_step = state["figures"], state["reported"]
        self._training_metrics = MetricAccumulator(sums, Counter(sample_counts))

    def restore_divergence(self, earlier_weights: Mapping[int, StateDict]) -> None:
        """Rebuild the divergence state by validating again, for a checkpoint that lacks it.

        Args:
            earlier_weights: The weights of other checkpoints, by step.
        """
        if self.validator is None:
            return
        tracker = self.weight_tracker
        weights_by_step = {**earlier_weights, **dict(tracker.snapshots)}
        weights_by_step[self.progress.step] = tracker.current_weights
        for step, weights in sorted(weights_by_step.items()):
            with self._use_evaluation_weights(weights):
                metrics = self.validator.compute_metrics(StopFlag())
            tracker.track_divergence(metrics, step, weights)

    def select_model(self) -> tuple[ModelFile, list[WeightSelection]]:
        """Return the model of a finished run, and a record for weights selected by their score."""
        states, selections = self.weight_tracker.select_weights(self.member.index)
        return merge_models([ModelFile(self.signature, [state]) for state in states]), selections
