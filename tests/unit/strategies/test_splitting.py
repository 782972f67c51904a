"""Strategies split the cases by patient and stratum, and report invalid settings."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import DATASET_KEY, train_and_load_weights, write_config, write_dataset

import pipeline
from pipeline import PipelineError
from pipeline.strategies.ensemble import load_ensemble
from pipeline.strategies.split_file import count_splits

RUN_DIRECTORY = Path("Checkpoints/RUN")
CASE_NAMES = [f"P{patient:02}_{scan}" for patient in range(12) for scan in "abc"[: 1 + patient % 3]]
SITE_BY_CASE = {case: "north" if int(case[1:3]) < 6 else "south" for case in CASE_NAMES}
CASE_TABLE = "case,patient,site\n" + "".join(
    f"{case},{case[:3]},{site}\n" for case, site in SITE_BY_CASE.items()
)
PATTERN_GROUPING = {"patient_pattern": r"^(P\d+)_"}
TABLE_GROUPING = {"case_table": "cases.csv", "patient_column": "patient"}
NNUNET_OVERRIDES = {f"{DATASET_KEY}.split_indexfile": "splits_final.json"}
LEAKING_CASES_KEY = f"{DATASET_KEY}.exclude_leaking_cases"


@pytest.fixture
def patient_store(tmp_path):
    """Prepare 24 cases of 12 patients, and write their case table."""
    pipeline.prepare(write_dataset(tmp_path / "dataset", CASE_NAMES, shape=(6, 6, 6)))
    (tmp_path / "cases.csv").write_text(CASE_TABLE)


def load_members(directory, strategy_config, overrides=None):
    config_path = write_config(directory, {"strategy": strategy_config} | (overrides or {}))
    return load_ensemble(config_path, None).members


def get_patients(cases):
    return {case[:3] for case in cases}


def read_split_file():
    return json.loads((RUN_DIRECTORY / "split_indices.json").read_text())


@pytest.mark.parametrize("grouping_config", [PATTERN_GROUPING, TABLE_GROUPING])
def test_folds_partition_cases_without_splitting_patients(tmp_path, patient_store, grouping_config):
    strategy_config = {"strategy_type": "kfold", "n_splits": 4, "n_repeats": 2} | grouping_config
    for seed in range(3):
        folds = load_members(tmp_path, strategy_config, {"Trainer.manual_seed": seed})
        for repetition in (folds[:4], folds[4:]):
            assert sorted(case for fold in repetition for case in fold.validation) == CASE_NAMES
        for fold in folds:
            assert sorted([*fold.train, *fold.validation]) == CASE_NAMES
            assert not get_patients(fold.train) & get_patients(fold.validation)
            assert len(fold.validation) == 6
        assert [fold.validation for fold in folds[:4]] != [fold.validation for fold in folds[4:]]
        assert len({fold.seed for fold in folds}) == 8


def test_strata_are_distributed_evenly(tmp_path, patient_store):
    strategy_config = TABLE_GROUPING | {"stratify_column": "site"}
    for seed in range(5):
        overrides = {"Trainer.manual_seed": seed}
        for fold in load_members(tmp_path, strategy_config | {"strategy_type": "kfold"}, overrides):
            assert Counter(map(SITE_BY_CASE.get, fold.validation)) == {"north": 4, "south": 4}
        (member,) = load_members(
            tmp_path, strategy_config, overrides | {f"{DATASET_KEY}.validation": 0.33}
        )
        sites = (SITE_BY_CASE[f"{patient}_a"] for patient in get_patients(member.validation))
        assert Counter(sites) == {"north": 2, "south": 2}


def test_duplicate_scans_are_in_same_subset_with_every_strategy(tmp_path, patient_store):
    shutil.copytree("dataset/P00_a", "dataset/Z99_a")
    pipeline.prepare("dataset")
    for strategy_type in ("kfold", "bootstrap", "deep_ensemble"):
        for seed in range(4):
            overrides = {"Trainer.manual_seed": seed, f"{DATASET_KEY}.validation": 0.4}
            for member in load_members(tmp_path, {"strategy_type": strategy_type}, overrides):
                for cases in (member.train, member.validation):
                    assert cases.count("P00_a") == cases.count("Z99_a")


def test_bootstrap_samples_patients_from_training_subset(tmp_path, patient_store):
    strategy_config = {"strategy_type": "bootstrap", "n_models": 40} | PATTERN_GROUPING
    overrides = {f"{DATASET_KEY}.validation": ["P02_a", "P02_b", "P02_c"]}
    members = load_members(tmp_path, strategy_config, overrides)
    for member in members:
        patient_counts = Counter(case[:3] for case in member.train if case.endswith("a"))
        assert (patient_counts.total(), patient_counts["P02"]) == (11, 0)
        assert all(member.train.count(case) == patient_counts[case[:3]] for case in CASE_NAMES)
    sampled_fraction = np.mean([len(get_patients(member.train)) / 11 for member in members])
    assert sampled_fraction == pytest.approx(1 - (10 / 11) ** 11, abs=0.05)


@pytest.mark.parametrize(
    "reformat_table",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n").replace(",", ";"),
        lambda text: "Patient,site,\n" + text,
        lambda text: "".join(",".join(line.split(",")[::-1]) + "\n" for line in text.split()),
        lambda text: "Our study\n\n" + text.replace(",", "\t") + "\n\t\t\n",
        lambda text: (
            text.replace(",", ", ").replace("patient", "Patient ").replace("P01_b, P", "P01_b, p")
        ),
        lambda text: "".join(',"' + line.replace(",", '","') + '"\n' for line in text.split()),
    ],
)
def test_case_table_dialects_produce_same_splits(tmp_path, patient_store, reformat_table):
    strategy_config = TABLE_GROUPING | {"strategy_type": "kfold", "stratify_column": "site"}
    expected_members = load_members(tmp_path, strategy_config)
    (tmp_path / "cases.csv").write_bytes(reformat_table(CASE_TABLE).encode())
    assert load_members(tmp_path, strategy_config) == expected_members


@pytest.mark.parametrize(
    ("strategy_config", "case_table_text", "error_pattern"),
    [
        ({"strategy_type": "kfolds"}, "", "Did you mean 'kfold'"),
        ({"n_splits": 3}, "", "n_splits: unknown key"),
        ({"strategy_type": "kfold", "n_splits": 1}, "", "n_splits: .*greater than or equal to 2"),
        ({"strategy_type": "kfold", "n_splits": 13} | PATTERN_GROUPING, "", "13 patients, got 12"),
        ({"patient_pattern": "_b"}, "", "no patient in the case name 'P00_a'"),
        (TABLE_GROUPING, CASE_TABLE.replace("P03_a,", "P3_a,"), "no row for P03_a"),
        (
            TABLE_GROUPING,
            CASE_TABLE.replace("P03_a,P03", "P03_a,"),
            "P03_a needs one value of 'patient'",
        ),
        (TABLE_GROUPING, CASE_TABLE.replace("P03_a,P03", "P03_a,#N/A"), "P03_a needs one value"),
        (
            TABLE_GROUPING,
            CASE_TABLE.replace(",P", ",").replace("P01_b,01", "P01_b,1"),
            "both 01 and 1",
        ),
        (
            {"strategy_type": "kfold", "n_models": 2},
            "",
            "n_models: unknown key. (?!Did you mean 'n_m)",
        ),
        (TABLE_GROUPING | {"stratify_column": "site"}, CASE_TABLE, "needs folds or a fraction"),
        (TABLE_GROUPING, CASE_TABLE + "P03_a,P04,north\n", "two values"),
        (TABLE_GROUPING, CASE_TABLE.replace("patient", "patinet"), "Did you mean 'patinet'"),
        ({"weight_init": "normal", "weight_init_params": {"gain": 2}}, "", "gain: unknown key"),
    ],
)
def test_invalid_strategy_is_reported(
    tmp_path, patient_store, strategy_config, case_table_text, error_pattern
):
    (tmp_path / "cases.csv").write_text(case_table_text)
    with pytest.raises(PipelineError, match=error_pattern):
        train_and_load_weights(tmp_path, {"strategy": strategy_config})


def test_validation_subset_that_splits_patient_is_rejected(tmp_path, patient_store):
    with pytest.raises(PipelineError, match="P01_a is held out, but P01_b has the same"):
        load_members(tmp_path, PATTERN_GROUPING, {f"{DATASET_KEY}.validation": "P01_a"})


def test_user_defined_strategy_determines_splits(tmp_path, store):
    (tmp_path / "custom.py").write_text(
        "from pipeline.strategies import Member\n"
        "def leave_one_out(study, member_count: int):\n"
        "    cases = study.train[:member_count]\n"
        "    return [Member(study.exclude_cases(study.train, [case]), [case]) for case in cases]\n"
    )
    strategy_config = {"strategy_type": "custom:leave_one_out", "member_count": 2}
    train_and_load_weights(tmp_path, {"strategy": strategy_config})
    splits = [(split["train"], split["validation"]) for split in read_split_file()["members"]]
    assert splits == [([1, 2, 3], [0]), ([0, 2, 3], [1])]
    # Prediction does not need the strategy's code, so it works without `trust_code`.
    assert len(pipeline.predict("dataset", RUN_DIRECTORY / "models/final.pth", "out")) == 4


def test_split_file_is_reused_or_rejected(tmp_path, store):
    bootstrap_config = {"strategy_type": "bootstrap"}
    train_and_load_weights(
        tmp_path, {"strategy": bootstrap_config, f"{DATASET_KEY}.validation": 0.25}
    )
    saved_document = read_split_file()
    reuse_overrides = {f"{DATASET_KEY}.split_indexfile": "splits.json", "Trainer.manual_seed": 7}

    def load_split_file_members(split_document, strategy_config, overrides=None):
        (tmp_path / "splits.json").write_text(json.dumps(split_document))
        return load_members(tmp_path, strategy_config, reuse_overrides | (overrides or {}))

    members = load_split_file_members(saved_document, bootstrap_config)
    assert [(member.train, member.validation) for member in members] == [
        (split["train_cases"], split["validation_cases"]) for split in saved_document["members"]
    ]
    for arguments, error_pattern in [
        (
            (saved_document, bootstrap_config | {"n_models": 2}),
            "splits for 3 members, and the strategy has 2",
        ),
        (
            (saved_document, bootstrap_config, {f"{DATASET_KEY}.subset": "0:3"}),
            "Only in the file: case3",
        ),
        (
            (saved_document, bootstrap_config, {f"{DATASET_KEY}.split_indexfile": "missing.json"}),
            "cannot read .*missing.json",
        ),
        ((saved_document | {"version": 2}, bootstrap_config), "split format 2"),
        (({"members": [{"train": [0, 4], "validation": []}]}, {}), "no index 4"),
        (({"members": [{"train": [0, 1], "validation": [1]}]}, {}), "case1 is listed for both"),
        (
            ({"members": [{"train": [0], "validation": [], "train_cases": ["case1"]}]}, {}),
            "its names",
        ),
    ]:
        with pytest.raises(PipelineError, match=error_pattern):
            load_split_file_members(*arguments)


def test_cases_missing_from_split_file_are_not_encoding_cases(tmp_path, store):
    splits = [{"train": [0, 0], "validation": [2]}, {"train": [1, 0], "validation": [2]}]
    (tmp_path / "splits.json").write_text(json.dumps({"members": splits}))
    overrides = {
        "strategy": {"strategy_type": "bootstrap", "n_models": 2},
        f"{DATASET_KEY}.split_indexfile": "splits.json",
    }
    ensemble = load_ensemble(write_config(tmp_path, overrides), None)
    assert ensemble.members[0].select_encoding_cases(ensemble.encoding_cases) == ["case0", "case1"]


def write_nnunet_splits(directory, validation_folds, cases=CASE_NAMES):
    folds = [{"train": sorted({*cases} - {*fold}), "val": fold} for fold in validation_folds]
    (directory / "splits_final.json").write_text(json.dumps(folds))
    return folds


def test_nnunet_folds_are_assigned_to_members(tmp_path, patient_store):
    folds = write_nnunet_splits(tmp_path, [CASE_NAMES[:6], CASE_NAMES[6:12], CASE_NAMES[12:]])
    assert count_splits(tmp_path / "splits_final.json") == 3
    members = load_members(tmp_path, {"strategy_type": "kfold"}, NNUNET_OVERRIDES)
    assert [{"train": member.train, "val": member.validation} for member in members] == folds

    subset_overrides = NNUNET_OVERRIDES | {f"{DATASET_KEY}.subset": "~P00_a"}
    members = load_members(tmp_path, {"strategy_type": "kfold"}, subset_overrides)
    assert (members[0].validation, members[2].train) == (CASE_NAMES[1:6], CASE_NAMES[1:12])

    with pytest.raises(PipelineError, match="strategy_type: kfold, n_splits: 3"):
        load_members(tmp_path, {}, NNUNET_OVERRIDES)
    write_nnunet_splits(tmp_path, [CASE_NAMES[:6]])
    (member,) = load_members(tmp_path, {"strategy_type": "snapshot_ensemble"}, NNUNET_OVERRIDES)
    assert member.validation == CASE_NAMES[:6]


@pytest.mark.parametrize(
    ("content", "error_pattern"),
    [
        ([], "expected .* or nnU-Net's"),
        ([["case0"]], "expected .* or nnU-Net's"),
        ([{"train": ["case0"]}], "fold 0: val"),
        ([{"train": ["case0"], "val": ["case9"]}], "has no case case9"),
        ([{"train": ["case0", "case1"], "val": ["case1"]}], "case1 is listed for both"),
    ],
)
def test_invalid_nnunet_splits_are_rejected(tmp_path, store, content, error_pattern):
    (tmp_path / "splits_final.json").write_text(json.dumps(content))
    with pytest.raises(PipelineError, match=error_pattern):
        load_members(tmp_path, {}, NNUNET_OVERRIDES | {LEAKING_CASES_KEY: True})


def test_leaking_fold_is_rejected_unless_its_leaking_cases_are_excluded(tmp_path):
    dataset_directory = write_dataset(tmp_path / "dataset", 4, shape=(6, 6, 6))
    shutil.copytree(dataset_directory / "case0", dataset_directory / "copy")
    cases = ["case0", "case1", "case2", "case3", "copy"]
    pipeline.prepare(dataset_directory)
    write_nnunet_splits(tmp_path, [cases[:2], cases[2:3], cases[3:]], cases)
    overrides = NNUNET_OVERRIDES | {"strategy.strategy_type": "kfold"}
    config_path = write_config(tmp_path, overrides)
    with pytest.raises(PipelineError, match=f"case0 is held out.*`{LEAKING_CASES_KEY}: true`"):
        load_ensemble(config_path, None)
    ensemble = load_ensemble(config_path, {LEAKING_CASES_KEY: True})
    assert [(member.train, member.validation) for member in ensemble.members] == [
        (["case2", "case3"], ["case0", "case1"]),
        (["case0", "case1", "case3", "copy"], ["case2"]),
        (["case1", "case2"], ["case3", "copy"]),
    ]
    assert "Fold 0 does not train on copy" in ensemble.grouping_description
    with pytest.raises(PipelineError, match="exclude_leaking_cases requires split_indexfile"):
        load_members(tmp_path, {}, {LEAKING_CASES_KEY: True})
