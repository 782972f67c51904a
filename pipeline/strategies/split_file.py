"""Split files: a run's split_indices.json, and nnU-Net's splits_final.json."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from pipeline.config.fields import ConfigSection, NonNegativeInt, validate_section
from pipeline.core.errors import PipelineError, add_error_context, format_names
from pipeline.io.files import read_json, write_json
from pipeline.io.migration import StoredFormat
from pipeline.strategies.member import Member

SPLIT_FORMAT = StoredFormat("split")


class _Split(ConfigSection):
    """The split of one model. The field names are stored keys, and the integers index the cases."""

    train: list[NonNegativeInt]
    validation: list[NonNegativeInt]
    train_cases: list[str] | None = None
    validation_cases: list[str] | None = None
    encoding: list[NonNegativeInt] = []


class _SplitFile(ConfigSection):
    cases: list[str] | None = None
    members: list[_Split]


class _NnunetFold(ConfigSection):
    """One entry of splits_final.json, which lists cases by name."""

    train: list[str]
    val: list[str]


def write_split_file(
    path: Path, cases: Sequence[str], encoding_cases: Sequence[str], members: Sequence[Member]
) -> None:
    """Write one split for each model of `members`, as indices into `cases` and as names."""
    indices = {case: index for index, case in enumerate(cases)}
    splits = [
        _Split(
            train=[indices[case] for case in member.train],
            validation=[indices[case] for case in member.validation],
            train_cases=list(member.train),
            validation_cases=list(member.validation),
            encoding=[indices[case] for case in member.select_encoding_cases(encoding_cases)],
        )
        for member in members
        for _ in member.model_indices
    ]
    content = _SplitFile(cases=list(cases), members=splits).to_dict()
    write_json(path, SPLIT_FORMAT.add_version(content))


def count_splits(path: Path) -> int:
    """Return the number of splits in the file `path`.

    Raises:
        PipelineError: If the file is invalid.
    """
    record = _read_split_file(path)
    return len(record if isinstance(record, list) else record.members)


def apply_split_file(
    path: Path, cases: Sequence[str], members: Sequence[Member], stored_cases: Collection[str]
) -> tuple[list[Member], list[str]]:
    """Return `members` with the splits in the file `path`, and all cases in those splits.

    Args:
        path: A split_indices.json or a splits_final.json.
        cases: The cases of the run, in sorted order.
        members: The members that the strategy returned.
        stored_cases: All cases of the run's stores, including those that `subset` excludes.

    Raises:
        PipelineError: If the file is invalid, or does not match `cases` or `members`.
    """
    record = _read_split_file(path)
    with add_error_context(str(path)):
        if isinstance(record, list):
            record = _convert_folds(record, cases, members, stored_cases)
        if record.cases is not None and record.cases != list(cases):
            raise PipelineError(
                "the file was written for other cases. Only in the file: "
                f"{format_names(sorted({*record.cases} - {*cases}))}. Only in this run: "
                f"{format_names(sorted({*cases} - {*record.cases}))}."
            )
        if len(splits := record.members) != (model_count := members[-1].model_indices.stop):
            raise PipelineError(
                f"the file has splits for {len(splits)} members, and the strategy has {model_count}"
            )
        updated_members, used_indices = [], set()
        for member in members:
            split = splits[member.index]
            with add_error_context(f"member {member.index}"):
                if any(splits[index] != split for index in member.model_indices):
                    raise PipelineError(f"snapshots {[*member.model_indices]} need equal splits")
                train = _resolve_indices(split.train, split.train_cases, cases)
                validation = _resolve_indices(split.validation, split.validation_cases, cases)
            updated_members.append(replace(member, train=train, validation=validation))
            used_indices |= {*split.train, *split.validation, *split.encoding}
        return updated_members, _resolve_indices(sorted(used_indices), None, cases)


def _read_split_file(path: Path) -> _SplitFile | list[_NnunetFold]:
    content = read_json(path)
    with add_error_context(str(path)):
        if isinstance(content, dict):
            return validate_section(_SplitFile, SPLIT_FORMAT.upgrade_record(content))
        is_list = isinstance(content, list) and len(content) > 0
        if not (is_list and all(isinstance(entry, dict) for entry in content)):
            raise PipelineError(
                'expected {"members": [{"train": [...], "validation": [...]}]}, or '
                f'nnU-Net\'s [{{"train": [...], "val": [...]}}]; got {content!r:.60}'
            )
        folds = []
        for index, entry in enumerate(content):
            with add_error_context(f"fold {index}"):
                folds.append(validate_section(_NnunetFold, entry))
        return folds


def _convert_folds(
    folds: Sequence[_NnunetFold],
    cases: Sequence[str],
    members: Sequence[Member],
    stored_cases: Collection[str],
) -> _SplitFile:
    """Assign one fold to each member, without the stored cases that are not among `cases`."""
    names = {name for fold in folds for name in (*fold.train, *fold.val)}
    if unknown_names := sorted(names.difference(stored_cases)):
        raise PipelineError(
            f"the dataset has no case {format_names(unknown_names)}. Its cases are "
            f"{format_names(cases, 3)}."
        )
    if len(folds) != len(members):
        strategy = f"kfold, n_splits: {len(folds)}" if len(folds) > 1 else "single"
        raise PipelineError(
            f"the fold count of the file is {len(folds)}, and the member count of the strategy is "
            f"{len(members)}. Set `strategy: {{strategy_type: {strategy}}}`, or use a file that "
            "has one fold for each member."
        )
    indices = {case: index for index, case in enumerate(cases)}

    def get_indices(names: Sequence[str]) -> list[int]:
        return sorted(indices[name] for name in names if name in indices)

    splits = [
        _Split(train=get_indices(fold.train), validation=get_indices(fold.val))
        for fold, member in zip(folds, members, strict=True)
        for _ in member.model_indices
    ]
    return _SplitFile(members=splits)


def _resolve_indices(
    indices: Sequence[int], expected_names: Sequence[str] | None, cases: Sequence[str]
) -> list[str]:
    if max(indices, default=0) >= len(cases):
        raise PipelineError(f"there is no index {max(indices)} among {len(cases)} cases")
    case_names = [cases[index] for index in indices]
    if expected_names is not None and expected_names != case_names:
        raise PipelineError(
            f"the split's indices select {format_names(case_names)}, and its names are "
            f"{format_names(expected_names)}. If you edited one list, edit or remove the other."
        )
    return case_names
