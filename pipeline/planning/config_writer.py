"""The conversion of a training plan to the text of a commented config."""

import math
import re
from collections import defaultdict
from typing import Any

from pipeline.config.yaml_text import CommentedValue, collapse_equal_values, dump_commented_yaml
from pipeline.core.errors import PipelineError, format_names
from pipeline.core.units import round_to_significant_digits
from pipeline.data.alignment import find_thick_axis
from pipeline.planning import normalization
from pipeline.planning.budget import MAX_STEPS
from pipeline.planning.fine_tuning import FineTuningPlan
from pipeline.planning.fingerprint import GroupFingerprint
from pipeline.planning.plan import VALIDATION_FRACTION, TrainingPlan

_STEP_MARGIN_FACTOR = 3  # The device may be faster than estimated.
_TRAINING_TO_VALIDATION_RATIO, _MAX_VALIDATION_COUNT = 50, 50
_MIN_DECAY_TIMESCALE_STEPS = 160
_STRONG_AUGMENTATION_MIN_EPOCHS = 100
_INVALID_KEY_PATTERN = re.compile(r"None|null|\s.*|.*\s|.*;.*", re.DOTALL)


def format_config(
    plan: TrainingPlan,
    dataset_root: str,
    max_time: str,
    split_file: str | None,
    model_path: str | None = None,
) -> str:
    """Return the YAML text of a config.

    Args:
        plan: The plan to write.
        dataset_root: The store, as an entry of `dataset_filenames`.
        max_time: The value of `max_time`.
        split_file: The value of `split_indexfile`, or None for random splits.
        model_path: The value of `initial_weights`, for a `FineTuningPlan`.

    Raises:
        PipelineError: If there are fewer patients than folds.
    """
    time_unit = "fold" if plan.fold_count > 1 else "member"
    trainer_config = {
        "train_name": plan.run_name,
        "manual_seed": 0,
        "max_time": CommentedValue(max_time, f"per {time_unit}; to change it, run `init` again"),
        **_build_schedule(plan),
        "Model": _build_model_section(plan, model_path),
        "Dataset": _build_dataset_section(plan, dataset_root, split_file),
    }
    config: dict[str, Any] = {"Trainer": trainer_config}
    if plan.fold_count > 1:
        strategy = {"strategy_type": "kfold", "n_splits": plan.fold_count}
        config["strategy"] = CommentedValue(strategy, "`train --member N` trains one fold")
    return dump_commented_yaml(config, *plan.summary_lines, *plan.warnings)


def _build_schedule(plan: TrainingPlan) -> dict[str, Any]:
    step_count, use_autocast = plan.step_count, plan.budget.hardware.use_autocast
    epoch_steps = min(250, max(10, round(round_to_significant_digits(step_count / 10, 1))))
    epoch_count = math.ceil(min(MAX_STEPS, _STEP_MARGIN_FACTOR * step_count) / epoch_steps)
    interval = _TRAINING_TO_VALIDATION_RATIO * plan.validation_cost_steps
    interval = math.ceil(max(interval, step_count / _MAX_VALIDATION_COUNT) / epoch_steps)
    ema_steps = max(10, step_count / (6 if plan.is_augmented else 30))
    speed_text = "faster" if use_autocast else "no faster"
    return {
        "epochs": CommentedValue(epoch_count, "an upper limit; max_time may end the run earlier"),
        "steps_per_epoch": epoch_steps,
        "it_validation": CommentedValue(interval * epoch_steps, "takes under 2% of the time"),
        "ema_decay": round(1 - round_to_significant_digits(1 / ema_steps, 1), 6),
        "autocast": CommentedValue(use_autocast, f"mixed precision is {speed_text} on this device"),
    }


