"""Builders of test data and configs. SimpleITK does the file I/O, as an independent oracle.

SimpleITK is imported inside functions, because the CUDA tests run on hosts that lack it.
"""

import copy
import json
import multiprocessing
from pathlib import Path

import numpy as np
import torch
import yaml
from pydicom import Dataset
from pydicom.uid import CTImageStorage, generate_uid
from scipy.spatial.transform import Rotation

import pipeline
from pipeline.core.geometry import Box, Grid, apply_affine, build_affine
from pipeline.transforms import Context

OBLIQUE_GEOMETRY = {
    "spacing": (0.8, 1.3, 2.1),
    "origin": (-31.5, 12.25, 7.0),
    "direction": Rotation.from_euler("xyz", (12, -20, 31), degrees=True).as_matrix(),
}


def convert_to_sitk_image(voxels, spacing=(1, 1, 1), origin=(0, 0, 0), direction=None):
    """Convert z, y, x or z, y, x, c voxels to SimpleITK. `spacing` and `origin` are x, y, z."""
    import SimpleITK as sitk

    image = sitk.GetImageFromArray(voxels, isVector=voxels.ndim == 4)
    if voxels.ndim > 2:
        image.SetSpacing(list(map(float, spacing)))
        image.SetOrigin(list(map(float, origin)))
        image.SetDirection((np.eye(3) if direction is None else direction).ravel().tolist())
    return image


def write_sitk_image(path, voxels, compress=False, **geometry):
    import SimpleITK as sitk

    path.parent.mkdir(parents=True, exist_ok=True)
    image = voxels if isinstance(voxels, sitk.Image) else convert_to_sitk_image(voxels, **geometry)
    sitk.WriteImage(image, path, compress)
    return path


def write_dicom_series(
    directory, voxels, slice_step=(0.3, 0, 2.5), name_template="{}.dcm", **attributes
):
    """Write one DICOM file per slice, with shuffled names. The default step has a gantry tilt.

    A callable attribute value receives the slice index.
    """
    directory.mkdir(parents=True, exist_ok=True)
    series_uid, file_numbers = generate_uid(), np.random.default_rng(0).permutation(len(voxels))
    for z, (file_number, pixels) in enumerate(zip(file_numbers, voxels, strict=True)):
        dataset = Dataset()
        dataset.set_pixel_data(pixels, "MONOCHROME2", 8 * pixels.itemsize)
        dataset.SOPClassUID, dataset.SeriesInstanceUID = CTImageStorage, series_uid
        dataset.Modality = "CT"
        dataset.ImagePositionPatient = [round(-20 + z * step, 4) for step in slice_step]
        dataset.ImageOrientationPatient, dataset.PixelSpacing = [0, 1, 0, -1, 0, 0], [0.7, 0.9]
        for name, value in attributes.items():
            setattr(dataset, name, value(z) if callable(value) else value)
        dataset.save_as(directory / name_template.format(file_number), enforce_file_format=True)
    return directory


def read_sitk_voxels(path_or_image):
    import SimpleITK as sitk

    is_image = isinstance(path_or_image, sitk.Image)
    return sitk.GetArrayFromImage(path_or_image if is_image else sitk.ReadImage(path_or_image))


def get_sitk_grid(image):
    axis_vectors = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    return Grid(image.GetSize()[::-1], build_affine(axis_vectors[:, ::-1], image.GetOrigin()))


def assert_grid_matches_image(grid, image, tolerance=1e-3):
    assert grid.shape == image.GetSize()[::-1]
    for corner in grid.box.get_corners():
        expected_position = image.TransformContinuousIndexToPhysicalPoint(corner[::-1].tolist())
        np.testing.assert_allclose(
            apply_affine(grid.affine, corner), expected_position, atol=tolerance
        )


def create_context(get_volume=None):
    return Context(get_volume, get_volume, get_volume, "CT", 1 << 40)


def collect_samples(loader):
    """Return the location and the arrays by group of each sample in one epoch."""
    return [
        (location, {name: tensor[index].numpy() for name, tensor in batch.items()})
        for batch in loader
        for index, location in enumerate(batch.cuts)
    ]


def collect_patch_locations(loader):
    return [location for batch in loader for location in batch.cuts]


def read_volume(volume):
    return volume.read(volume.grid.box)


