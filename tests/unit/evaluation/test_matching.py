"""Every reference case requires a prediction on its grid."""

from pathlib import Path

import pytest
from helpers import create_phantom, write_dataset, write_sitk_image

import pipeline
from pipeline import PipelineError


def test_missing_or_misaligned_prediction_is_an_error():
    write_dataset(Path("dataset"), 2)
    write_sitk_image(Path("predictions/case0/SEG.mha"), create_phantom(0)[1])
    with pytest.raises(PipelineError, match="no prediction for case1"):
        pipeline.evaluate("predictions", "dataset", "scores")
    metrics = pipeline.evaluate("predictions", "dataset", "scores", cases=["case0"])
    assert metrics["held_out"]["mean"] == 1
    write_sitk_image(Path("predictions/case1/SEG.mha"), create_phantom(1)[1], origin=(1, 0, 0))
    with pytest.raises(PipelineError, match="case1: grid or channel mismatch"):
        pipeline.evaluate("predictions", "dataset", "scores")
