"""Structures that overlap, or that some cases omit, in training and in scores."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from helpers import (
    CONSTANT_SGD_SETTINGS,
    CONV_KEY,
    DATASET_KEY,
    LOSSES_KEY,
    SEG_KEY,
    load_checkpoint,
    read_metrics,
    write_config,
    write_exact_model,
    write_sitk_image,
)
from structure_helpers import GRID, LIVER, SPLEEN, TUMOR, write_case, write_structures_file
from torch.nn import functional

import pipeline
from pipeline.core.errors import PipelineError
from pipeline.io.store.store import Store
from pipeline.metrics.segmentation import SegmentationMetrics
from pipeline.models.model_file import TargetSpec
from pipeline.training.filter_search import CaseComponents

ORGANS = {"liver": LIVER, "spleen": SPLEEN}
PATCH_OVERRIDES = {f"{DATASET_KEY}.Patch.patch_size": list(GRID.shape)}
CONSTANT_NETWORK_SOURCE = """
import torch

class Constant(torch.nn.Module):
    def __init__(self, logits: list[float], softmax: bool = False):
        super().__init__()
        self.logits, self.softmax = torch.nn.Parameter(torch.tensor(logits)), softmax

    def forward(self, image):
        output = self.logits.view(1, -1, 1, 1, 1) + 0 * image
        return output.softmax(1) if self.softmax else output
