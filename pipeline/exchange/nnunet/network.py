"""The translation of nnU-Net's architectures and state dicts to those of `NnUNet`."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from pipeline.core.errors import PipelineError, format_names
from pipeline.exchange.nnunet.results import Fold
from pipeline.models.layers import CHANNELS_LAST_FORMATS
from pipeline.models.model_file import StateDict

logger = logging.getLogger(__name__)

NETWORK_CLASSPATH = "pipeline.models.nnunet:NnUNet"
_PACKAGE_PREFIX = "dynamic_network_architectures.architectures."
_DEPTH_KEYS = {"PlainConvUNet": "n_conv_per_stage", "ResidualEncoderUNet": "n_blocks_per_stage"}
_NORM_NAMES = {f"{name}Norm{n}d": name.lower() for name in ("Instance", "Batch") for n in (2, 3)}
_ACTIVATION_NAMES = {name: name.lower() for name in ("LeakyReLU", "ReLU", "ELU", "GELU")}
# These arguments have no effect in prediction, or follow from others.
_IGNORED_ARGUMENTS = {"conv_op", "dropout_op", "dropout_op_kwargs", "deep_supervision"}
# The names of nnU-Net's own trainers, which build the planned network, consist of these words.
_TRAINER_PATTERN = re.compile(
    r"nnUNetTrainer(_|\d|ep(ochs?)?|en|No(Mirroring|DA|DeepSupervision)|onlyMirror|noDummy2DDA|DA"
    r"|Seg|[oO]rd|Vanilla|Ada[mn]|CosAnneal|warmup|Dice|CE|Top[kK]|Loss|LS|noSmooth|BN"
    r"|probabilisticOversampling)*"
)
_ALIAS_PATTERN = re.compile(r"^decoder\.encoder\.|\.all_modules\.")


def translate_architecture(configuration: Mapping[str, Any], fold: Fold) -> dict[str, Any]:
    """Return the arguments of `NnUNet`, except for the numbers of input and output channels.

    Raises:
        PipelineError: If the plans or the trainer specify a network that has no equivalent.
    """
    trainer_name = fold.settings.trainer_name
    class_name, options = _read_architecture(configuration)
    if "Primus" in trainer_name or fold.network_class_name not in (class_name, None):
        raise PipelineError(
            f"the trainer {trainer_name} builds the network {fold.network_class_name or 'Primus'} "
            f"instead of the planned {class_name}. Only {format_names(_DEPTH_KEYS)} are supported."
        )
    if trainer_name == "nnUNetTrainerBN":
        options |= {"norm_op": "torch.nn.BatchNorm3d", "norm_op_kwargs": {}}
    level_count = options.pop("n_stages")

    def pop_list(key: str, length: int = level_count) -> list[Any]:
        values = options.pop(key)
        return list(values) if isinstance(values, list) else [values] * length

    arguments = {
        "spatial_dims": len(configuration["patch_size"]),
        "filters": pop_list("features_per_stage"),
        "kernel_size": pop_list("kernel_sizes"),
        "strides": pop_list("strides"),
        "encoder_depths": pop_list(_DEPTH_KEYS[class_name]),
        "decoder_depths": pop_list("n_conv_per_stage_decoder", level_count - 1)[::-1],
        "residual_encoder": class_name == "ResidualEncoderUNet",
        "norm_name": _pop_layer(options, "norm_op", _NORM_NAMES),
        "act_name": _pop_layer(options, "nonlin", _ACTIVATION_NAMES),
        "bias": options.pop("conv_bias", False),
        # nnU-Net gives its coarsest head no weight in the loss, so that head is untrained.
        "deep_supr_num": 0 if "NoDeepSupervision" in trainer_name else max(0, level_count - 3),
    }
    if str(options.get("block")).endswith(".BasicBlockD"):
        del options["block"]
    for key, value in options.items():
        if value and key not in _IGNORED_ARGUMENTS:
            raise PipelineError(f"the argument {key}={value!r} of {class_name} is not supported")
    return arguments


def translate_state(state: StateDict, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the state dict of `NnUNet(**arguments)`. A key without a counterpart is retained."""
    last_level = len(arguments["filters"]) - 2  # nnU-Net's decoder starts at the coarsest level.
    rules = {
        r"^encoder\.stages\.(\d+)\.0\.convs": r"encoder.\1",
        r"^encoder\.stem\.convs": "encoder.0",
        r"^encoder\.stages\.0\.blocks\.(\d+)": lambda match: f"encoder.0.{int(match[1]) + 1}",
        r"^encoder\.stages\.(\d+)\.blocks": r"encoder.\1",
        r"^decoder\.stages\.(\d+)\.convs": lambda match: f"decoder.{last_level - int(match[1])}",
        r"^decoder\.transpconvs\.(\d+)": lambda match: f"upsamplers.{last_level - int(match[1])}",
        r"^decoder\.seg_layers\.(\d+)": lambda match: f"heads.{last_level - int(match[1])}",
        r"\.skip\.\d\.": ".projection.",
        r"\.norm\.": ".adn.N.",
    }
    unused_levels = range(1 + arguments["deep_supr_num"], last_level + 1)
    unused_prefixes = tuple(f"heads.{level}." for level in unused_levels)
    translated_state = {}
    for key, tensor in state.items():
        if _ALIAS_PATTERN.search(key):  # nnU-Net registers each of these modules twice.
            continue
        for pattern, replacement in rules.items():
            key = re.sub(pattern, replacement, key)  # type: ignore[call-overload]
        if not key.startswith(unused_prefixes):
            translated_state[key] = _to_channels_last(tensor)
    return translated_state


