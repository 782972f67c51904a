"""Module replacement, and layers that preserve the channels-last memory format.

In the channels-last format, convolutions do not have to reorder their inputs and outputs.
"""

__lazy_modules__ = ["pipeline.models.blocks"]  # It imports MONAI.

from collections.abc import Callable

import torch
from torch import nn

from pipeline.models.blocks import FUSED_BLOCK_CLASSES
from pipeline.models.convolutions import ChannelsLastConv3d, ChannelsLastConvTranspose3d
from pipeline.models.instance_norm import ChannelsLastInstanceNorm2d, ChannelsLastInstanceNorm3d

CHANNELS_LAST_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def replace_modules(root: nn.Module, convert_fn: Callable[[nn.Module], nn.Module]) -> nn.Module:
    """Replace each module of a tree with the result of `convert_fn`, in post-order.

    Args:
        root: The root of the tree, which is modified in place.
        convert_fn: Returns the replacement of a module, or the module itself. It is called once per
            distinct module, so a module that is registered under several names remains shared.

    Returns:
        The replacement of `root`.
    """
    modules = dict(root.named_modules(remove_duplicate=False))
    replacements: dict[nn.Module, nn.Module] = {}
    for path, module in reversed(modules.items()):
        if module not in replacements:
            replacements[module] = convert_fn(module)
        if path and replacements[module] is not module:
            parent_path, _, name = path.rpartition(".")
            modules[parent_path].register_module(name, replacements[module])
    return replacements[root]


def convert_module[M: nn.Module](module: nn.Module, subclass: type[M]) -> M:
    """Return a shallow copy of `module` as an instance of a subclass that only overrides methods.

    The copy shares the parameters, buffers, children and hooks of `module`, so its state dict has
    the same keys, and existing optimizers and hook handles remain valid.
    """
    replacement = subclass.__new__(subclass)
    # Hooks of `load_state_dict` hold a weak reference to `module`, so a strong one is retained.
    vars(replacement).update(vars(module), _source_module=module)
    return replacement


def apply_memory_format(module: nn.Module, is_channels_last: bool) -> nn.Module:
    """Set the memory format of the convolution weights, and return `module` or its replacement.

    With `channels_last`, layers that would revert the format are replaced by equivalent layers.
    """
    for weight in module.parameters():
        if (memory_format := CHANNELS_LAST_FORMATS.get(weight.ndim)) is not None:
            memory_format = memory_format if is_channels_last else torch.contiguous_format
            weight.data = weight.data.to(memory_format=memory_format)
    return replace_modules(module, to_channels_last_layer) if is_channels_last else module


def to_channels_last_layer(layer: nn.Module) -> nn.Module:
    """Return the replacement of `layer`, or `layer` itself. It accepts both memory formats."""
    if type(layer) is nn.InstanceNorm2d and not layer.track_running_stats:
        return convert_module(layer, ChannelsLastInstanceNorm2d)
    if type(layer) is nn.InstanceNorm3d and not layer.track_running_stats:
        return convert_module(layer, ChannelsLastInstanceNorm3d)
    if type(layer) is nn.Conv3d:
        return convert_module(layer, ChannelsLastConv3d)
    if type(layer) is nn.ConvTranspose3d:
        return convert_module(layer, ChannelsLastConvTranspose3d)
    may_be_block = type(layer).__module__.startswith(("monai.", "pipeline.models."))
    if may_be_block and type(layer) in FUSED_BLOCK_CLASSES:
        return convert_module(layer, FUSED_BLOCK_CLASSES[type(layer)])
    return layer
