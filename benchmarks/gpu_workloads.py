"""The workloads of the GPU suites: generated cases, and one network in both frameworks' formats."""

import json
from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np

from benchmarks import configs, nnunet

_CLASS_COUNT = 3
_CLASS_CONTRAST, _NOISE_DEVIATION = 60, 20  # These are in Hounsfield units.
_NNUNET_DATASET_NAME = "Dataset001_Generated"


@dataclass(frozen=True)
class Workload:
    """A dataset, and a U-Net that halves each axis between its levels."""

    title: str
    case_count: int
    case_shape: tuple[int, int, int]
    patch_size: tuple[int, int, int]
    batch_size: int
    filter_counts: tuple[int, ...]

    @property
    def strides(self) -> list[int]:
        return [1] + [2] * (len(self.filter_counts) - 1)

    def write_cases(self, dataset_directory: Path) -> None:
        """Write `<case>/CT.nii` and `<case>/SEG.nii`, which contain two nested ellipsoids."""
        random_generator = np.random.default_rng(0)
        axes = np.ix_(*(np.linspace(-1, 1, size, dtype=np.float32) for size in self.case_shape))
        for case_index in range(self.case_count):
            center = random_generator.uniform(-0.4, 0.4, 3).tolist()
            distances = sum((axis - offset) ** 2 for axis, offset in zip(axes, center, strict=True))
            labels = (distances < 0.5**2).astype(np.uint8) + (distances < 0.3**2)
            image = _NOISE_DEVIATION * random_generator.standard_normal(labels.shape, np.float32)
            image = (image + _CLASS_CONTRAST * (1 + labels)).astype(np.int16)
            case_directory = dataset_directory / f"case{case_index:03}"
            case_directory.mkdir(parents=True)
            for group, voxels in (("CT", image), ("SEG", labels)):
                scan = nibabel.Nifti1Image(voxels.T, np.eye(4))
                nibabel.save(scan, case_directory / f"{group}.nii")

    def build_model_section(self, learning_rate: float = 0.001) -> dict:
        network_section = {
            "spatial_dims": 3,
            "in_channels": 1,
            "out_channels": _CLASS_COUNT,
            "filters": self.filter_counts,
            "kernel_size": [3] * len(self.strides),
            "strides": self.strides,
            "upsample_kernel_size": self.strides[1:],
            "norm_name": ["instance", {"affine": True}],
            "deep_supervision": True,
            # nnU-Net has a head at each decoder level, and gives the last one a weight of 0.
            "deep_supr_num": len(self.strides) - 3,
            "deep_supr_output": "list",
            "optimizer": {"name": "Muon", "lr": learning_rate, "weight_decay": 0.01},
        }
        return {"classpath": "monai.networks.nets:DynUNet", "DynUNet": network_section}

    def write_pipeline_config(self, directory: Path, store_path: Path) -> Path:
        """Write a config with nnU-Net's augmentations, and the optimizer and EMA of `init`."""
        sampling = {"sampling": "random", "foreground": 0.33}
        dataset_section = configs.build_dataset_section(
            store_path, sampling, self.patch_size, batch_size=self.batch_size, use_cache=None
        )
        return configs.write_config(
            directory,
            dataset_section | configs.NNUNET_AUGMENTATION,
            Model=self.build_model_section(),
            epochs=1,
            steps_per_epoch=250_000,
            ema_decay=0.999,
            autocast=True,
        )

    def write_nnunet_plans(self, preprocessed_directory: Path) -> None:
        """Write the files of nnU-Net's planner, with this workload's network, patch and batch."""
        level_count = len(self.filter_counts)
        network_arguments = {
            "n_stages": level_count,
            "features_per_stage": self.filter_counts,
            "conv_op": "torch.nn.modules.conv.Conv3d",
            "kernel_sizes": [[3] * 3] * level_count,
            "strides": [[stride] * 3 for stride in self.strides],
            "n_conv_per_stage": [2] * level_count,
            "n_conv_per_stage_decoder": [2] * (level_count - 1),
            "conv_bias": True,
            "norm_op": "torch.nn.modules.instancenorm.InstanceNorm3d",
            "norm_op_kwargs": {"eps": 1e-5, "affine": True},
            "dropout_op": None,
            "dropout_op_kwargs": None,
            "nonlin": "torch.nn.LeakyReLU",
            "nonlin_kwargs": {"inplace": True},
        }
        network_class = "dynamic_network_architectures.architectures.unet.PlainConvUNet"
        configuration = {
            "data_identifier": "nnUNetPlans_3d_fullres",
            "batch_size": self.batch_size,
            "patch_size": self.patch_size,
            "spacing": [1.0] * 3,
            "normalization_schemes": ["ZScoreNormalization"],
            "use_mask_for_norm": [False],
            "resampling_fn_data": "resample_data_or_seg_to_shape",
            "resampling_fn_data_kwargs": {"is_seg": False, "order": 3},
            "resampling_fn_seg": "resample_data_or_seg_to_shape",
            "resampling_fn_seg_kwargs": {"is_seg": True, "order": 1},
            "architecture": {
                "network_class_name": network_class,
                "arch_kwargs": network_arguments,
                "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
            },
            "batch_dice": False,
        }
        plans = nnunet.build_plans(_NNUNET_DATASET_NAME, configuration, intensities={})
        dataset_metadata = nnunet.build_dataset_metadata(_CLASS_COUNT, ".nii")
        dataset_metadata["numTraining"] = self.case_count
        directory = preprocessed_directory / _NNUNET_DATASET_NAME
        directory.mkdir(parents=True)
        records = {"nnUNetPlans": plans, "dataset": dataset_metadata, "dataset_fingerprint": {}}
        for name, record in records.items():
            (directory / f"{name}.json").write_text(json.dumps(record))


WORKLOADS = [
    Workload("128³", 8, (224, 256, 256), (128, 128, 128), 2, (32, 64, 128, 256, 320, 320)),
    Workload("Hippocampus-sized", 64, (36, 50, 35), (40, 56, 40), 9, (32, 64, 128, 256)),
]
TINY_WORKLOAD = Workload("Tiny", 3, (14, 20, 24), (16, 16, 16), 2, (4, 8, 8, 8))
