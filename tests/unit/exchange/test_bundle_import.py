"""Imported MONAI bundles, compared with MONAI's own prediction."""

import shutil
from unittest import mock

import nibabel
import numpy as np
import pytest
import torch
import yaml
from bundle_helpers import (
    ARGMAX,
    INVERT_LINEAR,
    INVERT_NEAREST,
    LOAD,
    ORIENT,
    SCALE,
    SIGMOID,
    SOFTMAX,
    SPACING,
    create_config,
    describe_transform,
    predict_with_monai,
    write_bundle,
    write_config,
    write_scan,
)
from monai.bundle import ConfigParser
from monai.utils import optional_import
from scipy import ndimage

import pipeline
from pipeline.core.errors import PipelineError
from pipeline.models.model_file import load_model

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")

CROP = describe_transform("CropForegroundd", source_key="image", allow_smaller=True)
NORMALIZE = describe_transform("NormalizeIntensityd", nonzero=True, channel_wise=True)
THRESHOLD = describe_transform("AsDiscreted", "pred", threshold=0.5)
KEEP_LARGEST = describe_transform("KeepLargestConnectedComponentd", "pred")
REGION_FUNCTION = (
    "$lambda y: torch.where(y[[1]] > 0, 7, torch.where(y[[2]] > 0, 3, "
    "torch.where(y[[0]] > 0, 5, 0)))"
)
CONFIGS = {
    "probabilities": create_config(inferer={"overlap": 0.625}),
    "logits": create_config(
        postprocessing=[INVERT_LINEAR, SOFTMAX, ARGMAX],
        inferer={"mode": "gaussian", "overlap": [0.5, 0.25, 0.1]},
    ),
    "labels": create_config(postprocessing=[ARGMAX, INVERT_NEAREST]),
    "statistics_and_edge_padding": create_config(
        [*LOAD, ORIENT, SPACING, NORMALIZE, describe_transform("ScaleIntensityd", minv=-1)],
        [SOFTMAX, ARGMAX, INVERT_NEAREST],
        inferer={"roi_size": [20, 12, 44], "padding_mode": "replicate"},
    ),
    "constant_padding": create_config(inferer={"roi_size": [20, 20, -1], "cval": 0.5}),
    "crop_before_spacing": create_config([*LOAD, SCALE, CROP, SPACING, ORIENT]),
    "crop_after_spacing": create_config(
        [*LOAD, ORIENT, SPACING, SCALE, CROP], [ARGMAX, INVERT_NEAREST]
    ),
    "nearest_spacing": create_config([*LOAD, SPACING | {"mode": ["nearest"]}, SCALE]),
    "aligned_corners": create_config([*LOAD, SPACING | {"align_corners": True}, SCALE]),
    "threshold": create_config(
        postprocessing=[SIGMOID, INVERT_LINEAR, THRESHOLD | {"threshold": 0.6}],
        network={"out_channels": 1},
    ),
    "slices": create_config(
        [*LOAD, SCALE],
        network={"spatial_dims": 2},
        inferer={"_target_": "SliceInferer", "roi_size": [16, 24], "spatial_dim": 1},
    ),
    "full_volume": create_config([*LOAD, SCALE, describe_transform("DivisiblePadd", k=[4, 8, 2])])
    | {"inferer": {"_target_": "SimpleInferer"}},
}


def import_bundle(directory, **options):
    return pipeline.import_model(directory, directory / "model.pth", overwrite=True, **options)


def predict_mask(model_path, scans):
    predictor = pipeline.Predictor(model_path)
    if isinstance(scans, dict):
        return np.asarray(predictor.predict({k: nibabel.load(scans[k]) for k in scans}).dataobj)
    return np.asarray(predictor.predict(nibabel.load(scans)).dataobj)


def assert_masks_agree(actual, expected):
    assert 0.02 < np.mean(expected > 0) < 0.98
    assert np.mean((actual == expected)[(actual > 0) | (expected > 0)]) >= 0.999


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    return write_scan(tmp_path_factory.mktemp("scans") / "scan.nii", spacing=(1.25, 0.75, 1.1))


@pytest.fixture
def bundle(tmp_path):
    return write_bundle(tmp_path / "bundle", create_config())


