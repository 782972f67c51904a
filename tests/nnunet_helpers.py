"""Small generated nnU-Net results directories, and a reference implementation of their prediction.

The reference uses nothing of `pipeline`. It supports no separate resampling of a thick axis.
"""

import itertools
import json
import math
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage
from torch.nn import functional

LABELS = {"background": 0, "first": 1, "second": 2}
FILTERS, ENCODER_DEPTHS, DECODER_DEPTHS = [4, 6, 6, 8], [2, 1, 2, 1], [1, 1, 2]
STRIDES = [[1, 1, 1], [1, 2, 2], [2, 2, 2], [2, 1, 1]]
KERNEL_SIZES = [[1, 3, 3], [3, 3, 3], [3, 3, 1], [3, 3, 3]]
INTENSITIES = {"mean": 90.0, "std": 30.0, "percentile_00_5": 40.0, "percentile_99_5": 160.0}


def create_plans(dimension_count=3, is_residual=False, schemes=("ZScoreNormalization",)):
    """Return plans with the configuration `main`, whose second channel is normalized in a mask."""
    class_name = "ResidualEncoderUNet" if is_residual else "PlainConvUNet"
    arguments = {
        "n_stages": len(FILTERS),
        "features_per_stage": FILTERS,
        "conv_op": f"torch.nn.modules.conv.Conv{dimension_count}d",
        "kernel_sizes": [sizes[-dimension_count:] for sizes in KERNEL_SIZES],
        "strides": [strides[-dimension_count:] for strides in STRIDES],
        "n_blocks_per_stage" if is_residual else "n_conv_per_stage": ENCODER_DEPTHS,
        "n_conv_per_stage_decoder": DECODER_DEPTHS,
        "conv_bias": True,
        "norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{dimension_count}d",
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "dropout_op": None,
        "dropout_op_kwargs": None,
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    }
    configuration = {
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": [8, 16, 12][-dimension_count:],
        "spacing": [1.5, 1.0, 1.25][-dimension_count:],
        "normalization_schemes": list(schemes),
        "use_mask_for_norm": [index == 1 for index in range(len(schemes))],
        "architecture": {
            "network_class_name": f"dynamic_network_architectures.architectures.unet.{class_name}",
            "arch_kwargs": arguments,
            "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
        },
    }
    for name, order in ("data", 3), ("seg", 1), ("probabilities", 1):
        options = {"is_seg": name == "seg", "order": order, "order_z": 0, "force_separate_z": None}
        configuration[f"resampling_fn_{name}"] = "resample_data_or_seg_to_shape"
        configuration[f"resampling_fn_{name}_kwargs"] = options
    return {
        "original_median_spacing_after_transp": [1.5, 1.0, 1.25],
        "image_reader_writer": "SimpleITKIO",
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "configurations": {"main": configuration},
        "label_manager": "LabelManager",
        "foreground_intensity_properties_per_channel": {"0": INTENSITIES},
    }


def create_state(plans, channel_count, output_count, seed):
    """Return random weights under nnU-Net's keys, including the aliases of its modules."""
    arguments = plans["configurations"]["main"]["architecture"]["arch_kwargs"]
    filters, kernel_sizes = arguments["features_per_stage"], arguments["kernel_sizes"]
    generator, state = torch.Generator().manual_seed(seed), {}
    unit_kernel = [1] * len(kernel_sizes[0])

    def add_parameter(key, *shape, mean=0.0):
        values = torch.randn(shape, generator=generator) / math.sqrt(math.prod(shape[1:]))
        state[key] = mean + (values - values.mean(1, keepdim=True) / 2 if shape[1:] else values / 8)

    def add_layer(prefix, input_width, width, kernel_size, has_bias=True):
        add_parameter(f"{prefix}.conv.weight", width, input_width, *kernel_size)
        if has_bias:
            add_parameter(f"{prefix}.conv.bias", width)
        add_parameter(f"{prefix}.norm.weight", width, mean=1.0)
        add_parameter(f"{prefix}.norm.bias", width)

    input_width = channel_count
    if block_counts := arguments.get("n_blocks_per_stage"):
        add_layer("encoder.stem.convs.0", input_width, filters[0], kernel_sizes[0])
        input_width = filters[0]
    for level, (width, kernel_size) in enumerate(zip(filters, kernel_sizes, strict=True)):
        for index in range((block_counts or arguments["n_conv_per_stage"])[level]):
            if not block_counts:
                add_layer(
                    f"encoder.stages.{level}.0.convs.{index}", input_width, width, kernel_size
                )
            else:
                prefix = f"encoder.stages.{level}.blocks.{index}"
                add_layer(f"{prefix}.conv1", input_width, width, kernel_size)
                add_layer(f"{prefix}.conv2", width, width, kernel_size)
                if input_width != width:
                    skip_key = f"{prefix}.skip.{int(max(arguments['strides'][level]) > 1)}"
                    add_layer(skip_key, input_width, width, unit_kernel, has_bias=False)
            input_width = width
    for stage, level in enumerate(reversed(range(len(filters) - 1))):
        width, stride = filters[level], arguments["strides"][level + 1]
        add_parameter(f"decoder.transpconvs.{stage}.weight", filters[level + 1], width, *stride)
        add_parameter(f"decoder.transpconvs.{stage}.bias", width)
        for index in range(arguments["n_conv_per_stage_decoder"][stage]):
            prefix = f"decoder.stages.{stage}.convs.{index}"
            add_layer(prefix, width if index else 2 * width, width, kernel_sizes[level])
        add_parameter(f"decoder.seg_layers.{stage}.weight", output_count, width, *unit_kernel)
        add_parameter(f"decoder.seg_layers.{stage}.bias", output_count)
    head_weight = state[f"decoder.seg_layers.{stage}.weight"]
    head_weight.sub_(head_weight.mean(1, keepdim=True)).mul_(8)  # No class dominates.
    state[f"decoder.seg_layers.{stage}.bias"].zero_()
    for index, name in enumerate([".conv.", ".norm."]):
        state |= {key.replace(name, f".all_modules.{index}."): state[key] for key in state}
    return state | {f"decoder.{key}": state[key] for key in state if key.startswith("encoder.")}


