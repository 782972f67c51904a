"""`evaluate` reads segmentation files without a store, and matches their structures by name."""

from pathlib import Path

import numpy as np
import pytest
from discovery_helpers import SERIES_GRID, SQUARE_MASK, build_study, write_contours, write_series
from segmentation_helpers import write_seg, write_slicer_segmentation

import pipeline
from pipeline import PipelineError
from pipeline.core.geometry import Box
from pipeline.core.volume import ArrayVolume
from pipeline.inference.records import CompletionRecord, PredictionManifest
from pipeline.io.files import read_json
from pipeline.io.formats.registry import write_scan
from pipeline.metrics.scoring import ScoringRules

CORNER_MASK = np.zeros_like(SQUARE_MASK)
CORNER_MASK[2, 4:, 6:] = True
SHIFTED_MASK = np.roll(SQUARE_MASK, 1, axis=2)  # It has 6 of the 9 voxels of `SQUARE_MASK`.


def create_path(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return Path(path)


def write_label_map(path, voxels):
    write_scan(ArrayVolume(voxels.astype("u1")[None], SERIES_GRID, "label"), create_path(path))


def write_segments(path, masks_by_name, box=SERIES_GRID.box):
    """Write each mask as a layer, with its position in `masks_by_name` as its value."""
    segments = [(name, index, index + 1) for index, name in enumerate(masks_by_name)]
    layers = [value * masks_by_name[name][box.slices] for name, _, value in segments]
    write_slicer_segmentation(layers, segments, SERIES_GRID.get_subgrid(box), create_path(path))


def write_model_predictions(voxels, label_names):
    """Write the prediction of the case "a", with the records that `predict` writes."""
    write_label_map("predictions/a/label.mha", voxels)
    PredictionManifest(
        model="0",
        options={},
        flat=False,
        group="label",
        reference_group="label",
        input_group="CT",
        saw_reference=False,
        role="label",
        label_names=label_names,
        scoring=ScoringRules(),
        cases=["a"],
    ).write_record(Path("predictions"))
    record = CompletionRecord(source="CT.mha", inputs={"CT": "0"}, trained_on=False)
    record.write_record(Path("predictions/a"))


def evaluate_dice(predictions="predictions", reference="reference", **options):
    """Return the Dice of each case by label name, and all notes as one string."""
    results = pipeline.evaluate(predictions, reference, "scores", overwrite=True, **options)
    scores = {
        case: {
            results["label_names"].get(label, label): dice for label, dice in row["dice"].items()
        }
        for case, row in results["cases"].items()
    }
    return scores, " ".join(results["notes"])


def test_rtstruct_of_an_export_is_the_reference_of_a_seg():
    study = build_study("p1")
    uid = write_series(create_path("reference/a/CT"), study)
    write_contours(Path("reference/a/RS.dcm"), study, uid)
    write_seg({"gtv": SHIFTED_MASK}, SERIES_GRID, create_path("predictions/a/SEG.dcm"))
    assert evaluate_dice()[0] == {"a": {"gtv": pytest.approx(2 / 3)}}


def test_segments_are_matched_by_name_whatever_their_values():
    masks = {"liver": SQUARE_MASK, "spleen": CORNER_MASK}
    write_segments("reference/a/SEG.seg.nrrd", masks)
    write_segments("reference/b/SEG.seg.nrrd", dict(reversed(masks.items())))
    write_segments("reference/c/SEG.seg.nrrd", {"liver": SQUARE_MASK})
    for case in "abc":
        predicted_masks = {"Spleen": CORNER_MASK, "Liver": SHIFTED_MASK}
        write_segments(
            f"predictions/{case}/SEG.seg.nrrd", predicted_masks, Box((1, 1, 2), (3, 6, 8))
        )
    with pytest.raises(PipelineError, match=r"'Spleen' \(c\).*--missing-structures not-drawn"):
        evaluate_dice()
    expected = {"Spleen": 1, "Liver": pytest.approx(2 / 3)}
    scores = evaluate_dice(missing_structures="absent")[0]
    assert scores == {"a": expected, "b": expected, "c": expected | {"Spleen": 0}}
    scores, notes = evaluate_dice(missing_structures="not-drawn")
    assert scores == {"a": expected, "b": expected, "c": {"Liver": expected["Liver"]}}
    assert "in which they are drawn: Spleen" in notes


def test_mean_is_over_whole_structures_and_not_over_their_overlaps():
    write_segments("reference/a/SEG.seg.nrrd", {"liver": SQUARE_MASK, "tumor": SHIFTED_MASK})
    write_segments("predictions/a/SEG.seg.nrrd", {"liver": SQUARE_MASK, "tumor": SQUARE_MASK})
    assert evaluate_dice()[0]["a"] == {"liver": 1, "tumor": pytest.approx(2 / 3)}
    assert read_json(Path("scores/metrics.json"))["held_out"]["mean"] == pytest.approx(5 / 6)


def test_structure_inside_another_is_missed_if_no_prediction_has_it():
    masks = {"liver": SQUARE_MASK, "tumor": SQUARE_MASK & SHIFTED_MASK}
    write_segments("reference/a/SEG.seg.nrrd", masks)
    write_segments("predictions/a/SEG.seg.nrrd", {"liver": SQUARE_MASK})
    assert evaluate_dice()[0]["a"] == {"liver": 1, "tumor": 0}


def test_structure_name_may_contain_the_separator_of_overlaps():
    write_model_predictions(3 * SQUARE_MASK, {"1": "H & N", "2": "tumor", "3": "H & N & tumor"})
    write_segments("reference/a/label.seg.nrrd", {"tumor": SQUARE_MASK, "H & N": SQUARE_MASK})
    assert evaluate_dice(group="label.seg")[0]["a"] == {"H & N": 1, "tumor": 1}


def test_label_maps_without_names_require_common_values():
    masks = {"liver": SQUARE_MASK, "spleen": CORNER_MASK}
    for case in "ab":
        write_segments(f"reference/{case}/SEG.seg.nrrd", masks)
        write_label_map(f"predictions/{case}/SEG.mha", SQUARE_MASK + 2 * CORNER_MASK)
    for paths in [("predictions", "reference"), ("reference", "predictions")]:
        scores, notes = evaluate_dice(*paths)
        assert scores["b"] == {"liver": 1, "spleen": 1}
        assert "matched by value: liver as 1, spleen as 2" in notes
    write_segments("reference/b/SEG.seg.nrrd", dict(reversed(masks.items())))
    with pytest.raises(PipelineError, match="have no common values"):
        evaluate_dice()


def test_single_rtstruct_takes_the_grid_of_the_prediction():
    write_contours(Path("RS.dcm"), build_study("p1"))
    write_label_map("prediction.mha", SHIFTED_MASK)
    assert evaluate_dice("prediction.mha", "RS.dcm")[0] == {
        "prediction": {"GTV": pytest.approx(2 / 3)}
    }
    with pytest.raises(PipelineError, match="defines no grid"):
        evaluate_dice("RS.dcm", "RS.dcm")


def test_model_is_scored_on_the_structures_that_it_predicts():
    write_model_predictions(3 * SQUARE_MASK, {"3": "Liver"})
    write_segments("reference/a/label.seg.nrrd", {"body": ~CORNER_MASK, "liver": SQUARE_MASK})
    scores, notes = evaluate_dice(group="label.seg")
    assert scores == {"a": {"Liver": 1}}
    assert "the model does not predict them: body" in notes
    write_segments("reference/a/label.seg.nrrd", {"Leber": SQUARE_MASK})
    with pytest.raises(PipelineError, match="structures Leber, and the model predicts Liver"):
        evaluate_dice(group="label.seg")