def draw_random_box(random_generator, shape):
    start = [random_generator.integers(length) for length in shape]
    box_shape = [
        random_generator.integers(1, max_length + 1) for max_length in np.subtract(shape, start)
    ]
    return Box.from_shape(box_shape, start)


def read_channels_first(image):
    """Return the voxels of a SimpleITK image in c, z, y, x order."""
    return np.moveaxis(read_sitk_voxels(image).reshape(*image.GetSize()[::-1], -1), -1, 0)


def assert_regions_match(view, expected, tolerance=1e-4):
    """Assert that `view` is close to `expected`, and that its regions equal its full read."""
    voxels = read_volume(view)
    np.testing.assert_allclose(voxels, expected, rtol=tolerance, atol=tolerance * np.ptp(expected))
    assert voxels.dtype == view.dtype
    np.testing.assert_array_equal(view.load_voxels(), voxels)
    random_generator = np.random.default_rng(0)
    for box in (draw_random_box(random_generator, view.grid.shape) for _ in range(8)):
        np.testing.assert_array_equal(view.read(box), voxels[box.slices])


def create_phantom(seed, shape=(20, 24, 28), labels=(1, 2)):
    """Return an asymmetric image and its label map. A voxel is 150 * class_index +- 20."""
    random_generator = np.random.default_rng(seed)
    class_indices = np.zeros(shape, np.uint8)
    for class_index in range(1, len(labels) + 1):
        box_shape = [
            random_generator.integers(length // 4 + 1, length // 2 + 2) for length in shape
        ]
        start = [
            random_generator.integers(max_start + 1) for max_start in np.subtract(shape, box_shape)
        ]
        class_indices[Box.from_shape(box_shape, start).slices] = class_index
    image = class_indices * 150.0 + random_generator.uniform(-20, 20, shape)
    return image.astype(np.int16), np.array([0, *labels], np.uint8)[class_indices]


def write_dataset(
    dataset_directory, cases=4, extension=".mha", shape=(20, 24, 28), labels=(1, 2), **geometry
):
    case_names = [f"case{index}" for index in range(cases)] if isinstance(cases, int) else cases
    for seed, case_name in enumerate(case_names):
        image, label_map = create_phantom(seed, shape, labels)
        write_sitk_image(dataset_directory / case_name / f"CT{extension}", image, **geometry)
        write_sitk_image(dataset_directory / case_name / f"SEG{extension}", label_map, **geometry)
    return dataset_directory


DATASET_KEY = "Trainer.Dataset"
CT_KEY = "Trainer.Dataset.groups_src.CT.groups_dest.CT"
SEG_KEY = "Trainer.Dataset.groups_src.SEG.groups_dest.SEG"
CONV_KEY = "Trainer.Model.Conv3d"
LOSSES_KEY = f"{CONV_KEY}.outputs_criterions.output.targets_criterions.SEG.criterions_loader"
SMALL_NETWORK_ARGUMENTS = {"spatial_dims": 3, "in_channels": 1, "out_channels": 3}
CONSTANT_SGD_SETTINGS = {
    "optimizer": {"name": "SGD", "lr": 0.1},
    "schedulers": {"ConstantLR": {"factor": 1}},
}
PRELOADED_MODULES = [
    "pipeline.training.ensemble_runner",
    "pipeline.training.launcher",
    "pipeline.commands.predict",
    "pipeline.commands.prepare",
    "torch._dynamo",
    "torch.utils.tensorboard",
    "pytest",
    "ngff_zarr",
    "SimpleITK",
    "nibabel",
]
CONFIG_DIRECTORY = Path(__file__).parents[1] / "configs"
BASE_CONFIG = {
    "Trainer": {
        "train_name": "RUN",
        "manual_seed": 0,
        "epochs": 1,
        "save_validation": False,
        "plot_progress": False,
        "Model": {
            "classpath": "torch.nn:Conv3d",
            "Conv3d": {"in_channels": 1, "out_channels": 3, "kernel_size": 1},
        },
        "Dataset": {
            "dataset_filenames": ["dataset.zarr"],
            "groups_src": {
                "CT": {"groups_dest": {"CT": {"transforms": {"Standardize": {}}}}},
                "SEG": {"groups_dest": {"SEG": {"is_input": False}}},
            },
            "Patch": {"patch_size": [16, 16, 16]},
            "batch_size": 2,
            "validation": None,
        },
    }
}


def write_config(directory, overrides=None):
    """Write BASE_CONFIG with `overrides`, by dotted key, and return the file's path."""
    config_dict = copy.deepcopy(BASE_CONFIG)
    for dotted_key, value in (overrides or {}).items():
        *parent_keys, key = dotted_key.split(".")
        section = config_dict
        for parent_key in parent_keys:
            section = section.setdefault(parent_key, {})
        section[key] = copy.deepcopy(value)
    path = directory / "Config.yml"
    path.write_text(yaml.safe_dump(config_dict, sort_keys=False))
    return path


def build_model_overrides(classpath, **arguments):
    return {"Trainer.Model": {"classpath": classpath, classpath.split(":")[-1]: arguments}}


def start_forked_process(function, *arguments, **options):
    """Run `function` in a process forked from a server that has imported PRELOADED_MODULES."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    (process := context.Process(target=function, args=arguments, kwargs=options)).start()
    return process


def load_checkpoint(path):
    return torch.load(path, weights_only=True, map_location="cpu")


def load_member_weights(path, member_index=0):
    return dict(load_checkpoint(path)["states"][member_index])


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def read_metrics(run_name="RUN"):
    lines = Path("Statistics", run_name, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def list_checkpoint_names(run_name="RUN"):
    """Return the stems of the minimal checkpoints, without the "checkpoint_" prefix."""
    paths = Path("Checkpoints", run_name, "checkpoints").glob("checkpoint_*")
    return {path.stem.removeprefix("checkpoint_") for path in paths if "_full" not in path.stem}


def train_and_load_weights(directory, overrides, **options):
    """Train BASE_CONFIG with `overrides`, and return the final weights."""
    config_path = write_config(directory, overrides)
    return load_member_weights(pipeline.train(config_path, overwrite=True, cpu=1, **options))


def build_criteria(targets_by_output):
    """Convert {output: {target: criteria}} to an `outputs_criterions` section."""
    return {
        output: {
            "targets_criterions": {key: {"criterions_loader": targets[key]} for key in targets}
        }
        for output, targets in targets_by_output.items()
    }


def build_gan_overrides(generator_learning_rate=0.1, critic_learning_rate=0.05):
    critic_config = {
        "in_channels": 2,
        "out_channels": 1,
        "kernel_size": 4,
        "stride": 4,
        "passes": {"real": ["CT", "copy"], "fake": ["CT", "output"]},
        "outputs_criterions": build_criteria({"real": {1: "MSELoss"}, "fake": {0: "MSELoss"}}),
    }
    generator_config = {
        "in_channels": 1,
        "out_channels": 1,
        "kernel_size": 1,
        "outputs_criterions": build_criteria(
            {"output": {"copy": "L1Loss"}, "fake": {1: "MSELoss"}}
        ),
    }
    generator_config |= CONSTANT_SGD_SETTINGS | {
        "optimizer": {"name": "SGD", "lr": generator_learning_rate}
    }
    critic_config |= CONSTANT_SGD_SETTINGS | {
        "optimizer": {"name": "SGD", "lr": critic_learning_rate}
    }
    target_group_config = {
        "is_input": False,
        "transforms": {"Standardize": {"mean": 50, "std": 300}},
    }
    return build_model_overrides("Conv3d", **generator_config) | {
        "Trainer.Model.networks.Critic": {"classpath": "Conv3d", "Conv3d": critic_config},
        f"{DATASET_KEY}.groups_src.CT.groups_dest.copy": target_group_config,
    }


NEAREST_LEVEL_SOURCE = """
import torch

class NearestLevel(torch.nn.Module):
    \"""Predicts the class with the nearest intensity, which is exact on the phantoms.\"""

    def __init__(self, levels: list[float]):
        super().__init__()
        self.levels = levels
        self.gain = torch.nn.Parameter(torch.zeros(()))

    def forward(self, image):
        logits = [-(image[:, :1] - level).abs() for level in self.levels]
        return torch.cat(logits, 1) * self.gain.exp()
"""


def write_exact_model(directory, class_intensities=(0, 150, 300)):
    """Write a network that is exact without training, and return the overrides that select it."""
    (directory / "exact.py").write_text(NEAREST_LEVEL_SOURCE)
    overrides = build_model_overrides("exact:NearestLevel", levels=list(class_intensities))
    return overrides | {f"{CT_KEY}.transforms": None}
