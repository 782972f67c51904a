"""The settings that identify a run, so that it never resumes with different data or another model.

This module defines their stored schema, which docs/formats.md describes, and compares them between
a saved run and the current one, and between ranks.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from pipeline.config.fields import ConfigSection, validate_section
from pipeline.config.schema import Config
from pipeline.core.errors import PipelineError, add_error_context, format_names
from pipeline.data.precompute import iterate_strings
from pipeline.io.migration import Record, StoredFormat
from pipeline.io.store.volume import StoredVolume
from pipeline.runtime.distributed import all_gather_object, get_rank, run_on_rank_zero
from pipeline.strategies.ensemble import Ensemble

FORMER_DEFAULTS: dict[str, Any] = {
    "strategy.infer_patients": False,
    "Trainer.Dataset.align_orientations": False,
}
"""The previous default of each compared config key whose default has changed, by dotted key.

`*` matches any names. For a new key whose default changes behavior, add the equivalent old value.
"""
_MAX_REPORTED_DIFFERENCES = 12
# The key order of these mappings affects training, so it is compared too.
_ORDERED_KEYS = ("groups_src", "groups_dest", "regions", "networks", "augmentations", "_criterions")
# These keys may change on resume. For paths, the cases and splits are compared instead.
_MUTABLE_KEYS = {
    "Trainer": "train_name epochs max_time it_validation whole_case_validation EarlyStopping "
    "save_validation plot_progress tune_postprocessing tune_mirroring "
    "save_checkpoint_mode checkpoint_every data_log autocast compile gradient_checkpoints "
    "gpu_checkpoints cudnn_benchmark allow_tf32 deterministic tune_windows channels_last",
    "Trainer.Dataset": "dataset_filenames subset validation split_indexfile num_workers "
    "prefetch_factor persistent_workers pin_memory use_cache memory_budget batch_size "
    "allow_target_in_inputs device_augmentation device_cache exclude_leaking_cases",
    "strategy": "checkpoint_interval case_table",
}


def _migrate_sentence_keys(record: Record) -> Record:
    """Convert format 1, a flat mapping of config keys followed by English phrases as keys."""
    entries = list(record.items())
    config_key_count = list(record).index("the batch size over all ranks")
    config = {key.removesuffix(", in order"): value for key, value in entries[:config_key_count]}
    settings: Record = {"config": config, "volume_digests": {}, "splits": {}}
    for key, value in entries[config_key_count:]:
        if key == "the batch size over all ranks":
            settings["global_batch_size"] = value
        elif key == "the number of ranks, with shuffle_window":
            settings["rank_count"] = value
        elif key == "the length of the snapshots' run":
            settings["snapshot_schedule"] = dict(zip(("epochs", "max_time"), value, strict=True))
        elif match := re.fullmatch(r"the (training|validation) cases of member (\d+)", key):
            case_count, remainder = value.split(" (", 1)
            preview, digest = remainder.rsplit("), ", 1)
            summary = {"count": int(case_count), "digest": digest, "preview": preview}
            settings["splits"].setdefault(match[2], {})[match[1]] = summary
        else:
            group, case = key.split(" of case ", 1)
            settings["volume_digests"].setdefault(case, {})[group] = value
    return settings


SETTINGS_FORMAT = StoredFormat("run settings", [_migrate_sentence_keys])


class CaseListSummary(ConfigSection):
    """The stored summary of one member's training or validation cases."""

    case_count: Annotated[int, Field(alias="count")]
    digest: str
    preview: str
    """The first case names are stored for error messages only."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CaseListSummary) and self.digest == other.digest

    def __str__(self) -> str:
        return f"{self.case_count} ({self.preview}), {self.digest}"


class RunSettings(ConfigSection):
    """The stored schema of the values that must not change when a run resumes.

    Attributes:
        config: The config values by dotted key. An ordered mapping also has a list of its keys.
        global_batch_size: The batch size summed over all ranks.
        rank_count: The number of ranks if `shuffle_window` is set, and otherwise None.
        snapshot_schedule: `epochs` and `max_time` of a snapshot ensemble, and otherwise None.
        volume_digests: The digest of each volume, by case and group.
        splits: The case lists, by member index and then by "training" or "validation".
        defaults: The entries of `config` for the default value of each key. It is not stored.
    """

    config: dict[str, Any]
    global_batch_size: int
    rank_count: int | None = None
    snapshot_schedule: dict[str, Any] | None = None
    volume_digests: dict[str, dict[str, str]]
    splits: dict[str, dict[str, CaseListSummary]]
    defaults: dict[str, dict[str, Any]] = Field(default={}, exclude=True)

    @staticmethod
    def from_ensemble(ensemble: Ensemble, rank_count: int) -> "RunSettings":
        """Return the settings of a run that trains `ensemble` on `rank_count` ranks."""
        trainer_config, dataset_config = ensemble.config.Trainer, ensemble.config.Trainer.Dataset
        config_values, case_index = ensemble.config.to_dict(), ensemble.case_index
        group_configs = config_values["Trainer"]["Dataset"]["groups_src"]
        referenced_groups = {*dataset_config.groups_src, *iterate_strings(group_configs)}
        volume_digests, splits = {}, {}
        for case in case_index.case_names:
            with add_error_context(f"case {case}"):
                volume_digests[case] = {
                    group: _compute_volume_digest(case_index.open_volume(case, group))
                    for group in sorted(referenced_groups & case_index.list_groups(case))
                }
        for member in ensemble.members:
            training, validation = map(_summarize_cases, (member.train, member.validation))
            splits[str(member.index)] = {"training": training, "validation": validation}
        has_snapshots = any(member.snapshots > 1 for member in ensemble.members)
        snapshot_schedule = {"epochs": trainer_config.epochs, "max_time": trainer_config.max_time}
        return RunSettings(
            config=_flatten_config("", config_values),
            global_batch_size=dataset_config.batch_size * rank_count,
            rank_count=rank_count if dataset_config.shuffle_window else None,
            snapshot_schedule=snapshot_schedule if has_snapshots else None,
            volume_digests=volume_digests,
            splits=splits,
            defaults={
                key: _flatten_config(key, former_default)
                for key, value, _, former_default in _iterate_optional_keys("", ensemble.config)
                if value != {}  # An empty mapping has no entries to compare.
            },
        )

    @staticmethod
    def from_record(record: object) -> "RunSettings":
        """Validate a stored record of any supported format version."""
        return validate_section(RunSettings, SETTINGS_FORMAT.upgrade_record(record))

    def to_record(self) -> Record:
        """Return the stored record in the current format version."""
        return SETTINGS_FORMAT.add_version(self.to_dict())

    def find_former_defaults(self, config: Config) -> dict[str, Any]:
        """Return the overrides of `config` that restore the defaults of this saved run."""
        return {
            key: former_default
            for key, value, default, former_default in _iterate_optional_keys("", config)
            if value == default != former_default == self.config.get(key, former_default)
        }

    def is_same_run(self, saved_settings: "RunSettings | None") -> bool:
        """Return whether `check_same_run` would accept `saved_settings`."""
        return self._label_saved_values(saved_settings) == self._label_values()

    def check_same_run(self, saved_settings: "RunSettings | None", remedy: str) -> None:
        """Raise a PipelineError that lists each changed setting and ends with `remedy`."""
        saved_values = self._label_saved_values(saved_settings)
        check_values_match("the settings", saved_values, self._label_values(), remedy)

    def check_rank_settings(self, config: Config, member_index: int | None) -> None:
        """Compare these settings, and the keys that may change on resume, between the ranks."""
        trainer_dict, values = config.to_dict()["Trainer"], self._label_values()
        values |= {f"Trainer.{key}": trainer_dict[key] for key in _MUTABLE_KEYS["Trainer"].split()}
        values["strategy.checkpoint_interval"] = config.strategy.checkpoint_interval
        check_ranks_match(values | {"--member": member_index})

    def _label_values(self) -> dict[str, Any]:
        """Return the settings as a flat mapping, keyed by their labels in error messages."""
        values = self.config | {
            "global batch size": self.global_batch_size,
            "rank count with shuffle_window": self.rank_count,
            "snapshot schedule": self.snapshot_schedule,
        }
        for case, digests in self.volume_digests.items():
            values |= {f"{group} of case {case}": digest for group, digest in digests.items()}
        for index, split in self.splits.items():
            values |= {f"{name} cases of member {index}": split[name] for name in split}
        return values

    def _label_saved_values(self, saved_settings: "RunSettings | None") -> dict[str, Any]:
        """Label `saved_settings`, with the default of each config key that its release lacked."""
        if saved_settings is None:
            return {}
        values = saved_settings._label_values()
        for key, entries in self.defaults.items():
            if not any(f"{name}.".startswith(f"{key}.") for name in saved_settings.config):
                values |= entries
        return values


def compute_json_digest(content: Any) -> str:
    """Return the first 12 hexadecimal digits of the SHA-256 of `content` as JSON."""
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:12]


def check_values_match(subject: str, saved_values: Record, values: Record, remedy: str) -> None:
    """Raise a PipelineError that lists each changed value of `subject` and ends with `remedy`."""
    if lines := _format_differences({"saved": saved_values, "current": values}):
        raise PipelineError("\n".join([f"{subject} differ from the saved run:", *lines, remedy]))


def check_ranks_match(values: Record) -> None:
    """Raise a PipelineError on every rank if `values` differ between the ranks.

    `values` can differ because each machine reads a local copy of the config, code and data.
    """
    values = {key: value for key, value in values.items() if not key.endswith(".initial_weights")}
    sources = {"rank 0 has": run_on_rank_zero(lambda: values), f"rank {get_rank()} has": values}
    lines = _format_differences(sources) if get_rank() else []
    if lines := next(filter(None, all_gather_object(lines)), []):
        raise PipelineError("\n".join(["the settings differ between the ranks:", *lines]))


def _format_differences(values_by_source: Mapping[str, Record]) -> list[str]:
    """Return one line for each key whose value differs between the two sources."""

    def format_value(source: str, key: str) -> str:
        if key not in (record := values_by_source[source]):
            return f"{source} absent"
        return f"{source} {json.dumps(record[key], ensure_ascii=False, default=str)}"

    lhs, rhs = values_by_source.values()
    keys = [key for key in lhs | rhs if lhs.get(key, ...) != rhs.get(key, ...)]
    lines = [
        f"  {key}: {', '.join(format_value(source, key) for source in values_by_source)}"
        for key in keys[:_MAX_REPORTED_DIFFERENCES]
    ]
    return lines + [f"  and {len(keys) - len(lines)} more"] * (len(keys) > len(lines))


def _compute_volume_digest(volume: StoredVolume) -> str:
    """Return a digest that also changes with the structures that are declared as not drawn."""
    undrawn_labels = sorted(volume.undrawn_labels.items())
    return compute_json_digest(
        [volume.identity, undrawn_labels] if undrawn_labels else volume.identity
    )


def _summarize_cases(cases: Sequence[str]) -> CaseListSummary:
    digest, preview = compute_json_digest(list(cases)), format_names(cases, 3)
    return CaseListSummary(case_count=len(cases), digest=digest, preview=preview)


def _iterate_optional_keys(prefix: str, node: Any) -> Iterator[tuple[str, Any, Any, Any]]:
    """Yield the dotted key, value, default and former default of each compared optional key."""
    if not isinstance(node, ConfigSection | dict):
        return
    fields = type(node).model_fields if isinstance(node, ConfigSection) else {}
    for name, value in dict(node).items():
        if name in _MUTABLE_KEYS.get(prefix, "").split():
            continue
        key = f"{prefix}.{name}".lstrip(".")
        if name in fields and not fields[name].is_required():
            default = fields[name].get_default(call_default_factory=True)
            if not isinstance(default, ConfigSection):  # Each key of a section has a default.
                patterns = (pattern for pattern in FORMER_DEFAULTS if fnmatchcase(key, pattern))
                yield key, value, default, next(map(FORMER_DEFAULTS.get, patterns), default)
        yield from _iterate_optional_keys(key, value)


def _flatten_config(key: str, value: Any) -> dict[str, Any]:
    """Return the compared entries under `key` as JSON values, by dotted key."""
    if key.endswith(".initial_weights") and isinstance(value, str):
        return {key: "/".join(Path(value).parts[-3:])}
    if not isinstance(value, dict):
        return {key: json.loads(json.dumps(value))}
    entries = {key: list(value)} if key.endswith(_ORDERED_KEYS) else {}
    for child_key, child_value in value.items():
        if child_key not in _MUTABLE_KEYS.get(key, "").split():
            entries |= _flatten_config(f"{key}.{child_key}".lstrip("."), child_value)
    return entries
