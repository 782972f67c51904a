"""Classes as arguments of a network, in a config and in a model file."""

from pathlib import Path
from typing import Optional

import pytest
from helpers import build_model_overrides, train_and_load_weights
from torch import nn

import pipeline
from pipeline.config.instantiation import ClassResolver, instantiate_component
from pipeline.core.errors import PipelineError

NETWORK_SOURCE = """
from torch import nn

def Net(conv_op: type[nn.Module], nonlin):
    return nn.Sequential(conv_op(1, 4, 1), nonlin(), conv_op(4, 3, 1))
"""


def collect_arguments(
    conv_op: type[nn.Module] = nn.Conv1d,
    norm_op: Optional[type[nn.Module]] = None,  # noqa: UP045
    act: str | type = "relu",
    block=None,
):
    return conv_op, norm_op, act, block


def convert_arguments(is_trusted=True, **arguments):
    return instantiate_component(ClassResolver(Path(), is_trusted), collect_arguments, arguments)


@pytest.mark.parametrize("is_trusted", [True, False])
def test_class_is_named_by_its_annotation_or_by_the_class_key(is_trusted):
    arguments = {"conv_op": "torch.nn.modules.conv.Conv3d", "norm_op": "InstanceNorm3d"}
    arguments |= {"act": "ReLU", "block": {"class": "torch.nn:GELU"}}
    expected = nn.Conv3d, nn.InstanceNorm3d, "ReLU", nn.GELU
    assert convert_arguments(is_trusted, **arguments) == expected


@pytest.mark.parametrize(
    ("classpath", "message"),
    [("Conv3D", "Did you mean 'Conv3d'"), ("torch.nn.init:zeros_", "expected a class")],
)
def test_invalid_class_is_rejected(classpath, message):
    with pytest.raises(PipelineError, match=f"conv_op: .*{message}"):
        convert_arguments(conv_op=classpath)


@pytest.mark.parametrize("classpath", ["fractions:Fraction", "monai.networks.nets:DenseNet121"])
def test_untrusted_model_passes_only_torch_layers(classpath):
    for arguments in ({"conv_op": classpath}, {"block": {"class": classpath}}):
        with pytest.raises(PipelineError, match="--trust-code"):
            convert_arguments(is_trusted=False, **arguments)


def test_model_file_retains_class_arguments(tmp_path, store):
    Path("network.py").write_text(NETWORK_SOURCE)
    arguments = {"conv_op": "torch.nn:Conv3d", "nonlin": {"class": "PReLU"}}
    weights = train_and_load_weights(tmp_path, build_model_overrides("network:Net", **arguments))
    assert list(weights) == list(
        nn.Sequential(nn.Conv3d(1, 4, 1), nn.PReLU(), nn.Conv3d(4, 3, 1)).state_dict()
    )
    Path("network.py").unlink()
    pipeline.predict("dataset/case0", "Checkpoints/RUN/models/final.pth", "out", trust_code=True)
    assert Path("out/case0/SEG.mha").is_file()
