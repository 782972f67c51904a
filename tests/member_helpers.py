"""Ensembles of untrained networks, for the tests of `MemberNetworks` on the CPU and on a GPU."""

import itertools
from pathlib import Path

import torch
from torch import nn

from pipeline.config.instantiation import ClassResolver
from pipeline.inference.members import MemberNetworks
from pipeline.models.model_file import load_model

_TEMPLATE_PATH = Path(__file__).parent / "released/1/Checkpoints/RUN/models/final.pth"


class SmallUNet(nn.Module):
    """Requires even extents, and has a buffer that differs between instances."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv3d(1, 4, 3, 2, 1), nn.InstanceNorm3d(4), nn.ReLU())
        self.decoder = nn.ConvTranspose3d(4, 3, 2, 2)
        self.register_buffer("gain", torch.rand(()))

    def forward(self, image):
        return self.decoder(self.encoder(image)) + self.gain * image


def create_ensemble(
    network_class=SmallUNet, member_count=1, mirror_axes=(), device="cpu", autocast=False, **patch
):
    """Return `MemberNetworks`, and each member as a plain module on the CPU."""
    torch.manual_seed(0)
    modules = [network_class().eval() for _ in range(member_count)]
    model = load_model(_TEMPLATE_PATH)
    dataset = model.signature.dataset
    dataset = dataset.model_copy(update={"patch": dataset.patch.model_copy(update=patch)})
    model_fields = {"arguments": {}, "autocast": autocast}
    signature_fields = {
        "dataset": dataset,
        "model": model.signature.model.model_copy(update=model_fields),
    }
    model = model._replace(
        signature=model.signature.model_copy(update=signature_fields),
        states=[module.state_dict() for module in modules],
    )

    class FixedResolver(ClassResolver):
        def resolve_classpath(self, classpath, search_modules):
            return network_class

    return MemberNetworks(model, torch.device(device), FixedResolver(Path()), mirror_axes), modules


@torch.no_grad()
def predict_with_flips(module, windows, dims=()):
    """Return the mean over all flips along `dims`, computing one window and flip at a time."""
    dim_subsets = [
        subset for length in range(len(dims) + 1) for subset in itertools.combinations(dims, length)
    ]
    outputs = [
        torch.cat([module(window[None].float().flip(subset)).flip(subset) for window in windows])
        for subset in dim_subsets
    ]
    return torch.stack(outputs).mean(0)
