"""Named structures become label maps whose values agree in all cases."""

import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import read_sitk_voxels, write_dataset, write_sitk_image
from numpy.testing import assert_array_equal
from segmentation_helpers import write_slicer_segmentation
from structure_helpers import (
    EMPTY,
    GRID,
    LIVER,
    SPLEEN,
    TUMOR,
    read_stored_labels,
    write_case,
    write_segmentation,
    write_structures_file,
)

import pipeline
from pipeline.core.errors import PipelineError
from pipeline.io.files import hold_reader_lock
from pipeline.io.store import conversion
from pipeline.io.store.conversion import convert_dataset
from pipeline.io.store.store import Store
from pipeline.planning.fingerprint import compute_dataset_fingerprint

ORGANS = {"liver": LIVER, "spleen": SPLEEN}


def prepare_store(**options):
    return Store(pipeline.prepare("dataset", workers=1, **options))


def list_converted_cases():
    return convert_dataset(Path("dataset"), Path("dataset.zarr")).converted_cases


def test_structures_are_matched_by_name_regardless_of_letter_case_and_value():
    write_case("a", {"Left_Lobe": LIVER, "spleen": SPLEEN})
    write_case("b", {"SPLEEN": SPLEEN, "left lobe": LIVER})
    assert prepare_store().get_label_names("SEG") == {"1": "Left_Lobe", "2": "spleen"}
    for case in "ab":
        assert_array_equal(read_stored_labels(case), LIVER + 2 * SPLEEN)


def test_values_on_which_all_cases_agree_are_kept():
    for case in "ab":
        write_case(case, ORGANS, values=[7, 3])
    assert prepare_store().get_label_names("SEG") == {"3": "spleen", "7": "liver"}
    assert_array_equal(read_stored_labels("b"), 7 * LIVER + 3 * SPLEEN)


def test_overlap_gets_its_own_value_and_each_region_equals_its_mask(cli):
    masks = ORGANS | {"tumor": TUMOR, "margin": np.roll(TUMOR, 4, axis=2) | TUMOR}
    write_case("a", masks, values=[1, 1, 1, 1])
    assert "structures overlap (liver and margin, liver and tumor" in cli("prepare", "dataset")[1]
    table = Store(Path("dataset.zarr")).structure_tables["SEG"]
    assert "liver & margin & tumor" in table.label_names.values()
    for name, mask in masks.items():
        assert_array_equal(np.isin(read_stored_labels("a"), table.regions[name]), mask)


def test_structures_file_selects_names_and_merges_synonyms(cli):
    write_case("a", {"Milz": SPLEEN, "Leber": LIVER, "couch": ~LIVER})
    write_case("b", {"lobe 1": LIVER & ~TUMOR, "lobe 2": TUMOR, "Spleen": SPLEEN}, [2, 4, 3])
    path = write_structures_file("spleen: milz\nliver: [Leber, lobe_1, lobe_2]\n")
    exit_code, output = cli("prepare", "dataset", "--structures", path)
    assert exit_code == 0
    assert "Not selected by --structures: couch" in output
    assert "SEG of b: lobe 1, lobe 2 are merged" in output
    for case in "ab":
        assert_array_equal(read_stored_labels(case), SPLEEN + 2 * LIVER)
    assert list_converted_cases() == []  # The store has recorded the rules.


def test_structures_file_that_matches_nothing_lists_the_names():
    write_case("a", ORGANS)
    with pytest.raises(PipelineError, match=r"no case has any.*liver, spleen"):
        prepare_store(structures=write_structures_file("heart:"))


def test_structure_options_require_named_structures():
    write_dataset(Path("dataset"), cases=1)
    with pytest.raises(PipelineError, match="require named structures"):
        prepare_store(missing_structures="absent")


@pytest.mark.parametrize("masks", [{"liver": LIVER}, {"liver": LIVER, "spleen": EMPTY}])
def test_missing_structure_is_reported_until_the_user_declares_its_status(cli, masks):
    write_case("a", ORGANS)
    write_case("b", masks)
    exit_code, output = cli("prepare", "dataset")
    assert (exit_code, "'spleen' (b/SEG)" in output) == (0, True)
    with pytest.raises(PipelineError, match="--missing-structures not-drawn"):
        pipeline.init("dataset.zarr")
    for status, expected in (("not-drawn", {2: 0}), ("absent", {})):
        output = cli("prepare", "dataset", "--missing-structures", status)[1]
        assert "0 converted" in output
        assert "Some cases lack" not in output
        assert Store(Path("dataset.zarr")).get_volume("b", "SEG").undrawn_labels == expected


