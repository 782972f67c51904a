"""`prepare` and `predict` read a DICOM export that has several series for each patient."""

import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from discovery_helpers import SQUARE_MASK, build_study, write_contours, write_series
from helpers import read_sitk_voxels, read_volume, write_config, write_dataset, write_exact_model

import pipeline
from pipeline import PipelineError
from pipeline.io.store.store import Store

IDENTITY = {"PatientName": "Doe^Jane", "PatientBirthDate": "19470213"}


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    """A model whose prediction is 0 below a value of 250, 1 below 750, and otherwise 2."""
    with chdir(directory := tmp_path_factory.mktemp("model")):
        pipeline.prepare(write_dataset(directory / "dataset", 2, spacing=(1, 1, 2)))
        config_path = write_config(directory, write_exact_model(directory, (0, 500.5, 1000.5)))
        return pipeline.train(config_path, cpu=1).absolute()


def read_series(directory, uid):
    file_names = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory), uid)
    return sitk.GetArrayFromImage(sitk.ReadImage(file_names))


def test_prepare_records_the_series_option_and_stores_no_identity(cli):
    directory, study = Path("export/Doe_Jane_19470213"), build_study("MRN4711", **IDENTITY)
    write_contours(directory / "RS.Doe.dcm", study, write_series(directory, study))
    uids = [write_series(directory, study, "MR", SeriesDescription=name) for name in ("t1", "t2")]
    assert "--series MR=t2 for MR series" in cli("prepare", "export")[0]
    assert "expected GROUP=PATTERN" in cli("prepare", "export", "--series", "t2")[0]
    options = ("--series", "CT=CT", "--series", "T2=absent", "--series", "T2=t2")
    exit_code, output = cli("prepare", "export", *options)
    assert (exit_code, "Not used, because --series" in output) == (0, True)
    assert "0 converted, 1 unchanged" in cli("prepare", "export")[1]

    store = Store(Path("export.zarr"))
    (case,) = store.cases
    assert store.list_groups(case) == ["CT", "T2", "label"]
    store.check_up_to_date((case, group) for group in store.list_groups(case))
    voxels = {group: read_volume(volume)[0] for group, volume in store.get_volumes(case).items()}
    np.testing.assert_array_equal(voxels["T2"], read_series(directory, uids[1]))
    np.testing.assert_array_equal(voxels["label"], SQUARE_MASK)
    store_text = case + "".join(path.read_text() for path in store.path.rglob("zarr.json"))
    assert not [text for text in ("Doe", "Jane", "19470213", "MRN4711") if text in store_text]


def test_predict_reads_the_series_of_the_models_modality(model_path, capsys):
    uids = {}
    for patient in ("P1", "P2"):
        study, directory = build_study(patient), Path("export", patient)
        uids[patient] = write_series(directory, study, SeriesDescription="native")
        for description in ("t1", "t2"):
            write_series(directory, study, "MR", SeriesDescription=description)
    write_series("export/P3", build_study("P3"), "MR")

    def check_predictions(input_path, expected_cases, **options):
        shutil.rmtree("out", ignore_errors=True)
        paths = pipeline.predict(input_path, model_path, "out", trust_code=True, **options)
        assert list(paths) == expected_cases
        for case, path in paths.items():
            expected_labels = np.digitize(read_series(f"export/{case}", uids[case]), [250.5, 750.5])
            np.testing.assert_array_equal(read_sitk_voxels(path), expected_labels)

    check_predictions("export", ["P1", "P2"])
    assert "no series for CT: P3" in capsys.readouterr().out
    check_predictions("export/P1", ["P1"])
    write_series("export/P2", build_study("P2"), SeriesDescription="arterial")
    with pytest.raises(PipelineError, match="--series CT=native for CT series"):
        check_predictions("export", [])
    check_predictions(["export/P1", "export/P2"], ["P1", "P2"], series={"CT": "nat*"})


def test_predict_reads_the_modality_directories_of_one_patient_as_one_case(model_path):
    for modality in ("CT", "PT"):
        write_series(Path("P1", modality, "image"), build_study("P1"), modality)
    assert list(pipeline.predict("P1", model_path, "out", trust_code=True)) == ["P1"]
