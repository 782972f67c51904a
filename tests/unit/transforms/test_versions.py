"""A precomputed volume is valid until the output of the code that computed it changes."""

import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import CT_KEY, SEG_KEY, write_config
from transform_outputs import (
    REFERENCE_FILE,
    TEST_CASES,
    build_transform,
    compute_outputs,
    increment_version,
)

import pipeline
from pipeline import transforms
from pipeline.transforms import views
from pipeline.transforms.adapters.streaming import VIEW_BUILDERS
from pipeline.transforms.interpolation import interpolate_box
from pipeline.transforms.versions import TRANSFORM_VERSIONS

CUSTOM_TRANSFORM_SOURCE = """
import monai.transforms
import pipeline.transforms

class CustomResample(pipeline.transforms.Resample): ...
class CustomSmooth(monai.transforms.GaussianSmooth): ...
def double_values(image): return 2 * image
"""


def assert_output_matches_reference(test_id):
    with np.load(REFERENCE_FILE) as reference_outputs:
        for output_key, actual_output in compute_outputs(test_id).items():
            assert output_key in reference_outputs, (
                "New test or version: run `python tests/transform_outputs.py`"
            )
            error_message = (
                f"{output_key} changed: increment its version in pipeline/transforms/versions.py"
            )
            expected_output = reference_outputs[output_key]
            tolerance = 1e-5 * float(np.abs(expected_output).max())
            np.testing.assert_allclose(
                actual_output, expected_output, 0, tolerance, err_msg=error_message, strict=True
            )


@pytest.mark.parametrize("test_id", TEST_CASES)
def test_output_changes_only_with_a_version_increment(test_id):
    assert_output_matches_reference(test_id)


def test_kernel_change_without_a_version_increment_is_detected(monkeypatch):
    def interpolate_with_offset(source, geometry, matrix, *arguments):
        interpolate_box(source, geometry, matrix + np.eye(4, k=3) * 1e-3, *arguments)

    monkeypatch.setattr(views, "interpolate_box", interpolate_with_offset)
    with pytest.raises(AssertionError, match="increment its version"):
        assert_output_matches_reference("resample_spacing")


def test_every_transform_has_a_version_and_a_reference_output():
    builtin_names = set(transforms.__all__) - {"Context", "GroupDependencies", "Transform"}
    assert set(TRANSFORM_VERSIONS) == builtin_names
    tested_names = {name for _, name, _ in TEST_CASES.values()}
    assert tested_names >= {*TRANSFORM_VERSIONS, *VIEW_BUILDERS}


@pytest.mark.parametrize(
    ("transform", "dependencies"),
    [
        ({"Resample": {"spacing": 2}}, {"Resample", "interpolation"}),
        ({"Spacing": {"pixdim": 2}}, {"monai", "adapter", "interpolation"}),
        ({"custom:CustomResample": {"spacing": 2}}, {"Resample", "interpolation"}),
        ("custom:CustomSmooth", {"monai", "adapter", "interpolation"}),
        ("custom:double_values", {"adapter"}),
    ],
)
def test_version_increment_invalidates_dependent_precomputed_volumes(
    tmp_path, store, monkeypatch, transform, dependencies
):
    Path("custom.py").write_text(CUSTOM_TRANSFORM_SOURCE)
    overrides = {
        f"{CT_KEY}.transforms": [transform],
        f"{SEG_KEY}.transforms": {"Resample": {"like": "CT"}},
    }
    config_path = write_config(tmp_path, overrides)
    pipeline.prepare(config=config_path)
    for component in ("Flip", "Resample", "interpolation", "adapter", "monai"):
        with monkeypatch.context() as patch:
            increment_version(patch, component)
            volumes = pipeline.inspect(config=config_path).requirements.volumes
        precomputed_flags = {volume.is_precomputed for volume in volumes if volume.group == "CT"}
        assert precomputed_flags == {component not in dependencies}, component


@pytest.mark.parametrize(("directory", "is_hashed"), [("site-packages", False), ("src", True)])
def test_only_uninstalled_code_is_keyed_by_its_source(monkeypatch, directory, is_hashed):
    (path := Path("environment", directory, "filters.py")).parent.mkdir(parents=True)
    path.write_text('__version__ = "1.0"\ndef double_values(image): return 2 * image\n')
    monkeypatch.syspath_prepend(path.parent.absolute())
    original_versions = build_transform("filters:double_values").versions
    path.write_text(path.read_text() + "# edited\n")
    edited_versions = build_transform("filters:double_values").versions
    del sys.modules["filters"]
    assert (edited_versions != original_versions) == is_hashed
    assert original_versions.get("filters") == (None if is_hashed else "1.0")
