"""Tests of the automatic matching of a model's inputs with groups of other names."""

import pytest

from pipeline.inference.input_names import infer_input_names
from pipeline.models.model_file import SourceSignature

T1_AND_T2 = {"image_0000": ["MR T1"], "image_0001": ["MR T2"]}


@pytest.mark.parametrize(
    ("modalities_by_group", "names", "expected_names"),
    [
        ({"CT_image": ["CT"]}, ["CT", "CBCT", "CT_GTV", "label"], {"CT_image": "CT"}),
        ({"CT": []}, ["ct_img"], {"CT": "ct_img"}),
        ({"image": ["CT"]}, ["CT", "PET", "CT_mask"], {"image": "CT"}),
        (T1_AND_T2, ["T2", "t1w", "T1ce"], {"image_0000": "t1w", "image_0001": "T2"}),
        ({"T1": ["MR T1"]}, ["image_0000", "image_0001"], {"T1": "image_0001"}),
        ({"CT_image": ["CT"]}, ["CT", "CT_scan"], {}),
        ({"CT_arterial": ["CT"]}, ["CT"], {}),
        ({"CBCT": ["CT"]}, ["CT"], {}),
        ({"image": ["CT"]}, ["CBCT"], {}),
        ({"image": []}, ["CT"], {}),
        ({"image": ["CT", "MR"]}, ["CT"], {}),
        ({"image": ["MR"]}, ["T1"], {}),
        ({"CT": ["CT"]}, ["image"], {}),
        (T1_AND_T2, ["T1", "T1_followup", "T2_lesion"], {}),
        ({"image_0000": ["CT"], "image_0001": ["CT"]}, ["CT"], {}),
    ],
)
def test_only_unambiguous_names_match(modalities_by_group, names, expected_names):
    sources = {
        group: SourceSignature(role="image", channels=1, orientations=[], modalities=modalities)
        for group, modalities in modalities_by_group.items()
    }
    descriptions = {"image_0000": "T2", "image_0001": "T1"}
    assert infer_input_names(sources, names, descriptions) == expected_names
