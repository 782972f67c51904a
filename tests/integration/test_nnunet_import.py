"""`pipeline import` converts nnU-Net results to a model that predicts nnU-Net's masks."""

import json
import os
import pickle
import shutil
import sys
import types
import zipfile
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from helpers import convert_to_sitk_image, read_sitk_voxels, write_sitk_image
from nnunet_helpers import (
    LABELS,
    create_channels,
    create_plans,
    create_state,
    predict_reference,
    run_network,
    write_results,
)
from PIL import Image
from scipy import ndimage
from scipy.spatial.transform import Rotation

import pipeline
from pipeline import PipelineError
from pipeline.config.instantiation import ClassResolver
from pipeline.inference.members import MemberNetworks
from pipeline.models.model_file import load_model
from pipeline.models.nnunet import NnUNet

SPACING = (1.25, 1.25, 0.75)
CHANNELS = create_channels((14, 22, 27))
REGIONS = {
    "labels": {"background": 0, "whole": [1, 2, 3, 4], "core": [2, 3], "center": 3, "ignore": 5},
    "regions_class_order": [1, 2, 3],
}
FUNCTION_NAME = "remove_all_but_largest_component_from_segmentation"


def predict_mask(model_path, channels=CHANNELS, **options):
    """Predict files with nnU-Net's names."""
    for directory in ("scans", "predictions"):
        shutil.rmtree(directory, ignore_errors=True)
    for index, voxels in enumerate(channels):
        write_sitk_image(Path(f"scans/case_{index:04}.nii.gz"), voxels, spacing=SPACING[::-1])
    pipeline.predict("scans", model_path, "predictions", flat=True, cpu=True, **options)
    return read_sitk_voxels("predictions/case.nii.gz")


def assert_masks_agree(actual, expected):
    assert len(np.unique(expected)) >= 3
    assert np.mean((actual == expected)[(actual > 0) | (expected > 0)]) >= 0.999


def edit_json(path, key_path, value):
    section = content = json.loads(path.read_text())
    *parent_keys, key = key_path.split("/")
    for parent_key in parent_keys:
        section = section[parent_key]
    section[key] = value
    path.write_text(json.dumps(content))


def assert_rejected(path, pattern, **options):
    with pytest.raises(PipelineError, match=pattern):
        pipeline.import_model(path, "rejected.pth", **options)
    assert not list(Path().glob("*rejected*"))


@pytest.mark.parametrize(
    ("plan_options", "axes", "result_options"),
    [
        ({}, [0, 1, 2], {"folds": [0, 3], "inference_allowed_mirroring_axes": (0, 2)}),
        ({"is_residual": True}, [2, 0, 1], {"inference_allowed_mirroring_axes": (0,)}),
        ({"dimension_count": 2}, [1, 0, 2], {"inference_allowed_mirroring_axes": (0,)}),
        ({"dimension_count": 2, "is_residual": True}, [0, 1, 2], {"folds": ["all"]}),
        ({"schemes": ["CTNormalization", "ZScoreNormalization"]}, [1, 2, 0], {}),
        ({}, [0, 1, 2], {"folds": [0, 1], "description": REGIONS}),
        ({}, [0, 1, 2], {"description": REGIONS | {"regions_class_order": [4, 2, 4]}}),
    ],
    ids=["folds", "residual", "2d", "2d_residual", "channels", "regions", "repeated_region_label"],
)
def test_imported_model_predicts_reference_mask(plan_options, axes, result_options):
    plans = create_plans(**plan_options) | {"transpose_forward": axes}
    directory = write_results("results", plans, **result_options)
    channels = create_channels(CHANNELS.shape[1:], len(plan_options.get("schemes", [None])))
    actual = predict_mask(pipeline.import_model(directory, "model.pth"), channels)
    assert_masks_agree(actual, predict_reference(directory, channels, SPACING))


def test_small_scan_is_padded_and_overlap_is_step_size():
    directory, channels = write_results("results"), create_channels((7, 11, 50))
    actual = predict_mask(pipeline.import_model(directory, "model.pth"), channels, overlap=0.25)
    assert_masks_agree(actual, predict_reference(directory, channels, SPACING, step_size=0.75))


