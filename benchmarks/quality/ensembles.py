"""Compares the five strategies on Hippocampus, with the same total training time for each.

    python benchmarks/quality/ensembles.py HIPPOCAMPUS FOLD_1 WORK [--seconds 240]

Each strategy trains hippocampus.yml. The cases that FOLD_1 lists are held out from every member.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy.stats import spearmanr

import pipeline

CONFIG_PATH = Path(__file__).with_name("hippocampus.yml")
RUN_COUNT_BY_STRATEGY = {
    "single": 1,
    "kfold": 3,
    "bootstrap": 3,
    "deep_ensemble": 3,
    "snapshot_ensemble": 1,
}


def read_voxels(directory, file_stem):
    return sitk.GetArrayFromImage(sitk.ReadImage(next(directory.glob(f"{file_stem}.*"))))


def compute_calibration_error(confidences, is_correct, bin_count=15):
    bin_indices = np.minimum((confidences * bin_count).astype(int), bin_count - 1)
    return np.abs(np.bincount(bin_indices, confidences - is_correct)).sum() / len(bin_indices)


def evaluate_strategy(strategy, options):
    """Train, predict and evaluate with `strategy`, and return its row of the Markdown table."""
    work_directory, store_path = options.work_directory, options.work_directory / "hippocampus.zarr"
    overrides = {
        "Trainer.train_name": strategy,
        "Trainer.epochs": 1,
        # The epoch is longer than max_time, so that no time is spent on validation.
        "Trainer.steps_per_epoch": 100_000,
        "Trainer.max_time": options.seconds / RUN_COUNT_BY_STRATEGY[strategy],
        "Trainer.Dataset.dataset_filenames": [store_path],
        "Trainer.Dataset.validation": options.fold_path.resolve(),
        "strategy.strategy_type": strategy,
    }
    model_path = pipeline.train(
        CONFIG_PATH,
        overrides,
        checkpoints_dir=work_directory / "Checkpoints",
        statistics_dir=work_directory / "Statistics",
    )
    is_ensemble = strategy != "single"
    map_names = ["entropy", "mutual_information"] if is_ensemble else ["entropy"]
    output_directory = work_directory / strategy
    pipeline.predict(
        store_path,
        model_path,
        output_directory,
        cases=[str(options.fold_path)],
        probabilities=True,
        uncertainty=map_names,
        format="mha",
    )
    scores_directory = work_directory / f"{strategy} scores"
    scores = pipeline.evaluate(
        output_directory, store_path, scores_directory, compare=work_directory / "single"
    )

    confidences, correctness_masks, dice_errors, uncertainties = [], [], [], []
    for case_name, case_scores in scores["cases"].items():
        case_directory = output_directory / case_name
        predicted_labels = read_voxels(case_directory, "label")
        probabilities = read_voxels(case_directory, "label_probabilities")
        reference_labels = read_voxels(options.dataset_directory / "labelsTr", case_name)
        foreground_mask = (predicted_labels > 0) | (reference_labels > 0)
        confidences.append(probabilities.max(axis=-1)[foreground_mask])
        correctness_masks.append((predicted_labels == reference_labels)[foreground_mask])
        dice_errors.append(1 - np.mean(list(case_scores["dice"].values())))
        map_sums = [
            read_voxels(case_directory, f"label_{map_name}").sum() for map_name in map_names
        ]
        uncertainties.append(np.divide(map_sums, max(1, np.count_nonzero(predicted_labels))))
    correlations = [
        f"{spearmanr(case_uncertainties, dice_errors).statistic:.2f}"
        for case_uncertainties in np.transpose(uncertainties)
    ]
    calibration_error = compute_calibration_error(
        np.concatenate(confidences), np.concatenate(correctness_masks)
    )
    dice_difference = scores["comparison"]["overall"]["dice"]
    difference_cell = "{:+.4f} [{:+.4f}, {:+.4f}]".format(
        dice_difference["mean"], *dice_difference["ci95"]
    )
    member_records = (json.loads(path.read_text()) for path in model_path.parent.glob("*.json"))
    row_cells = [
        f"`{strategy}`",
        f"{sum(record['step'] for record in member_records):,}",
        f"{scores['held_out']['mean']:.4f}",
        difference_cell if is_ensemble else "",
        f"{calibration_error:.3f}",
        *[*correlations, ""][:2],
    ]
    return f"| {' | '.join(row_cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "dataset_directory", type=Path, help="Task04 of the Medical Segmentation Decathlon"
    )
    parser.add_argument("fold_path", type=Path, help="a file with the names of the held-out cases")
    parser.add_argument(
        "work_directory", type=lambda path: Path(path).resolve(), help="a new directory"
    )
    parser.add_argument("--seconds", type=float, default=240, help="training time per strategy")
    options = parser.parse_args()
    pipeline.prepare(options.dataset_directory, options.work_directory / "hippocampus.zarr")
    table_rows = [evaluate_strategy(strategy, options) for strategy in RUN_COUNT_BY_STRATEGY]
    print(
        "| Strategy | Steps | Dice | Minus `single` [95% CI] | ECE | Entropy | Mutual information |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|", *table_rows, sep="\n")


if __name__ == "__main__":
    main()
