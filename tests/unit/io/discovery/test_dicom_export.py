"""The discovery of cases in DICOM exports, compared with the series that GDCM finds."""

import re
import shlex
import shutil
from pathlib import Path

import pydicom
import pytest
import SimpleITK as sitk
from discovery_helpers import (
    SERIES_GRID,
    SQUARE_MASK,
    build_study,
    format_warnings,
    list_groups_by_case,
    write_contours,
    write_series,
)
from helpers import write_sitk_image
from pydicom.fileset import FileSet
from scan_helpers import build_dicom_item
from segmentation_helpers import write_dicom_file, write_seg

import pipeline
from pipeline import PipelineError
from pipeline.io.discovery.inputs import discover_inputs
from pipeline.io.discovery.layouts import discover_dataset
from pipeline.io.formats.dicom import hash_patient_id
from pipeline.io.formats.registry import list_scan_files, read_header
from pipeline.io.store.store import Store

ROOT = Path("export")
LOCALIZER_TYPE = ["ORIGINAL", "PRIMARY", "LOCALIZER"]


def read_series_uid(source):
    return pydicom.dcmread(list_scan_files(source)[0]).SeriesInstanceUID


def get_hashed_name(patient_id):
    return f"patient-{hash_patient_id(patient_id)[:12]}"


@pytest.mark.parametrize(
    ("directory_template", "has_patient_directories"),
    [
        ("", False),
        ("{patient}", True),
        ("{patient}/study/{series}", True),
        ("DICOM/{patient}/a/b/c/d", True),
        ("{series}/{patient}", True),
        ("{patient}/{series} {patient}", True),
        ("{series}{patient}", False),
    ],
)
def test_series_and_contours_are_grouped_in_any_directory_structure(
    directory_template, has_patient_directories
):
    expected_uids = {}
    for patient in ("P1", "P2"):
        study = build_study(patient)
        ct, pet, scout, contours = (
            ROOT / directory_template.format(patient=patient, series=series) for series in "wxyz"
        )
        uids = {"CT": write_series(ct, study), "PET": write_series(pet, study, "PT")}
        write_series(scout, study, ImageType=LOCALIZER_TYPE, SeriesDescription="Scout")
        write_contours(contours / f"RS{patient}", study, uids["PET"])
        expected_uids[patient if has_patient_directories else get_hashed_name(patient)] = uids

    dataset = discover_dataset(ROOT)
    assert list_groups_by_case(dataset) == {case: ["CT", "PET", "label"] for case in expected_uids}
    for case, uids in expected_uids.items():
        for group, uid in uids.items():
            source = dataset.get_source(case, group)
            expected_files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(source.path), uid)
            assert sorted(map(Path.resolve, source.files)) == sorted(
                Path(name).resolve() for name in expected_files
            )
        assert dataset.get_source(case, "label").image == dataset.get_source(case, "PET")
    assert format_warnings(dataset).count('CT series "Scout" (export/') == 2
    assert discover_inputs(ROOT, ["CT"]).files == dataset.files


def test_file_set_with_a_dicomdir_is_discovered():
    attributes = {"StudyDate": "20200101", "StudyTime": "10", "StudyID": "1", "InstanceNumber": 1}
    file_set = FileSet()
    for patient in ("P1", "P2"):
        for number, modality in enumerate(["CT", "MR"]):
            write_series("files", build_study(patient), modality, SeriesNumber=number, **attributes)
    for path in sorted(Path("files").iterdir()):
        file_set.add(path)
    file_set.write(ROOT)
    dataset = discover_dataset(ROOT)
    assert list_groups_by_case(dataset) == {case: ["CT", "MR"] for case in ("PT000000", "PT000001")}
    assert format_warnings(dataset) == "Not used, because they are not scans: DICOMDIR"


