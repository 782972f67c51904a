"""Each region of a chain of intensity transforms equals that region of NumPy's full result."""

import numpy as np
import pytest
from helpers import (
    CT_KEY,
    DATASET_KEY,
    OBLIQUE_GEOMETRY,
    create_context,
    create_phantom,
    draw_random_box,
    read_sitk_voxels,
    write_config,
    write_sitk_image,
)

import pipeline
from pipeline.core import volume as volume_module
from pipeline.io.formats.registry import open_scan
from pipeline.io.store.store import Store
from pipeline.transforms import Clip, Normalize, Standardize


def draw_transform(rng, mask):
    """Return a random transform, and its NumPy equivalent for one channel."""
    is_masked = bool(rng.integers(2))
    mask_arguments = {"mask": "SEG"} if is_masked else {}
    lower_bound, upper_bound = rng.uniform(0, 30), rng.uniform(70, 100)
    voxel_index = mask if is_masked else ...
    candidates = [
        (
            Clip(min_value=-lower_bound, max_value=upper_bound),
            lambda voxels: voxels.clip(-lower_bound, upper_bound),
        ),
        (
            Clip(
                min_value=f"percentile:{lower_bound}",
                max_value=f"percentile:{upper_bound}",
                **mask_arguments,
            ),
            lambda voxels: voxels.clip(
                *np.percentile(voxels[voxel_index], [lower_bound, upper_bound])
            ),
        ),
        (
            Clip(**mask_arguments),
            lambda voxels: voxels.clip(voxels[voxel_index].min(), voxels[voxel_index].max()),
        ),
        (
            Clip(
                min_value="percentile:25", max_value="percentile:75", margin=0.5, **mask_arguments
            ),
            lambda voxels: voxels.clip(
                *np.percentile(voxels[voxel_index], [25, 75]) @ [[1.5, -0.5], [-0.5, 1.5]]
            ),
        ),
        (
            Standardize(**mask_arguments),
            lambda voxels: (voxels - voxels[voxel_index].mean()) / voxels[voxel_index].std(),
        ),
        (Standardize(mean=0.5, std=2.0), lambda voxels: (voxels - 0.5) / 2),
        (
            Standardize(mean=0.0, **mask_arguments),
            lambda voxels: voxels / voxels[voxel_index].std(),
        ),
        (Normalize(), lambda voxels: (voxels - voxels.min()) / np.ptp(voxels) * 2 - 1),
        (
            Normalize(min_value=0, max_value=5, **mask_arguments),
            lambda voxels: (voxels - voxels[voxel_index].min()) / np.ptp(voxels[voxel_index]) * 5,
        ),
    ]
    return candidates[rng.integers(len(candidates))]


@pytest.mark.parametrize("seed", range(40))
def test_region_matches_full_numpy_result(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(volume_module, "BLOCK_VOXELS", 1)  # Statistics span several blocks.
    rng = np.random.default_rng(seed)
    shape, channel_count = tuple(rng.integers(8, 45, 3)), rng.choice([1, 1, 2])
    dtype = rng.choice(["uint8", "int16", "int32", "float32", "float64"])
    voxels = rng.gamma(2, 20, (*shape, channel_count)).clip(0, 255).astype(dtype)
    image_path = tmp_path / "dataset" / "a" / rng.choice(["CT.mha", "CT.nii.gz"])
    image, labels = voxels if channel_count > 1 else voxels[..., 0], create_phantom(seed, shape)[1]
    write_sitk_image(image_path, image, bool(seed % 2), **OBLIQUE_GEOMETRY)
    write_sitk_image(image_path.with_name("SEG.mha"), labels, **OBLIQUE_GEOMETRY)
    store = Store(pipeline.prepare(tmp_path / "dataset"))
    context = create_context(lambda group: store.get_volume("a", group))

    expected_voxels = np.moveaxis(read_sitk_voxels(image_path).reshape(voxels.shape), -1, 0).astype(
        np.float64
    )
    with open_scan(image_path, "image", tmp_path) as scan:
        views = [store.get_volume("a", "CT"), scan]
        for _ in range(rng.integers(1, 5)):
            transform, oracle = draw_transform(rng, labels > 0)
            views = [transform.apply(view, context) for view in views]
            expected_voxels = np.stack([oracle(channel) for channel in expected_voxels])
        for view in views:
            for box in [view.grid.box, *(draw_random_box(rng, shape) for _ in range(6))]:
                np.testing.assert_allclose(view.read(box), expected_voxels[box.slices], 1e-4, 1e-4)
            minimum = view.get_minimum().ravel()
            np.testing.assert_allclose(minimum, expected_voxels.min((1, 2, 3)), 1e-4, 1e-4)


@pytest.mark.parametrize(
    ("transform_name", "expected_value"), [("Standardize", 0), ("Normalize", -1)]
)
def test_constant_image_remains_finite(tmp_path, transform_name, expected_value):
    write_sitk_image(tmp_path / "dataset/a/CT.mha", np.full((16, 16, 16), 0.1, np.float32))
    write_sitk_image(tmp_path / "dataset/a/SEG.mha", np.zeros((16, 16, 16), np.uint8))
    pipeline.prepare(tmp_path / "dataset")
    (batch,) = pipeline.loader(write_config(tmp_path, {f"{CT_KEY}.transforms": transform_name}))
    np.testing.assert_allclose(batch["CT"], expected_value, atol=1e-6)


def test_dataset_statistics_use_only_training_cases(tmp_path, store):
    overrides = {
        f"{DATASET_KEY}.validation": "2:4",
        f"{DATASET_KEY}.Patch": None,
        f"{CT_KEY}.transforms": {
            "Clip": {"max_value": "percentile:90", "scope": "dataset", "mask": "SEG"},
            "Standardize": {"scope": "dataset"},
        },
    }
    (batch,) = pipeline.loader(write_config(tmp_path, overrides))
    phantoms = [create_phantom(int(location.case[-1])) for location in batch.cuts]
    images, labels = np.stack(phantoms, axis=1)
    images = images.clip(images[labels > 0].min(), np.percentile(images[labels > 0], 90))
    expected_voxels = (images - images.mean()) / images.std()
    np.testing.assert_allclose(batch["CT"][:, 0], expected_voxels, atol=1e-4)