@pytest.mark.parametrize("name", CONFIGS)
def test_mask_equals_that_of_monai(tmp_path, scan, name):
    directory = write_bundle(tmp_path, CONFIGS[name])
    expected = predict_with_monai(directory, {"image": scan})
    assert_masks_agree(predict_mask(import_bundle(directory), scan), expected)


@pytest.mark.parametrize("name", ["probabilities", "labels", "nearest_spacing"])
def test_mask_of_an_oblique_scan_equals_that_of_monai(tmp_path, name):
    directory = write_bundle(tmp_path, CONFIGS[name])
    scan = write_scan(
        tmp_path / "a.nii", (27, 25, 10), (0.83, 0.83, 9.1), "LPS", degrees=(8, -5, 12)
    )
    expected = predict_with_monai(directory, {"image": scan})
    assert_masks_agree(predict_mask(import_bundle(directory), scan), expected)


def test_mask_of_a_2d_image_equals_that_of_monai(tmp_path, scan):
    transforms = [*LOAD, SPACING | {"pixdim": [1.5, 0.5]}, SCALE]
    network, inferer = {"spatial_dims": 2}, {"roi_size": [16, 12]}
    config = create_config(transforms, [ARGMAX, INVERT_NEAREST], network, inferer)
    directory, volume = write_bundle(tmp_path, config), nibabel.load(scan)
    image = nibabel.Nifti1Image(volume.dataobj[..., 8], np.diag([1.25, 0.75, 1, 1]))
    nibabel.save(image, path := tmp_path / "image.nii")
    expected = predict_with_monai(directory, {"image": path})
    assert_masks_agree(predict_mask(import_bundle(directory), path).squeeze(), expected)


def test_stacked_files_become_inputs_and_regions_keep_their_priority(tmp_path):
    assign_labels = describe_transform("Lambdad", "pred", func=REGION_FUNCTION)
    config = create_config(
        [LOAD[0], NORMALIZE], [SIGMOID, INVERT_LINEAR, THRESHOLD, assign_labels], {"in_channels": 2}
    )
    directory = write_bundle(tmp_path, config)
    inputs = {"image": {"channel_def": {"0": "T2", "1": "FLAIR"}}}
    write_config(directory, {"network_data_format": {"inputs": inputs}}, "metadata.json")
    scans = {n: write_scan(tmp_path / f"{n}.nii", seed=len(n)) for n in ("T2", "FLAIR")}
    expected = predict_with_monai(directory, {"image": list(scans.values())})
    assert set(np.unique(expected)) == {0, 3, 5, 7}
    assert_masks_agree(predict_mask(import_bundle(directory), scans), expected)


def test_concatenated_scans_share_a_crop(tmp_path):
    keys = ["early", "late"]
    transforms = [entry | {"keys": keys} for entry in (*LOAD, ORIENT, SPACING)]
    transforms += [CROP | {"keys": keys, "source_key": "late"}]
    transforms += [describe_transform("ConcatItemsd", keys[::-1], name="image"), SCALE]
    transforms += [NORMALIZE | {"keys": "early"}]  # It does not change the concatenated image.
    postprocessing = [ARGMAX, INVERT_NEAREST | {"orig_keys": "late"}]
    directory = write_bundle(
        tmp_path, create_config(transforms, postprocessing, {"in_channels": 2})
    )
    scans = {key: write_scan(tmp_path / f"{key}.nii", seed=len(key)) for key in keys}
    expected = predict_with_monai(directory, scans)
    assert_masks_agree(predict_mask(import_bundle(directory), scans), expected)


@pytest.mark.parametrize("unions", [[[1], [2]], [[1, 2]]])
def test_largest_components_are_retained(bundle, scan, unions):
    expected = predict_with_monai(bundle, {"image": scan})
    for labels in unions:
        components, _ = ndimage.label(np.isin(expected, labels), np.ones((3, 3, 3)))
        largest_component = 1 + np.bincount(components.ravel())[1:].argmax()
        expected[(components > 0) & (components != largest_component)] = 0
    keep = KEEP_LARGEST | {"independent": len(unions) > 1}
    write_config(bundle, create_config(postprocessing=[SOFTMAX, INVERT_LINEAR, ARGMAX, keep]))
    assert_masks_agree(predict_mask(import_bundle(bundle), scan), expected)


