"""Small models with random weights, and the scans on which exports of them are compared."""

import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import monai.bundle
import numpy as np
import torch
from helpers import create_phantom, read_sitk_voxels, write_sitk_image
from monai.networks.nets import DynUNet
from scipy.spatial.transform import Rotation

import pipeline
from pipeline.models.model_file import MODEL_FORMAT, parse_model, save_model
from pipeline.models.nnunet import NnUNet
from pipeline.models.unet import ResidualUNet

CASE_KEY = "name:0123456789abcdef"
_OBLIQUE_DIRECTION = Rotation.from_euler("xyz", [8, -5, 12], degrees=True).as_matrix()
_LEVELS = {"kernel_size": [3, 3], "strides": [1, 2]}
_NETWORKS = {
    ResidualUNet: {"filters": [4, 4], "block_counts": [0, 1], **_LEVELS},
    NnUNet: {"filters": [4, 4], "encoder_depths": [1, 1], "decoder_depths": [1], **_LEVELS},
    DynUNet: {"filters": [4, 4, 4], "kernel_size": [3] * 3, "strides": [1, 2, 2]}
    | {"upsample_kernel_size": [2, 2], "norm_name": ["instance", {"affine": True}]},
}


class ModelSpec(NamedTuple):
    """The properties in which the test models differ."""

    chains: list[dict]
    """For each member, the transforms by group. The last group is the target."""
    target: dict = {"channels": 3, "written": [0, 1, 2]}
    network_class: type = ResidualUNet
    in_channels: int = 1
    dataset: dict = {}
    settings: dict = {}
    orientations: list[str] = ["RAS"]


def _create_ct_chain(mean, spacing):
    intensity = [{"Clip": {"min_value": [-10], "max_value": [280]}}]
    intensity += [{"Standardize": {"mean": [mean], "std": [90]}}]
    resampling = {"Resample": {"spacing": spacing, "factor": [1, 1.1, 1]}}
    return [{"Crop": {}}, *intensity, {"Canonical": {"orientation": "LPS"}}, resampling]


def _create_nnunet_chain(groups):
    mask = {"mask": groups, "fill_holes": True}
    resampling = {"spacing": [2.3, 1.1, 0.7], "align": "edges", "interpolation": "cubic"}
    return [
        {"Permute": {"axes": [2, 1, 0]}},
        {"Crop": {"mask": groups, "nonzero": True}},
        {"Standardize": mask},
        {"Mask": mask},
        {"Resample": resampling | {"anisotropy_threshold": 3}},
    ]


_MR_CHAIN = [{"Clip": {"max_value": "percentile:99.5"}}, {"Normalize": {}}]
_PET_CHAIN = [{"Standardize": {}}, {"Resample": {"like": "CT"}}]
_GROWN_WINDOWS = {"overlap": [0.25, 0, 0.5], "max_voxels": 3000, "size_multiples": [0, 4, 4]}
MODEL_SPECS = {
    "ensemble": ModelSpec(
        [
            {"CT": _create_ct_chain(mean, spacing), "PET": _PET_CHAIN, "SEG": []}
            for mean, spacing in ((60, [1.5, 1.5, 2.5]), (90, [1.3, 1.4, 2.0]))
        ],
        {"channels": 3, "written": [0, 7, 300]},
        in_channels=2,
        dataset={"label_names": {"7": "$import os; os.mkdir('evaluated')", "300": "%lesion#1"}},
        settings={
            "windows": [
                _GROWN_WINDOWS,
                _GROWN_WINDOWS | {"is_blended": False, "body_threshold": 1},
            ],
            "mirror_axes": [2],
            "component_filters": [{"labels": [7], "min_size": 20}, {"labels": [7, 300]}],
        },
    ),
    "slice_synthesis": ModelSpec(
        [
            {
                "CT": [*_MR_CHAIN, {"Resample": {"spacing": [1.3, 1.3, 0]}}],
                "SEG": [{"Standardize": {"mean": [-400], "std": [350]}}],
            }
        ],
        {"channels": 1, "least": -1000},
        DynUNet,
        dataset={"patch": {"patch_size": [1, 16, 16]}},
    ),
    "nnunet": ModelSpec(
        [dict.fromkeys(["CT", "MR"], _create_nnunet_chain(["CT", "MR"])) | {"SEG": []}] * 2,
        {"channels": 2, "written": [0, 1, 2], "codes": [[0, 0], [1, 0], [1, 1]]}
        | {"region_labels": {0: 1, 1: 2}},
        NnUNet,
        in_channels=2,
        dataset={"patch": {"patch_size": [16, 16, 8], "pad_value": 0}}
        | {"spacings": [[0.7, 1.1, 2.3]] * 2},
        settings={
            "windows": [{"overlap": [0.5] * 3, "convention": "nnunet"}] * 2,
            "averages_logits": True,
            "component_filters": [
                {"labels": [1, 2], "keeps_ties": True},
                {"labels": [2], "keeps_ties": True, "stage": 1},
            ],
        },
        orientations=[],
    ),
    "regions": ModelSpec(
        [{"CT": [{"Standardize": {}}], "SEG": []}],
        {"channels": 2, "written": [0, 1, 4], "codes": [[0, 0], [1, 0], [1, 1]]}
        | {"scoring": {"regions": {"@whole": [1, 4], "core": [4]}}},
        settings={"windows": [{"overlap": None, "has_first_pass": True, "body_threshold": 1.5}]},
    ),
    "label_input": ModelSpec(
        [
            {
                "CT": [
                    {"Flip": {"axes": [1]}},
                    {"Resample": {"shape": [0, 20, 24]}},
                    {"Standardize": {"mask": "PRIOR", "ignore_label": 2}},
                    {"Padding": {"padding": [1, 2, 0, 3], "multiple_of": [1, 4, 4], "value": -3}},
                ],
                "PRIOR": [
                    {"Resample": {"like": "CT"}},
                    {"SelectLabel": {"labels": [2]}},
                    {"RemapLabel": {"mapping": {2: 1}}},
                    {"OneHot": {"num_classes": 2}},
                ],
                "SEG": [],
            }
        ],
        in_channels=9,
        dataset={"patch": {"patch_size": [1, 0, 0], "extend_slice": 2}},
    ),
}


