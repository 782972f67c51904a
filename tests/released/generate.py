"""Write the compatibility fixtures of a release, with that release's code.

    PYTHONPATH=CHECKOUT:CHECKOUT/tests python generate.py CHECKOUT tests/released/VERSION

Existing fixtures are never rewritten. The imports from `pipeline` and `helpers`, and the embedded
source, use the Python names of release commit 54c0842.
"""

import hashlib
import os
import re
import shutil
import signal
import sys
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pipeline
from helpers import CT, DATA, write_config, write_dataset
from pipeline.errors import Interrupted
from pipeline.io.nodes import read_group, write_group
from pipeline.training.trainer import Trainer

RUN_DIRECTORY = Path("Checkpoints/RUN")
INTERRUPTED_STEP = 14

# With the code blocks of docs/extending.md, this uses every Python name that the page shows.
SUBCLASSES_SOURCE = """\
from dataclasses import dataclass

import numpy as np

from pipeline.augment import Intensity, Spatial
from pipeline.strategies import Member
from pipeline.transforms import Normalize, Transform


class Window(Transform):
    def apply(self, volume, context):
        return Normalize(source_min=-20, source_max=320).apply(volume, context)


@dataclass(frozen=True, kw_only=True)
class Jitter(Spatial):
    def matrix(self, random, frame):
        return np.eye(3) * random.uniform(0.9, 1.1)

    def shifts(self, random, frame):
        return np.full((3, 4, 4, 4), random.uniform(-0.2, 0.2), np.float32)

    @property
    def reach(self):
        return 1.1, 0.2


@dataclass(frozen=True, kw_only=True)
class Offset(Intensity):
    def apply(self, voxels, random, frame, group):
        voxels += random.uniform(-0.1, 0.1)


def cross_validate(study):
    assert study.train == list(study.cases) == list(study.patients)
    assert not study.validation and not study.strata
    folds = study.folds(2)
    first, second = (folds[index] for index in study.random.permutation(2))
    return [
        Member(first, second, fit_on="all but validation", snapshots=1),
        Member(train=second, validation=first, fit_on="train and validation"),
    ]
"""


def prepare_store(case_count: int) -> None:
    directory = write_dataset(Path("dataset"), case_count, shape=(6, 7, 8), spacing=(0.5, 1, 2))
    store_path = pipeline.prepare(directory)
    write_group(store_path, read_group(store_path) | {"source": ["../dataset"]})
    shutil.rmtree(directory)


def write_documented_code() -> None:
    page_path = Path(pipeline.__file__).parents[1] / "docs/extending.md"
    for code_block in re.findall(r"```python\n(.*?)```", page_path.read_text(), re.DOTALL):
        Path(code_block.split()[1]).write_text(code_block)


def write_probabilities(store_path: str, model_path: Path) -> None:
    pipeline.predict(store_path, model_path, "out", probabilities=True, trust_code=True, cpu=True)
    shutil.move("out/case0/SEG_probabilities.mha", "probabilities.mha")
    shutil.rmtree("out")


def write_resumed_model(overrides: dict[str, int]) -> None:
    """Resume a copy of the run, and retain only the resulting model."""
    with tempfile.TemporaryDirectory() as directory:
        checkpoints_copy_path = shutil.copytree("Checkpoints", Path(directory, "Checkpoints"))
        directory_options = {"checkpoints_dir": checkpoints_copy_path, "statistics_dir": directory}
        shutil.move(
            pipeline.resume("Config.yml", overrides, cpu=1, **directory_options), "resumed.pth"
        )


def write_base_fixture() -> None:
    """Write a store and a finished k-fold run. The other fixtures are its subdirectories."""
    prepare_store(2)
    overrides = {
        f"{CT}.transforms": {"Standardize": {"scope": "dataset"}},
        f"{DATA}.Patch.patch_size": [4, 4, 4],
        "Trainer.ema_decay": 0.5,
        "Trainer.Model.Conv3d.schedulers": {"StepLR": {"step_size": 1}},
        "strategy": {"strategy_type": "kfold", "n_splits": 2},
    }
    write_probabilities("dataset.zarr", pipeline.train(write_config(Path(), overrides), cpu=1))
    write_resumed_model({"Trainer.epochs": 2})


def write_precomputed_fixture() -> None:
    """Write one precomputed volume for each type of cache key, and the batch read from them."""
    prepare_store(1)
    write_documented_code()
    for name in ("changes", "network", "loss", "splits"):
        Path(f"{name}.py").unlink()
    resample_config = {"Resample": {"like": "builtin"}}
    image_chains = {
        "builtin": [{"Clip": {"max_value": 250}}, {"Resample": {"spacing": [0.8, 1.1, 2.3]}}],
        "monai": [resample_config, {"GaussianSmooth": {"sigma": 0.5}}],
        "user": [resample_config, {"stages:BoxMean": {"radius": 1}}],
    }
    image_groups = {name: {"transforms": chain} for name, chain in image_chains.items()}
    label_groups = {"SEG": {"is_input": False, "transforms": ["Dilate", resample_config]}}
    source_groups = {"CT": {"groups_dest": image_groups}, "SEG": {"groups_dest": label_groups}}
    overrides = {f"{DATA}.groups_src": source_groups, f"{DATA}.Patch": {}, f"{DATA}.batch_size": 1}
    pipeline.prepare(config=write_config(Path(), overrides))
    batch = pipeline.loader("Config.yml").batch(0)
    np.savez_compressed("batch.npz", **{name: tensor.numpy() for name, tensor in batch.items()})