def write_results(directory, plans=None, folds=(0,), description=None, **checkpoint_entries):
    """Write a results directory. `description` and `checkpoint_entries` override the defaults."""
    directory, plans = Path(directory), plans or create_plans()
    channel_count = len(plans["configurations"]["main"]["normalization_schemes"])
    description = {
        "channel_names": {str(index): "intensity" for index in range(channel_count)},
        "labels": LABELS,
        "file_ending": ".nii.gz",
    } | (description or {})
    labels = description.get("regions_class_order") or description["labels"].keys() - {"ignore"}
    for seed, fold in enumerate(folds):
        checkpoint = {
            "network_weights": create_state(plans, channel_count, len(labels), seed),
            "optimizer_state": {"state": {0: {"momentum_buffer": torch.ones(4)}}},
            "logging": {"dice_per_class_or_region": [[np.float32(0.5), np.float32("nan")]]},
            "_best_ema": np.float64(0.5),
            "init_args": {"configuration": "main", "fold": fold, "device": torch.device("cuda")},
            "trainer_name": "nnUNetTrainer",
            "inference_allowed_mirroring_axes": None,
        }
        (directory / f"fold_{fold}").mkdir(parents=True)
        torch.save(checkpoint | checkpoint_entries, directory / f"fold_{fold}/checkpoint_final.pth")
    (directory / "plans.json").write_text(json.dumps(plans))
    (directory / "dataset.json").write_text(json.dumps(description))
    return directory


def create_channels(shape, channel_count=1):
    """Return smooth c, z, y, x images that have a border of zeros and enclose other zeros."""
    noise = np.random.default_rng(0).normal(size=(channel_count, *shape))
    channels = (100 + 200 * ndimage.gaussian_filter(noise, (0, 1, 1, 1))).astype(np.float32)
    channels[:, :1] = channels[:, :, -2:] = channels[:, :, :4, :4] = channels[:, 3, 6, 5:7] = 0
    return channels