def test_ambiguous_series_are_listed_with_the_options_that_select_them():
    study = build_study("P1")
    uids = [
        write_series(ROOT, study, "MR", SeriesNumber=number, SeriesDescription=description)
        for number, description in enumerate(["t1 [pre]", "T2 tse", "T2 tse"], 1)
    ]
    write_series(ROOT, study, SeriesDescription="T2 tse")
    dataset = discover_dataset(ROOT)
    assert dataset.get_source("export", "CT")
    with pytest.raises(PipelineError, match="3 series could be the group 'MR'") as error:
        dataset.get_source("export", "MR")
    selected_uids = []
    for option in re.findall(r"--series (.*) for MR series \d", str(error.value)):
        group, pattern = shlex.split(option)[0].split("=")
        dataset = discover_dataset(ROOT, {group: pattern})
        assert dataset.list_groups("export") == ["MR"]
        selected_uids.append(read_series_uid(dataset.get_source("export", "MR")))
    assert sorted(selected_uids) == sorted(uids)

    dataset = discover_dataset(ROOT, {"T1": "absent|T1*", "T2": "3|*"})
    assert [read_series_uid(dataset.get_source("export", name)) for name in ("T1", "T2")] == uids[
        ::2
    ]
    with pytest.raises(PipelineError, match=r"--series CT=1 matches no .*MR series 1"):
        discover_dataset(ROOT, {"CT": "1"})


def test_contours_select_their_series_and_study_for_training_only():
    study, other_study = build_study("P1"), build_study("P1", 2)
    write_series(ROOT / "P1/plan/a", study)
    write_contours(ROOT / "contours/1", study, uid := write_series(ROOT / "P1/plan/b", study))
    write_series(ROOT / "P1/followup/a", other_study)
    dataset = discover_dataset(ROOT)
    assert list_groups_by_case(dataset) == {"P1_plan": ["CT", "label"]}
    assert read_series_uid(dataset.get_source("P1_plan", "CT")) == uid
    assert re.search(r"study has no contours.*followup.*\n.*plan/a", format_warnings(dataset))
    assert discover_inputs(ROOT, ["CT"]).cases == ["P1_followup", "P1_plan"]


def test_versions_of_a_structure_set_are_ambiguous_and_distinct_structures_are_combined():
    study = build_study("P1")
    uid = write_series(ROOT, study)
    write_contours(ROOT / "a", study, uid, StructureSetLabel="draft")
    references = [build_dicom_item(SeriesInstanceUID=uid)]
    write_seg(
        {"liver": SQUARE_MASK},
        SERIES_GRID,
        ROOT / "b",
        ReferencedSeriesSequence=references,
        **study,
    )
    assert discover_dataset(ROOT).get_source("export", "label").files == (ROOT / "a", ROOT / "b")
    write_contours(ROOT / "c", study, uid, "gtv", StructureSetLabel="approved")
    with pytest.raises(PipelineError, match="--series label=approved for RTSTRUCT"):
        discover_dataset(ROOT).get_source("export", "label")
    other_study = build_study("P2")
    write_contours(ROOT / "d", other_study, write_series(ROOT, other_study))
    dataset = discover_dataset(ROOT, {"label": "approved|*"})
    assert dataset.get_source(get_hashed_name("P1"), "label").files == (ROOT / "c",)
    assert dataset.get_source(get_hashed_name("P2"), "label").files == (ROOT / "d",)


def test_contours_without_a_valid_reference_are_paired_by_frame_of_reference():
    study = build_study("P1")
    write_series(ROOT, study)
    write_contours(ROOT / "a", study, "1.2.3")
    write_contours(ROOT / "b", study | {"FrameOfReferenceUID": "1.2.4"}, name="other")
    dataset = discover_dataset(ROOT)
    assert dataset.get_source("export", "label").files == (ROOT / "a",)
    assert re.search(r"a\) references a series that .*\n.*no image.*/b", format_warnings(dataset))
    write_series(ROOT, study, "PT", PixelSpacing=[4, 4])
    with pytest.raises(PipelineError, match=r"references none of the 2 images(.*\n.*--series){2}"):
        discover_dataset(ROOT).get_source("export", "label")


def test_studies_form_one_case_only_if_they_share_a_frame_of_reference():
    for patient in ("P1", "P2", "P3"):
        write_series(ROOT / patient / "a/x", study := build_study(patient))
        overrides = {
            "P1": {"FrameOfReferenceUID": study["FrameOfReferenceUID"]},
            "P2": {},
            "P3": {"StudyInstanceUID": study["StudyInstanceUID"]},
        }
        write_series(ROOT / patient / "b/x", build_study(patient, 2, **overrides[patient]), "MR")
    dataset = discover_dataset(ROOT)
    assert [len(dataset.files[case]) for case in dataset.cases] == [2, 1, 1, 2]
    assert "The series of P3 have different frames of reference" in format_warnings(dataset)