def test_folds_are_members():
    model_path = pipeline.import_model(write_results("results", folds=[1, 4]), "model.pth")
    fold_path = pipeline.import_model("results", "fold.pth", folds=4)
    assert np.array_equal(predict_mask(model_path, members=[1]), predict_mask(fold_path))
    image = convert_to_sitk_image(CHANNELS[0], SPACING[::-1])
    predictor = pipeline.Predictor([model_path, fold_path], uncertainty=["deviation"], cpu=True)
    assert read_sitk_voxels(predictor.predict_with_maps(image)["deviation"]).max() > 0.1


@pytest.mark.parametrize(
    ("reader_name", "option", "orientation"),
    [
        ("SimpleITKIO", None, "PSR"),
        ("NibabelIO", "las", "LAS"),
        ("NibabelIOWithReorient", None, "RAS"),
    ],
)
def test_scan_enters_network_in_training_orientation(reader_name, option, orientation, capsys):
    directory = write_results("results", create_plans() | {"image_reader_writer": reader_name})
    model_path = pipeline.import_model(directory, "model.pth", orientation=option)
    image = sitk.DICOMOrient(convert_to_sitk_image(CHANNELS[0], SPACING[::-1]), "PSR")
    actual = pipeline.Predictor(model_path, cpu=True).predict(image)
    image, actual = (sitk.DICOMOrient(entry, orientation) for entry in (image, actual))
    expected = predict_reference(directory, read_sitk_voxels(image)[None], image.GetSpacing()[::-1])
    assert_masks_agree(read_sitk_voxels(actual), expected)
    assert ("as it is stored (PSR)" in "".join(capsys.readouterr())) == (orientation == "PSR")


@pytest.mark.parametrize(
    ("shape", "spacing"),
    [((21, 22, 27), (0.75, 0.5, 0.625)), ((22, 14, 15), (0.5, 2.0, 2.0))],
    ids=["shape_tie", "thick_axis_tie"],
)
def test_rounding_error_of_oblique_sform_decides_no_tie(shape, spacing):
    directory = write_results("results", create_plans() | {"transpose_forward": [0, 2, 1]})
    predictor = pipeline.Predictor(pipeline.import_model(directory, "model.pth"), cpu=True)
    channels = create_channels(shape).clip(min=1)
    expected = predict_reference(directory, channels, spacing)
    for angles in (11, -7, 19), (3, 14, -8):
        rotation = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
        affine = nibabel.affines.from_matvec(rotation * spacing[::-1])
        nibabel.save(nibabel.Nifti1Image(channels[0].T, affine), "case.nii")
        assert_masks_agree(read_sitk_voxels(predictor.predict("case.nii")), expected)


def test_single_slice_is_reoriented_before_transposition():
    plans = create_plans(2) | {"image_reader_writer": "SimpleITKIOWithReorient"}
    directory = write_results("results", plans | {"transpose_forward": [2, 0, 1]})
    image = convert_to_sitk_image(CHANNELS[0, 5:6], SPACING[::-1])
    image.SetDirection(sitk.DICOMOrientImageFilter.GetDirectionCosinesFromOrientation("PIL"))
    actual = pipeline.Predictor(pipeline.import_model(directory, "m.pth"), cpu=True).predict(image)
    image, actual = (sitk.DICOMOrient(entry, "RAS") for entry in (image, actual))
    expected = predict_reference(directory, read_sitk_voxels(image)[None], image.GetSpacing()[::-1])
    assert_masks_agree(read_sitk_voxels(actual), expected)


def test_zero_padded_ct_is_predicted_with_more_than_255_labels():
    labels = {"background": 0} | {f"structure_{label}": label for label in range(1, 300)}
    plans = create_plans(schemes=["CTNormalization"])
    directory = write_results("results", plans, description={"labels": labels})
    channels = create_channels((7, 14, 19)).astype(np.int16)
    channels[:, -1, :-2] = -1000  # This slice is within the crop, although it is below the padding.
    actual = predict_mask(pipeline.import_model(directory, "model.pth"), channels)
    assert_masks_agree(actual, predict_reference(directory, channels, SPACING))
    assert actual.max() > 255


