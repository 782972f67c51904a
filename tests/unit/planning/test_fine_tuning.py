"""`init --from-model`. An untrained copy of the planned network must behave like its source."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
import yaml
from bundle_helpers import (
    ARGMAX,
    INVERT_LINEAR,
    LOAD,
    ORIENT,
    SCALE,
    SPACING,
    create_config,
    describe_transform,
    predict_with_monai,
    write_bundle,
    write_scan,
)
from helpers import (
    CONV_KEY,
    CT_KEY,
    DATASET_KEY,
    SEG_KEY,
    assert_identical,
    build_model_overrides,
    create_phantom,
    load_checkpoint,
    load_member_weights,
    read_metrics,
    read_sitk_voxels,
    write_config,
    write_sitk_image,
)
from nnunet_helpers import create_channels, create_plans, predict_reference, write_results
from planning_helpers import SHORT_RUN_OVERRIDES, create_cases, get_transforms, plan_config

import pipeline
from pipeline.core.errors import PipelineError
from pipeline.models.model_file import load_model, save_model

pytestmark = pytest.mark.usefixtures("fixed_hardware")

SHAPE = 8, 12, 16
TUNING_KEYS = (
    "tune_windows",
    "tune_postprocessing",
    "tune_mirroring",
    "save_validation",
    "plot_progress",
)
FAST_OVERRIDES = {f"Trainer.{key}": False for key in TUNING_KEYS}
LABEL_NAMES = {"background": 0, "liver": 1, "tumor": 2}


def prepare_store(name, seeds=range(3), channels=("CT",), labels=LABEL_NAMES, **options):
    """Prepare a dataset in nnU-Net's layout. Every channel has the same phantom."""
    values = sorted({int(value) for entry in labels.values() for value in np.ravel(entry)} - {0})
    shape = options.pop("shape", SHAPE)
    for seed in seeds:
        image, label_map = create_phantom(seed, shape, values)
        for index in range(len(channels)):
            write_sitk_image(Path(name, "imagesTr", f"case{seed}_{index:04}.mha"), image, **options)
        write_sitk_image(Path(name, "labelsTr", f"case{seed}.mha"), label_map, **options)
    description = {"channel_names": dict(enumerate(channels)), "labels": labels}
    Path(name, "dataset.json").write_text(json.dumps(description | {"file_ending": ".mha"}))
    return pipeline.prepare(name)


def train_source(store, overrides=None, inputs=("image",)):
    """Train a 1x1x1 convolution on groups that are standardized by the dataset's statistics."""
    section = {"transforms": {"Standardize": {"scope": "dataset"}}}
    groups = {name: {"groups_dest": {name: section}} for name in inputs}
    groups["label"] = {"groups_dest": {"label": {"is_input": False}}}
    settings = FAST_OVERRIDES | {
        f"{DATASET_KEY}.dataset_filenames": [str(store)],
        f"{DATASET_KEY}.groups_src": groups,
        f"{DATASET_KEY}.Patch.patch_size": [8, 8, 8],
        f"{CONV_KEY}.in_channels": "auto",
        f"{CONV_KEY}.out_channels": "auto",
    }
    return pipeline.train(write_config(Path(), settings | (overrides or {})), cpu=1)


def plan_fine_tuning(store, model_path, **options):
    """Return the `Trainer` section and the network's section of the config Tuning.yml."""
    options = {"output": "Tuning.yml", "time": "20s", "overwrite": True} | options
    config = yaml.safe_load(pipeline.init(store, from_model=model_path, **options).read_text())
    _, section = config["Trainer"]["Model"].values()
    return config["Trainer"], section


def train_without_updates(config_path="Tuning.yml"):
    """Train a planned config with a learning rate of 0, and return the path of the model."""
    _, class_name = yaml.safe_load(Path(config_path).read_text())["Trainer"]["Model"]
    overrides = {f"Trainer.Model.{class_name}.optimizer.lr": 0, "Trainer.steps_per_epoch": 1}
    return pipeline.train(
        config_path, FAST_OVERRIDES | SHORT_RUN_OVERRIDES | overrides, cpu=1, overwrite=True
    )


def predict_case(store, model_path, case="case0", **options):
    output_directory = Path("out", model_path.parts[-3])
    pipeline.predict(store, model_path, output_directory, cases=[case], overwrite=True, **options)
    (path,) = (output_directory / case).glob("[!.]*")
    return read_sitk_voxels(path)