"""


def compute_step_gradient(logits, criterion, **arguments):
    """Train constant logits for one step on a batch of all cases, and return their gradient."""
    Path("constant.py").write_text(CONSTANT_NETWORK_SOURCE)
    section = {"logits": logits, **arguments, **CONSTANT_SGD_SETTINGS}
    overrides = PATCH_OVERRIDES | {
        "Trainer.Model": {"classpath": "constant:Constant", "Constant": section},
        LOSSES_KEY.replace("Conv3d", "Constant"): criterion,
    }
    model_path = pipeline.train(write_config(Path(), overrides), cpu=1)
    return (torch.tensor(logits) - load_checkpoint(model_path)["states"][0]["logits"]) / 0.1


def prepare_partial_dataset(masks_by_name, status="not-drawn"):
    """Prepare the case `a` with all structures, and the case `b` with only the liver."""
    write_case("a", masks_by_name)
    write_case("b", {"liver": LIVER})
    return pipeline.prepare("dataset", missing_structures=status, workers=1)


def read_case_dice(directory="scores"):
    cases = json.loads(Path(directory, "metrics.json").read_text())["cases"]
    return {case: row["dice"] for case, row in cases.items()}


@pytest.mark.parametrize("status", ["not-drawn", "absent"])
def test_softmax_loss_counts_an_undrawn_structure_as_possible_background(status):
    prepare_partial_dataset(ORGANS, status)
    logits = torch.tensor([0.5, -0.25, 1.0], requires_grad=True)
    background, liver, spleen = logits.softmax(0)
    background_of_b = background + spleen if status == "not-drawn" else background
    log_likelihood = (
        2 * LIVER.mean() * liver.log()
        + SPLEEN.mean() * spleen.log()
        + (~LIVER & ~SPLEEN).mean() * background.log()
        + (~LIVER).mean() * background_of_b.log()
    )
    (-log_likelihood / 2).backward()
    gradient = compute_step_gradient(logits.tolist(), "CrossEntropyLoss")
    torch.testing.assert_close(gradient, logits.grad, atol=1e-4, rtol=0)


def test_undrawn_structure_is_merged_in_a_network_that_returns_probabilities():
    prepare_partial_dataset(ORGANS)
    logits = torch.tensor([0.5, -0.25, 1.0], requires_grad=True)
    probabilities = logits.softmax(0)
    merged = torch.stack([probabilities[0] + probabilities[2], probabilities[1], torch.tensor(0)])
    targets = torch.eye(3)[torch.tensor(np.array([LIVER + 2 * SPLEEN, 1 * LIVER]))]
    (torch.stack([probabilities, merged]).view(2, 1, 1, 1, 3) - targets).square().mean().backward()
    gradient = compute_step_gradient(logits.tolist(), "MSELoss", softmax=True)
    torch.testing.assert_close(gradient, logits.grad, atol=1e-4, rtol=0)


def test_sigmoid_loss_omits_the_channel_of_an_undrawn_region():
    prepare_partial_dataset({"liver": LIVER, "tumor": TUMOR})
    logits = torch.tensor([0.5, -0.25], requires_grad=True)
    fractions = torch.tensor([LIVER.mean(), TUMOR.mean()], dtype=torch.float32)
    losses = functional.binary_cross_entropy_with_logits(logits, fractions, reduction="none")
    ((2 * losses[0] + losses[1]) / 4).backward()
    regions = {"liver": [1, 3], "tumor": [3]}
    gradient = compute_step_gradient(logits.tolist(), "BCEWithLogitsLoss", regions=regions)
    torch.testing.assert_close(gradient, logits.grad, atol=1e-4, rtol=0)


def test_label_merged_with_an_undrawn_structure_is_not_drawn_either():
    prepare_partial_dataset(ORGANS)
    overrides = PATCH_OVERRIDES | {
        f"{SEG_KEY}.transforms": {"RemapLabel": {"mapping": {2: 1}}},
        f"{CONV_KEY}.out_channels": 2,
        f"{DATASET_KEY}.validation": ["b"],
    }
    pipeline.train(write_config(Path(), overrides), cpu=1)
    assert read_metrics()[-1]["validation/loss"] == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize("status", ["not-drawn", "absent"])
def test_undrawn_structure_is_excluded_from_validation_scores(status):
    prepare_partial_dataset(ORGANS, status)
    overrides = write_exact_model(Path()) | PATCH_OVERRIDES
    overrides |= {f"{DATASET_KEY}.validation": ["b"], "Trainer.save_validation": True}
    pipeline.train(write_config(Path(), overrides), cpu=1)
    liver_dice = 2 * (LIVER & ~TUMOR).sum() / (2 * LIVER.sum() - TUMOR.sum())
    expected = {"1": liver_dice} | ({"2": 0} if status == "absent" else {})
    scores = json.loads(Path("Checkpoints/RUN/scores.json").read_text())
    assert scores["rows"]["member 0"]["cases"]["b"] == pytest.approx(expected)
    assert read_case_dice("Checkpoints/RUN/validation")["b"] == pytest.approx(expected)
    patch_dice = next(row["validation/dice"] for row in read_metrics() if "validation/dice" in row)
    assert patch_dice == pytest.approx(np.mean([*expected.values()]))


def test_init_trains_overlaps_as_regions_and_the_model_has_names_and_colors():
    write_case("a", {"liver": LIVER, "tumor": TUMOR}, Segment1_Color="1 0 0.2")
    write_case("b", {"liver": LIVER})
    store = pipeline.prepare("dataset", missing_structures="not-drawn")
    model_config = yaml.safe_load(pipeline.init(store, cpu=True).read_text())["Trainer"]["Model"]
    regions = model_config[model_config["classpath"].partition(":")[2]]["regions"]
    assert regions == {"liver": [1, 3], "tumor": [3]}
    overrides = {f"{CONV_KEY}.regions": regions, f"{CONV_KEY}.out_channels": 2, **PATCH_OVERRIDES}
    model_path = pipeline.train(write_config(Path(), overrides), cpu=1)
    dataset = load_checkpoint(model_path)["signature"]["dataset"]
    assert dataset["label_names"] == {"1": "liver", "2": "tumor", "3": "liver & tumor"}
    assert dataset["label_colors"] == {"tumor": [255, 0, 51]}


def test_evaluate_scores_the_regions_that_are_drawn():
    store = prepare_partial_dataset({"liver": LIVER, "tumor": TUMOR})
    for case in "ab":
        write_sitk_image(Path(f"predictions/{case}/SEG.mha"), (LIVER + 2 * TUMOR).astype(np.uint8))
    pipeline.evaluate("predictions", store, output="scores")
    assert read_case_dice() == {"a": {"1": 1, "2": 1}, "b": {"1": 1}}


def test_validation_scores_whole_structures_and_not_their_overlaps():
    for case in "ab":
        write_case(case, {"liver": LIVER, "spleen": SPLEEN, "margin": LIVER | SPLEEN})
    write_case("c", ORGANS)
    store = Store(pipeline.prepare("dataset", missing_structures="absent"))
    prediction, reference = (store.get_volume(case, "SEG") for case in "ca")
    target = TargetSpec(group="SEG", channels=5, output_labels=[0, 1, 2, 4, 5])
    metrics, expected = SegmentationMetrics(), {"1": 1, "2": 1, "3": 0}
    pair = metrics.align_volumes(prediction, reference, target.scoring)
    assert metrics.compute_primary_metric(pair) == expected
    components = CaseComponents.from_volumes(prediction, reference, target)
    assert components.compute_dice([], target) == expected
    assert components.list_score_keys([4]) == {"1", "3"}


def test_evaluate_requires_a_status_for_a_structure_that_the_whole_store_lacks():
    for case in "ab":
        write_case(case, ORGANS)
    pipeline.prepare("dataset")
    overrides = write_exact_model(Path()) | PATCH_OVERRIDES
    model_path = pipeline.train(write_config(Path(), overrides), cpu=1)
    write_case("c", {"liver": LIVER, "couch": ~(LIVER | SPLEEN)}, root="test")
    store = pipeline.prepare("test")
    pipeline.predict(store, model_path, "predictions", cpu=True, trust_code=True)
    with pytest.raises(PipelineError, match=r"'spleen' \(c\)"):
        pipeline.evaluate("predictions", store, "scores")
    results = pipeline.evaluate("predictions", store, "scores", missing_structures="not-drawn")
    assert [*read_case_dice()["c"]] == ["1"]
    assert "the model does not predict them: couch" in " ".join(results["notes"])


def test_evaluate_matches_a_store_with_other_values_and_structures_by_name():
    write_case("a", ORGANS)
    write_case("b", ORGANS)
    pipeline.prepare("dataset")
    overrides = write_exact_model(Path()) | PATCH_OVERRIDES
    model_path = pipeline.train(write_config(Path(), overrides), cpu=1)
    write_case("c", {"cyst": LIVER & np.roll(TUMOR, 4, axis=1), "Liver": LIVER}, root="test")
    path = write_structures_file("cyst:\nliver:\nspleen: {missing: not-drawn}")
    store = pipeline.prepare("test", structures=path)
    assert Store(store).get_label_names("SEG")["2"] == "liver"
    pipeline.predict(store, model_path, "predictions", cpu=True, trust_code=True)
    pipeline.evaluate("predictions", store, output="scores")
    liver_dice = 2 * (LIVER & ~TUMOR).sum() / (2 * LIVER.sum() - TUMOR.sum())
    assert read_case_dice() == {"c": {"1": pytest.approx(liver_dice)}}


def test_train_rejects_undeclared_structures_and_roots_with_other_structures():
    prepare_partial_dataset(ORGANS, status=None)
    with pytest.raises(PipelineError, match=r"'spleen' \(b/SEG\)"):
        pipeline.train(write_config(Path(), PATCH_OVERRIDES), cpu=1)
    write_case("c", {"liver": LIVER}, root="other")
    roots = {f"{DATASET_KEY}.dataset_filenames": ["dataset.zarr", "other"]}
    with pytest.raises(PipelineError, match="the structures of SEG differ"):
        pipeline.train(write_config(Path(), roots), cpu=1)
