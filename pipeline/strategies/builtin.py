"""The strategies that `strategy_type` selects by name.

docs/reference.md is generated from their docstrings.
"""

from typing import Annotated, Literal

from pydantic import Field

from pipeline.strategies.member import FitOn, Member, Study

__all__ = ["bootstrap", "deep_ensemble", "kfold", "single", "snapshot_ensemble"]

PositiveCount = Annotated[int, Field(ge=1, le=1000)]
MAX_PARTITION_COUNT = 1000
PartitionCount = Annotated[int, Field(ge=2, le=MAX_PARTITION_COUNT)]


def single(study: Study) -> list[Member]:
    """Train one network on the split that `Trainer.Dataset.validation` defines."""
    return [Member(study.train, study.validation)]


def kfold(
    study: Study,
    n_splits: PartitionCount = 3,
    n_repeats: PositiveCount = 1,
    encoding: Literal["per_fold", "shared"] = "per_fold",
) -> list[Member]:
    """Train one network per fold. The cases in `Trainer.Dataset.validation` are in no fold.

    Args:
        study: The cases to divide.
        n_splits: The number of folds.
        n_repeats: The number of times that the cases are divided into new random folds.
        encoding: `per_fold` fits the transforms on each member's training cases. `shared` fits them
            on all folds, which includes each member's validation cases.
    """
    fit_on: FitOn = "train" if encoding == "per_fold" else "train and validation"
    folds = (fold for _ in range(n_repeats) for fold in study.folds(n_splits))
    return [Member(study.exclude_cases(study.train, fold), fold, fit_on) for fold in folds]


def bootstrap(study: Study, n_models: PositiveCount = 3) -> list[Member]:
    """Train each network on a resample of the training patients, drawn with replacement.

    Args:
        study: The cases to resample.
        n_models: The number of networks. Each resample has as many patients as the training set.
    """
    patients = study.shuffle_patients(study.train)
    resamples = study.random.integers(len(patients), size=(n_models, len(patients)))
    splits = ([case for index in indices for case in patients[index]] for indices in resamples)
    return [Member(sorted(cases), study.validation, "all but validation") for cases in splits]


def deep_ensemble(study: Study, n_models: PositiveCount = 3) -> list[Member]:
    """Train networks that differ only in their seed, which sets the initial weights and patches.

    Args:
        study: The split that all networks use.
        n_models: The number of networks.
    """
    return single(study) * n_models


def snapshot_ensemble(study: Study, n_snapshots: PartitionCount = 3) -> list[Member]:
    """Train once with a cyclic cosine learning rate, and save a model at the end of each cycle.

    Args:
        study: The split that the run uses.
        n_snapshots: The number of cycles, and therefore of models.
    """
    return [Member(study.train, study.validation, snapshots=n_snapshots)]