def log_custom_trainer(trainer_name: str) -> None:
    """Warn about a trainer that may have changed the network in a way that leaves no trace."""
    if not _TRAINER_PATTERN.fullmatch(trainer_name):
        logger.warning(
            "Note: %s is a custom trainer. Its weights match the planned network, but a change "
            "without parameters, such as another activation, cannot be detected. Compare one "
            "prediction with nnU-Net's.",
            trainer_name,
        )


def _to_channels_last(tensor: Any) -> Any:
    """Return a weight in the network's memory format, so that switching folds is a plain copy."""
    memory_format = CHANNELS_LAST_FORMATS.get(getattr(tensor, "ndim", 0))
    return tensor.contiguous(memory_format=memory_format) if memory_format else tensor


def _read_architecture(configuration: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the name and the arguments of the planned network, in either layout of the plans."""
    architecture = configuration.get("architecture")
    classpath = (
        architecture["network_class_name"] if architecture else configuration["UNet_class_name"]
    )
    class_name = classpath.rpartition(".")[2]
    if class_name not in _DEPTH_KEYS or (
        architecture and not classpath.startswith(_PACKAGE_PREFIX)
    ):
        raise PipelineError(
            f"the network {classpath} is not supported, only {format_names(_DEPTH_KEYS)} of "
            "dynamic_network_architectures"
        )
    if architecture:
        return class_name, dict(architecture["arch_kwargs"])
    depths = configuration["n_conv_per_stage_encoder"]
    width, max_width = (
        configuration["UNet_base_num_features"],
        configuration["unet_max_num_features"],
    )
    return class_name, {
        "n_stages": len(depths),
        "features_per_stage": [min(width << level, max_width) for level in range(len(depths))],
        "kernel_sizes": configuration["conv_kernel_sizes"],
        "strides": configuration["pool_op_kernel_sizes"],
        _DEPTH_KEYS[class_name]: depths,
        "n_conv_per_stage_decoder": configuration["n_conv_per_stage_decoder"],
        "conv_bias": True,
        "norm_op": "torch.nn.InstanceNorm3d",
        "norm_op_kwargs": {"affine": True},
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    }


def _pop_layer(options: dict[str, Any], key: str, names: Mapping[str, str]) -> list[Any]:
    """Remove a layer's class and arguments from `options`, and return them as MONAI names them."""
    classpath = str(options.pop(key, None))
    if not classpath.startswith("torch.nn.") or (name := classpath.rpartition(".")[2]) not in names:
        raise PipelineError(f"{key} {classpath} is not supported, only {format_names(names)}")
    return [names[name], options.pop(f"{key}_kwargs", None) or {}]
