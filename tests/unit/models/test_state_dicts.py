"""The extraction of state dicts from the checkpoints of other programs."""

import pytest
import torch
from torch import nn

from pipeline.core.errors import PipelineError
from pipeline.models.state_dicts import unwrap_state_dict

NETWORK = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2))
STATE = NETWORK.state_dict()


def wrap_state(*names):
    """Return the state dict of NETWORK as the attribute at the path `names` of another module."""
    module = NETWORK
    for name in reversed(names):
        module = nn.ModuleDict({name: module})
    return module.state_dict()


@pytest.mark.parametrize(
    "checkpoint",
    [
        STATE,
        {"model": STATE, "optimizer": {"state": {}}, "best": torch.ones(())},
        {"state_dict": wrap_state("module"), "epoch": 3, "model": "UNet"},
        {"model": {"state_dict": wrap_state("module", "_orig_mod")}},
        {"network_weights": wrap_state("_orig_mod")},
    ],
)
def test_wrappers_are_removed(checkpoint):
    torch.testing.assert_close(unwrap_state_dict(checkpoint), dict(STATE))


def test_network_keys_determine_which_prefixes_are_removed():
    assert unwrap_state_dict(wrap_state("unet")).keys() == wrap_state("unet").keys()
    assert unwrap_state_dict(wrap_state("unet"), STATE.keys()).keys() == STATE.keys()
    keys = wrap_state("module").keys()
    assert unwrap_state_dict(wrap_state("module", "module"), keys).keys() == keys


@pytest.mark.parametrize("checkpoint", [{"weights": STATE}, {}, [1], torch.ones(2)])
def test_checkpoint_without_state_dict_is_rejected(checkpoint):
    with pytest.raises(PipelineError, match="expected a state dict"):
        unwrap_state_dict(checkpoint)