def test_searched_architecture_is_read_from_its_file(tmp_path):
    codes = {"paths": np.ones((2, 4)), "operations": np.ones((2, 4), int), "nodes": np.ones((3, 2))}
    torch.save(codes, tmp_path / "search.pt")
    space = {"_target_": "TopologyInstance", "num_blocks": 2, "num_depths": 2, "channel_mul": 0.25}
    config = create_config([*LOAD, SCALE], inferer={"roi_size": 16}) | {
        "search": "$torch.load(@bundle_root + '/search.pt', weights_only=False)",
        "space": space | {"arch_code": ["$@search['paths']", "$@search['operations']"]},
        "network_def": {"_target_": "DiNTS", "dints_space": "@space", "in_channels": 1}
        | {"num_classes": 3, "node_a": "$torch.from_numpy(@search['nodes'])"},
    }
    directory, scan = write_bundle(tmp_path, config), write_scan(tmp_path / "a.nii", (16, 16, 16))
    expected = predict_with_monai(directory, {"image": scan})
    assert_masks_agree(predict_mask(import_bundle(directory), scan), expected)


def test_references_macros_and_idioms_are_resolved_in_yaml(bundle):
    expected = load_model(import_bundle(bundle)).signature
    write_config(bundle, {"steps": [ORIENT | {"keys": "@key"}]}, "shared.json")
    config = create_config(network={"spatial_dims": "$len(@inferer::roi_size)"}) | {
        "key": "$monai.utils.CommonKeys.IMAGE",
        "options": {"is_fine": False, "coarse": [1.5, "@#0", 2.0]},
        "loading": [*LOAD, {"_target_": "RandFlipd", "_disabled_": "true"}],
        "other": [
            "%configs/shared.json#steps#0",
            SPACING | {"pixdim": "$[1, 1, 1] if @options#is_fine else @options#coarse"},
            {"_target_": "monai.transforms.Compose", "transforms": SCALE},
        ],
        "preprocessing": {"_target_": "Compose", "transforms": "$@loading + @other"},
    }
    (bundle / "configs" / "inference.json").unlink()
    text = yaml.safe_dump(config, sort_keys=False).replace("\n", "\r\n")
    (bundle / "configs" / "inference.yaml").write_text(text, "utf-8-sig")
    assert load_model(import_bundle(bundle)).signature == expected


def test_metadata_names_the_labels_and_the_modality(bundle):
    outputs = {"pred": {"channel_def": {"0": "background", "1": "liver", "2": "tumor"}}}
    formats = {"inputs": {"image": {"modality": "CT"}}, "outputs": outputs}
    write_config(bundle, {"name": "Liver", "network_data_format": formats}, "metadata.json")
    signature = load_model(import_bundle(bundle)).signature
    assert signature.dataset.label_names == outputs["pred"]["channel_def"]
    assert signature.dataset.sources["image"].modalities == ["CT"]
    assert signature.imported_from == "the MONAI bundle Liver"
    assert str(bundle) not in repr(signature)