def test_network_uses_float16_only_on_cuda():
    model = load_model(pipeline.import_model(write_results("results"), "model.pth"))
    assert model.signature.model.uses_cuda_float16
    networks = MemberNetworks(model, torch.device("cpu"), ClassResolver(Path()))
    assert networks.predict_batch(0, [torch.randn(1, 1, 8, 16, 12)]).dtype == torch.float32


def test_color_image_is_one_input():
    plans = create_plans(2, schemes=["ZScoreNormalization"] * 3)
    plans["image_reader_writer"] = "NaturalImage2DIO"
    plans["configurations"]["main"] |= {"spacing": [1, 1], "use_mask_for_norm": [False] * 3}
    description = {"channel_names": dict(enumerate("RGB"))}
    directory = write_results("results", plans, description=description)
    pixels = np.random.default_rng(0).integers(1, 256, (21, 30, 3), np.uint8)
    Image.fromarray(pixels).save("case_0000.png")
    model_path = pipeline.import_model(directory, "model.pth")
    pipeline.predict("case_0000.png", model_path, "predictions", flat=True, cpu=True)
    expected = predict_reference(directory, pixels.transpose(2, 0, 1)[:, None], (999, 1, 1))
    assert_masks_agree(np.asarray(Image.open("predictions/case.png")), expected[0])


def test_evaluation_scores_regions_and_excludes_ignore_label():
    model_path = pipeline.import_model(write_results("results", description=REGIONS), "model.pth")
    reference = predict_mask(model_path)
    reference[:7][reference[:7] == 1], reference[:, 8] = 4, 5
    write_sitk_image(Path("references/case.nii.gz"), reference, spacing=SPACING[::-1])
    metrics = pipeline.evaluate("predictions", "references", "scores")
    assert metrics["held_out"]["mean"] == metrics["held_out"]["region_mean"] == 1
    assert "does not record its training cases" in " ".join(metrics["notes"])


@pytest.mark.parametrize("file_name", ["postprocessing.pkl", "postprocessing.json"])
def test_postprocessing_steps_run_in_order(file_name, monkeypatch):
    directory = write_results("results", description=REGIONS)
    unions = [(np.int64(2), np.int64(3)), [1, (2, 3), 4], np.int64(3), 1]
    steps = [{"labels_or_regions": union} for union in unions]
    (parent := directory / "crossval_results_folds_0").mkdir()
    with monkeypatch.context() as patcher:
        module = types.ModuleType("nnunetv2.postprocessing.remove_connected_components")
        exec(f"def {FUNCTION_NAME}(): pass", vars(module))
        patcher.setitem(sys.modules, "nnunetv2", module)
        patcher.setitem(sys.modules, module.__name__, module)
        content = pickle.dumps(([getattr(module, FUNCTION_NAME)] * len(steps), steps))
    if file_name.endswith(".json"):
        record = {
            "postprocessing_fns": [FUNCTION_NAME] * len(steps),
            "postprocessing_kwargs": steps,
        }
        content = json.dumps(record, default=int).encode()
    (parent / file_name).write_bytes(content)
    model_path = pipeline.import_model(directory, "model.pth")
    expected = (unfiltered := predict_mask(model_path, largest_component=False)).copy()
    for labels in [2, 3], [1, 2, 3], [3], [1]:
        components, _ = ndimage.label(np.isin(expected, labels), np.ones((3, 3, 3)))
        sizes = np.bincount(components.ravel())
        expected[(components > 0) & (sizes[components] < sizes[1:].max())] = 0
    assert np.array_equal(predict_mask(model_path), expected)
    assert not np.array_equal(expected, unfiltered)


