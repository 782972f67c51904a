"""Loads a network that predictors.py has exported, with the fastest settings for the device."""

from functools import partial

import torch


def run_onednn_convolution(layer, inputs):
    """Call oneDNN directly. For one small window, torch selects a kernel that is 7 times slower."""
    return torch.mkldnn_convolution(
        inputs, layer.weight, layer.bias, layer.padding, layer.stride, layer.dilation, layer.groups
    )


def load_network(model, device="cpu", **_):
    """Return the network of `model`, the fields of a `BaselineModel`.

    nnU-Net calls this function as a network class, with channel counts that are not needed.
    """
    network = torch.load(model["network_path"], weights_only=False).eval()
    is_2d = model["patch_size"][0] == 1
    if device == "cpu":  # On a GPU, nnU-Net selects the precision.
        network.to(memory_format=torch.channels_last if is_2d else torch.channels_last_3d)
        if model["autocast"]:  # Autocast does not apply to direct calls of oneDNN.
            forward = torch.autocast("cpu")(network.forward)
            network.forward = lambda windows: forward(windows).float()
        else:
            for layer in network.modules():
                if isinstance(layer, torch.nn.Conv2d | torch.nn.Conv3d):
                    layer.forward = partial(run_onednn_convolution, layer)
    return network
