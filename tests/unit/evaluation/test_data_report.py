"""The page of `pipeline inspect --report`, on datasets with known outliers."""

import base64
import html
import io
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from helpers import OBLIQUE_GEOMETRY, convert_to_sitk_image, write_sitk_image
from matplotlib.image import imread

import pipeline
from pipeline.core.geometry import Grid
from pipeline.core.volume import ArrayVolume
from pipeline.evaluation.data_report.measurements import ImageMeasurements, measure_case
from pipeline.evaluation.data_report.outliers import Check, analyze_groups
from pipeline.evaluation.planes import read_plane
from pipeline.io.store.store import Store

SHAPE = (12, 16, 20)


def create_case(seed):
    """Return a CT-like image, and a label map with two boxes at nearly constant positions."""
    random_generator = np.random.default_rng(seed)
    labels, shift = np.zeros(SHAPE, np.uint8), seed % 2
    labels[3:8, 4 + shift : 10, 2:6], labels[4:8, 6:12, 13 : 17 + shift] = 1, 2
    image = random_generator.normal(0, 30, SHAPE) + 200.0 * labels
    image[:, :3] = -1000
    return image.astype(np.int16), labels


def write_case(case, image, labels, image_name="image", spacing=(1, 1, 2)):
    for name, voxels in ((image_name, image), ("label", labels)):
        write_sitk_image(Path("dataset", case, f"{name}.mha"), voxels, spacing=spacing)


def write_usual_cases(count):
    for seed in range(count):
        write_case(f"usual{seed}", *create_case(seed))


def read_page():
    return Path("report/report.html").read_text(encoding="utf-8")


def read_findings():
    """Return the text of the findings by case."""
    rows = re.findall(r"<tr><td>([^<]*)</td><td>([^<]*)</td></tr>", read_page())
    return {html.unescape(case): html.unescape(text) for case, text in rows}


def test_every_outlier_is_named_with_its_cause_and_no_other_case_is(cli):
    write_usual_cases(14)
    images, (_, labels) = (create_case(seed)[0] for seed in range(20, 40)), create_case(0)
    write_case("empty", next(images), 0 * labels)
    write_case("magnetic", np.abs(next(images)), labels)
    write_case("mirrored", next(images), labels[..., ::-1])
    write_case("incomplete", next(images), labels * (labels == 1))
    write_case("tiny", next(images), labels * (np.arange(20) % 12 == 3))
    write_case("scaled", next(images) * np.float32(100), labels)
    write_case("unit", next(images), labels, spacing=(10, 10, 20))
    write_case("constant", np.zeros(SHAPE, np.int16), labels)
    write_case("<b>copy", *create_case(3))
    write_case("stray", next(images), np.where(np.arange(20) == 0, 255, labels).astype(np.uint8))
    exit_code, output = cli("inspect", pipeline.prepare("dataset"), "--report", "report")
    expected_findings = {
        "empty": "label map is empty",
        "magnetic": "another modality",
        "mirrored": "centroid of label 1 is at 80% of the image along x; the median is 20%",
        "incomplete": "lacks labels that most cases have: 2",
        "tiny": "volume of label 1 is 0.06 mL; the median is 0.24 mL",
        "scaled": "range is -100,000 to",
        "unit": "spacing is 10x10x20 mm; the median is 1x1x2 mm",
        "constant": "same value",
        "usual3": "equal those of <b>copy",
        "stray": "few cases have: 255",
    }
    findings = read_findings()
    assert exit_code == 0 and "Outliers: 10 of 24 cases" in output
    assert findings.keys() == expected_findings.keys()
    for case, text in expected_findings.items():
        assert text in findings[case] and f"<b>{case}: image with label</b>" in read_page()
    assert not re.search(
        r"<script|<link|<b>copy|url\(|(src|href)=\"(?!data:image/png)", read_page()
    )
    assert [path.name for path in Path("report").iterdir()] == ["report.html"]


def test_measurements_match_simpleitk_on_an_oblique_grid():
    image, labels = create_case(0)
    for name, voxels in (("CT", image), ("SEG", labels)):
        write_sitk_image(Path(f"dataset/a/{name}.mha"), voxels, **OBLIQUE_GEOMETRY)
    measurements = measure_case(Store(pipeline.prepare("dataset")), "a")
    label_image = sitk.DICOMOrient(convert_to_sitk_image(labels, **OBLIQUE_GEOMETRY), "LPS")
    (shape_filter := sitk.LabelShapeStatisticsImageFilter()).Execute(label_image)
    for label in (1, 2):
        index = label_image.TransformPhysicalPointToContinuousIndex(shape_filter.GetCentroid(label))
        position = np.add(index, 0.5) / label_image.GetSize()
        expected_values = [shape_filter.GetPhysicalSize(label) / 1000, *position[::-1]]
        np.testing.assert_allclose(measurements["SEG"].values[label], expected_values, rtol=1e-5)
    np.testing.assert_allclose(measurements["CT"].spacing[::-1], label_image.GetSpacing())
    expected_percentiles = np.percentile(image, [0.5, 50, 99.5])
    np.testing.assert_allclose(measurements["CT"].percentiles[0], expected_percentiles)


