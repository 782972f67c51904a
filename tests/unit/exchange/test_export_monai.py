"""`pipeline export` of models with MONAI transforms, such as imported and fine-tuned bundles."""

from pathlib import Path

import nibabel
import numpy as np
import pytest
from bundle_helpers import (
    ARGMAX,
    INVERT_LINEAR,
    INVERT_NEAREST,
    LOAD,
    ORIENT,
    SIGMOID,
    SOFTMAX,
    SPACING,
    create_config,
    describe_transform,
    write_bundle,
    write_scan,
)
from export_helpers import ModelSpec, assert_matches_predict, run_bundle, write_model, write_scans
from helpers import create_phantom, read_sitk_voxels, write_sitk_image
from onnx_client import predict_onnx
from planning_helpers import plan_config, train_planned_config

import pipeline
from pipeline import PipelineError
from pipeline.models.model_file import load_model

RANGE = {"a_min": 20, "a_max": 164, "b_min": 0, "b_max": 1, "clip": True}
SCALE = describe_transform("ScaleIntensityRanged", **RANGE)
CROP = describe_transform("CropForegroundd", source_key="image")
PAD = describe_transform("DivisiblePadd", k=8)
MONAI_SPACING = {"Spacing": {"pixdim": [1.5, 1.4, 2.5]}}
RESAMPLING = {"Resample": {"spacing": [1.5, 1.4, 2.5]}}
CHAINS = {
    "streamed": [
        {"NormalizeIntensity": {"nonzero": True, "channel_wise": True}},
        {"ClipIntensityPercentiles": {"lower": 1, "upper": 99}},
        {"monai.transforms:ScaleIntensityd": {"keys": ["CT"], "minv": "1e-1"}},
        RESAMPLING,
        {"GaussianSmooth": {"sigma": [0.3, 0.6, 0.9]}},
        {"ThresholdIntensity": {"threshold": 0.15}},
        {"ScaleIntensityRangePercentiles": {"lower": 5, "upper": 95, "b_min": 0, "b_max": 1}},
        {"NormalizeIntensity": {"subtrahend": [0.3], "divisor": [0.2], "channel_wise": True}},
    ],
    "buffered": [
        {"Orientation": {"axcodes": "LPS"}},
        {"monai.transforms.Flip": {"spatial_axis": 0}},
        MONAI_SPACING,
        {"MedianSmooth": {"radius": 1, "halo": 1}},
        {"HistogramNormalized": {"keys": "CT", "max": 4}},
        {"AdjustContrast": {"gamma": 1.5}},
        {"GaussianSharpen": {"alpha": 1}},
        {"ShiftIntensityd": {"keys": "CT", "offset": -1}},
        {"StdShiftIntensity": {"factor": -0.5}},
    ],
}
BUNDLE_CONFIGS = {
    "spleen": create_config((*LOAD, ORIENT, SPACING, SCALE)),
    "cropped_and_padded": create_config(
        (*LOAD, CROP, ORIENT, SPACING, SCALE, PAD), (INVERT_LINEAR, ARGMAX)
    ),
    "cropped_after_spacing": create_config(
        (*LOAD, SPACING, ORIENT, SCALE, CROP),
        (SIGMOID, INVERT_LINEAR, describe_transform("AsDiscreted", "pred", threshold=0.45)),
        network={"out_channels": 1},
        inferer={"roi_size": [32, 12, 8], "padding_mode": "reflect", "mode": "gaussian"},
    ),
    "nearest_without_spacing": create_config(
        (*LOAD, ORIENT, CROP, SCALE), (SOFTMAX, ARGMAX, INVERT_NEAREST)
    ),
}


def assert_bundle_matches_predict(model_path, scan_path):
    bundle = pipeline.export(model_path, format="bundle", output="export", overwrite=True)
    run_bundle(bundle, image=str(scan_path), output_dir="out")
    result_path = Path("out", scan_path.name.replace(".nii", "_pred.nii"))
    assert_matches_predict(read_sitk_voxels(result_path), model_path, [scan_path])


def import_config(config):
    return pipeline.import_model(write_bundle(Path("source"), config), "imported.pth")


@pytest.mark.parametrize("name", CHAINS)
def test_both_formats_reproduce_monai_transforms(name):
    spec = ModelSpec([{"CT": CHAINS[name], "SEG": []}])
    model_path, scan_paths = write_model(spec), write_scans(spec)
    assert_bundle_matches_predict(model_path, scan_paths[0])
    pipeline.export(model_path, format="onnx", output="net.onnx")
    assert_matches_predict(predict_onnx(Path("net.json"), scan_paths), model_path, scan_paths)
    restored_model = load_model(pipeline.import_model("export", "restored.pth"))
    assert restored_model.signature.encodings == load_model(model_path).signature.encodings


