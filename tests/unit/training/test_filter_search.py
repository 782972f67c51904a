"""Tests that a component filter is selected only if it is safe and clearly helps."""

import numpy as np
import pytest
from helpers import convert_to_sitk_image, get_sitk_grid

from pipeline.io.formats.base import ScratchVolume
from pipeline.metrics.scoring import ScoringRules
from pipeline.metrics.segmentation import SegmentationMetrics
from pipeline.models.model_file import ComponentFilter, TargetSpec
from pipeline.training.filter_search import CaseComponents, FilterSearch, analyze_reference

# Each is a box in a slice of 40 x 40 voxels of 2 mm³.
ORGAN, NEIGHBOR, SECOND_ORGAN = np.s_[2:14, 2:14], np.s_[14:20, 2:14], np.s_[25:35, 2:12]
SMALL_BOX, OTHER_SMALL_BOX = np.s_[30:32, 30:33], np.s_[20:22, 30:33]
IGNORED_LABEL = 9


def create_target(**scoring):
    rules = ScoringRules(ignored_labels=[IGNORED_LABEL], **scoring)
    return TargetSpec(group="SEG", channels=3, output_labels=[0, 1, 2], scoring=rules)


def create_volume(labels):
    grid = get_sitk_grid(convert_to_sitk_image(labels, spacing=(1, 1, 2)))
    volume = ScratchVolume(grid, 1, np.uint8, "label", None)
    volume.write_block(grid.box, labels[None])
    return volume


def draw_boxes(*boxes):
    """Return a volume with the label 1 in ORGAN, and then each (box, label) of `boxes`."""
    labels = np.zeros((1, 40, 40), np.uint8)
    for box, label in [(ORGAN, 1), *boxes]:
        labels[0][box] = label
    return create_volume(labels)


def select_filters(pairs, training_references=(), cases_per_patient=1, **scoring):
    """Return the labels and the size of each filter for these (prediction, reference) pairs."""
    target = create_target(**scoring)
    cases = {str(i): CaseComponents.from_volumes(*pair, target) for i, pair in enumerate(pairs)}
    patients = {case: int(case) // cases_per_patient for case in cases}
    references = [*training_references, *(reference for _, reference in pairs)]
    tables = [analyze_reference(reference, target) for reference in references]
    filters = FilterSearch(cases, patients, target, lambda: tables).select_filters()
    return [(entry.labels, entry.min_size) for entry in filters]


def create_pairs(error_count, *boxes, false_positive=(SMALL_BOX, 1)):
    """Return 20 pairs with `boxes`, of which `error_count` have a false positive."""
    reference, prediction = draw_boxes(*boxes), draw_boxes(*boxes, false_positive)
    return [(prediction, reference)] * error_count + [(reference, reference)] * (20 - error_count)


def test_dice_equals_that_of_the_filtered_voxels():
    random = np.random.default_rng(0)
    labels = random.choice(np.uint8([0, 1, 2]), (6, 9, 9), p=[0.8, 0.1, 0.1])
    reference = random.choice(np.uint8([0, 1, 2, 3, IGNORED_LABEL]), labels.shape)
    labels[:, :, 6:] = 0
    labels[2, 2, 8] = 1  # This is the only component of 1 voxel.
    labels[:, :, :6][labels[:, :, :6] == 0] = 2
    target = create_target(label_mapping={3: 2}, regions={"both": [1, 2]})
    case = CaseComponents.from_volumes(create_volume(labels), create_volume(reference), target)
    scores = case.compute_dice([ComponentFilter(labels=[1, 2], min_size=3)], target)

    labels[2, 2, 8], metrics = 0, SegmentationMetrics()
    pair = metrics.align_volumes(create_volume(labels), create_volume(reference), target.scoring)
    masks = [(voxels > 0) & (reference != IGNORED_LABEL) for voxels in (labels, reference)]
    region_dice = 2 * (masks[0] & masks[1]).sum() / np.sum(masks)
    expected_scores = metrics.compute_primary_metric(pair) | {"region both": region_dice}
    assert scores == pytest.approx(expected_scores)


def test_five_improved_patients_select_the_largest_component():
    assert select_filters(create_pairs(5, (NEIGHBOR, 2))) == [([1, 2], None)]
    assert select_filters(create_pairs(4, (NEIGHBOR, 2))) == []
    assert select_filters(create_pairs(8, (NEIGHBOR, 2)), cases_per_patient=2) == []


def test_separate_labels_are_filtered_separately():
    assert select_filters(create_pairs(10, (SECOND_ORGAN, 2))) == [([1], None)]


def test_regions_replace_labels_as_candidates():
    pairs = create_pairs(10, (SECOND_ORGAN, 2), false_positive=(SMALL_BOX, 2))
    assert select_filters(pairs, regions={"all": [1, 2], "core": [2]}) == [([2], None)]


def test_paired_organs_get_only_a_minimum_size():
    assert select_filters(create_pairs(10, (SECOND_ORGAN, 1))) == [([1, 2], 20)]


def test_small_lesion_in_one_training_case_prevents_all_filters():
    assert select_filters(create_pairs(10), [draw_boxes((OTHER_SMALL_BOX, 1))]) == []


@pytest.mark.parametrize(("case_count", "expected"), [(1, [([1, 2], None)]), (2, [])])
def test_stray_reference_voxels_are_tolerated_only_if_rare(case_count, expected):
    references = [draw_boxes((np.s_[38, 38], 1))] * case_count
    assert select_filters(create_pairs(10), references) == expected


def test_filter_that_removes_a_detected_lesion_is_rejected():
    pairs = create_pairs(19)
    pairs[-1] = draw_boxes((np.s_[26:28, 3:5], 1)), draw_boxes((SECOND_ORGAN, 1))
    assert select_filters(pairs) == []


def test_prediction_in_ignored_voxels_is_not_removed():
    pairs = create_pairs(19)
    pairs[-1] = draw_boxes((SECOND_ORGAN, 1)), draw_boxes((SECOND_ORGAN, IGNORED_LABEL))
    assert select_filters(pairs) == [([1, 2], 20)]