def test_longer_plan_rejects_the_model_and_from_model_continues_it(capsys):
    source_config = plan_config(create_cases(5, (16, 16, 16)), time="2s")
    source_path = pipeline.train("Config.yml", FAST_OVERRIDES | SHORT_RUN_OVERRIDES, cpu=1)
    long_config = plan_config(time="10min")
    overrides = {f"Trainer.Model.{list(long_config['Model'])[1]}.initial_weights": str(source_path)}
    with pytest.raises(PipelineError, match="init STORE --from-model MODEL"):
        pipeline.train("Config.yml", overrides | {"Trainer.train_name": "LONG"}, cpu=1)

    config, section = plan_fine_tuning("dataset.zarr", source_path, time="10min")
    _, source_section = source_config["Model"].values()
    assert config["Dataset"]["Patch"] == source_config["Dataset"]["Patch"]
    assert section["filters"] == source_section["filters"]
    assert section["optimizer"]["lr"] < list(long_config["Model"].values())[1]["optimizer"]["lr"]
    assert section["warmup_steps"] > 100
    assert (config["max_time"], config["train_name"]) == ("10min", "SEG_fine_tuned")
    scores = json.loads((source_path.parents[1] / "scores.json").read_text())
    assert config["Dataset"]["validation"] == list(scores["rows"]["member 0"]["cases"])

    capsys.readouterr()
    model_path = train_without_updates()
    assert "no matching tensor" not in capsys.readouterr().out
    assert_identical(load_member_weights(model_path), load_member_weights(source_path))
    assert plan_fine_tuning("dataset.zarr", model_path)[0]["train_name"] == "SEG_fine_tuned_2"


def test_head_retains_the_labels_with_equal_names():
    source_path = train_source(prepare_store("source"))
    examples = [
        ({"bg": 0, "Liver": 1, "tumor": 2}, None),
        ({"background": 0, "tumor": 1, "liver": 2}, [0, 2, 1]),
        ({"background": 0, "kidney": 1, "cyst": 2}, [None, None, None]),
        ({"background": 0, "liver": 4}, [0, 1]),
        ({"background": 0, "liver": [1, 2], "tumor": 2}, [None, None]),
        ({"background": 0, "vessel": 3, "tumor": 7}, [0, None, 2]),
    ]
    for index, (labels, expected_channels) in enumerate(examples):
        _, section = plan_fine_tuning(prepare_store(f"new{index}", [3], labels=labels), source_path)
        assert section.get("initial_output_channels") == expected_channels, labels
    source_biases = load_member_weights(source_path)["bias"].tolist()
    biases = load_member_weights(train_without_updates())["bias"].tolist()
    assert biases[::2] == source_biases[::2] and biases[1] not in source_biases


@pytest.mark.parametrize(
    "overrides",
    [
        {f"{CONV_KEY}.regions": {"organ": [1, 2], "lesion": [2]}, f"{CONV_KEY}.optimizer.lr": 0.5},
        {f"{DATASET_KEY}.Patch": {"patch_size": [1, 8, 8], "extend_slice": 2}}
        | build_model_overrides("torch.nn:Conv2d", in_channels=3, out_channels=3, kernel_size=1),
    ],
    ids=["regions", "2.5d"],
)
def test_repeated_image_gives_the_prediction_of_the_source(overrides):
    source_path = train_source(source_store := prepare_store("source"), overrides)
    store = prepare_store("new", channels=("CT", "CT"))
    _, section = plan_fine_tuning(store, source_path)
    assert "initial_output_channels" not in section
    expected = predict_case(source_store, source_path)
    assert len(np.unique(expected)) > 1
    assert (predict_case(store, train_without_updates()) == expected).mean() > 0.999


def test_inputs_are_matched_by_modality_and_the_remaining_weights_are_summed(capsys):
    inputs = "image_0000", "image_0001", "image_0002"
    source_path = train_source(
        prepare_store("source", channels=("T1", "T2", "FLAIR")), inputs=inputs
    )
    for seed in range(3, 6):
        for name, voxels in zip(
            ("FLAIR", "T1", "SEG"), np.repeat(create_phantom(seed, SHAPE), [2, 1], 0), strict=True
        ):
            write_sitk_image(Path("new", f"case{seed}", f"{name}.mha"), voxels)
    config, _ = plan_fine_tuning(pipeline.prepare("new"), source_path)
    assert "matched by value" in " ".join(capsys.readouterr().out.split())
    assert list(config["Dataset"]["groups_src"]) == ["T1", "FLAIR", "SEG"]
    t1, t2, flair = load_member_weights(source_path)["weight"].unbind(1)
    weight = load_member_weights(train_without_updates())["weight"]
    torch.testing.assert_close(weight, torch.stack([t1 + t2, flair], 1))


