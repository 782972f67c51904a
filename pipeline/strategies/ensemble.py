"""Running the strategy of a config, which yields the members to train."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.config.instantiation import ClassResolver, instantiate_component
from pipeline.config.loading import load_config
from pipeline.config.schema import Config, StrategyConfig
from pipeline.core.errors import PipelineError, add_error_context, format_names, suggest_name
from pipeline.data.case_index import CaseIndex
from pipeline.data.chains import AugmentationLists, TransformChains, build_chains
from pipeline.data.data_module import DataModule
from pipeline.data.digests import collect_volume_keys
from pipeline.io.selection import select_cases
from pipeline.runtime.resources import enable_huge_pages
from pipeline.strategies import builtin
from pipeline.strategies.member import Member, Study
from pipeline.strategies.patients import (
    PatientGrouping,
    collect_patient_keys,
    find_training_cases,
    group_patients,
)
from pipeline.strategies.split_file import apply_split_file

_FIXED_SPLIT_STRATEGIES = set(builtin.__all__) - {"kfold"}


@dataclass(frozen=True)
class Ensemble:
    """The members of a config, and the immutable inputs that they share.

    A single network is an ensemble with one member.
    """

    config: Config
    resolver: ClassResolver
    case_index: CaseIndex
    chains: TransformChains
    """The transform chains before fitting."""
    augmentations: AugmentationLists
    patient_grouping: PatientGrouping
    study: Study
    members: Sequence[Member]
    encoding_cases: Sequence[str]
    """The cases that an encoding may be fitted on: all, or those that a split file uses."""
    leaking_cases: Mapping[int, Sequence[str]]
    """The training cases that `exclude_leaking_cases` has excluded, by member index."""

    @staticmethod
    def from_config(config: Config) -> "Ensemble":
        """Instantiate the transforms of `config`, index its cases, and run its strategy.

        Raises:
            PipelineError: If the data settings are invalid, or a split leaks a patient.
        """
        dataset_config, resolver = config.Trainer.Dataset, ClassResolver(config.directory)
        chains = build_chains(dataset_config.groups_src, resolver)
        augmentations = AugmentationLists.from_config(dataset_config, chains, resolver)
        case_index = CaseIndex.from_config(dataset_config)
        grouping = group_patients(config.strategy, case_index, _get_input_groups(chains))
        study = _create_study(config, case_index.case_names, grouping)
        members, cases = _run_strategy(config, study, resolver), study.cases
        if split_path := dataset_config.split_indexfile:
            stored_cases = {case for store in case_index.stores for case in store.cases}
            with add_error_context("Trainer.Dataset.split_indexfile"):
                members, cases = apply_split_file(Path(split_path), cases, members, stored_cases)
        leaking_cases: dict[int, list[str]] = {}
        if dataset_config.exclude_leaking_cases:
            members, leaking_cases = _exclude_leaking_cases(members, study)
        for member in members:
            with add_error_context(f"{split_path or 'strategy'}: member {member.index}"):
                _check_split(member, study, is_from_file=bool(split_path))
        data_components = (resolver, case_index, chains, augmentations)
        return Ensemble(config, *data_components, grouping, study, members, cases, leaking_cases)

    @property
    def model_count(self) -> int:
        """The number of models after training, which counts every snapshot."""
        return self.members[-1].model_indices.stop

    @property
    def member_term(self) -> str:
        """The word for a member in messages."""
        return "fold" if self.config.strategy.strategy_type == "kfold" else "member"

    @property
    def grouping_description(self) -> str:
        """A description of the patient grouping and the splits, which is empty for the defaults."""
        study, strategy, sentences = self.study, self.config.strategy, []
        patient_count = len(set(study.patients.values()))
        if strategy.patient_pattern or strategy.patient_column or patient_count < len(study.cases):
            sentences.append(f"The {len(study.cases)} cases belong to {patient_count} patients.")
        if criteria := self.patient_grouping.criteria:
            largest_patient = max(study.patients.values(), key=len)
            sentences.append(f"They are grouped by {' and '.join(criteria)}.")
            sentences.append(f"The largest group is {format_names(largest_patient, 4)}.")
        if study.strata:
            sentences.append(f"There are {len(set(study.strata.values()))} strata.")
        if split_path := self.config.Trainer.Dataset.split_indexfile:
            sentences.append(f"The splits are those of {split_path}; `validation` is not used.")
        elif strategy.strategy_type == "kfold" and study.validation:
            sentences.append(f"The {len(study.validation)} `validation` cases are in no fold.")
        for index, cases in self.leaking_cases.items():
            reason = "which share a patient or voxel values with its validation cases"
            title = f"{self.member_term.capitalize()} {index}"
            sentences.append(f"{title} does not train on {format_names(cases)}, {reason}.")
        return " ".join(sentences)

    def get_member(self, index: int) -> Member:
        """Return the member that trains the model at `index`."""
        if not 0 <= index < self.model_count:
            raise PipelineError(f"there is no member {index}; expected 0 to {self.model_count - 1}")
        return next(member for member in self.members if index in member.model_indices)

    def create_data_module(self, member: Member, include_validation: bool = True) -> DataModule:
        """Fit the transform chains for `member`, and open its cases."""
        data_components = (self.resolver, self.case_index, self.chains, self.augmentations)
        validation = member.validation if include_validation else ()
        split = (member.train, validation, member.select_encoding_cases(self.encoding_cases))
        return DataModule(self.config.Trainer, *data_components, *split, member.seed)

    def collect_patient_keys(self) -> dict[str, set[str]]:
        """Return the hashed patient keys of every case."""
        groups = _get_input_groups(self.chains)
        return collect_patient_keys(self.patient_grouping.rule, self.case_index, groups)

    def find_seen_cases(self, cases: Sequence[str], training_keys: set[str]) -> list[str]:
        """Return each of `cases` whose patient has a case among a model's `training_keys`."""
        rule, groups = self.patient_grouping.rule, _get_input_groups(self.chains)
        related_cases = self.study.get_related_cases(cases)
        matches = find_training_cases(self.case_index, rule, groups, training_keys, related_cases)
        return sorted(self.study.get_related_cases(matches).intersection(cases))

    def collect_training_keys(self, member: Member, group: str) -> set[str]:
        """Return the keys of the training scans of `member` in `group`, and of their patients."""
        patient_keys = self.collect_patient_keys()
        volumes = (self.case_index.open_volume(case, group) for case in member.train)
        related_keys = (patient_keys[case] for case in self.study.get_related_cases(member.train))
        return collect_volume_keys(volumes).union(*related_keys)


