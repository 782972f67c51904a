"""Configs that both `pipeline` and KonfAI read.

The configs are JSON, which is valid YAML. KonfAI expects the string "None" instead of null.
"""

import json
from pathlib import Path

GRID_SAMPLING = {"overlap": 0}
RANDOM_SAMPLING = {"sampling": "random", "foreground": 0}
STANDARDIZE = {"Standardize": {"inverse": False}}
RESAMPLE = {"Resample": {"spacing": [1.5, 1.5, 3.0]}}
FULL_VOLUME_TRANSFORM = {"custom_transforms:ZScore": {}}
CUSTOM_TRANSFORMS_SOURCE = """
class ZScore:
    def __call__(self, image):
        image = image.float()
        return (image - image.mean()) / image.std()
"""
SMALL_UNET_ARGUMENTS = {"channels": [4, 8, 16], "strides": [2, 2]}
DICE_CE_LOSS = {"monai:losses:DiceCELoss": {"is_loss": True, "to_onehot_y": True, "softmax": True}}


def build_augmentation_keys(augmentations) -> dict:
    return {"augmentations": {"all": {"data_augmentations": augmentations}}}


UNCONDITIONAL_AUGMENTATION = build_augmentation_keys(
    {"Rotate": {}, "Scale": {}, "GaussianNoise": {}, "Gamma": {}}
)
NNUNET_AUGMENTATION = build_augmentation_keys(
    [
        {"Rotate": {"prob": 0.2}},
        {"Scale": {"prob": 0.2}},
        {"GaussianNoise": {"prob": 0.1}},
        {"GaussianBlur": {"prob": 0.2}},
        {"Brightness": {"prob": 0.15}},
        {"Contrast": {"prob": 0.15}},
        {"LowResolution": {"prob": 0.25}},
        {"Gamma": {"prob": 0.1, "invert": True}},
        {"Gamma": {"prob": 0.3}},
        {"Flip": {}},
    ]
)


def build_dataset_section(
    dataset_root,
    sampling,
    patch_size=(64, 64, 64),
    image_chain=STANDARDIZE,
    label_chain=None,
    **overrides,
) -> dict:
    """Build `Trainer.Dataset`. The cases are streamed, unless `overrides` enables the cache."""
    return {
        "dataset_filenames": [str(dataset_root)],
        "groups_src": {
            "CT": {"groups_dest": {"CT": {"is_input": True, "transforms": image_chain}}},
            "SEG": {"groups_dest": {"SEG": {"is_input": False, "transforms": label_chain}}},
        },
        "Patch": {"patch_size": list(patch_size), **sampling},
        "batch_size": 2,
        "validation": None,
        "use_cache": False,
        **overrides,
    }


def build_konfai_dataset_section(
    dataset_root, patch_size=(64, 64, 64), image_chain=STANDARDIZE, label_chain="None", **overrides
) -> dict:
    """Build `Trainer.Dataset` for KonfAI.

    KonfAI samples only on a grid, and streams if `memory_budget` is below its size estimate.
    """
    dataset_section = build_dataset_section(
        f"{dataset_root}:a:mha", GRID_SAMPLING, patch_size, image_chain, label_chain, **overrides
    )
    del dataset_section["use_cache"]
    return dataset_section | {"validation": "None"}


def build_model_section(
    class_name="UNet",
    arguments=SMALL_UNET_ARGUMENTS,
    class_count=3,
    loss=DICE_CE_LOSS,
    output_name="output",
) -> dict:
    """Build `Trainer.Model`. For KonfAI, `output_name` must be "Model"."""
    network_section = {
        "spatial_dims": 3,
        "in_channels": 1,
        "out_channels": class_count,
        **arguments,
        "optimizer": {"name": "AdamW", "lr": 0.001},
        "outputs_criterions": {
            output_name: {"targets_criterions": {"SEG": {"criterions_loader": loss}}}
        },
    }
    return {"classpath": f"monai.networks.nets:{class_name}", class_name: network_section}


def write_config(directory: Path, dataset_section: dict, **trainer_keys) -> Path:
    (directory / "custom_transforms.py").write_text(CUSTOM_TRANSFORMS_SOURCE)
    config = {"Trainer": {"manual_seed": 1, "Dataset": dataset_section, **trainer_keys}}
    config_path = directory / "Config.yml"
    config_path.write_text(json.dumps(config))
    return config_path