def test_other_modality_has_its_own_normalization_and_the_geometry_of_the_model(capsys):
    source_path = train_source(prepare_store("source", spacing=(2, 2, 3)))
    geometry = {"spacing": (1, 1, 1.5), "direction": np.diag([-1, -1, 1]), "shape": (16, 16, 16)}
    config, _ = plan_fine_tuning(prepare_store("new", range(3, 6), ["MR"], **geometry), source_path)
    assert get_transforms(config, "image") == {
        "Canonical": {"orientation": "LPS"},
        "Standardize": {},
        "Resample": {"spacing": [2, 2, 3]},
    }
    assert "because it is MR, not CT" in " ".join(capsys.readouterr().out.split())
    signature = load_checkpoint(train_without_updates())["signature"]
    assert signature["dataset"]["spacings"] == [[3, 2, 2], [3, 2, 2]]


def test_synthesis_model_is_continued_or_gets_a_segmentation_head(store):
    groups = {
        name: {
            "groups_dest": {
                name: {
                    "is_input": name == "CT",
                    "transforms": {"Standardize": {"scope": "dataset"}},
                }
            }
        }
        for name in ("CT", "MR")
    }
    for seed in range(4):
        write_sitk_image(Path("dataset", f"case{seed}", "MR.mha"), 900 - create_phantom(seed)[0])
    store = pipeline.prepare("dataset")
    overrides = {f"{DATASET_KEY}.groups_src": groups, f"{CONV_KEY}.out_channels": 1}
    source_path = pipeline.train(write_config(Path(), overrides), cpu=1)
    plan_fine_tuning(store, source_path)
    expected = predict_case(store, source_path)
    np.testing.assert_allclose(predict_case(store, train_without_updates()), expected, rtol=1e-4)
    _, section = plan_fine_tuning(store, source_path, target="SEG", inputs="CT")
    assert section["initial_output_channels"] == [None] * 3


def test_imported_nnunet_model_retains_its_preprocessing(capsys):
    schemes = "CTNormalization", "ZScoreNormalization"
    plans = create_plans(is_residual=True, schemes=schemes)
    results = write_results("results", plans | {"transpose_forward": [0, 2, 1]})
    source_path = pipeline.import_model(results, "imported.pth")
    channels, spacing = create_channels((10, 18, 20), 2), (1.1, 0.9, 1.6)
    scans = {
        "first": channels[0],
        "second": channels[1],
        "SEG": np.digitize(channels[0], [90, 110]).astype(np.uint8),
    }
    for name, voxels in scans.items():
        write_sitk_image(Path("new", "case0", f"{name}.mha"), voxels, spacing=spacing)
    plan_fine_tuning(store := pipeline.prepare("new"), source_path, target="SEG")
    assert "does not record its training cases" in " ".join(capsys.readouterr().out.split())
    model = load_model(model_path := train_without_updates())
    assert b"imported.pth" not in model_path.read_bytes()
    save_model(model_path, model.replace_windows(load_model(source_path).signature.windows))
    expected = predict_reference(results, channels, spacing[::-1])
    assert (predict_case(store, model_path) == expected).mean() > 0.999


@pytest.mark.filterwarnings("ignore:monai.transforms.spatial.dictionary:FutureWarning")
def test_imported_bundle_retains_its_preprocessing():
    crop = describe_transform("CropForegroundd", source_key="image")
    preprocessing = *LOAD, crop, ORIENT, SPACING, SCALE
    bundle = write_bundle(Path("bundle"), create_config(preprocessing, (INVERT_LINEAR, ARGMAX)))
    source_path = pipeline.import_model(bundle, "imported.pth")
    scan = nibabel.load(scan_path := write_scan(Path("new/case0/image.nii.gz")))
    labels = np.digitize(scan.get_fdata(), [50, 100]).astype(np.uint8)
    nibabel.save(nibabel.Nifti1Image(labels, scan.affine), "new/case0/SEG.nii.gz")
    plan_fine_tuning(store := pipeline.prepare("new"), source_path)
    model = load_model(model_path := train_without_updates())
    save_model(model_path, model.replace_windows(load_model(source_path).signature.windows))
    expected = predict_with_monai(bundle, {"image": str(scan_path)})
    assert (expected == predict_case(store, model_path).T).mean() > 0.999


def test_each_fold_starts_from_its_member_and_is_scored_on_unseen_cases():
    store = prepare_store("source", range(4))
    source_path = train_source(store, {"strategy": {"strategy_type": "kfold", "n_splits": 2}})
    plan_fine_tuning(store, source_path, folds=2)
    model_path = train_without_updates()
    for index in range(2):
        assert_identical(
            load_member_weights(model_path, index), load_member_weights(source_path, index)
        )
    scores = json.loads((model_path.parents[1] / "scores.json").read_text())
    assert len(scores["rows"]["out of fold"]["cases"]) == 4