def run_network(state, strides, features):
    """Return the logits of the network that has nnU-Net's `state`."""
    suffix = f"{features.ndim - 2}d"
    convolve = getattr(functional, f"conv{suffix}")

    def apply_layer(prefix, features, stride=1, slope=0.01):
        weight, bias = state[f"{prefix}.conv.weight"], state.get(f"{prefix}.conv.bias")
        features = convolve(features, weight, bias, stride, [n // 2 for n in weight.shape[2:]])
        weight, bias = state[f"{prefix}.norm.weight"], state[f"{prefix}.norm.bias"]
        return functional.leaky_relu(
            functional.instance_norm(features, None, None, weight, bias), slope
        )

    def list_children(prefix):
        children = (f"{prefix}.{index}" for index in range(9))
        return [child for child in children if any(key.startswith(f"{child}.") for key in state)]

    skips = []
    for prefix in list_children("encoder.stem.convs"):
        features = apply_layer(prefix, features)
    for level, stride in enumerate(strides):
        for prefix in list_children(f"encoder.stages.{level}.0.convs"):
            features, stride = apply_layer(prefix, features, stride), 1
        for prefix in list_children(f"encoder.stages.{level}.blocks"):
            shortcut = getattr(functional, f"avg_pool{suffix}")(features, stride)
            for skip_prefix in list_children(f"{prefix}.skip"):
                shortcut = apply_layer(skip_prefix, shortcut, slope=1)
            features = apply_layer(f"{prefix}.conv1", features, stride)
            features = apply_layer(f"{prefix}.conv2", features, slope=1)
            features, stride = functional.leaky_relu(features + shortcut), 1
        skips.append(features)
    for stage, (skip, stride) in enumerate(zip(skips[-2::-1], strides[:0:-1], strict=True)):
        parameters = (state[f"decoder.transpconvs.{stage}.{key}"] for key in ("weight", "bias"))
        features = getattr(functional, f"conv_transpose{suffix}")(features, *parameters, stride)
        features = torch.cat([features, skip], 1)
        for prefix in list_children(f"decoder.stages.{stage}.convs"):
            features = apply_layer(prefix, features)
    parameters = (state[f"decoder.seg_layers.{stage}.{key}"] for key in ("weight", "bias"))
    return convolve(features, *parameters)


def predict_reference(directory, channels, spacing, step_size=0.5):
    """Return the mask of all folds for c, z, y, x `channels`, whose `spacing` is z, y, x."""
    plans, description = (
        json.loads((directory / name).read_text()) for name in ("plans.json", "dataset.json")
    )
    configuration, axes = plans["configurations"]["main"], plans["transpose_forward"]
    channels, spacing = channels.transpose(0, *np.add(axes, 1)), np.take(spacing, axes)
    mask = ndimage.binary_fill_holes(channels.any(0))
    (crop,) = ndimage.find_objects(mask.astype(int))
    target_spacing = [spacing[0], *configuration["spacing"]][-3:]
    shape = np.rint(mask[crop].shape * spacing / target_spacing)
    inputs = []
    for index, scheme in enumerate(configuration["normalization_schemes"]):
        image = channels[index][crop].astype(float)
        if scheme == "CTNormalization":
            bounds = INTENSITIES["percentile_00_5"], INTENSITIES["percentile_99_5"]
            image = (image.clip(*bounds) - INTENSITIES["mean"]) / INTENSITIES["std"]
        else:
            region = mask[crop] if configuration["use_mask_for_norm"][index] else ...
            image[region] = (image[region] - image[region].mean()) / image[region].std()
        inputs.append(_resize_image(image, shape, 3).clip(image.min(), image.max()))
    fold_logits = [
        _blend_windows(torch.load(path, weights_only=False), configuration, inputs, step_size)
        for path in directory.glob("fold_*/checkpoint_final.pth")
    ]
    logits = [_resize_image(image, mask[crop].shape, 1) for image in np.mean(fold_logits, 0)]
    prediction = np.zeros(mask.shape, np.uint16)
    if "regions_class_order" in description:
        for label, region_logits in zip(description["regions_class_order"], logits, strict=True):
            prediction[crop][region_logits > 0] = label
    else:
        prediction[crop] = np.argmax(logits, 0)
    return prediction.transpose(np.argsort(axes))


def _resize_image(image, shape, order):
    factors = np.divide(shape, image.shape)
    return ndimage.zoom(image, factors, order=order, mode="nearest", grid_mode=True)


def _blend_windows(checkpoint, configuration, inputs, step_size):
    patch_size, shape = configuration["patch_size"], inputs[0].shape
    window_shape = [1, *patch_size][-3:]
    padding = np.maximum(np.subtract(window_shape, shape), 0)
    inputs = np.pad(inputs, [(0, 0), *((total // 2, total - total // 2) for total in padding)])
    starts = [
        np.linspace(
            0, extent - length, 1 + math.ceil((extent - length) / max(1, length * step_size))
        )
        for extent, length in zip(inputs.shape[1:], window_shape, strict=True)
    ]
    windows = [
        (..., *map(slice, start, start + window_shape))
        for start in np.rint(list(itertools.product(*starts))).astype(int)
    ]
    batch = torch.tensor(np.stack([inputs[window] for window in windows])).float()
    batch = batch.reshape(*batch.shape[:2], *patch_size)
    mirror_dims = [axis + 2 for axis in checkpoint["inference_allowed_mirroring_axes"] or ()]
    state = checkpoint["network_weights"]
    strides = configuration["architecture"]["arch_kwargs"]["strides"]
    flipped_outputs = [
        run_network(state, strides, batch.flip(dims)).flip(dims).numpy()
        for length in range(len(mirror_dims) + 1)
        for dims in itertools.combinations(mirror_dims, length)
    ]
    outputs = np.mean(flipped_outputs, 0).reshape(len(windows), -1, *window_shape)
    impulse = np.zeros(window_shape)
    impulse[*(length // 2 for length in window_shape)] = 1
    weights = ndimage.gaussian_filter(impulse, np.divide(window_shape, 8), mode="constant")
    weights = np.maximum(
        weights / weights.max(), np.finfo(np.float16).smallest_subnormal.item() / 10
    )
    sums, weight_sums = np.zeros((outputs.shape[1], *inputs.shape[1:])), np.zeros(inputs.shape[1:])
    for window, output in zip(windows, outputs, strict=True):
        sums[window] += output * weights
        weight_sums[window] += weights
    return (sums / weight_sums)[:, *map(slice, padding // 2, padding // 2 + shape)]