def _build_training_keys(plan: TrainingPlan) -> dict[str, Any]:
    """Return the network's arguments and its optimizer, for random initial weights."""
    lr, step_count = plan.learning_rate, plan.step_count
    # The timescale of weight decay is 1 / (lr * weight_decay) steps.
    timescale = max(_MIN_DECAY_TIMESCALE_STEPS, step_count / (8 if plan.may_overfit else 2))
    weight_decay = round_to_significant_digits(1 / lr / timescale, 1)
    optimizer_config = {"name": "Muon", "lr": lr, "weight_decay": weight_decay}
    return {
        **dict.fromkeys(("spatial_dims", "in_channels", "out_channels"), "auto"),
        **plan.network.build_arguments(plan.patch_fraction),
        "optimizer": CommentedValue(optimizer_config, "lr decays linearly to 0"),
        "warmup_steps": max(1, round(round_to_significant_digits(step_count / 100, 1))),
    }


def _build_fine_tuning_keys(plan: FineTuningPlan, model_path: str | None) -> dict[str, Any]:
    """Return the network's arguments, its initial weights and its optimizer."""
    section = {name: CommentedValue(value) for name, value in plan.network.arguments.items()}
    if tile_config := plan.source.signature.model.patch:
        section["Patch"] = CommentedValue(tile_config.model_dump(exclude_defaults=True))
    section["initial_weights"] = CommentedValue(model_path)
    if entries := plan.input_mapping:
        comment = "for each input channel, the model's channels; repeated weights are rescaled"
        section["initial_input_channels"] = CommentedValue(
            [*map(collapse_equal_values, entries)], comment
        )
    if indices := plan.output_mapping:
        comment = "for each output channel, the model's channel; null starts from random weights"
        section["initial_output_channels"] = CommentedValue(indices, comment)
    if names := plan.network.cost.module_names:
        section["freeze"] = CommentedValue(
            [], f"modules not to train, such as {format_names(names, 6)}"
        )
    optimizer_config = {"name": "Muon", "lr": plan.learning_rate, "weight_decay": 0}
    comment = "a low lr, which decays linearly to 0, and no weight decay preserve the features"
    warmup_steps = max(1, round(round_to_significant_digits(plan.step_count / 10, 1)))
    return section | {
        "optimizer": CommentedValue(optimizer_config, comment),
        "warmup_steps": CommentedValue(warmup_steps, "a tenth of the run"),
    }


def _build_model_section(plan: TrainingPlan, model_path: str | None) -> dict[str, Any]:
    dataset, network = plan.dataset, plan.network
    is_sigmoid, final_activation = bool(plan.regions.labels_by_region), None
    if isinstance(plan, FineTuningPlan):
        section = _build_fine_tuning_keys(plan, model_path)
        is_sigmoid = any(output.is_sigmoid for output in plan.outputs)
        final_activation = plan.source.signature.dataset.target.final_activation
    else:
        section = _build_training_keys(plan)
    criterion: str | dict[str, Any] = {"DiceCE": {"sigmoid": True}} if is_sigmoid else "DiceCE"
    if not dataset.is_segmentation:
        criterion = "L1Loss"
    elif final_activation:  # DiceCE requires logits.
        criterion = {"monai.losses:DiceLoss": {"to_onehot_y": not is_sigmoid}}
    if regions := plan.regions.labels_by_region:
        section["regions"] = CommentedValue(
            regions, f"{plan.regions.origin}; one output channel each"
        )
    if dataset.ignore_label:
        section["ignore_label"] = dataset.ignore_label
    # Without a mask the loss is the default, so it is omitted if `target_name` is an invalid key.
    target_name, mask_name = dataset.target.name, dataset.loss_mask_group
    if mask_name or not _INVALID_KEY_PATTERN.fullmatch(target_name):
        loss_config = {"criterions_loader": criterion}
        criteria = {f"{target_name};{mask_name}" if mask_name else target_name: loss_config}
        section["outputs_criterions"] = {"output": CommentedValue({"targets_criterions": criteria})}
    return {"classpath": network.classpath, network.class_name: section}


