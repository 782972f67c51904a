"""The interface of a strategy: the `Study` that it receives and the `Member` that it returns."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

import numpy as np

from pipeline.core.errors import PipelineError, format_names

type Patient = tuple[str, ...]
"""The cases that no split may separate: one patient's scans, and copies of them."""
FitOn = Literal["train", "all but validation", "train and validation"]


@dataclass(frozen=True)
class Member:
    """One training run of an ensemble.

    Args:
        train: The names of the training cases. A case that is listed twice is sampled twice as
            often.
        validation: The names of the validation cases.
        fit_on: The cases that the encoding (the fitted values of the transforms) is fitted on.
        snapshots: The number of models that the run produces. Above 1, the learning rate follows
            that many cosine cycles, and a model is saved at the end of each.
        seed: The seed of the initial weights and the patches. A strategy must not set it.
        index: The index of the run's first model in the ensemble. A strategy must not set it.

    Raises:
        ValueError: If `fit_on` or `snapshots` is invalid.
    """

    train: Sequence[str]
    validation: Sequence[str] = ()
    fit_on: FitOn = "train"
    snapshots: int = 1
    seed: int = 0
    index: int = 0

    def __post_init__(self) -> None:
        for field_name in ("train", "validation"):
            object.__setattr__(self, field_name, list(map(str, getattr(self, field_name))))
        if self.fit_on not in get_args(FitOn):
            raise ValueError(f"fit_on must be one of {get_args(FitOn)}, got {self.fit_on!r}")
        if self.snapshots < 1:
            raise ValueError(f"snapshots must be at least 1, got {self.snapshots}")

    @property
    def model_indices(self) -> range:
        """The indices of this member's models in the ensemble."""
        return range(self.index, self.index + self.snapshots)

    def select_encoding_cases(self, cases: Sequence[str]) -> list[str]:
        """Return the cases that `fit_on` selects, where "all" refers to `cases`."""
        if self.fit_on == "all but validation":
            return sorted(set(cases) - set(self.validation))
        return sorted({*self.train, *(() if self.fit_on == "train" else self.validation)})


@dataclass(frozen=True)
class Study:
    """The cases that a strategy divides, with their patients and strata.

    Attributes:
        cases: The names of all cases, in sorted order.
        patients: For each case, the names of all cases of the same patient.
        strata: The stratum of each case. It is empty unless `stratify_column` is set.
        random: The generator for the strategy's random choices, seeded by `manual_seed`.
        validation: The cases that `Trainer.Dataset.validation` holds out.
    """

    cases: Sequence[str]
    patients: Mapping[str, Patient]
    strata: Mapping[str, str]
    random: np.random.Generator
    validation: Sequence[str] = field(default_factory=list)

    @property
    def train(self) -> list[str]:
        """The cases that are not in `validation`."""
        return self.exclude_cases(self.cases, self.validation)

    def folds(self, count: int) -> list[list[str]]:
        """Divide the training cases into random folds, without separating a patient's cases.

        Args:
            count: The number of folds.

        Returns:
            The case names of each fold. The folds have similar sizes, and similar proportions of
            each stratum.

        Raises:
            PipelineError: If there are fewer than `count` patients.
        """
        patients = self.shuffle_patients(self.train)
        if count > len(patients):
            raise PipelineError(
                f"{count} folds need at least {count} patients, got {len(patients)} "
                f"({len(self.train)} cases). Use fewer folds."
            )
        folds: list[list[str]] = [[] for _ in range(count)]
        case_counts: Counter[tuple[int, str]] = Counter()
        # The patients with the fewest cases are assigned last, and balance the folds.
        for patient in sorted(patients, key=len, reverse=True):
            stratum = self.get_stratum(patient)
            sizes = [(case_counts[index, stratum], len(fold)) for index, fold in enumerate(folds)]
            fold_index = sizes.index(min(sizes))
            folds[fold_index] += patient
            case_counts[fold_index, stratum] += len(patient)
        return [sorted(fold) for fold in folds]

    @staticmethod
    def exclude_cases(cases: Iterable[str], excluded_cases: Iterable[str]) -> list[str]:
        """Return `cases` minus `excluded_cases`, in sorted order."""
        return sorted(set(cases) - set(excluded_cases))

    def get_related_cases(self, cases: Iterable[str]) -> set[str]:
        """Return `cases` and all other cases of their patients."""
        return {related_case for case in cases for related_case in self.patients[case]}

    def get_stratum(self, patient: Patient) -> str:
        """Return the most frequent stratum among the cases of `patient`."""
        return Counter(self.strata.get(case, "") for case in patient).most_common(1)[0][0]

    def shuffle_patients(self, cases: Iterable[str]) -> list[Patient]:
        """Return the patients of `cases`, sorted by stratum and in random order within each."""
        patients = sorted({self.patients[case] for case in cases})
        indices = self.random.permutation(len(patients))
        return sorted((patients[index] for index in indices), key=self.get_stratum)

    def hold_out_cases(self, validation: float | Sequence[str]) -> "Study":
        """Return a study that holds out `validation`: case names, or a fraction of the patients."""
        if isinstance(validation, int | float):
            patients = self.shuffle_patients(self.cases)
            sample_size = max(1, round(validation * len(patients)))
            # Evenly spaced indices sample each stratum in proportion to its size.
            indices = ((np.arange(sample_size) + 0.5) * len(patients) / sample_size).astype(int)
            validation = [case for index in indices for case in patients[index]]
        study = replace(self, validation=sorted(validation))
        if not study.train or not study.validation:
            raise PipelineError(
                f"the split holds out {len(validation)} of {len(self.cases)} cases "
                f"({len(set(self.patients.values()))} distinct), so a split is empty. "
                "Set `validation: null` to train on all, or `strategy.infer_patients: false` if "
                "the cases belong to different patients."
            )
        study.check_leakage(study.train, study.validation)
        return study

    def check_leakage(
        self, train: Iterable[str], validation: Iterable[str], is_from_file: bool = False
    ) -> None:
        """Raise if a case in `validation` has the same patient as a case in `train`."""
        training_cases, remedy = set(train), "Exclude one with `subset`, or hold out both."
        if is_from_file:
            remedy = (
                "To keep the file's validation cases and train without such cases, set "
                "`Trainer.Dataset.exclude_leaking_cases: true`."
            )
        for case in validation:
            if leaking_cases := sorted(training_cases.intersection(self.patients[case])):
                raise PipelineError(
                    f"{case} is held out, but {format_names(leaking_cases)} has the same voxels or "
                    f"patient and would be trained on. {remedy} If case names and PatientIDs do "
                    "not identify patients, set `strategy.infer_patients: false`."
                )