def test_overlay_shows_a_label_map_on_another_grid_at_its_position():
    image, labels = create_case(0)
    write_sitk_image(Path("dataset/a/CT.mha"), image)
    label_image = convert_to_sitk_image(labels * (labels == 1))[1:7, 2:12, 1:10]
    write_sitk_image(Path("dataset/a/SEG.mha"), sitk.DICOMOrient(label_image, "RAS"))
    pipeline.inspect(pipeline.prepare("dataset"), report="report")
    pixels = imread(io.BytesIO(base64.b64decode(re.search('base64,([^"]*)', read_page())[1])))
    axial_panel = pixels[: len(pixels) * 3 // 4, : pixels.shape[1] // 3]
    columns = np.nonzero(axial_panel[..., 2] - axial_panel[..., 0] > 0.2)[1] / axial_panel.shape[1]
    np.testing.assert_allclose([columns.min(), columns.max()], [2 / 20, 6 / 20], atol=0.02)


def test_2d_color_images_with_a_label_for_each_instance_are_reported():
    for seed in range(5):
        pixels = np.random.default_rng(seed).integers(0, 255, (20, 20, 3), np.uint8)
        image = sitk.GetImageFromArray(pixels, isVector=True)
        labels = sitk.GetImageFromArray(np.arange(400, dtype=np.uint16).reshape(20, 20))
        write_sitk_image(Path(f"dataset/{seed}/image.mha"), image)
        write_sitk_image(Path(f"dataset/{seed}/label.mha"), labels)
    pipeline.inspect(pipeline.prepare("dataset"), report="report")
    assert "Outliers: 0 of 5" in read_page() and "Area (mm²)" in read_page()
    assert "<td>all labels</td><td>5</td><td>399</td>" in read_page()


def test_overlapping_structures_are_measured_in_full_and_undrawn_ones_are_no_outliers():
    for seed in range(4):
        image, labels = create_case(seed)
        write_sitk_image(Path(f"dataset/{seed}/CT.mha"), image)
        masks = {"body": labels > 0, "tumor": labels == 1} if seed else {"body": labels > 0}
        for name, mask in masks.items():
            write_sitk_image(Path(f"dataset/{seed}/segmentations/{name}.mha"), mask.view("u1"))
    pipeline.inspect(pipeline.prepare("dataset", missing_structures="not-drawn"), report="report")
    assert re.search(r"body</td><td>4</td><td>0.216</td>.*\n.*tumor</td><td>3</td>", read_page())
    assert "Outliers: 0 of 4" in read_page()


def test_unreadable_case_is_named_and_fails_the_command():
    write_usual_cases(2)
    shutil.rmtree((store_path := pipeline.prepare("dataset")) / "usual1" / "image" / "0")
    with pytest.raises(pipeline.PipelineError, match="1 case cannot be read"):
        pipeline.inspect(store_path, report="report")
    assert list(read_findings()) == ["usual1"]


def test_only_an_earlier_data_report_is_replaced():
    write_sitk_image(Path("dataset/a/CT.mha"), create_case(0)[0])
    store_path = pipeline.prepare("dataset")
    for _ in range(2):
        pipeline.inspect(store_path, report="report")
    Path("report/report.html").write_text("scores")
    with pytest.raises(pipeline.PipelineError, match="not created by this command"):
        pipeline.inspect(store_path, report="report")
    with pytest.raises(pipeline.PipelineError, match="expected a directory"):
        pipeline.inspect(store_path, report="report/report.html")
    with pytest.raises(pipeline.PipelineError, match="--report require a store"):
        pipeline.inspect(config="Config.yml", report="report")
    assert read_page() == "scores"


@pytest.mark.parametrize(
    ("count", "changes", "expected_check"),
    [
        (1, {"modality": "PET"}, Check.MODALITY),
        (1, {"channel_count": 3}, Check.MODALITY),
        (1, {"shape": (30, 9, 9)}, Check.SIZE),
        (1, {"spacing": np.array([1.9, 1, 1])}, Check.SPACING),
        (6, {"spacing": np.array([1.9, 1, 1])}, None),
        (1, {"means": [1000], "percentiles": np.array([[0, 1000, 2000]])}, None),
    ],
)
def test_rare_property_is_an_outlier_but_a_second_protocol_or_mr_scale_is_not(
    count, changes, expected_check
):
    fields = {"shape": (9, 9, 9), "spacing": np.ones(3), "orientation": "LPS", "channel_count": 1}
    fields |= {"modality": "MR", "is_constant": False, "means": [1]}
    fields |= {"percentiles": np.array([[0, 1, 2]])}
    measurements = {
        str(index): {
            "image": ImageMeasurements(
                digest=str(index), **fields | (changes if index < count else {})
            )
        }
        for index in range(30)
    }
    (analysis,) = analyze_groups(measurements)
    expected_findings = [(expected_check, "0")] if expected_check else []
    assert [(finding.check, finding.case) for finding in analysis.findings] == expected_findings


@pytest.mark.parametrize("axis", [0, 1])
def test_large_plane_is_subsampled(axis):
    voxels = np.random.default_rng(0).integers(0, 255, (5, 3, 2, 1300), np.uint8)
    plane = read_plane(ArrayVolume(voxels, Grid(voxels.shape[1:], np.eye(4)), "image"), axis, 1)
    expected_plane = voxels[:4, ::-1, 1, ::3] if axis else voxels[:4, 1, :, ::3]
    np.testing.assert_array_equal(plane, expected_plane)