def _build_dataset_section(
    plan: TrainingPlan, dataset_root: str, split_file: str | None
) -> dict[str, Any]:
    dataset = plan.dataset
    section: dict[str, Any] = {"dataset_filenames": [dataset_root]}
    if excluded_cases := sorted(set(dataset.store.cases) - set(dataset.cases)):
        selectors = min(list(dataset.cases), [f"~{case}" for case in excluded_cases], key=len)
        section["subset"] = CommentedValue(selectors, "the other cases lack a group")
    section |= _build_split_keys(plan, split_file)
    if isinstance(plan, FineTuningPlan):
        section["groups_src"] = _build_inherited_groups(plan)
        model_patch = plan.source.signature.dataset.patch
        keys = {"patch_size", "pad_value", "extend_slice"}
        patch_config = model_patch.model_dump(include=keys, exclude_defaults=True)
    else:
        section["groups_src"] = {
            group.name: {"groups_dest": _build_destination_groups(plan, group)}
            for group in (*dataset.inputs, dataset.target)
        }
        patch_config = {"patch_size": plan.patch_shape}
    patch_config["sampling"] = "random"
    if dataset.is_segmentation:
        comment = "the fraction of patches sampled on a label"
        patch_config["foreground"] = CommentedValue(plan.network.foreground_fraction, comment)
    section |= {"Patch": patch_config, "batch_size": plan.network.batch_size}
    if plan.budget.hardware.is_gpu:
        section["pin_memory"] = True
    if not plan.is_augmented:
        return section | {"augmentations": CommentedValue({}, "the run is too short to overfit")}
    return section | {"augmentations": {"usual": {"data_augmentations": _plan_augmentations(plan)}}}


def _build_split_keys(plan: TrainingPlan, split_file: str | None) -> dict[str, Any]:
    """Return the keys that select the held-out cases. Random folds need none."""
    if split_file:
        comment = "no fold trains on a patient that it validates on"
        return {
            "split_indexfile": split_file,
            "exclude_leaking_cases": CommentedValue(True, comment),
        }
    dataset, patient_count = plan.dataset, len(set(plan.patients.values()))
    if plan.fold_count > patient_count:
        raise PipelineError(
            f"--folds {plan.fold_count}: each fold needs a patient, and the {len(dataset.cases)} "
            f"cases belong to {patient_count} patients"
        )
    if plan.fold_count > 1:
        return {}
    if patient_count == 1:
        return {"validation": CommentedValue(None, "validation needs at least two patients")}
    if isinstance(plan, FineTuningPlan) and plan.seen_cases:
        comment = "only patients that the model was not trained on"
        return {"validation": CommentedValue(plan.unseen_validation_cases or None, comment)}
    comment = "a fraction of the patients, or a file of case names"
    return {"validation": CommentedValue(VALIDATION_FRACTION, comment)}


def _build_destination_groups(plan: TrainingPlan, group: GroupFingerprint) -> dict[str, Any]:
    """Order intensity transforms before resampling, so that the store's statistics apply."""
    dataset, geometry = plan.dataset, plan.geometry
    if is_input := group is not dataset.target:
        transforms = normalization.plan_input_transforms(group, dataset)
    else:
        transforms = normalization.plan_target_transforms(dataset)
        if mapping := plan.regions.label_mapping:
            comment = "predictions have the labels of regions_class_order"
            transforms["RemapLabel"] = CommentedValue({"mapping": mapping}, comment)
    resampling = {"Resample": CommentedValue({"like": dataset.inputs[0].name})}
    if group is not dataset.inputs[0]:
        transforms = resampling | transforms if group.role == "label" else transforms | resampling
    else:
        if geometry.should_crop:
            transforms = {"Crop": CommentedValue({}, "removes the constant border")} | transforms
        if orientation := geometry.orientation:
            comment = "the most common orientation in the store"
            transforms["Canonical"] = CommentedValue({"orientation": orientation}, comment)
        arguments = {"spacing": collapse_equal_values(geometry.spacing_statistics[::-1])}
        comment = "fitted on the training cases"
        if geometry.is_slicewise:
            comment = f"0 retains the slices; the other axes are {comment}"
        if (geometry.spacing_factor != 1).any():
            arguments["factor"] = collapse_equal_values(geometry.spacing_factor[::-1].tolist())
            comment += ", then downsampled; a longer --time may allow a finer spacing"
        transforms["Resample"] = CommentedValue(arguments, comment)
    configs = {group.name: {"is_input": is_input, "transforms": transforms}}
    return configs if is_input else configs | _build_loss_mask(plan, resampling)