def load_ensemble(config_path: str | Path, overrides: Mapping[str, Any] | None) -> Ensemble:
    """Prepare the process for reading volumes, and return the ensemble of a config file."""
    enable_huge_pages()
    return Ensemble.from_config(load_config(Path(config_path), overrides))


def has_random_splits(config: Config) -> bool:
    """Return whether the seed may determine which cases are held out."""
    is_fraction = isinstance(config.Trainer.Dataset.validation, float)
    return is_fraction or config.strategy.strategy_type not in _FIXED_SPLIT_STRATEGIES


def _get_input_groups(chains: TransformChains) -> list[str]:
    return list(dict.fromkeys(chain.source_group for chain in chains.values() if chain.is_input))


def _create_study(config: Config, cases: list[str], grouping: PatientGrouping) -> Study:
    generator = np.random.default_rng(config.Trainer.manual_seed)
    study = Study(cases, grouping.patients, grouping.strata, generator)
    stratum_count = len(set(study.strata.values()))
    if stratum_count and not (has_random_splits(config) and stratum_count < len(cases)):
        raise PipelineError(
            "strategy.stratify_column: stratification needs folds or a fraction in `validation`, "
            f"and a column whose values repeat ({stratum_count} strata in {len(cases)} cases)"
        )
    validation = config.Trainer.Dataset.validation
    if validation is None or config.Trainer.Dataset.split_indexfile:
        return study
    with add_error_context("Trainer.Dataset.validation"):
        if isinstance(validation, float):
            return study.hold_out_cases(validation)
        return study.hold_out_cases(select_cases(cases, validation) if validation else [])


def resolve_strategy(config: StrategyConfig, resolver: ClassResolver) -> Any:
    """Return the function that `config.strategy_type` names."""
    with add_error_context("strategy.strategy_type"):
        if (name := config.strategy_type).isidentifier() and name not in builtin.__all__:
            raise PipelineError(f"no strategy '{name}'. {suggest_name(name, builtin.__all__)}")
        return resolver.resolve_classpath(name, [builtin.__name__])


def _run_strategy(config: Config, study: Study, resolver: ClassResolver) -> list[Member]:
    """Return the strategy's members, with their indices and seeds assigned."""
    name, arguments = config.strategy.strategy_type, config.strategy.arguments
    strategy = resolve_strategy(config.strategy, resolver)
    with add_error_context("strategy"):
        sibling_keys = list(StrategyConfig.model_fields)
        members = instantiate_component(
            resolver, strategy, arguments, study, sibling_keys=sibling_keys
        )
        if not (isinstance(members, list) and set(map(type, members)) == {Member}):
            message = f"{name} must return a list of pipeline.strategies.Member"
            raise PipelineError(f"{message}, got {members!r:.80}")
        if any(member.seed or member.index for member in members):
            raise PipelineError(f"{name} must not set seed or index, which derive from manual_seed")
    indexed_members, model_index = [], 0
    for member in members:
        seed_sequence = np.random.SeedSequence(config.Trainer.manual_seed, spawn_key=(model_index,))
        seed = int(seed_sequence.generate_state(1)[0])
        indexed_members.append(replace(member, index=model_index, seed=seed))
        model_index += member.snapshots
    return indexed_members


def _exclude_leaking_cases(
    members: Sequence[Member], study: Study
) -> tuple[list[Member], dict[int, list[str]]]:
    """Return `members` without leaking training cases, and those cases by member index."""
    updated_members, leaking_cases = [], {}
    for member in members:
        # A case that is listed for both training and validation remains an error.
        related_cases = study.get_related_cases(member.validation) - set(member.validation)
        if excluded_cases := related_cases.intersection(member.train):
            leaking_cases[member.index] = sorted(excluded_cases)
        training_cases = [case for case in member.train if case not in excluded_cases]
        updated_members.append(replace(member, train=training_cases))
    return updated_members, leaking_cases


def _check_split(member: Member, study: Study, is_from_file: bool) -> None:
    if unknown_cases := {*member.train, *member.validation} - {*study.cases}:
        raise PipelineError(f"there is no case {format_names(unknown_cases)}")
    if not member.train:
        raise PipelineError("the split has no training cases: `train` is empty")
    if duplicates := Counter(member.validation) - Counter({*member.validation}):
        raise PipelineError(f"validation lists {format_names(duplicates)} more than once")
    if overlap := sorted({*member.train} & {*member.validation}):
        raise PipelineError(f"{format_names(overlap)} is listed for both training and validation")
    study.check_leakage(member.train, member.validation, is_from_file)
