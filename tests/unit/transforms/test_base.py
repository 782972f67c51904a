"""Transforms declare the transform chains that they read."""

from pathlib import Path

import numpy as np
import pytest
from helpers import CT_KEY, SEG_KEY, write_config
from transform_outputs import build_transform

import pipeline
from pipeline.transforms import Clip, Transform

CUSTOM_TRANSFORM_SOURCE = """
from pipeline.transforms import Flip, Resample

class FlipAndResample(Flip):
    def apply(self, volume, context):
        return Resample(like="SEG").apply(super().apply(volume, context), context)
"""


@pytest.mark.parametrize(
    ("transform_name", "arguments", "expected_outputs", "expected_peer_inputs"),
    [
        ("Resample", {"like": "PET"}, ["PET"], []),
        ("Resample", {"spacing": 2}, [], []),
        ("Standardize", {"mask": "SEG"}, [], []),
        ("CropForegroundd", {"keys": "CT", "source_key": "SEG"}, [], ["SEG"]),
        ("CropForegroundd", {"keys": "CT", "source_key": "CT"}, [], []),
        ("MedianSmooth", {"radius": 1}, [], []),
    ],
)
def test_transform_declares_its_dependencies(
    transform_name, arguments, expected_outputs, expected_peer_inputs
):
    dependencies = build_transform(transform_name, arguments).transform.get_dependencies()
    assert (list(dependencies.outputs), list(dependencies.peer_inputs)) == (
        expected_outputs,
        expected_peer_inputs,
    )


def test_user_subclass_has_undeclared_dependencies_by_default():
    class Identity(Transform):
        def apply(self, volume, context):
            return volume

    assert Identity().get_dependencies() is None


def test_subclass_that_inherits_a_builtin_apply_has_no_dependencies():
    class CustomClip(Clip): ...

    assert not CustomClip().get_dependencies().outputs


def test_subclass_of_a_builtin_transform_can_read_a_fitted_chain(tmp_path, store):
    Path("custom.py").write_text(CUSTOM_TRANSFORM_SOURCE)

    def load_first_batch(transform):
        overrides = {
            f"{CT_KEY}.transforms": transform | {"Standardize": {"scope": "dataset"}},
            f"{SEG_KEY}.transforms": {"Flip": {"axes": [1]}, "Resample": {"spacing": "median"}},
        }
        return next(iter(pipeline.loader(write_config(tmp_path, overrides))))

    expected_batch = load_first_batch({"Flip": {"axes": [0]}, "Resample": {"like": "SEG"}})
    actual_batch = load_first_batch({"custom:FlipAndResample": {"axes": [0]}})
    np.testing.assert_array_equal(actual_batch["CT"], expected_batch["CT"])
