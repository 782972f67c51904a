"""Tests that a synthesis model predicts in the units of its source group."""

import numpy as np
import pytest
import torch
from helpers import (
    CT_KEY,
    DATASET_KEY,
    build_model_overrides,
    create_phantom,
    load_member_weights,
    read_sitk_voxels,
    write_config,
    write_sitk_image,
)
from monai.inferers import sliding_window_inference

import pipeline
from pipeline import PipelineError


def write_synthesis_config(directory, target_chain, **network_arguments):
    target_config = {"is_input": False, "transforms": target_chain}
    overrides = {
        f"{DATASET_KEY}.groups_src": {"CT": {"groups_dest": {"CT": {}, "copy": target_config}}},
        f"{CT_KEY}.transforms": "Standardize",
    }
    overrides |= build_model_overrides("Conv3d", in_channels=1, out_channels=1, **network_arguments)
    return write_config(directory, overrides)


@pytest.mark.parametrize(
    ("memory_budget", "target_chain"),
    [
        ("1GiB", {"Normalize": {"source_min": -100, "source_max": 300}}),
        ("100KiB", {"Normalize": {"source_min": -100, "source_max": 300}}),
        ("1GiB", [{"Standardize": {"mean": 100, "std": 200, "lazy": True}}, "Standardize"]),
        ("1GiB", {"ScaleIntensityRange": {"a_min": 100, "a_max": 500, "b_min": 0, "b_max": 2}}),
        ("1GiB", {"NormalizeIntensity": {"subtrahend": 100, "divisor": 200}}),
    ],
)
def test_prediction_equals_monai_output_in_source_units(
    tmp_path, store, memory_budget, target_chain
):
    model_path = pipeline.train(
        write_synthesis_config(tmp_path, target_chain, kernel_size=3, padding=1)
    )
    image = create_phantom(9, (13, 37, 30))[0]
    input_path = write_sitk_image(tmp_path / "new.mha", image)
    output_paths = pipeline.predict(
        input_path, model_path, tmp_path / "out", memory_budget=memory_budget, overlap=0.5, cpu=True
    )

    network = torch.nn.Conv3d(1, 1, 3, padding=1).requires_grad_(False)
    network.load_state_dict(load_member_weights(model_path))
    batch = torch.tensor((image - image.mean()) / image.std()).float()[None, None]
    pad_value = float(batch.min())
    monai_output = sliding_window_inference(batch, 16, 1, network, 0.5, "gaussian", cval=pad_value)
    np.testing.assert_allclose(
        read_sitk_voxels(output_paths["new"]), monai_output[0, 0] * 200 + 100, atol=1e-2
    )


def test_non_invertible_target_chain_is_rejected_before_training(tmp_path, store):
    with pytest.raises(PipelineError, match=r"copy\.transforms\.Standardize.*scope: dataset"):
        pipeline.train(write_synthesis_config(tmp_path, "Standardize", kernel_size=1))
    with pytest.raises(PipelineError, match=r"HistogramNormalize.*inverse: false"):
        pipeline.train(write_synthesis_config(tmp_path, "HistogramNormalize", kernel_size=1))