def test_bundle_synthesizes_a_2d_image_with_monai_transforms():
    chain = [{"Spacing": {"pixdim": [1.3, 0.9]}}, {"ScaleIntensityRange": RANGE}]
    spec = ModelSpec(
        [{"CT": chain, "SEG": chain}],
        {"channels": 1, "least": 20},
        dataset={"patch": {"patch_size": [1, 8, 8]}},
    )
    voxels = create_phantom(0, (12, 22, 26))[0][6:7]
    write_sitk_image(path := Path("CT.nii.gz"), voxels, origin=(0, 0, 5))
    assert_bundle_matches_predict(write_model(spec), path)


@pytest.mark.parametrize("name", BUNDLE_CONFIGS)
def test_imported_bundle_runs_as_bundle(name):
    model_path = import_config(BUNDLE_CONFIGS[name])
    for degrees in ((0, 0, 0), (8, -5, 12)):
        assert_bundle_matches_predict(model_path, write_scan(Path("image.nii.gz"), degrees=degrees))


def test_imported_bundle_runs_as_onnx():
    model_path = import_config(BUNDLE_CONFIGS["spleen"])
    scan_paths = [write_scan(Path("image.nii.gz"))]
    pipeline.export(model_path, format="onnx", output="net.onnx")
    assert_matches_predict(predict_onnx(Path("net.json"), scan_paths), model_path, scan_paths)


def test_fine_tuned_bundle_runs_as_bundle():
    source_path = import_config(create_config((*LOAD, CROP, ORIENT, SPACING, SCALE)))
    scan = nibabel.load(write_scan(Path("dataset/case0/image.nii.gz")))
    labels = np.digitize(scan.get_fdata(), [50, 100]).astype(np.uint8)
    nibabel.save(nibabel.Nifti1Image(labels, scan.affine), "dataset/case0/SEG.nii.gz")
    plan_config(from_model=source_path)
    scan_path = write_scan(Path("image.nii.gz"), orientation="PSR", seed=1, degrees=(8, -5, 12))
    assert_bundle_matches_predict(train_planned_config(), scan_path)


@pytest.mark.parametrize(
    ("chain", "message"),
    [
        ([{"Spacing": {"pixdim": 2, "mode": "nearest"}}], "selects nearest neighbors"),
        ([MONAI_SPACING, {"NormalizeIntensity": {"nonzero": True}}], "compares interpolated"),
        ([RESAMPLING, "ScaleIntensity", "CropForeground"], "compares interpolated"),
        ([RESAMPLING, MONAI_SPACING], "interpolates the first input a second time"),
        ([{"CropForegroundd": {"source_key": "SEG"}}], "unsupported argument source_key=SEG"),
        ([{"ScaleIntensity": {"dtype": "uint8"}}], "unsupported argument dtype=uint8"),
        ([{"CropForeground": {"select_fn": {"classpath": "Identity"}}}], "has no JSON form"),
        (["custom:ScaleIntensity"], "neither built in nor an exportable MONAI transform"),
    ],
)
def test_inexact_monai_transform_is_rejected(chain, message):
    model_path = write_model(ModelSpec([{"CT": chain, "SEG": []}]))
    with pytest.raises(PipelineError, match=message):
        pipeline.export(model_path, format="bundle", output="export", trust_code=True)


def test_inversion_by_nearest_neighbor_is_rejected():
    model_path = import_config(create_config(postprocessing=(ARGMAX, INVERT_NEAREST)))
    with pytest.raises(PipelineError, match="Spacing is inverted by nearest neighbor"):
        pipeline.export(model_path, format="bundle", output="export")


def test_transform_argument_is_never_a_bundle_expression():
    chain = [{"GaussianSmooth": {"approx": "$open('evaluated', 'w')"}}]
    (scan_path,) = write_scans(spec := ModelSpec([{"CT": chain, "SEG": []}]))
    pipeline.export(write_model(spec), format="bundle", output="export")
    assert "evaluated" not in Path("export/configs/inference.json").read_text()
    with pytest.raises(RuntimeError):
        run_bundle("export", image=str(scan_path))
    assert not Path("evaluated").exists()
