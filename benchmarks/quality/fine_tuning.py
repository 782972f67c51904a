"""Compares fine-tuning on 8 ACDC patients with training from scratch for the same time.

    python benchmarks/quality/fine_tuning.py ACDC WORK

The 20 validation patients of the first fold are the test set. Of the other 60, 8 are the small
dataset, and 52 train the source model. A model that exists in WORK is not trained again.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np

import pipeline

# With other names, `init --from-model` cannot reuse the source model's head.
RENAMED_LABELS = {"background": 0, "first": 1, "second": 2, "third": 3}


def split_patients(acdc_directory: Path) -> dict[str, list[str]]:
    fold = json.loads((acdc_directory / "splits_final.json").read_text())[0]
    training, test = (
        sorted({case.split("_")[0] for case in fold[key]}) for key in ("train", "val")
    )
    small = training[3::8] + training[-1:]  # The patients are sorted by diagnosis.
    return {"source": sorted({*training} - {*small}), "small": small, "test": test}


def prepare_subset(acdc_directory: Path, patients: list[str], directory: Path, **metadata) -> Path:
    """Return a store of `patients`, whose dataset.json has the additional keys `metadata`."""
    if not directory.exists():
        for name in ("imagesTr", "labelsTr"):
            (directory / name).mkdir(parents=True)
            paths = [
                p for p in (acdc_directory / name).iterdir() if p.name.split("_")[0] in patients
            ]
            for path in paths:
                (directory / name / path.name).symlink_to(path)
        record = json.loads((acdc_directory / "dataset.json").read_text())
        record |= {"numTraining": len(paths), **metadata}
        (directory / "dataset.json").write_text(json.dumps(record))
    return pipeline.prepare(directory)


def train_model(directory: Path, store_path: Path, *init_options: object) -> Path:
    """Plan a run, and train it on all cases of the store."""
    if not directory.exists():
        directory.mkdir()
        for arguments in (
            ["init", store_path, *init_options],
            ["train", "--config", "Config.yml", "--set", "Trainer.Dataset.validation=null"],
        ):
            command = [sys.executable, "-m", "pipeline", *map(str, arguments)]
            subprocess.run(command, cwd=directory, check=True)
    (model_path,) = directory.glob("Checkpoints/*/models/final.pth")
    return model_path


def score_model(model_path: Path, store_path: Path) -> np.ndarray:
    """Return the Dice of each test case and label."""
    directory = model_path.parents[3]
    pipeline.predict(store_path, model_path, directory / "test")
    scores = pipeline.evaluate(directory / "test", store_path, directory / "scores")
    assert not any(case["trained_on"] for case in scores["cases"].values())
    return np.array([[case["dice"][key] for key in "123"] for case in scores["cases"].values()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in ("acdc", "work"):
        parser.add_argument(name, type=lambda text: Path(text).resolve())
    parser.add_argument("--source-time", default="5min")
    parser.add_argument("--time", default="1min")
    options = parser.parse_args()
    work_directory, subsets = options.work, split_patients(options.acdc)
    stores = {}
    for name, patients in subsets.items():
        stores[name] = prepare_subset(options.acdc, patients, work_directory / name)
    for name in ("small", "test"):
        arguments = subsets[name], work_directory / f"renamed_{name}"
        stores[f"renamed_{name}"] = prepare_subset(options.acdc, *arguments, labels=RENAMED_LABELS)
    time_options = "--time", options.source_time
    source_path = train_model(work_directory / "source_model", stores["source"], *time_options)
    scores = {"source": score_model(source_path, stores["test"])}
    for name, prefix, init_options in (
        ("scratch", "", []),
        ("fine_tuned", "", ["--from-model", source_path]),
        ("new_head", "renamed_", ["--from-model", source_path]),
    ):
        directory, store_path = work_directory / f"{name}_{options.time}", stores[f"{prefix}small"]
        model_path = train_model(directory, store_path, "--time", options.time, *init_options)
        scores[name] = score_model(model_path, stores[f"{prefix}test"])
    for name, dice in scores.items():
        better_count = np.sum(dice.mean(1) > scores["scratch"].mean(1))
        cells = [name, *map("{:.3f}".format, [*dice.mean(0), dice.mean()]), str(better_count)]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
