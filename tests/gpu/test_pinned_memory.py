"""Tests of `pin_memory`. They write NIfTI with nibabel, because GPU hosts may lack SimpleITK."""

import nibabel
import numpy as np
import pytest
import torch
from helpers import DATASET_KEY, create_phantom, write_config
from loader_helpers import assert_batches_equal

import pipeline


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_pinned_batches_equal_unpinned_batches(tmp_path):
    (case_directory := tmp_path / "dataset" / "case0").mkdir(parents=True)
    for group, voxels in zip(("CT", "SEG"), create_phantom(0), strict=True):
        nibabel.save(nibabel.Nifti1Image(voxels.T, np.eye(4)), case_directory / f"{group}.nii")
    pipeline.prepare(tmp_path / "dataset")
    config_path = write_config(tmp_path)
    batch = next(iter(pipeline.loader(config_path, {f"{DATASET_KEY}.pin_memory": True})))
    assert batch["CT"].is_pinned()
    assert_batches_equal([batch], [next(iter(pipeline.loader(config_path)))])