def test_older_plans_and_inherited_configuration_give_same_network():
    plans = create_plans()
    arguments = plans["configurations"]["main"]["architecture"]["arch_kwargs"]
    arguments["features_per_stage"] = [4, 8, 10, 10]
    directory = write_results("results", plans, init_args={"configuration": "child"})
    configuration = plans["configurations"]["main"].copy()
    del configuration["architecture"]
    configuration |= {
        "UNet_class_name": "PlainConvUNet",
        "UNet_base_num_features": 4,
        "unet_max_num_features": 10,
        "n_conv_per_stage_encoder": arguments["n_conv_per_stage"],
        "n_conv_per_stage_decoder": arguments["n_conv_per_stage_decoder"],
        "pool_op_kernel_sizes": arguments["strides"],
        "conv_kernel_sizes": arguments["kernel_sizes"],
    }
    expected = predict_reference(directory, CHANNELS, SPACING)
    child = {"inherits_from": "parent", "spacing": configuration["spacing"]}
    configurations = {"parent": configuration | {"spacing": [9, 9, 9]}, "child": child}
    edit_json(directory / "plans.json", "configurations", configurations)
    assert_masks_agree(predict_mask(pipeline.import_model(directory, "model.pth")), expected)


@pytest.mark.parametrize("is_residual", [False, True])
def test_network_has_reference_logits_and_is_trainable(is_residual):
    plans = create_plans(is_residual=is_residual)
    state, batch = create_state(plans, 1, 3, seed=0), torch.randn(2, 1, 8, 16, 12)
    weights = {f"module._orig_mod.{key}": tensor for key, tensor in state.items()}
    directory = write_results("results", plans, network_weights=weights)
    model = load_model(pipeline.import_model(directory, "model.pth"))
    network = NnUNet(**(arguments := model.signature.model.arguments))
    network.load_state_dict(model.states[0])
    expected = run_network(state, arguments["strides"], batch)
    torch.testing.assert_close(network.eval()(batch), expected, atol=1e-3, rtol=0)
    outputs = network.train()(batch)
    assert [output.shape[2:] for output in outputs] == [(8, 16, 12), (8, 8, 6)]
    sum(output.square().mean() for output in outputs).backward()
    assert all(parameter.grad is not None for parameter in network.parameters())


def test_batch_norm_trainer_and_custom_trainer_are_imported(capsys):
    state = create_state(create_plans(), 1, 3, seed=0)
    for key in [key for key in state if key.endswith(".norm.weight")]:
        buffers = torch.nn.BatchNorm3d(len(state[key])).named_buffers(key.removesuffix(".weight"))
        state |= dict(buffers)
    directory = write_results("batch", network_weights=state, trainer_name="nnUNetTrainerBN")
    model = load_model(pipeline.import_model(directory, "batch.pth"))
    assert model.signature.model.arguments["norm_name"][0] == "batch"
    assert "custom" not in "".join(capsys.readouterr())
    pipeline.import_model(write_results("custom", trainer_name="ShortTrainer"), "custom.pth")
    assert "ShortTrainer is a custom trainer" in "".join(capsys.readouterr())
    directory = write_results("changed", network_weights=state, trainer_name="OtherNormTrainer")
    assert_rejected(directory, "OtherNormTrainer.*do not match the network.*running_mean")


def test_command_selects_folds_and_checkpoint(cli):
    description = {"channel_names": {"0": "CT"}, "training": [{"image": "patient_name.nii"}]}
    directory = write_results("Dataset001/main", None, [10, 2, "all", 3], description)
    (directory / "fold_3/checkpoint_final.pth").rename(directory / "fold_3/checkpoint_best.pth")
    for arguments, expected_text in [
        (["Dataset001"], "folds 2, 10, checkpoint_final.pth"),
        ([directory, "--fold", "all", 2], "folds all, 2, "),
        ([directory / "fold_10"], "fold 10, "),
        ([directory, "--checkpoint", "checkpoint_best.pth"], "fold 3, checkpoint_best.pth"),
    ]:
        status, output_text = cli("import", *arguments, "--output", "model.pth", "-y")
        assert status == 0
        assert expected_text in output_text
    content, dataset = (
        Path("model.pth").read_bytes(),
        load_model(Path("model.pth")).signature.dataset,
    )
    assert dataset.sources["image"].modalities == ["CT"]
    assert dataset.label_names == {str(label): name for name, label in LABELS.items()}
    assert not any(text in content for text in (b"patient_name", b"Dataset001", b"momentum_buffer"))
    assert "model.pth exists" in cli("import", directory, "--output", "model.pth")[0]
    assert Path("model.pth").read_bytes() == content
    assert_rejected(directory, "--fold 7: the folds are 2, 3, 10, all", folds=[7])
    assert_rejected(directory, "no checkpoint_final.pth.*checkpoint_best.pth", folds=[3])
    assert_rejected(directory, "--orientation must be a code", orientation="LRS")
    write_results("Dataset001/other")
    assert_rejected("Dataset001", "several models.*main, other")


