from pathlib import Path

import numpy as np
import pytest
from helpers import OBLIQUE_GEOMETRY, convert_to_sitk_image, create_phantom, write_sitk_image

import pipeline
from pipeline.config.dataset_schema import SourceGroupConfig
from pipeline.config.instantiation import ClassResolver
from pipeline.data.case import Case
from pipeline.data.chains import build_chains
from pipeline.io.store.store import Store

VOLUME_SHAPE = (19, 26, 33)


@pytest.fixture(scope="module")
def images():
    """The groups of one case, as SimpleITK images. MR has two channels, and T1 is 2D."""
    rng = np.random.default_rng(0)
    ct_voxels, labels = create_phantom(3, VOLUME_SHAPE, labels=(1, 4))
    ct_voxels = np.pad(ct_voxels[2:-1, 3:-4, 5:-2] + 30, ((2, 1), (3, 4), (5, 2)))
    return {
        "CT": convert_to_sitk_image(ct_voxels, **OBLIQUE_GEOMETRY),
        "SEG": convert_to_sitk_image(labels, **OBLIQUE_GEOMETRY),
        "MR": convert_to_sitk_image(
            rng.gamma(2, 20, (*VOLUME_SHAPE, 2)).astype(np.float32), **OBLIQUE_GEOMETRY
        ),
        "PET": convert_to_sitk_image(
            rng.random((14, 12, 9), np.float32), (3.1, 2.9, 3.3), (-35, 10, 3)
        ),
        "T1": convert_to_sitk_image(ct_voxels[9:10], (0.8, 1.3, 1)),
    }


@pytest.fixture(scope="module")
def case_factory(images, tmp_path_factory):
    """A function that opens `images` from a store, with a transform chain for each group."""
    dataset_directory = tmp_path_factory.mktemp("transforms") / "dataset"
    for group, image in images.items():
        write_sitk_image(dataset_directory / "a" / f"{group}.mha", image)
    store = Store(pipeline.prepare(dataset_directory))

    def create_case(transforms_by_group):
        group_configs = {
            group: SourceGroupConfig(groups_dest={group: {"transforms": transforms}})
            for group, transforms in ({"CT": None} | transforms_by_group).items()
        }
        chains = build_chains(group_configs, ClassResolver(Path.cwd()))
        return Case("a", chains, lambda group: store.get_volume("a", group), 1 << 40)

    return create_case
