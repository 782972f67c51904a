"""The selection of groups and cases, and the detection of label laterality."""

from pathlib import Path

import numpy as np
import pytest
from helpers import create_phantom, load_checkpoint, write_dataset
from planning_helpers import (
    ONE_DAY_GPU_OPTIONS,
    create_cases,
    create_multi_grid_cases,
    get_augmentations,
    plan_config,
    train_planned_config,
)

import pipeline
from pipeline import PipelineError

pytestmark = pytest.mark.usefixtures("fixed_hardware")

LEFT_RANGE, CENTER_RANGE, RIGHT_RANGE, EMPTY_RANGE = (2, 12), (14, 26), (28, 38), (0, 0)


def create_box_case(*x_ranges):
    """Return a case of width 40 in which the labels 1 to n occupy `x_ranges`."""
    label_map = np.zeros((16, 16, 40), np.uint8)
    for label, x_range in enumerate(x_ranges, 1):
        label_map[4 * label - 4 : 4 * label, 4:12, slice(*x_range)] = label
    return {"CT": create_phantom(sum(map(sum, x_ranges)), label_map.shape)[0], "SEG": label_map}


@pytest.mark.parametrize(
    ("ranges_by_case", "should_flip"),
    [
        ([(CENTER_RANGE, CENTER_RANGE)] * 4, True),
        ([(LEFT_RANGE,), (RIGHT_RANGE,)] * 2, True),
        ([(LEFT_RANGE, RIGHT_RANGE)] * 4, False),
        ([(CENTER_RANGE, LEFT_RANGE)] * 4, False),
        ([((2, 6), (8, 12)), ((28, 32), (34, 38))] * 2, False),
        ([(CENTER_RANGE, EMPTY_RANGE), (EMPTY_RANGE, CENTER_RANGE)] * 2, False),
    ],
    ids=["central", "lesion", "pair", "unilateral", "off-center pair", "unilateral crops"],
)
def test_only_labels_without_laterality_are_flipped(ranges_by_case, should_flip):
    cases = [create_box_case(*x_ranges) for x_ranges in ranges_by_case]
    augmentations = get_augmentations(plan_config(cases, **ONE_DAY_GPU_OPTIONS))
    assert augmentations.get("Flip") == ({"axes": [2]} if should_flip else None)
    assert ("No Flip" in Path("Config.yml").read_text()) != should_flip


def test_laterality_is_detected_at_microscopic_spacing():
    voxels_by_group = create_box_case(LEFT_RANGE, RIGHT_RANGE)
    case = {
        group_name: (voxels, {"spacing": [2e-5] * 3})
        for group_name, voxels in voxels_by_group.items()
    }
    assert "Flip" not in get_augmentations(plan_config([case], **ONE_DAY_GPU_OPTIONS))


def test_flip_uses_the_anatomical_axis_unless_the_name_specifies_laterality():
    geometry = {"direction": np.eye(3)[::-1]}
    case = {
        group_name: (voxels, geometry)
        for group_name, voxels in create_box_case(CENTER_RANGE).items()
    }
    case["SEG"][0][:] = case["SEG"][0] | case["SEG"][0][::-1]
    case["Kidney_L_mask"] = case["SEG"]
    trainer_config = plan_config([case] * 3, target="SEG", **ONE_DAY_GPU_OPTIONS)
    assert get_augmentations(trainer_config)["Flip"] == {"axes": [0]}
    assert "Flip" not in get_augmentations(
        plan_config(target="Kidney_L_mask", **ONE_DAY_GPU_OPTIONS)
    )


def test_input_on_the_target_grid_is_the_reference():
    trainer_config = plan_config(create_multi_grid_cases(), inputs=["PET", "MR", "CT"])
    assert list(trainer_config["Dataset"]["groups_src"]) == ["CT", "PET", "MR", "SEG"]
    signature = load_checkpoint(train_planned_config())["signature"]
    assert signature["model"]["arguments"]["in_channels"] == 3


def test_cases_without_the_target_are_excluded_by_subset(capsys):
    cases = create_cases(5)
    for case in cases[2:]:
        del case["SEG"]
    assert plan_config(cases)["Dataset"]["subset"] == ["case0", "case1"]
    assert "2 of the store's 5 cases" in capsys.readouterr().out


def test_case_that_failed_to_convert_is_an_error():
    write_dataset(Path("dataset"))
    Path("dataset/case2/CT.mha").write_text("not a scan")
    with pytest.raises(PipelineError):
        pipeline.prepare("dataset")
    with pytest.raises(PipelineError, match=r"1 case cannot be read(.|\n)*case2"):
        pipeline.init("dataset.zarr")
