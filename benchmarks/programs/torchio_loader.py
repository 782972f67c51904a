"""Runs TorchIO, with every case standardized and cached in memory.

TorchIO's Queue augments full volumes. This dataset extracts the patch first, which is much faster.
"""

from pathlib import Path

import torch
import torchio as tio
from progress_counter import count_items_until_killed, get_settings


def load_subject(case_directory):
    subject = tio.Subject(
        CT=tio.ScalarImage(case_directory / "CT.mha"), SEG=tio.LabelMap(case_directory / "SEG.mha")
    )
    return tio.ZNormalization()(subject)


class PatchDataset(torch.utils.data.Dataset):
    def __init__(self, dataset_directory, patch_size, batch_size, augment=False, **_):
        self.sample_count = 500 * batch_size
        self.sampler = tio.UniformSampler(patch_size[::-1])
        self.subjects = list(map(load_subject, sorted(Path(dataset_directory).iterdir())))
        rotation_degrees = (0, 0, 30) if patch_size[0] == 1 else 30
        augmentations = [
            tio.RandomAffine(0.3, rotation_degrees, isotropic=True, copy=False),
            tio.RandomNoise(std=0.1, copy=False),
            tio.RandomGamma(0.35, copy=False),
        ]
        self.transform = tio.Compose(augmentations, copy=False) if augment else lambda patch: patch

    def __len__(self):
        return self.sample_count

    def __getitem__(self, index):
        patch = self.transform(next(self.sampler(self.subjects[index % len(self.subjects)], 1)))
        return patch["CT"].data, patch["SEG"].data


if __name__ == "__main__":
    settings = get_settings()
    loader = torch.utils.data.DataLoader(
        PatchDataset(**settings),
        settings["batch_size"],
        num_workers=settings["worker_count"],
        persistent_workers=settings["worker_count"] > 0,
    )
    count_items_until_killed(lambda: loader, lambda batch: len(batch[0]), 4)