def test_structures_file_declares_the_status_by_structure_and_case():
    write_case("a", ORGANS)
    for case in "bc":
        write_case(case, {"liver": LIVER})
    text = "liver:\nspleen: {missing: not-drawn, absent_in: c}\nheart:"
    store = prepare_store(structures=write_structures_file(text), missing_structures="absent")
    statuses = [store.list_missing_structures(case, "SEG") for case in "abc"]
    assert [row.get("spleen") for row in statuses] == [None, "not-drawn", "absent"]
    assert [row["heart"] for row in statuses] == ["absent"] * 3


def test_new_case_does_not_renumber_the_stored_cases():
    write_case("a", ORGANS, values=[5, 2])
    prepare_store()
    write_case("b", {"adenoma": TUMOR} | ORGANS)
    assert list_converted_cases() == ["b"]
    assert_array_equal(read_stored_labels("a"), 5 * LIVER + 2 * SPLEEN)
    assert_array_equal(read_stored_labels("b"), 5 * LIVER + 2 * SPLEEN - 2 * TUMOR)
    assert Store(Path("dataset.zarr")).list_missing_structures("a", "SEG") == {"adenoma": None}


@pytest.fixture
def reversed_structures_file():
    """A file that changes the values of a store in which the liver is 1 and the spleen is 2."""
    write_case("a", ORGANS)
    write_case("b", ORGANS, values=[2, 1])
    prepare_store()
    return write_structures_file("spleen:\nliver:")


def test_other_structures_file_renumbers_every_case(reversed_structures_file):
    prepare_store(structures=reversed_structures_file)
    for case in "ab":
        assert_array_equal(read_stored_labels(case), SPLEEN + 2 * LIVER)


def test_interrupted_renumbering_leaves_no_readable_case_with_old_values(
    reversed_structures_file, monkeypatch
):
    def write_or_interrupt(volume, directory, *arguments):
        if read_stored_labels("a")[LIVER][0] == 2:
            raise KeyboardInterrupt
        write_stored_volume(volume, directory, *arguments)

    write_stored_volume = conversion.write_stored_volume
    with monkeypatch.context() as patch_context:
        patch_context.setattr(conversion, "write_stored_volume", write_or_interrupt)
        with pytest.raises(KeyboardInterrupt):
            prepare_store(structures=reversed_structures_file)
    with pytest.raises(PipelineError, match="`pipeline prepare` again"):
        Store(Path("dataset.zarr")).get_volume("b", "SEG")
    assert list_converted_cases() == ["b"]
    assert_array_equal(read_stored_labels("b"), SPLEEN + 2 * LIVER)


def test_case_copied_from_a_store_with_other_values_is_rejected(reversed_structures_file):
    shutil.copytree("dataset.zarr/b", "old")
    prepare_store(structures=reversed_structures_file)
    shutil.copytree("old", "dataset.zarr/b", dirs_exist_ok=True)
    with pytest.raises(PipelineError, match="other label values"):
        Store(Path("dataset.zarr")).get_volume("b", "SEG")


def test_renumbering_is_rejected_while_a_run_reads_the_store(reversed_structures_file):
    with hold_reader_lock(Path("dataset.zarr")), pytest.raises(PipelineError, match="a running"):
        prepare_store(structures=reversed_structures_file)
    assert Store(Path("dataset.zarr")).get_label_names("SEG") == {"1": "liver", "2": "spleen"}
    assert list_converted_cases() == []


def test_edited_segmentation_outdates_the_store_and_a_new_timestamp_does_not():
    write_case("a", ORGANS)
    store = prepare_store()
    os.utime("dataset/a/SEG.nrrd", (0, 0))
    store.check_up_to_date([("a", "SEG")])
    write_segmentation("a", {"spleen": LIVER, "liver": SPLEEN})
    with pytest.raises(PipelineError, match="a/SEG changed"):
        store.check_up_to_date([("a", "SEG")])