def test_all_problems_are_listed_and_no_code_runs(bundle, tmp_path, monkeypatch):
    marker = tmp_path / "marker"
    statement = f"open({str(marker)!r}, 'w').close()"
    (bundle / "scripts.py").write_text(statement)
    monkeypatch.chdir(bundle)
    monkeypatch.syspath_prepend(bundle)
    config = create_config(
        [*LOAD, {"_target_": "scripts.Denoise"}, SPACING | {"pixdim": f"${statement}"}],
        [SOFTMAX, ARGMAX, describe_transform("FillHolesd", "pred")],
        {"_target_": "scripts.Network"},
        {"overlap": "$1 / 2", "process_fn": "@device"},
    )
    config |= {"imports": ["$import scripts"], "initialize": ["$@network.half()"]}
    write_config(bundle, config)
    with pytest.raises(PipelineError) as error:
        import_bundle(bundle)
    keys = {line.split(":")[0].strip() for line in str(error.value).splitlines()[1:]}
    assert keys == {
        *("preprocessing#transforms#2", "preprocessing#transforms#3#pixdim", "network_def"),
        *("postprocessing#transforms#2", "inferer#overlap", "inferer#process_fn", "initialize#0"),
    }
    assert not marker.exists()
    assert not (bundle / "model.pth").exists()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (create_config(postprocessing=[SOFTMAX]), "only label maps"),
        (create_config(postprocessing=[ARGMAX, INVERT_LINEAR]), "interpolate label values"),
        (create_config(postprocessing=[SIGMOID, THRESHOLD]), "3 binary masks"),
        (create_config(postprocessing=[SIGMOID, INVERT_LINEAR, ARGMAX]), "argmax of sigmoid"),
        (create_config(postprocessing=[ARGMAX, KEEP_LARGEST, INVERT_NEAREST]), "after an Invertd"),
        (create_config([*LOAD, SPACING, SPACING]), "only one Spacingd"),
        (create_config([*LOAD, SPACING | {"mode": 3}]), "mode"),
        (create_config([*LOAD, NORMALIZE | {"nonzero": "False"}]), "as true"),
        (create_config([*LOAD, SCALE | {"a_mim": 0}]), "a_mim"),
        (create_config(network={"channels": [4, 6]}), "weights do not match"),
        (create_config(network={"_target_": "os.system"}), "not an allowlisted"),
        (create_config(inferer={"roi_size": "@size"}), "size, which does not exist"),
        (create_config(inferer={"roi_size": "@inferer#roi_size"}), "circular"),
        (create_config(inferer={"roi_size": "%../other.json#size"}), "outside the bundle"),
        (create_config() | {"network": "$@network_def.to(torch.float16)"}, "not evaluated"),
    ],
)
def test_unsupported_config_is_rejected(bundle, config, message):
    write_config(bundle, config)
    with pytest.raises(PipelineError, match=message):
        import_bundle(bundle)


def test_monai_inverts_the_normalization_of_labels(scan):
    """If this fails, `predict_with_monai` and the note of the importer are outdated."""
    parser = ConfigParser(create_config([*LOAD, NORMALIZE], [INVERT_NEAREST]))
    sample = parser.get_parsed_content("preprocessing")({"image": scan})
    sample["pred"] = torch.ones_like(sample["image"])
    assert parser.get_parsed_content("postprocessing")(sample)["pred"].min() > 100


def test_missing_optional_package_is_named_in_one_line(bundle, monkeypatch):
    rearrange, _ = optional_import("absent_package", name="rearrange")
    monkeypatch.setattr("monai.networks.nets.UNet.forward", lambda _, x: rearrange(x))
    with pytest.raises(PipelineError) as error:
        import_bundle(bundle)
    assert str(error.value).splitlines()[1:] == [
        "  network: MONAI requires the module absent_package for this class; install it with pip"
    ]


def test_pretrained_weights_are_never_downloaded(tmp_path, monkeypatch):
    network = {"_target_": "FlexibleUNet", "in_channels": 1, "out_channels": 3}
    network |= {"backbone": "efficientnet-b0", "pretrained": False}
    config = create_config(inferer={"roi_size": [32, 32]}) | {"network_def": network}
    write_bundle(tmp_path, config)
    write_config(tmp_path, config | {"network_def": network | {"pretrained": True}})
    monkeypatch.setattr(
        "monai.networks.nets.efficientnet._load_state_dict", download := mock.Mock()
    )
    pipeline.Predictor(import_bundle(tmp_path), trust_code=True)
    download.assert_not_called()


def test_options_select_the_checkpoint_and_the_orientation(bundle):
    shutil.move(bundle / "models" / "model.pt", bundle / "models" / "best.pt")
    with pytest.raises(PipelineError, match=r"(?s)already reorients.*model\.pt: no such file"):
        import_bundle(bundle, orientation="LPS")
    with pytest.raises(PipelineError, match="--fold"):
        import_bundle(bundle, folds=0)
    write_config(bundle, create_config([*LOAD, SCALE]))
    model = load_model(import_bundle(bundle, checkpoint="best.pt", orientation="LPS"))
    assert model.signature.dataset.sources["image"].orientations == ["LPS"]