@pytest.mark.parametrize(
    ("key_path", "value", "pattern"),
    [
        ("previous_stage", "3d_lowres", "main is a cascade.*3d_lowres"),
        ("architecture/network_class_name", "mednext.MedNeXt", "mednext.MedNeXt is not supported"),
        (
            "architecture/network_class_name",
            "my.PlainConvUNet",
            "my.PlainConvUNet is not supported",
        ),
        ("architecture/arch_kwargs/nonlin_first", True, "nonlin_first=True"),
        ("architecture/arch_kwargs/norm_op", "torch.nn.GroupNorm", "GroupNorm is not supported"),
        ("architecture/arch_kwargs/features_per_stage", 4, "of another shape"),
        ("preprocessor_name", "MyPreprocessor", "MyPreprocessor"),
        ("normalization_schemes", ["MyNormalization"], "MyNormalization"),
        ("resampling_fn_data", "my_resampling", "my_resampling"),
        ("inherits_from", "main", "cycle"),
        ("patch_size", None, "plans.json: these are not valid plans"),
    ],
)
def test_unsupported_configuration_is_rejected_by_name(key_path, value, pattern):
    directory = write_results("results")
    edit_json(directory / "plans.json", f"configurations/main/{key_path}", value)
    assert_rejected(directory, pattern)


def test_unsupported_results_are_rejected_by_name():
    assert_rejected(write_results("primus", trainer_name="nnUNet_Primus_M_Trainer"), "Primus_M")
    (write_results("debug") / "fold_0/debug.json").write_text('{"network": "SwinUNETR"}')
    assert_rejected("debug", "builds the network SwinUNETR")
    plans = create_plans() | {"image_reader_writer": "MyIO"}
    assert_rejected(write_results("reader", plans), "MyIO is not supported")
    description = REGIONS | {"regions_class_order": [1, 2]}
    assert_rejected(write_results("regions", description=description), "regions_class_order")
    shutil.copytree("primus/fold_0", write_results("mixed") / "fold_1")
    assert_rejected("mixed", "not from one training")
    Path("empty").mkdir()
    assert_rejected("empty", "nnU-Net v2 results directory")
    Path("empty/plans.pkl").touch()
    assert_rejected("empty", "nnU-Net 1")


def test_checkpoint_of_numpy_1_is_imported_and_truncated_one_is_rejected():
    path = write_results("results", statistics=np.arange(3.0)) / "fold_0/checkpoint_final.pth"
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in entries.items():
            archive.writestr(name, content.replace(b"numpy._core.", b"numpy.core."))
    assert b"numpy.core.multiarray" in path.read_bytes()
    pipeline.import_model("results", "model.pth")
    path.write_bytes(path.read_bytes()[:-100])
    assert_rejected("results", "checkpoint_final.pth: the file is truncated")


def test_import_runs_no_code_from_files():
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, ("created",)

    assert_rejected(write_results("checkpoint", logging=DirectoryCreator()), "mkdir")
    assert_rejected(write_results("array", logging=np.array([None])), "dtype|truncated")
    (write_results("steps") / "postprocessing.pkl").write_bytes(pickle.dumps(DirectoryCreator()))
    assert_rejected("steps", "mkdir is not supported")
    assert not Path("created").exists()
