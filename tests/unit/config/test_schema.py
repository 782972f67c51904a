"""Error messages for invalid configs."""

import pytest
from helpers import CT_KEY, build_model_overrides, write_config

import pipeline
from pipeline import PipelineError

CONV_ARGUMENTS = {"in_channels": 1, "out_channels": 3, "kernel_size": 1}
CRITERIA_KEY = "Trainer.Model.Conv3d.outputs_criterions.output.targets_criterions"


@pytest.mark.parametrize(
    ("overrides", "error_pattern"),
    [
        ({"Trainer.epoch": 2}, r"Trainer\.epoch: unknown key. Did you mean 'epochs'"),
        ({"Trainer.Dataset.Patch.size": 2}, r"Dataset\.Patch\.size: .*'patch_size'"),
        ({"Trainer.epochs": True}, r"Trainer\.epochs: expected a number"),
        ({"Trainer.epochs": 2.5}, r"Trainer\.epochs: .*integer.*2\.5"),
        ({"Trainer.max_time": "soon"}, "a duration such as"),
        ({"Trainer.train_name": "../x"}, "file name"),
        ({"Trainer.steps_per_epoch": 5}, "requires `sampling: random`"),
        ({"Trainer.Dataset.Patch.foreground": 0.5}, "requires `sampling: random`"),
        ({"Trainer.Dataset.Patch.overlap": 16}, "not less than the patch"),
        ({"Trainer.Dataset.Patch.overlap": False}, "overlap False: expected a voxel count"),
        ({"Trainer.Dataset.Patch.overlap": "150%"}, "overlap 150%: expected a voxel count"),
        ({"Trainer.data_log": "CT/IMAGES"}, r"Trainer\.data_log: 'CT/IMAGES' is not <group"),
        ({"strategy.patient_pattern": "("}, "patient_pattern: not a regular expression"),
        ({"Trainer.Dataset.validation": 20}, "fraction between 0 and 1"),
        ({"Trainer.Dataset.validation": "0:4"}, "a split is empty"),
        ({"Trainer.Dataset.validation": "case9"}, "neither a case nor a file"),
        ({"Trainer.Dataset.dataset_filenames": ["missing.zarr"]}, "missing.zarr"),
        ({"Trainer.Dataset.groups_src.SEG.groups_dest.SEG.is_input": True}, "is_input: false"),
        ({"Trainer.Dataset.Patch.extend_slice": 2}, "patch of one slice"),
        ({f"{CT_KEY}.patch_transforms": {"Flip": {"axes": [0]}}}, "move it to `transforms`"),
        ({"Trainer.Model.Conv2d": {}}, "Did you mean 'Conv3d'"),
        (build_model_overrides("torch.nn:Conv3D"), "Did you mean 'Conv3d'"),
        (build_model_overrides("missing:Net"), "cannot import missing"),
        (
            build_model_overrides("torch.nn:Conv3d", **CONV_ARGUMENTS, optimiser={}),
            "optimiser: .*Did you mean 'optimizer'",
        ),
        (
            build_model_overrides("torch.nn:Conv3d", in_channels=1),
            "out_channels: this key is required",
        ),
        ({"Trainer.Model.Conv3d.bias": 3}, r"Conv3d: bias: expected bool \(got 3\)"),
        ({"Trainer.Model.Conv3d.in_channels": 2}, "the network fails on a batch of 2x1x16x16x16"),
        ({"Trainer.Model.Conv3d.out_channels": 2}, "contains 3 labels.*Set them to 3"),
        ({"Trainer.Model.Conv3d.optimizer.rl": 1}, "optimizer: rl: unknown key"),
        ({"Trainer.Model.Conv3d.optimizer.lr": "fast"}, "lr: expected float"),
        ({f"{CRITERIA_KEY}.SGE.criterions_loader": "DiceLoss"}, "Did you mean 'SEG'"),
        ({f"{CRITERIA_KEY}.SEG.criterions_loader.DiceLoss": {"sofmax": True}}, "'softmax'"),
        ({f"{CRITERIA_KEY}.SEG.criterions_loader": "DiceLoss"}, "DiceLoss fails on an output"),
        ({f"{CT_KEY}.transforms": {"Standardise": {}}}, "Did you mean 'Standardize'"),
        ({f"{CT_KEY}.transforms": {"Clip": {"min": 0}}}, r"transforms\.Clip: min: .*'min_value'"),
        ({f"{CT_KEY}.transforms": {"Clip": {"min_value": 2, "max_value": 1}}}, "is above"),
        (
            {f"{CT_KEY}.transforms": {"Clip": {"max_value": "percentile:101"}}},
            "percentile:<0 to 100>",
        ),
        ({f"{CT_KEY}.transforms": {"Standardize": {"mask": "SGE"}}}, "no group 'SGE'"),
    ],
)
def test_invalid_config_is_reported_before_files_are_written(
    tmp_path, store, overrides, error_pattern
):
    with pytest.raises(PipelineError, match=error_pattern):
        pipeline.train(write_config(tmp_path, overrides))
    assert not (tmp_path / "Checkpoints").exists()
