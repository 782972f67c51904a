"""Reference outputs of the transforms, keyed by the versions that computed them.

After adding a test case or incrementing a version, run `python tests/transform_outputs.py`. It
never replaces an output whose versions are unchanged.
"""

from pathlib import Path

import monai
import numpy as np
from helpers import (
    OBLIQUE_GEOMETRY,
    convert_to_sitk_image,
    create_context,
    create_phantom,
    get_sitk_grid,
)

from pipeline.config.fields import ComponentConfig
from pipeline.config.instantiation import ClassResolver
from pipeline.core.volume import ArrayVolume
from pipeline.data.chains import ConfiguredTransform
from pipeline.transforms.versions import KERNEL_VERSIONS, TRANSFORM_VERSIONS

REFERENCE_FILE = Path(__file__).with_suffix(".npz")
VOLUME_SHAPE = (6, 7, 8)
# Maps each test ID to the input group, the transform and its arguments.
TEST_CASES = {
    "canonical": ("CT", "Canonical", {"orientation": "SAR"}),
    "clip": ("CT", "Clip", {"min_value": "percentile:10", "max_value": "median", "mask": "ROI"}),
    "clip_margin": ("CT", "Clip", {"max_value": "percentile:60", "margin": 0.1}),
    "coverage": ("CT", "Coverage", {}),
    "crop": ("CT", "Crop", {"mask": "SEG"}),
    "crop_threshold": ("CT", "Crop", {"threshold": 200, "margin": 1}),
    "crop_nonzero": ("CT", "Crop", {"mask": ["SEG", "ROI"], "nonzero": True}),
    "dilate": ("SEG", "Dilate", {}),
    "flip": ("CT", "Flip", {"axes": [0, 2]}),
    "mask": ("CT", "Mask", {"mask": "ROI", "value_outside": None}),
    "mask_filled": ("CT", "Mask", {"mask": ["SEG", "ROI"], "fill_holes": True}),
    "normalize": ("CT", "Normalize", {}),
    "one_hot": ("SEG", "OneHot", {"num_classes": 3}),
    "padding": ("CT", "Padding", {"padding": [1, 0], "multiple_of": 4}),
    "permute": ("CT", "Permute", {"axes": [2, 0, 1]}),
    "remap_label": ("SEG", "RemapLabel", {"mapping": {1: 300}}),
    "resample_spacing": ("CT", "Resample", {"spacing": [1.1, 0.9, 3.0]}),
    "resample_shape": ("CT", "Resample", {"shape": [4, 9, 5]}),
    "resample_cubic": ("CT", "Resample", {"spacing": 1.1, "interpolation": "cubic"}),
    "resample_thick_axis": (
        "CT",
        "Resample",
        {"spacing": 1.1, "align": "edges", "interpolation": "cubic", "anisotropy_threshold": 2},
    ),
    "resample_like": ("CT", "Resample", {"like": "ROI"}),
    "resample_label_ties": ("SEG", "Resample", {"shape": [3, 7, 4]}),
    "resample_label_like": ("SEG", "Resample", {"like": "ROI"}),
    "select_label": ("SEG", "SelectLabel", {"labels": [2]}),
    "standardize": ("CT", "Standardize", {"mask": "ROI", "ignore_label": 2}),
    "tensor_cast": ("CT", "TensorCast", {"dtype": "float16"}),
    "monai_discrete": ("SEG", "AsDiscrete", {"to_onehot": 3}),
    "monai_clip": ("CT", "ClipIntensityPercentiles", {"lower": 5, "upper": 90}),
    "monai_crop": ("SEG", "CropForeground", {"k_divisible": 2}),
    "monai_flip": ("CT", "monai.transforms:Flip", {"spatial_axis": 0}),
    "monai_smooth": ("CT", "GaussianSmooth", {"sigma": [0.5, 0.7, 0.9]}),
    "monai_map": ("SEG", "MapLabelValue", {"orig_labels": [1], "target_labels": [7]}),
    "monai_normalize": ("CT", "NormalizeIntensity", {}),
    "monai_orientation": ("CT", "Orientation", {"axcodes": "SAR"}),
    "monai_scale": ("CT", "ScaleIntensity", {}),
    "monai_range": ("CT", "ScaleIntensityRange", {"a_min": 0, "a_max": 200}),
    "monai_percentiles": (
        "CT",
        "ScaleIntensityRangePercentiles",
        {"lower": 5, "upper": 90, "b_min": 0, "b_max": 1},
    ),
    "monai_spacing": ("CT", "Spacing", {"pixdim": [1.1, 0.9, 3.0]}),
    "monai_threshold": ("CT", "ThresholdIntensity", {"threshold": 10}),
    "monai_halo": ("CT", "MedianSmooth", {"radius": 1, "halo": 1}),
    "monai_full_volume": ("SEG", "Resize", {"spatial_size": [5, 4, 3]}),
    "function": ("CT", "torch.nn.functional:softsign", {}),
}


def build_transform(name, arguments=None):
    config = ComponentConfig.model_validate({name: arguments})
    return ConfiguredTransform.from_config(name, config, ["CT"], ClassResolver(Path.cwd()))


def compute_outputs(test_id):
    """Return the output voxels and affine, under keys that contain the built-in versions."""
    group, transform_name, arguments = TEST_CASES[test_id]
    image, labels = create_phantom(0, VOLUME_SHAPE)
    grid = get_sitk_grid(convert_to_sitk_image(np.zeros(VOLUME_SHAPE), **OBLIQUE_GEOMETRY))
    mask_origin = np.add(OBLIQUE_GEOMETRY["origin"], 0.3)
    mask_grid = get_sitk_grid(
        convert_to_sitk_image(np.zeros(VOLUME_SHAPE), (0.9, 1.2, 1.9), mask_origin)
    )
    volumes = {
        "CT": ArrayVolume(image[None], grid, "image"),
        "SEG": ArrayVolume(labels[None], grid, "label"),
        "ROI": ArrayVolume(labels[None], mask_grid, "label"),
    }
    transform = build_transform(transform_name, arguments)
    output_volume = transform.apply(volumes[group], create_context(volumes.__getitem__))
    # Library versions are excluded, because a new release must produce the same output.
    version_strings = [
        f"{key}={value}" for key, value in transform.versions.items() if type(value) is int
    ]
    key_prefix = " ".join([test_id, *sorted(version_strings)])
    return {
        f"{key_prefix} voxels": output_volume.load_voxels(),
        f"{key_prefix} affine": output_volume.grid.affine,
    }


def increment_version(monkeypatch, component):
    if component == "monai":
        monkeypatch.setattr(monai, "__version__", f"{monai.__version__}.post1")
    elif component in KERNEL_VERSIONS:
        monkeypatch.setitem(KERNEL_VERSIONS, component, KERNEL_VERSIONS[component] + 1)
    else:
        version, kernels = TRANSFORM_VERSIONS[component]
        monkeypatch.setitem(TRANSFORM_VERSIONS, component, (version + 1, kernels))


if __name__ == "__main__":
    stored_outputs = dict(np.load(REFERENCE_FILE)) if REFERENCE_FILE.exists() else {}
    outputs = {}
    for test_id in TEST_CASES:
        for key, array in compute_outputs(test_id).items():
            outputs[key] = stored_outputs.get(key, array)
    np.savez_compressed(REFERENCE_FILE, **outputs)