def test_label_map_without_names_is_rejected_among_named_structures():
    for case in "ab":
        write_case(case, ORGANS)
    Path("dataset/a/SEG.nrrd").rename("dataset/a/SEG.seg.nrrd")
    Path("dataset/b/SEG.nrrd").unlink()
    write_sitk_image(Path("dataset/b/SEG.seg.mha"), LIVER.astype(np.uint8))
    with pytest.raises(PipelineError, match=r"b: .*has no structure names"):
        prepare_store()
    assert_array_equal(read_stored_labels("a", "SEG.seg"), LIVER + 2 * SPLEEN)


def test_structure_that_a_single_layer_file_lacks_is_reported():
    for case, segments in {
        "a": [("liver", 0, 1), ("spleen", 0, 2)],
        "b": [("liver", 0, 1)],
    }.items():
        write_case(case, ORGANS)
        layers = [LIVER + 2 * SPLEEN * (case == "a")]
        write_slicer_segmentation(layers, segments, GRID, f"dataset/{case}/SEG.nrrd")
    assert prepare_store().list_missing_structures("b", "SEG") == {"spleen": None}


def test_plain_label_map_does_not_hide_that_the_values_of_other_cases_differ():
    write_case("a", {"liver": LIVER}, values=[1])
    write_case("b", {"liver": LIVER}, values=[2])
    write_case("c", ORGANS)
    write_sitk_image(Path("dataset/c/SEG.nrrd"), LIVER.astype(np.uint8))
    with pytest.raises(PipelineError, match=r"c: .*has no structure names"):
        prepare_store()
    assert_array_equal(read_stored_labels("a"), read_stored_labels("b"))


def test_slicer_file_among_masks_keeps_the_names_of_its_segments():
    write_sitk_image(Path("dataset/a/masks/tumor.mha"), TUMOR.astype(np.uint8))
    segments, path = [("liver", 0, 1), ("spleen", 0, 2)], "dataset/a/masks/organs.seg.nrrd"
    write_slicer_segmentation([LIVER + 2 * SPLEEN], segments, GRID, path)
    assert {*prepare_store().structure_tables["masks"].labels_by_name} == {*ORGANS, "tumor"}


def test_one_value_with_two_names_becomes_two_structures():
    write_case("a", {"liver": LIVER})
    write_case("b", {"spleen": SPLEEN})
    assert prepare_store().get_label_names("SEG") == {"1": "liver", "2": "spleen"}


def test_mask_files_become_one_label_map_and_an_empty_one_is_absent():
    for case, spleen in (("a", SPLEEN), ("b", EMPTY)):
        write_sitk_image(Path(f"dataset/{case}/ct.mha"), (300 * LIVER).astype(np.int16))
        for name, mask in (("liver", LIVER), ("spleen", spleen)):
            path = Path(f"dataset/{case}/segmentations/{name}.nii.gz")
            write_sitk_image(path, mask.astype(np.uint8))
    assert prepare_store().list_missing_structures("b", "segmentations") == {}
    assert_array_equal(read_stored_labels("a", "segmentations"), LIVER + 2 * SPLEEN)
    assert_array_equal(read_stored_labels("b", "segmentations"), LIVER)


def test_slicer_file_without_an_image_keeps_its_grid():
    write_case("a", ORGANS)
    Path("dataset/a/CT.mha").unlink()
    prepare_store()
    assert_array_equal(read_stored_labels("a"), LIVER + 2 * SPLEEN)


def test_public_export_equals_its_published_masks_and_init_selects_a_target(public_data):
    store = Store(pipeline.prepare(public_data / "sarcoma-dicom", "dataset.zarr"))
    for case, modality in itertools.product(store.cases, ["CT", "PET"]):
        expected = read_sitk_voxels(public_data / f"sarcoma/{case}/{modality}_mask.nii.gz") > 0
        actual = read_stored_labels(case, f"{modality}_label") > 0
        assert 2 * (actual & expected).sum() / (actual.sum() + expected.sum()) >= 0.99
    assert compute_dataset_fingerprint(store, [], None).target.name == "CT_label"
    assert compute_dataset_fingerprint(store, ["PET"], None).target.name == "PET_label"
