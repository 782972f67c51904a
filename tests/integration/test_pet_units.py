"""PET values keep one unit from the files through the store and the model to a prediction."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    load_checkpoint,
    read_sitk_voxels,
    read_volume,
    write_config,
    write_dicom_series,
    write_exact_model,
    write_sitk_image,
)
from pet_helpers import SUV_FACTOR, write_pet_series

import pipeline
from pipeline import PipelineError
from pipeline.io.store.conversion import convert_dataset
from pipeline.io.store.metadata import read_group_attributes, write_group_attributes
from pipeline.io.store.store import Store

LABELS = np.random.default_rng(0).integers(0, 3, (4, 16, 16)).astype("u2")
ACTIVITY = LABELS * 2500.0
PET_PAIRS = [("a", "CT")]  # The group has the name that `write_config` uses.


def write_case(case, **attributes):
    write_pet_series(Path("dataset", case, "CT"), LABELS * 1000, **attributes)
    write_dicom_series(Path("dataset", case, "SEG"), LABELS, (0, 0, 2))


def read_stored_values(case="a"):
    return read_volume(Store(Path("dataset.zarr")).get_volume(case, "CT"))[0]


def train_exact_model(factor):
    overrides = write_exact_model(Path(), [2500 * factor * label for label in range(3)])
    return pipeline.train(write_config(Path(), overrides), cpu=1)


def predict_labels(model_path, source="dataset"):
    pipeline.predict(source, model_path, "out", cpu=True, trust_code=True, overwrite=True)
    return read_sitk_voxels("out/a/SEG.mha")


def test_mixed_units_stop_init_and_train_until_suv_is_disabled(cli):
    write_case("a")
    write_case("b", PatientWeight=None)
    assert "different units: SUVbw in a; Bq/ml in b" in cli("prepare", "dataset")[1]
    np.testing.assert_allclose(read_stored_values(), ACTIVITY * SUV_FACTOR, rtol=1e-6)
    for run_command in (lambda: pipeline.init("dataset.zarr"), lambda: train_exact_model(1)):
        with pytest.raises(PipelineError, match=r"different units.*--no-suv"):
            run_command()

    assert "1 converted, 1 unchanged" in cli("prepare", "dataset", "--no-suv")[1]
    assert "0 converted" in cli("prepare", "dataset")[1]
    np.testing.assert_array_equal(read_stored_values(), ACTIVITY)
    np.testing.assert_array_equal(predict_labels(train_exact_model(1)), LABELS)


def test_store_of_an_earlier_release_keeps_its_unit():
    write_case("a")
    store_path = pipeline.prepare("dataset", suv=False)
    record = read_group_attributes(store_path)
    write_group_attributes(
        store_path, {k: record[k] for k in record if k != "suv"} | {"version": 3}
    )
    record = read_group_attributes(store_path / "a/CT")
    write_group_attributes(store_path / "a/CT", record | {"source_header": {}, "reader_version": 2})
    Path("dataset").rename("original")
    shutil.copytree("original", "dataset")  # With new timestamps, the voxels are compared.
    Store(store_path).check_up_to_date(PET_PAIRS)

    write_case("b")
    pipeline.prepare("dataset")
    np.testing.assert_array_equal(
        [read_stored_values("a"), read_stored_values("b")], [ACTIVITY] * 2
    )
    assert convert_dataset(Path("dataset"), store_path, use_suv=True).converted_cases == ["a", "b"]
    np.testing.assert_allclose(read_stored_values(), ACTIVITY * SUV_FACTOR, rtol=1e-6)


def test_suv_model_converts_a_store_and_rejects_a_scan_without_suv():
    write_case("a")
    pipeline.prepare("dataset")
    model_path = train_exact_model(SUV_FACTOR)
    activity_store = pipeline.prepare("dataset", "activity.zarr", suv=False)
    for source in ("dataset", activity_store):
        np.testing.assert_array_equal(predict_labels(model_path, source), LABELS)
    scan = write_pet_series(Path("scan"), LABELS, PatientWeight=None)
    with pytest.raises(PipelineError, match="is Bq/ml, and the model was trained on SUVbw"):
        pipeline.Predictor(model_path, cpu=True, trust_code=True).predict(scan)


def test_model_of_an_earlier_release_reads_the_unit_of_the_files():
    write_case("a")
    pipeline.prepare("dataset")
    content = load_checkpoint(train_exact_model(1))
    del content["signature"]["dataset"]["sources"]["CT"]["unit"]
    torch.save(content | {"version": 3}, "earlier.pth")
    for source in ("dataset", "dataset.zarr"):
        np.testing.assert_array_equal(predict_labels("earlier.pth", source), LABELS)


@pytest.mark.parametrize(
    ("factor", "other_factor", "message"),
    [(1, SUV_FACTOR, "suggest SUVbw.*on Bq/ml"), (SUV_FACTOR, 1, "suggest Bq/ml.*on SUVbw")],
)
def test_unit_of_other_formats_is_inferred_from_their_values(factor, other_factor, message):
    geometry = {"spacing": (0.9, 0.7, 2), "direction": np.array([0.0, -1, 0, 1, 0, 0, 0, 0, 1])}
    write_sitk_image(Path("dataset/a/PET.mha"), ACTIVITY * factor, **geometry)
    write_sitk_image(Path("dataset/a/SEG.mha"), LABELS, **geometry)
    pipeline.prepare("dataset")
    overrides = write_exact_model(Path(), [2500 * factor * label for label in range(3)])
    config_path = write_config(Path(), overrides)
    config_path.write_text(config_path.read_text().replace("CT", "PET"))
    predictor = pipeline.Predictor(pipeline.train(config_path, cpu=1), cpu=True, trust_code=True)

    for scan in ("dataset/a/PET.mha", write_pet_series(Path("scan"), LABELS * 1000)):
        np.testing.assert_array_equal(read_sitk_voxels(predictor.predict(scan)), LABELS)
    with pytest.raises(PipelineError, match=message):
        predictor.predict(write_sitk_image(Path("other.mha"), ACTIVITY * other_factor))