def write_predictions_fixture() -> None:
    """Write the predictions of one member, so that one case is held out, and their metrics."""
    model_path = Path("..", RUN_DIRECTORY, "models/final.pth")
    pipeline.predict("../dataset.zarr", model_path, "out", members=[0], mirror="z", cpu=True)
    pipeline.evaluate("out", "../dataset.zarr", "scores")
    shutil.move("scores/metrics.json", "metrics.json")
    shutil.rmtree("scores")


def write_unfinished_fixture() -> None:
    """Write an interrupted run from an `init` config with fewer filters and no time limit."""
    config_path = pipeline.init("../dataset.zarr", time="2s", cpu=True)
    config_text = config_path.read_text()
    replacements = {"filters": "[8, 8, 8]", "epochs": 2, "max_time": "null", "autocast": "false"}
    for key, value in replacements.items():
        config_text = re.sub(rf"(?m)^( +{key}): .*", rf"\1: {value}", config_text)
    config_path.write_text(config_text)
    original_step = Trainer.step

    def run_step_and_signal(trainer: Trainer, batch: object) -> None:
        original_step(trainer, batch)
        if trainer.clock.step == INTERRUPTED_STEP:
            signal.raise_signal(signal.SIGTERM)

    with mock.patch.object(Trainer, "step", run_step_and_signal), suppress(Interrupted):
        pipeline.train(config_path, cpu=1)
    write_resumed_model({})
    for checkpoint_path in Path("Checkpoints/SEG/checkpoints").iterdir():
        if not checkpoint_path.name.endswith(f"_step_{INTERRUPTED_STEP}_full.pth"):
            checkpoint_path.unlink()


def write_user_code_fixture() -> None:
    """Write a run that uses every extension point, with member 0 trained, and its final model."""
    write_documented_code()
    Path("splits.py").unlink()
    Path("subclasses.py").write_text(SUBCLASSES_SOURCE)
    loss_configs = {"SEG": {"criterions_loader": {"loss:Focal": {"gamma": 2}}}}
    network_config = {
        "classes": 3,
        "optimizer": {"name": "SGD", "lr": 0.1, "momentum": 0.5},
        "outputs_criterions": {"output": {"targets_criterions": loss_configs}},
    }
    augmentations = ["subclasses:Jitter", "subclasses:Offset", {"changes:Invert": {"prob": 0.1}}]
    overrides = {
        "Trainer.Model": {"classpath": "network:Net", "Net": network_config},
        "Trainer.EarlyStopping": {"patience": 3},
        f"{DATA}.dataset_filenames": ["../dataset.zarr"],
        f"{CT}.transforms": ["subclasses:Window", {"stages:BoxMean": {"radius": 1}}],
        f"{DATA}.augmentations.own.data_augmentations": augmentations,
        f"{DATA}.Patch.patch_size": [4, 4, 4],
        f"{DATA}.shuffle_window": 1,
        "strategy.strategy_type": "subclasses:cross_validate",
    }
    pipeline.train(write_config(Path(), overrides), member=0, cpu=1)
    write_resumed_model({})
    write_probabilities("../dataset.zarr", Path("resumed.pth"))


def remove_host_metadata(root: Path) -> None:
    """Remove the files that contain the hostname, and replace absolute paths."""
    for pattern in (".lock*", "events.out.tfevents.*"):
        for path in list(root.rglob(pattern)):
            path.unlink()
    for path in root.rglob("config.yml"):
        config_text = re.sub(rf"{re.escape(str(root))}/\w+/\.\.", "../../..", path.read_text())
        path.write_text(config_text.replace(str(root), "../.."))
    for path in root.rglob(".finished.json"):
        path.write_text(path.read_text().replace(str(root), "/data"))
    for path in filter(Path.is_file, root.rglob("*")):
        for prefix in (root, Path(pipeline.__file__).parents[1], sys.prefix):
            assert os.fsencode(prefix) not in path.read_bytes(), f"{path} contains {prefix}"


def write_checksums(root: Path) -> None:
    paths = sorted(set(filter(Path.is_file, root.rglob("*"))) - {root / "SHA256SUMS"})
    lines = (
        f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.relative_to(root)}\n"
        for path in paths
    )
    (root / "SHA256SUMS").write_text("".join(lines))


def write_missing_fixtures(checkout: Path, root: Path) -> None:
    assert Path(pipeline.__file__).is_relative_to(checkout), f"imported {pipeline.__file__}"
    sys.dont_write_bytecode = True
    for name, write_fixture in {
        "": write_base_fixture,
        "precomputed": write_precomputed_fixture,
        "predictions": write_predictions_fixture,
        "unfinished": write_unfinished_fixture,
        "user_code": write_user_code_fixture,
    }.items():
        if not (directory := root / name).exists():
            directory.mkdir(parents=True)
            with chdir(directory):
                write_fixture()
    remove_host_metadata(root)
    write_checksums(root)


if __name__ == "__main__":
    write_missing_fixtures(*(Path(argument).resolve() for argument in sys.argv[1:]))