def test_validation_excludes_the_training_cases_of_a_checkpoint(capsys):
    source_path = train_source(source_store := prepare_store("source", range(4)))
    checkpoint_path = next(source_path.parents[1].glob("checkpoints/*_full.pth"))
    config, _ = plan_fine_tuning(prepare_store("new", range(5)), checkpoint_path)
    assert config["Dataset"]["validation"] == ["case4"]
    assert "the run trains on no new case" in " ".join(capsys.readouterr().out.split())
    config, _ = plan_fine_tuning(source_store, checkpoint_path)
    assert config["Dataset"]["validation"] is None
    assert "there is no validation" in " ".join(capsys.readouterr().out.split())
    overrides = FAST_OVERRIDES | SHORT_RUN_OVERRIDES | {f"{DATASET_KEY}.validation": ["case1"]}
    pipeline.train("Tuning.yml", overrides, cpu=1)
    assert "validation metrics are too optimistic" in " ".join(capsys.readouterr().out.split())


def test_validation_metrics_omit_the_training_cases_of_the_source_also_after_resuming():
    source_path = train_source(prepare_store("source", range(2)))
    plan_fine_tuning(prepare_store("new", range(4)), source_path)
    overrides = FAST_OVERRIDES | SHORT_RUN_OVERRIDES | {f"{CONV_KEY}.optimizer.lr": 0}
    losses = []
    for name, cases in {"unseen": ["case3"], "mixed": ["case0", "case3"]}.items():
        overrides |= {"Trainer.train_name": name, f"{DATASET_KEY}.validation": cases}
        pipeline.train("Tuning.yml", overrides, cpu=1)
        pipeline.resume("Tuning.yml", overrides | {"Trainer.epochs": 2}, cpu=1)
        losses.append([record.get("validation/loss") for record in read_metrics(name)])
    assert losses[0] == losses[1]
    assert len(list(filter(None, losses[0]))) == 2


def test_embedded_code_needs_trust_and_is_written_beside_the_config(store):
    source_text = "from torch import nn\nclass Net(nn.Conv3d): pass\n"
    Path("network.py").write_text(source_text)
    overrides = build_model_overrides("network:Net", in_channels=1, out_channels=3, kernel_size=1)
    overrides[f"{CT_KEY}.transforms"] = ["Normalize", "Standardize", "Normalize"]
    overrides[f"{SEG_KEY}.transforms"] = {}
    source_path = pipeline.train(write_config(Path(), overrides), cpu=1)
    with pytest.raises(PipelineError, match="--trust-code"):
        plan_fine_tuning(store, source_path, output="other/Tuning.yml")
    assert not Path("other").exists()
    plan_fine_tuning(store, source_path, output="other/Tuning.yml", trust_code=True)
    model_path = train_without_updates("other/Tuning.yml")
    assert_identical(load_member_weights(model_path), load_member_weights(source_path))
    Path("network.py").write_text("# The user has edited this file.")
    with pytest.raises(PipelineError, match=r"network\.py differs"):
        plan_fine_tuning(store, source_path, trust_code=True)
    assert not Path("Tuning.yml").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"optimizer": {"name": "fractions:Fraction"}}, "optimizer are config keys"),
        ({"padding": {"<<": {"classpath": "fractions:Fraction"}}}, "no YAML form"),
        ({"padding": {"class": "fractions:Fraction"}}, "--trust-code"),
    ],
)
def test_untrusted_model_cannot_put_a_class_path_in_the_config(store, arguments, message):
    content = load_checkpoint(pipeline.train(write_config(Path()), cpu=1))
    content["signature"]["model"]["arguments"] |= arguments
    torch.save(content, "edited.pth")
    with pytest.raises(PipelineError, match=message):
        plan_fine_tuning(store, "edited.pth")


def test_channels_that_a_transform_computes_retain_their_weights(store):
    overrides = {
        f"{CT_KEY}.transforms": {"RepeatChannel": {"repeats": 2}},
        f"{CONV_KEY}.in_channels": 2,
    }
    _, section = plan_fine_tuning(store, pipeline.train(write_config(Path(), overrides), cpu=1))
    assert "initial_input_channels" not in section


def test_checkpoint_of_nnunet_is_rejected_with_the_import_command(store):
    torch.save({"network_weights": {"bias": torch.zeros(1)}, "_best_ema": np.float64(1)}, "a.pth")
    with pytest.raises(PipelineError, match=r"a\.pth is not a pipeline model.*`pipeline import`"):
        plan_fine_tuning(store, "a.pth")


def test_3d_model_rejects_2d_images():
    source_path = train_source(prepare_store("source"))
    with pytest.raises(PipelineError, match="A 2D image cannot train"):
        plan_fine_tuning(prepare_store("new", shape=(1, 16, 16)), source_path)