def _build_inherited_groups(plan: FineTuningPlan) -> dict[str, Any]:
    """Return `groups_src` with the transforms of the source model."""
    transforms, groups = plan.transforms, defaultdict[str, dict[str, Any]](dict)
    for chain, _ in transforms.input_chains:
        groups[chain.group.name][chain.name] = chain.format_section(is_input=True)
    target = transforms.plan_target(plan.regions.label_mapping)
    resampling = {"Resample": CommentedValue(transforms.alignment.arguments)}
    groups[target.name] = {target.name: target.format_section(is_input=False)}
    groups[target.name] |= _build_loss_mask(plan, resampling)
    return {name: {"groups_dest": destinations} for name, destinations in groups.items()}


def _build_loss_mask(plan: TrainingPlan, resampling: dict[str, CommentedValue]) -> dict[str, Any]:
    """Return the destination group of the loss mask, if the target needs one."""
    if not (mask_name := plan.dataset.loss_mask_group):
        return {}
    comment = f"restricts the loss to the field of view of {plan.dataset.target.name}"
    transforms = {"Coverage": CommentedValue({}, comment)} | resampling
    return {mask_name: {"is_input": False, "transforms": transforms}}


def _plan_augmentations(plan: TrainingPlan) -> dict[str, CommentedValue]:
    """Return augmentations whose strength increases with `plan.effective_epochs`."""
    dataset, spacing = plan.dataset, plan.geometry.spacing
    is_strong = plan.effective_epochs >= _STRONG_AUGMENTATION_MIN_EPOCHS
    # Strong spatial augmentations are rarer, as in nnU-Net. On most samples they would lower Dice.
    degrees, scale, probability = (30, [0.7, 1.4], 0.2) if is_strong else (15, [0.85, 1.15], 0.5)
    if plan.geometry.is_slicewise:
        degrees, scale, probability = 30, [0.8, 1.25], 0.5
    elif not plan.may_overfit:
        degrees, scale, probability = 10, [0.9, 1.1], 0.3
    rotation = CommentedValue({"degrees": degrees, "prob": probability})
    if plan.geometry.extent.all() and (thick_axis := find_thick_axis(spacing)) is not None:
        angles = [degrees if axis == thick_axis else 0 for axis in range(3)]
        rotation = CommentedValue({"degrees": angles, "prob": probability}, "in the slice plane")
    scale_config = CommentedValue({"factor": scale, "prob": probability})
    probabilities = {}
    # A synthesis target depends on the input's intensities, so those must not be augmented.
    if dataset.is_segmentation and dataset.inputs[0].role == "image":
        probabilities = {"Brightness": 0.3, "Gamma": 0.3}
        if is_strong:
            probabilities |= {"GaussianNoise": 0.1, "GaussianBlur": 0.2}
            probabilities |= {"Contrast": 0.15, "LowResolution": 0.25}
    intensity_configs = {name: CommentedValue({"prob": p}) for name, p in probabilities.items()}
    return {"Flip": _plan_flip(plan), "Rotate": rotation, "Scale": scale_config} | intensity_configs


def _plan_flip(plan: TrainingPlan) -> CommentedValue:
    if not plan.may_overfit:
        return CommentedValue(..., "No Flip: the run has too few passes to overfit.")
    axis_codes = (plan.geometry.orientation or "")[::-1]
    axes = [axis for axis in plan.geometry.spatial_axes if axis_codes and axis_codes[axis] in "LR"]
    if not axes:
        return CommentedValue(..., "No Flip: no patch axis is the left-right axis in all cases.")
    if reason := plan.dataset.detect_laterality():
        return CommentedValue(..., f"No Flip: {reason}.")
    comment_suffix = "; no label has a laterality" if plan.dataset.is_segmentation else ""
    return CommentedValue({"axes": axes}, f"the left-right axis{comment_suffix}")