@pytest.mark.parametrize(
    ("directory_name", "patient_name", "is_disclosed"),
    [
        ("DOE_JANE", "Doe^Jane", True),
        ("janedoe7", "Doe^Jane", True),
        ("Muller-7", "Müller^Al", True),
        ("Mueller-7", "Müller^Al", True),
        ("Bjorn-7", "Wu^Bjørn", True),
        ("SCHWAR~1", "Schwarzkopf^Al", True),
        ("470213-1234", "", True),
        ("LIWU", "Wu^Li", True),
        ("山田", "山田^太郎", True),
        ("x_13.02.1947", "Doe^Jane", True),
        ("x19470213", "", True),
        ("liver7", "Wu^Li", False),
        ("anonymous7", "Anonymous", False),
        ("ID_7", "ID_7", False),
    ],
)
def test_case_name_has_no_patient_name_or_birth_date(directory_name, patient_name, is_disclosed):
    identity = {"PatientName": patient_name, "PatientBirthDate": "19470213"}
    study = build_study("ID_7", SpecificCharacterSet="ISO_IR 192", **identity)
    write_series(ROOT / directory_name / "study/series", study)
    write_series(ROOT / "other/study/series", build_study("other"))
    expected_name = get_hashed_name("ID_7") if is_disclosed else directory_name
    assert discover_dataset(ROOT).cases == sorted([expected_name, "other"])


def test_series_is_not_split_by_slices_that_lack_the_patient_id():
    write_series(ROOT, build_study("P1"), PatientID=lambda z: "P1" if z else "")
    dataset = discover_dataset(ROOT)
    assert [len(dataset.get_source(case, "CT").files) for case in dataset.cases] == [3]


def test_patients_with_a_placeholder_id_are_separate_cases():
    for study_number in (1, 2):
        write_series(ROOT, build_study("ANONYMOUS", study_number))
    assert list(list_groups_by_case(discover_dataset(ROOT)).values()) == [["CT"], ["CT"]]


def test_unused_files_are_named_and_a_corrupt_slice_fails_its_series():
    write_series(directory := ROOT / "P1/study/ct", study := build_study("P1"), "CT", "IM{}")
    shutil.copy(directory / "IM0", ROOT / "P1/study/ct/copy")
    plan_attributes = {"Modality": "RTPLAN", "SeriesInstanceUID": "1.2", **study}
    write_dicom_file(ROOT / "plan", pydicom.uid.RTPlanStorage, **plan_attributes)
    (ROOT / "corrupt.dcm").write_bytes(b"corrupt")
    (directory / "notes.txt").write_text("")
    (ROOT / "P1/cycle").symlink_to(ROOT.absolute())
    write_sitk_image(ROOT / "P1/mask.nii.gz", SQUARE_MASK.astype("u1"))
    dataset = discover_dataset(ROOT)
    assert list_groups_by_case(dataset) == {"P1": ["CT", "mask"]}
    assert read_header(dataset.get_source("P1", "CT")).grid.is_equivalent(SERIES_GRID)
    for name in ("ct/copy", "export/plan", "corrupt.dcm", "ct/notes.txt", "P1/cycle"):
        assert name in format_warnings(dataset)
    (directory / "IM2").write_bytes(b"")
    with pytest.raises(PipelineError, match="IM2"):
        read_header(discover_dataset(ROOT).get_source("P1", "CT"))


def test_case_directories_keep_their_names_and_get_their_contours():
    for case, contour_path in {"a": "a/RS1", "b": "b/rt/1.dcm", "c": "contours/1.dcm"}.items():
        uid = write_series(ROOT / case, study := build_study(f"P{case}"))
        write_contours(ROOT / contour_path, study, uid)
    write_series(ROOT / "mixed", study := build_study("P4"))
    write_series(ROOT / "mixed", study, "MR")
    dataset = discover_dataset(ROOT)
    assert dataset.cases == ["a", "b", "c", "mixed"]
    for case in "abc":
        assert dataset.list_groups(case) == ["image", "label"]
        assert dataset.get_source(case, "label").image == dataset.get_source(case, "image")
    with pytest.raises(PipelineError, match="--series image=MR for MR series"):
        dataset.get_source("mixed", "image")


