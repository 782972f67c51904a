"""Models that are imported from nnU-Net, on a GPU. The reference computes in float32 on the CPU."""

from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from nnunet_helpers import create_channels, create_plans, predict_reference, write_results

import pipeline
from pipeline.config.instantiation import ClassResolver
from pipeline.inference.members import MemberNetworks
from pipeline.models.model_file import load_model
from pipeline.models.nnunet import NnUNet

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_folds_compute_in_float16_without_reloading_weights(monkeypatch):
    model = load_model(pipeline.import_model(write_results("results", folds=[0, 1]), "model.pth"))
    networks = MemberNetworks(model, torch.device("cuda:0"), ClassResolver(Path()))
    monkeypatch.setattr(NnUNet, "load_state_dict", lambda *_: pytest.fail("weights are reloaded"))
    windows = torch.randn(2, 1, 8, 16, 12)
    outputs = [networks.predict_batch(index, [windows]) for index in (0, 1, 0)]
    assert {output.dtype for output in outputs} == {torch.float16}
    torch.testing.assert_close(outputs[0], outputs[2], atol=0.05, rtol=0.01)
    assert not torch.allclose(outputs[0], outputs[1], atol=0.05, rtol=0.01)


@pytest.mark.parametrize("plan_options", [{}, {"is_residual": True}, {"dimension_count": 2}])
def test_imported_model_predicts_reference_mask(plan_options):
    options = {"folds": [0, 1], "inference_allowed_mirroring_axes": (0, 1)}
    directory = write_results("results", create_plans(**plan_options), **options)
    channels, spacing = create_channels((14, 22, 27)), (1.25, 1.25, 0.75)
    nibabel.save(nibabel.Nifti1Image(channels[0].T, np.diag([*spacing[::-1], 1])), "case.nii.gz")
    model_path = pipeline.import_model(directory, "model.pth")
    pipeline.predict("case.nii.gz", model_path, "predictions", flat=True, gpu=0)
    actual = np.asarray(nibabel.load("predictions/case.nii.gz").dataobj).T
    assert np.mean(actual == predict_reference(directory, channels, spacing)) >= 0.99