def write_model(spec, path=Path("model.pth")):
    """Write a model with random weights, and return its path."""
    groups = list(spec.chains[0])[:-1]
    classes = {label: index for index, label in enumerate(spec.target.get("written", []))}
    source = {"channels": 1, "orientations": spec.orientations, "modalities": []}
    dataset = {
        "sources": {g: source | {"role": "label" if g == "PRIOR" else "image"} for g in groups},
        "spacings": [[2, 0.8, 0.8], [3, 1.7, 1.7]],
        "patch": {"patch_size": [8, 8, 8]},
        "target": {"group": "SEG", "classes": classes, **spec.target},
        "label_names": {},
        "trained_on": [[CASE_KEY]] * len(spec.chains),
        "patients": {"table": {CASE_KEY: CASE_KEY}},
    } | spec.dataset
    arguments = {
        "spatial_dims": 3 - dataset["patch"]["patch_size"].count(1),
        "in_channels": spec.in_channels,
        "out_channels": spec.target["channels"],
        **_NETWORKS[spec.network_class],
    }
    classpath = f"{spec.network_class.__module__}:{spec.network_class.__name__}"
    network = {"classpath": classpath, "arguments": arguments, "patch": None, "autocast": False}
    encodings = [
        {
            group: {"groups_dest": {group: {"is_input": group in groups, "transforms": chain}}}
            for group, chain in chains.items()
        }
        for chains in spec.chains
    ]
    signature = {"dataset": dataset, "model": network | {"code": {}}, "encodings": encodings}
    signature |= {"windows": [None] * len(encodings)} | spec.settings
    torch.manual_seed(0)
    states = [spec.network_class(**arguments).state_dict() for _ in encodings]
    content = MODEL_FORMAT.add_version({"signature": signature, "states": states})
    save_model(path, parse_model(content))
    return path


def write_scans(spec, extension=".nii.gz"):
    """Write an oblique case with a constant border to scans/case/, and return its files."""
    image, label_map = create_phantom(0, (12, 22, 26))
    geometry = {"spacing": (0.9, 1.2, 3), "direction": (_OBLIQUE_DIRECTION * [1, -1, 1]).ravel()}
    border = ((1, 2), (3, 0), (2, 4))
    scans = {
        "CT": (np.pad(image + 21, border), geometry),
        "MR": (np.pad(image[:, ::-1] * 2, border), geometry),
        "PRIOR": (np.pad(label_map, border), geometry),
        "PET": (create_phantom(1, (9, 10, 11))[0], {"spacing": (3, 3, 4), "origin": (2, -27, 1)}),
    }
    paths = [Path("scans/case", group + extension) for group in list(spec.chains[0])[:-1]]
    for path in paths:
        voxels, scan_geometry = scans[path.name.removesuffix(extension)]
        write_sitk_image(path, voxels, **scan_geometry)
    return paths


def run_bundle(directory, **options):
    with import_bundle_scripts(directory):
        monai.bundle.run(config_file=f"{directory}/configs/inference.json", **options)


@contextmanager
def import_bundle_scripts(directory):
    """Make the `scripts` package of a bundle importable until the context exits."""
    with mock.patch.object(sys, "path", [str(Path(directory).absolute()), *sys.path]):
        try:
            yield
        finally:
            for name in [name for name in sys.modules if name.partition(".")[0] == "scripts"]:
                del sys.modules[name]


def assert_matches_predict(actual, model_path, scan_paths):
    """Compare z, y, x voxels with the result of `pipeline.Predictor`, which must not be trivial."""
    scans = {path.name.partition(".")[0]: path for path in scan_paths}
    expected = read_sitk_voxels(pipeline.Predictor(model_path, cpu=1).predict(scans))
    assert np.unique(expected, return_counts=True)[1].max() < 0.97 * expected.size
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, atol=1e-4 * np.ptp(expected))
    else:
        assert actual.shape == expected.shape
        assert (actual != expected).sum() <= 0.001 * np.count_nonzero(expected)