def test_named_segmentation_is_paired_with_the_series_that_it_references():
    study = build_study("P1")
    write_series(ROOT / "jane/CT", study)
    references = [build_dicom_item(SeriesInstanceUID=write_series(ROOT / "jane/T2", study, "MR"))]
    path = ROOT / "jane/tumor.dcm"
    write_seg({"tumor": SQUARE_MASK}, SERIES_GRID, path, ReferencedSeriesSequence=references)
    write_contours(ROOT / "jane/RS.dcm", study)
    dataset = discover_dataset(ROOT)
    assert list_groups_by_case(dataset) == {"jane": ["CT", "T2", "tumor"]}
    assert dataset.get_source("jane", "tumor").image == ROOT / "jane/T2"
    assert "jane/RS.dcm" in format_warnings(dataset)


def test_store_has_no_name_of_a_directory_that_is_named_after_its_patient():
    uid = write_series(ROOT / "Doe_Jane", study := build_study("P1", PatientName="Doe^Jane"))
    assert "and so do the case names" in format_warnings(discover_dataset(ROOT))
    write_contours(ROOT / "Doe_Jane/rt/RS.Doe.dcm", study, uid)
    store = pipeline.prepare(ROOT)
    assert Store(store).cases == discover_inputs(ROOT, ["image"]).cases == [get_hashed_name("P1")]
    assert not any("Doe" in path.read_text() for path in store.rglob("zarr.json"))
    write_contours(ROOT / "Doe_Jane/rt/RS.Doe.dcm", study, uid, "GTV Doe")
    assert "contains the patient's name" in format_warnings(discover_dataset(ROOT))


def test_dose_among_the_slices_of_one_case_is_not_used():
    for case in "abc":
        write_series(ROOT / case, build_study(case))
    write_series(ROOT / "c", build_study("c"), "RTDOSE", "RD{}")
    dataset = discover_dataset(ROOT)
    assert len(dataset.get_source("c", "image").files) == 3
    assert "c/RD0" in format_warnings(dataset)


def test_versions_in_a_directory_of_contours_are_not_merged():
    uid = write_series(ROOT / "a/CT", study := build_study("P1"))
    other_uid = write_series(ROOT / "a/MR", study, "MR")
    write_contours(ROOT / "a/mask/1.dcm", study, uid, "Lung_L")
    write_contours(ROOT / "a/mask/2.dcm", study, uid, "lung l")
    with pytest.raises(PipelineError, match="2 segmentation files could be the group 'mask'"):
        discover_dataset(ROOT).get_source("a", "mask")
    write_contours(ROOT / "a/mask/2.dcm", study, other_uid, "GTV")
    with pytest.raises(PipelineError, match="refer to different images"):
        discover_dataset(ROOT).get_source("a", "mask")


def test_patient_without_contours_is_skipped_and_mixed_sequences_are_reported():
    for patient, description in {"P1": "t1_vibe", "P2": "t2_tse", "P3": "t2_tse"}.items():
        uid = write_series(ROOT, study := build_study(patient), "MR", SeriesDescription=description)
        if patient != "P3":
            write_contours(ROOT / f"RS{patient}", study, uid)
    dataset = discover_dataset(ROOT)
    assert {*dataset.cases} == {get_hashed_name("P1"), get_hashed_name("P2")}
    pattern = r"group MR differ .*MR T1.*\n.*no selected contours.*t2_tse"
    assert re.search(pattern, format_warnings(dataset))
    assert len(discover_inputs(ROOT, ["MR"]).cases) == 3


def test_public_export_has_a_label_group_for_each_series(public_data):
    dataset = discover_dataset(public_data / "sarcoma-dicom")
    expected_groups = ["CT", "CT_label", "PET", "PET_label"]
    assert list_groups_by_case(dataset) == dict.fromkeys(["STS_002", "STS_008"], expected_groups)
    assert dataset.get_source("STS_008", "PET_label").image.path.parts[-2:] == ("PET", "image")
    assert format_warnings(dataset) == ""
