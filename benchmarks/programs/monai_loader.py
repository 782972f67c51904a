"""Runs MONAI's CacheDataset, with every case standardized and cached in memory."""

from pathlib import Path

import torch
from monai import data, transforms
from progress_counter import count_items_until_killed, get_settings

GROUP_NAMES = ["CT", "SEG"]


def read_with_simpleitk(path):
    # The import is local because training_step.py uses this module on hosts without SimpleITK.
    import SimpleITK as sitk

    return sitk.GetArrayFromImage(sitk.ReadImage(path))


def create_loader(
    dataset_directory,
    patch_size,
    batch_size,
    worker_count,
    track_metadata,
    augment=False,
    read_voxels=read_with_simpleitk,
    **_,
):
    def load_case(case_directory):
        return {
            group: data.MetaTensor(read_voxels(case_directory / f"{group}.mha")[None])
            for group in GROUP_NAMES
        }

    transform_chain = [transforms.Lambda(load_case), transforms.NormalizeIntensityd("CT")]
    if not track_metadata:
        data.set_track_meta(False)
        transform_chain.append(transforms.EnsureTyped(GROUP_NAMES, track_meta=False))
    transform_chain.append(transforms.RandSpatialCropd(GROUP_NAMES, patch_size, random_size=False))
    if patch_size[0] == 1:
        patch_size = patch_size[1:]
        transform_chain.append(transforms.SqueezeDimd(GROUP_NAMES, 1, update_meta=False))
    if augment:
        transform_chain += [
            transforms.RandAffined(
                GROUP_NAMES,
                patch_size,
                prob=1,
                rotate_range=[0.52] * (3 if len(patch_size) == 3 else 1),
                scale_range=[0.3] * len(patch_size),
                mode=("bilinear", "nearest"),
                cache_grid=True,
            ),
            transforms.RandGaussianNoised("CT", prob=1),
            transforms.RandAdjustContrastd("CT", prob=1, gamma=(0.7, 1.5)),
        ]
    dataset = data.CacheDataset(
        sorted(Path(dataset_directory).iterdir()),
        transforms.Compose(transform_chain),
        num_workers=None,
        copy_cache=False,
        progress=False,
    )
    sampler = torch.utils.data.RandomSampler(
        dataset, replacement=True, num_samples=500 * batch_size
    )
    return data.DataLoader(
        dataset,
        batch_size=batch_size,
        sampler=sampler,
        num_workers=worker_count,
        persistent_workers=worker_count > 0,
    )


if __name__ == "__main__":
    loader = create_loader(**get_settings())
    count_items_until_killed(lambda: loader, lambda batch: len(batch["CT"]), 4)
