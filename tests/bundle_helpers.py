"""Generated MONAI bundles and scans, and MONAI's own prediction for them."""

import json
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import torch
from monai.bundle import ConfigParser
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

Config = dict[str, Any]


def describe_transform(target: str, keys: Any = "image", **arguments: Any) -> Config:
    return {"_target_": target, "keys": keys, **arguments}


LOAD = [describe_transform("LoadImaged"), describe_transform("EnsureChannelFirstd")]
ORIENT = describe_transform("Orientationd", axcodes="RAS")
SPACING = describe_transform("Spacingd", pixdim=[1.5, 1.5, 2.0], mode="bilinear")
SCALE = describe_transform("ScaleIntensityRanged", a_min=0, a_max=200, b_min=0, b_max=1, clip=True)
SOFTMAX = describe_transform("Activationsd", "pred", softmax=True)
SIGMOID = describe_transform("Activationsd", "pred", sigmoid=True)
ARGMAX = describe_transform("AsDiscreted", "pred", argmax=True)
INVERT_NEAREST = describe_transform(
    "Invertd", "pred", transform="@preprocessing", orig_keys="image"
)
INVERT_LINEAR = INVERT_NEAREST | {"nearest_interp": False}


def create_config(
    preprocessing: Any = (*LOAD, ORIENT, SPACING, SCALE),
    postprocessing: Any = (SOFTMAX, INVERT_LINEAR, ARGMAX),
    network: Config | None = None,
    inferer: Config | None = None,
) -> Config:
    """Return an inference config. `network` and `inferer` override some default arguments."""
    network_def = {"_target_": "UNet", "spatial_dims": 3, "in_channels": 1, "out_channels": 3}
    loader = {"_target_": "CheckpointLoader", "load_path": "$@bundle_root + '/models/model.pt'"}
    return {
        "imports": ["$import os"],
        "bundle_root": "/other/machine",
        "device": "$torch.device('cpu')",
        "network_def": network_def | {"channels": [4, 8], "strides": [2]} | (network or {}),
        "network": "$@network_def.to(@device)",
        "preprocessing": {"_target_": "Compose", "transforms": list(preprocessing)},
        "dataset": {"_target_": "Dataset", "data": "$os.listdir()", "transform": "@preprocessing"},
        "inferer": {"_target_": "SlidingWindowInferer", "roi_size": [16, 12, 8]} | (inferer or {}),
        "postprocessing": {"_target_": "Compose", "transforms": list(postprocessing)},
        "evaluator": {
            "_target_": "SupervisedEvaluator",
            "device": "@device",
            "val_data_loader": {"_target_": "DataLoader", "dataset": "@dataset"},
            "network": "@network",
            "inferer": "@inferer",
            "postprocessing": "@postprocessing",
            "val_handlers": [loader | {"load_dict": {"model": "@network"}}],
        },
        "run": ["$@evaluator.run()"],
    }


def write_config(directory: Path, config: Config, name: str = "inference.json") -> None:
    (directory / "configs").mkdir(parents=True, exist_ok=True)
    (directory / "configs" / name).write_text(json.dumps(config))


def write_bundle(directory: Path, config: Config) -> Path:
    """Write `config`, and random weights for the network that MONAI builds from it."""
    write_config(directory, config)
    torch.manual_seed(0)
    parser = ConfigParser(config | {"bundle_root": str(directory)})
    state = parser.get_parsed_content("network_def").state_dict()
    # Without biases, no class has every voxel.
    state |= {key: torch.zeros_like(state[key]) for key in state if key.endswith("bias")}
    (directory / "models").mkdir(exist_ok=True)
    torch.save(state, directory / "models" / "model.pt")
    return directory


def write_scan(
    path: Path,
    shape: tuple[int, ...] = (31, 26, 21),
    spacing: tuple[float, ...] = (2.5, 0.75, 1.1),
    orientation: str = "ILA",
    seed: int = 0,
    degrees: tuple[float, ...] = (0, 0, 0),
) -> Path:
    """Write a smooth random NIfTI scan that has a border of zeros."""
    noise = gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1.5)
    voxels = np.pad(100 + 50 * noise[3:-2, 4:-3, 2:-5] / noise.std(), [(3, 2), (4, 3), (2, 5)])
    affine = np.diag([0.0, 0.0, 0.0, 1.0])
    for column, (row, sign) in enumerate(nibabel.orientations.axcodes2ornt(orientation)):
        affine[int(row), column] = sign * spacing[column]
    affine[:3, :3] = Rotation.from_euler("xyz", degrees, True).as_matrix() @ affine[:3, :3]
    affine[:3, 3] = 17.3, -120.9, 44.1
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(voxels.astype(np.float32), affine), path)
    return path


def predict_with_monai(directory: Path, sample: Config) -> np.ndarray:
    """Return the mask that MONAI's own components compute, as its evaluator calls them."""
    parser = ConfigParser()
    parser.read_config(directory / "configs" / "inference.json")
    parser["bundle_root"] = str(directory)
    network = parser.get_parsed_content("network").eval()
    network.load_state_dict(torch.load(directory / "models" / "model.pt"))
    sample = parser.get_parsed_content("preprocessing")(sample)
    with torch.no_grad():
        sample["pred"] = parser.get_parsed_content("inferer")(sample["image"][None], network)[0]
    # MONAI 1.6.2 would also invert NormalizeIntensityd, and convert the prediction to intensities.
    for operation in sample["image"].applied_operations:
        if operation["class"] == "NormalizeIntensity":
            subtrahends, divisors = [0.0] * len(sample["pred"]), [1.0] * len(sample["pred"])
            operation["extra_info"] |= {"sub": subtrahends, "div": divisors, "nonzero": False}
    return np.asarray(parser.get_parsed_content("postprocessing")(sample)["pred"][0])
