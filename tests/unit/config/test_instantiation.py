"""Validation and conversion of constructor arguments."""

from pathlib import Path

import pytest
import torch

from pipeline import PipelineError
from pipeline.config.instantiation import ClassResolver, instantiate_component
from pipeline.config.yaml_text import parse_yaml


def instantiate_from_yaml(classpath, arguments_text, *positional_arguments):
    resolver = ClassResolver(Path.cwd())
    component_class = resolver.resolve_classpath(classpath, [])
    return instantiate_component(
        resolver, component_class, parse_yaml(arguments_text), *positional_arguments
    )


def test_library_arguments_are_converted_by_type_hints():
    arguments_text = "{softmax: yes, smooth_nr: 1e-3, weight: [1, 2]}"
    loss = instantiate_from_yaml("monai:losses:DiceCELoss", arguments_text)
    assert (loss.dice.softmax, loss.dice.smooth_nr) == (True, 0.001)
    assert torch.equal(loss.cross_entropy.weight, torch.tensor([1.0, 2.0]))
    parameters = [torch.nn.Parameter(torch.zeros(1))]
    optimizer = instantiate_from_yaml("torch.optim.Adam", "betas: [0.5, 0.9]", parameters)
    assert optimizer.defaults["betas"] == (0.5, 0.9)


def test_nested_classpath_is_instantiated():
    arguments_text = "loss: {classpath: L1Loss, reduction: sum}"
    assert instantiate_from_yaml("monai.losses:MaskedLoss", arguments_text).loss.reduction == "sum"


def test_boolean_is_rejected_as_integer():
    with pytest.raises(PipelineError, match="channels: expected Sequence"):
        instantiate_from_yaml("monai.networks.nets:UNet", "channels: [16, true]")


@pytest.mark.parametrize(
    ("extra_argument", "message"),
    [
        ("bn_size: true", "bn_size: expected int"),
        ("dropout_porb: 0.1", "dropout_porb: unknown key. Did you mean 'dropout_prob'"),
    ],
)
def test_forwarded_keywords_are_checked_against_base_class(extra_argument, message):
    arguments_text = f"{{spatial_dims: 2, in_channels: 1, out_channels: 2, {extra_argument}}}"
    with pytest.raises(PipelineError, match=message):
        instantiate_from_yaml("monai.networks.nets:DenseNet121", arguments_text)


@pytest.mark.parametrize("base_class", [torch.nn.Module, torch.nn.L1Loss])
def test_unknown_keyword_forwarded_by_user_class_is_reported(base_class):
    class WeightedLoss(base_class):
        def __init__(self, weight: float = 1, **keywords):
            super().__init__(**keywords)

    with pytest.raises(PipelineError, match=r"wieght: unknown key\. Did you mean 'weight'"):
        instantiate_component(ClassResolver(Path.cwd()), WeightedLoss, {"wieght": 2})


def test_keywords_are_accepted_by_constructor_that_consumes_them():
    transform = instantiate_from_yaml("monai.transforms:Zoom", "{zoom: 2, constant_values: 1}")
    assert transform.kwargs == {"constant_values": 1}


def test_module_without_constructor_rejects_arguments():
    with pytest.raises(PipelineError, match="inplace: unknown key"):
        instantiate_from_yaml("torch.nn:Sigmoid", "inplace: true")
