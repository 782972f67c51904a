"""Tests of decoding a segmentation model's channels to the labels of its source group."""

import numpy as np
import pytest
from helpers import (
    CT_KEY,
    DATASET_KEY,
    SEG_KEY,
    build_model_overrides,
    create_phantom,
    read_sitk_voxels,
    write_config,
    write_dataset,
    write_exact_model,
)

import pipeline
from pipeline import PipelineError

THRESHOLD_NETWORK_SOURCE = """
import torch

class Net(torch.nn.PReLU):
    def __init__(self):
        from constants import THRESHOLD
        super().__init__()
        self.threshold = THRESHOLD

    def forward(self, image):
        logits = super().forward(image - self.threshold)
        return {return_expression}
"""


@pytest.mark.parametrize("return_expression", ["logits", "logits.sigmoid()"])
def test_single_channel_is_decoded_as_logit_or_probability(tmp_path, return_expression):
    pipeline.prepare(write_dataset(tmp_path / "dataset", 1, labels=(255,)))
    (tmp_path / "constants.py").write_text("THRESHOLD = 75\n")
    source_code = THRESHOLD_NETWORK_SOURCE.format(return_expression=return_expression)
    (tmp_path / "net.py").write_text(source_code)
    overrides = build_model_overrides("net:Net") | {f"{CT_KEY}.transforms": None}
    config_path, loss_overrides = write_config(tmp_path, overrides), {}
    if "sigmoid" in return_expression:
        with pytest.raises(PipelineError, match="ends in a sigmoid"):
            pipeline.train(config_path)
        target_key = "Trainer.Model.Net.outputs_criterions.output.targets_criterions.SEG"
        loss_overrides = {f"{target_key}.criterions_loader": "BCELoss"}
    model_path = pipeline.train(config_path, loss_overrides)
    (tmp_path / "constants.py").unlink()
    output_paths = pipeline.predict(tmp_path / "dataset", model_path, "out", trust_code=True)
    expected_labels = create_phantom(0, labels=(255,))[1]
    np.testing.assert_array_equal(read_sitk_voxels(output_paths["case0"]), expected_labels)


@pytest.mark.parametrize(
    ("transform_chain", "intensities", "expected_labels"),
    [
        ({"RemapLabel": {"mapping": {3: 2, 200: 1}}}, (0, 300, 150), [0, 3, 200]),
        (
            {
                "MapLabelValue": {"orig_labels": [3, 200], "target_labels": [1, 2]},
                "OneHot": {"num_classes": 3},
            },
            (0, 150, 300),
            [0, 3, 200],
        ),
        ({"LabelToMask": {"select_labels": [3, 200]}}, (0, 150), [0, 1]),
        ({"RemapLabel": {"mapping": {3: 1, 200: 1}}}, (0, 150), [0, 1]),
        ({"RemapLabel": {"mapping": {3: 0}}, "TensorCast": {}}, (140, 300), [0, 200]),
    ],
)
def test_remapped_target_is_predicted_and_scored_with_source_labels(
    tmp_path, transform_chain, intensities, expected_labels
):
    pipeline.prepare(write_dataset(tmp_path / "dataset", 2, labels=(3, 200)))
    overrides = write_exact_model(tmp_path, intensities) | {
        f"{SEG_KEY}.transforms": transform_chain,
        f"{DATASET_KEY}.validation": "case1",
    }
    model_path = pipeline.train(write_config(tmp_path, overrides))
    output_paths = pipeline.predict("dataset", model_path, "out", trust_code=True)
    assert np.unique(read_sitk_voxels(output_paths["case1"])).tolist() == expected_labels
    assert pipeline.evaluate("out", "dataset", "scores")["held_out"]["mean"] == 1
    assert pipeline.evaluate("out/case1", "dataset/case1", "scores")["held_out"]["mean"] == 1
