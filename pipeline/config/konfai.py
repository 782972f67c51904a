"""The translation of KonfAI's keys and class names, which precedes the validation of a config.

KonfAI writes every default value back to a config, so most of its keys have a value that selects
our behavior, and are removed. Any other value is translated, or rejected with its counterpart.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from pipeline.config.fields import to_list
from pipeline.core.errors import ErrorCollector, PipelineError

type _Section = dict[Any, Any]

CRITERION_ALIASES = {
    "MAE": "L1Loss",
    "MSE": "MSELoss",
    "PatchGanLoss": "MSELoss",
    "BCE": "BCEWithLogitsLoss",
}
"""The class in `torch.nn` for each of KonfAI's criteria. Metrics retain the config's name."""
# KonfAI's package before the name of a class, and the number of a repeated one, as in `Clip#2`.
_NAME_AFFIX_PATTERN = re.compile(r"^konfai[.:].*[.:]|#\d+$")
_CONSTANT_TARGET_CRITERIA = ("PatchGanLoss", "BCE")

_PERCEPTUAL_HINT = "Remove it, or use MONAI's PerceptualLoss."
CLASS_HINTS = {
    **dict.fromkeys(["SAM_Perceptual", "IMPACTReg", "IMPACTSynth", "LPIPS"], _PERCEPTUAL_HINT),
    "SSIM": "Use MONAI's SSIMLoss.",
    "PSNR": "Remove it: `pipeline evaluate` reports the PSNR.",
    "Warmup": "Use the network's `warmup_steps`.",
    "PolyLRScheduler": "Use PolynomialLR, with `total_iters` and `power`.",
    "Save": "Remove it: `pipeline prepare --config` precomputes the transforms.",
    "FlatLabel": "Use SelectLabel and RemapLabel.",
    "UnNormalize": "Use Normalize, with `source_min: -1` and `source_max: 1`.",
    "SimulateLowResolution": "Use LowResolution, whose `zoom` is 1 / factor.",
    "Translate": "Use `sampling: random`, or MONAI's RandAffine.",
    **dict.fromkeys(["monai", "torch"], "KonfAI adds it for a class path with dots. Remove it."),
    "Noise": "Use GaussianNoise.",
    "CutOUT": "Use MONAI's RandCoarseDropout.",
}
"""The counterpart of each of KonfAI's classes that cannot be translated."""

NETWORK_HINT = (
    "KonfAI's own networks do not run here: name a torch module, such as monai.networks.nets:UNet, "
    "or a network file, and rename the section to match."
)
_MODULE_GRAPH_MESSAGE = (
    "this is a KonfAI module graph, which is not supported. Replace the file with configs/UNet.yml "
    "of pipeline, or with one that has the `classpath` and `arguments` of any torch module"
)
_SUBNETWORK_MESSAGE = (
    "networks cannot be nested. Make the generator the network of Trainer.Model. Move each other "
    "one to Trainer.Model.networks.<name>, with its `classpath` and its `passes`, such as "
    "{real: [CT], fake: [output]}"
)


class _Setting(NamedTuple):
    """A key that only KonfAI has, with the values that select our behavior."""

    supported_values: tuple[Any, ...]
    hint: str = ""


def _allow_null(hint: str, *keys: str) -> dict[str, _Setting]:
    return dict.fromkeys(keys, _Setting((None,), hint))


_MODEL_SETTINGS = {
    "allow_head_resize": _Setting((False,), "Use `initial_output_channels`."),
    **_allow_null("Use the network's `initial_weights`.", "pretrained_from"),
}
_NETWORK_SETTINGS = _allow_null("Write a network file, and name it in `classpath`.", "yaml_str")
_DATASET_SETTINGS = _allow_null("Select the cases with `subset`.", "filter")
_PATCH_SETTINGS = {
    "mode": _Setting(("tile",), "Use the Resample transform."),
    **_allow_null("Use the Crop transform, or `sampling: random` with `foreground`.", "mask"),
    **_allow_null(
        "Set `patch_size` on every axis.",
        *("max_voxels", "vram_bytes_per_voxel", "ram_bytes_per_voxel"),
    ),
}
_SPATIAL_SETTINGS = {
    "inverse": _Setting((True,), "Remove it: `predict` always writes on the grid of the input.")
}
_FILL_SETTINGS = {"fill": _Setting((0,), "Remove it: an image is padded with its minimum.")}
_TRANSFORM_SETTINGS = {
    "Normalize": _allow_null("Use one group for each set of channels.", "channels"),
    "TensorCast": {"inverse": _Setting((False, True))},
    "OneHot": {"inverse": _Setting((True,), "Remove it, and use `predict --probabilities`.")},
    **dict.fromkeys(["Crop", "Flip", "Padding", "Permute"], _SPATIAL_SETTINGS),
    "Canonical": _SPATIAL_SETTINGS | _FILL_SETTINGS,
    "Resample": {
        **_SPATIAL_SETTINGS,
        **_FILL_SETTINGS,
        "precision": _Setting(("exact",), "Remove it."),
        **_allow_null("Use `like: <group>`.", "reference", "reference_group", "reference_dataset"),
        **_allow_null("Warp the scans before `prepare`.", "transforms", "field", "field_group"),
    },
}
_AUGMENTATION_SETTINGS = {
    "Flip": {"vector_field": _Setting((False,), "Remove it: no channel changes its sign.")},
    "Rotate": {"is_quarter": _Setting((False,), "Use QuarterTurn.")},
    "Scale": {"s_std": _Setting((), "Use `factor: [low, high]`.")},
    "Brightness": {"b_std": _Setting((), "Use `shift: [low, high]` and `factor: [1, 1]`.")},
    "Contrast": {"c_std": _Setting((), "Use Brightness, with `factor: [low, high]`.")},
    "Gamma": {"eps": _Setting((1e-6,), "Remove it.")},
    "GaussianBlur": {
        "in_plane": _Setting((False,), "Remove it: a 2D or 2.5D patch is blurred in its plane.")
    },
}
_CRITERION_SETTINGS = {
    "Dice": {
        "labels": _Setting(
            (),
            "Use DiceLoss: {softmax: true, to_onehot_y: true, include_background: false} on the "
            "logits. Validation logs `dice` without a criterion.",
        )
    }
}
# The argument that KonfAI writes as <name>_min and <name>_max, and their defaults.
_RANGE_ARGUMENTS = {
    "GaussianNoise": ("std", 0.0, 0.1),
    "GaussianBlur": ("sigma", 0.5, 1.0),
    "Gamma": ("gamma", 0.7, 1.5),
    "ContrastAroundMean": ("factor", 0.75, 1.25),
}


class _Component(NamedTuple):
    name: str
    arguments: _Section


def translate_config(content: Any, errors: ErrorCollector) -> None:
    """Translate the parsed config `content` in place. A config without KonfAI's keys is unchanged.

    A key that cannot be translated is added to `errors` and removed. Malformed sections are left to
    the schema.
    """
    for key, trainer in _find_sections(content, "", "Trainer"):
        _rename_key(trainer, key, "torch_compile", "compile", errors)
        for model_key, model in _find_sections(trainer, key, "Model"):
            _remove_settings(model, model_key, _MODEL_SETTINGS, errors)
        for definition_key, definition in _find_sections(trainer, key, "Model", "Model.networks.*"):
            _translate_definition(definition, definition_key, trainer, errors)
        trainer.pop("it_lr_update", None)
        for dataset_key, dataset in _find_sections(trainer, key, "Dataset"):
            _translate_dataset(dataset, dataset_key, errors)


def translate_parameters(parameters: Mapping[str, Any], classpath: str) -> dict[str, Any]:
    """Return the arguments of the class `classpath` for the `parameters` of a network file.

    The parameters of KonfAI's UNet.yml are translated for MONAI's UNet. Others retain their name.
    """
    arguments = dict(parameters)
    if re.fullmatch(r"(monai\W.*\W)?UNet", classpath):
        if "nb_class" in arguments:
            arguments["out_channels"] = arguments.pop("nb_class")
        if isinstance(channels := arguments.get("channels"), list) and channels:
            arguments |= {"in_channels": channels[0], "channels": channels[1:]}
            arguments.setdefault("strides", [2] * (len(channels) - 2))
    return arguments


def check_network_file(content: Any) -> None:
    """Reject the parsed network file `content` if it is a module graph."""
    if isinstance(content, dict) and "modules" in content:
        raise PipelineError(_MODULE_GRAPH_MESSAGE)


def find_subnetworks(arguments: Mapping[str, Any]) -> dict[str, _Section]:
    """Return the `arguments` of a network that are the sections of nested networks, as in a GAN."""
    return {
        name: value
        for name, value in arguments.items()
        if isinstance(value, dict) and "outputs_criterions" in value
    }


def _find_sections(node: Any, key: str, *patterns: str) -> Iterator[tuple[str, _Section]]:
    """Yield the mappings below `node`, with their keys, at dotted `patterns` that may have `*`."""
    for pattern in patterns if isinstance(node, dict) else ():
        name_pattern, _, remainder = pattern.partition(".")
        for name, child in list(node.items()):
            if name_pattern in ("*", name) and isinstance(child, dict):
                child_key = f"{key}.{name}".lstrip(".")
                yield from (
                    _find_sections(child, child_key, remainder)
                    if remainder
                    else [(child_key, child)]
                )


def _replace_components(
    section: _Section, name: str, translate: Callable[[_Component], list[_Component]]
) -> None:
    """Replace each well-formed entry of the components `section[name]` with its translation."""
    if not (entries := section.get(name)):
        return
    entries = [dict([item]) for item in entries.items()] if isinstance(entries, dict) else entries
    section[name] = []
    for entry in to_list(entries):
        entry = {entry: None} if isinstance(entry, str) else entry
        match list(entry.items()) if isinstance(entry, dict) else None:
            case [(str(classpath), dict() | None as arguments)]:
                component = _Component(_NAME_AFFIX_PATTERN.sub("", classpath), arguments or {})
                section[name] += [dict([replacement]) for replacement in translate(component)]
            case _:
                section[name].append(entry)


def _list_components(section: _Section, name: str) -> list[_Component]:
    """Return the components `section[name]`, whose arguments may be modified in place."""
    components = []

    def record_component(component: _Component) -> list[_Component]:
        components.append(component)
        return [component]

    _replace_components(section, name, record_component)
    return components


def _remove_settings(
    section: _Section, key: str, settings: Mapping[str, _Setting], errors: ErrorCollector
) -> None:
    for name, (supported_values, hint) in settings.items():
        if name in section and (value := section.pop(name)) not in supported_values:
            errors.add_message(f"{key}.{name}: the value {value!r} is not supported. {hint}")


def _remove_default_marker(section: _Section, name: str) -> None:
    """Remove the prefix `default|` from the string or the strings `section[name]`."""

    def remove_marker(value: Any) -> Any:
        return value.removeprefix("default|") if isinstance(value, str) else value

    if isinstance(value := section.get(name), list):
        section[name] = list(map(remove_marker, value))
    elif name in section:
        section[name] = remove_marker(value)


def _rename_key(
    section: _Section, key: str, old_name: str, new_name: str, errors: ErrorCollector
) -> None:
    if (value := section.pop(old_name, None)) is None:
        return
    if section.get(new_name) is None:
        section[new_name] = value
    else:
        errors.add_message(f"{key}: {new_name} and {old_name} are the same key; remove one")


def _translate_definition(
    definition: _Section, key: str, trainer: _Section, errors: ErrorCollector
) -> None:
    _remove_default_marker(definition, "classpath")
    classpath = str(definition.get("classpath"))
    for network_key, network in _find_sections(definition, key, "*"):
        if network is definition.get("networks"):
            continue
        if re.match(r"(monai|torch)[.:]", classpath):
            _unwrap_library_network(network)
        _translate_network(network, network_key, trainer, errors)
        for name, subnetwork in find_subnetworks(network).items():
            errors.add_message(f"{network_key}.{name}: {_SUBNETWORK_MESSAGE}")
            _translate_network(subnetwork, f"{network_key}.{name}", trainer, errors)
            _reject_input_targets(subnetwork, trainer, errors)


def _unwrap_library_network(network: _Section) -> None:
    """Undo KonfAI's wrapper, which names the output `Model` and never applies its `init_type`."""
    for name in ("init_type", "init_gain"):
        network.pop(name, None)
    if any(_find_sections(network, "", "outputs_criterions.Model")):
        network.setdefault("output_names", {"Model": "output"})


def _reject_input_targets(subnetwork: _Section, trainer: _Section, errors: ErrorCollector) -> None:
    """Reject a target that is an input only so that a nested discriminator receives it."""
    sections = _find_sections(subnetwork, "", "outputs_criterions.*.targets_criterions")
    target_names = [name for _, targets in sections for name in targets]
    for key, group in _find_sections(trainer, "Trainer", "Dataset.groups_src.*.groups_dest.*"):
        if key.rpartition(".")[2] in target_names and group.get("is_input", True):
            errors.add_message(
                f"{key}.is_input: the generator would receive its target. Set it to false, and "
                "name the group in the `passes` of the discriminator."
            )


def _translate_network(
    network: _Section, key: str, trainer: _Section, errors: ErrorCollector
) -> None:
    _remove_settings(network, key, _NETWORK_SETTINGS, errors)
    _rename_key(network, key, "ModelPatch", "Patch", errors)
    for _, arguments in _list_components(network, "schedulers"):
        if arguments.get("verbose") == "deprecated":
            del arguments["verbose"]
    if (interval := trainer.get("it_lr_update")) is not None:
        with errors.collect("Trainer.it_lr_update"):
            _set_scheduler_interval(network, key, interval, trainer.get("it_validation"))
    pattern = "outputs_criterions.*.targets_criterions"
    for targets_key, targets in _find_sections(network, key, pattern):
        for target_key, target in _find_sections(targets, targets_key, "*"):
            for name, arguments in _list_components(target, "criterions_loader"):
                criterion_key = f"{target_key}.criterions_loader.{name}"
                _remove_settings(
                    arguments, criterion_key, _CRITERION_SETTINGS.get(name, {}), errors
                )
                _translate_criterion(arguments)
        _move_constant_targets(targets)


def _set_scheduler_interval(
    network: _Section, key: str, interval: Any, validation_interval: Any
) -> None:
    if type(interval) is not int or interval < 1:
        raise PipelineError(f"expected a positive number of steps (got {interval!r})")
    if not (schedulers := _list_components(network, "schedulers")):
        raise PipelineError(f"this is the interval of schedulers, and {key} has none")
    for name, arguments in schedulers:
        if "interval" in arguments:
            raise PipelineError(f"{key}.schedulers.{name} has its own `interval`; remove one")
        if not name.endswith("ReduceLROnPlateau"):
            arguments["interval"] = interval
        elif interval != validation_interval:
            raise PipelineError(f"{name} steps at each validation. Set it_validation: {interval}.")


def _translate_criterion(arguments: _Section) -> None:
    if arguments.get("is_loss", True) is None:
        del arguments["is_loss"]
    # KonfAI also writes the default weight of a criterion that is only logged.
    default_weights = [{"Constant": {"nb_step": 0} | value} for value in ({}, {"value": 1})]
    if arguments.get("is_loss") is False and arguments.get("schedulers") in default_weights:
        del arguments["schedulers"]


def _move_constant_targets(targets: _Section) -> None:
    """Move each criterion that compares the output with its argument `target` under that number."""
    moved_criteria: dict[str, list[_Section]] = {}

    def extract_criterion(component: _Component) -> list[_Component]:
        if component.name not in _CONSTANT_TARGET_CRITERIA or "target" not in component.arguments:
            return [component]
        constant = str(component.arguments.pop("target"))
        moved_criteria.setdefault(constant, []).append(dict([component]))
        return []

    for name, target in list(targets.items()):
        if isinstance(target, dict) and target.get("criterions_loader"):
            _replace_components(target, "criterions_loader", extract_criterion)
            if target == {"criterions_loader": []}:
                del targets[name]
    for constant, criteria in moved_criteria.items():
        if isinstance(target := targets.setdefault(constant, {}), dict):
            target["criterions_loader"] = [*(target.get("criterions_loader") or []), *criteria]


def _translate_dataset(dataset: _Section, key: str, errors: ErrorCollector) -> None:
    _remove_settings(dataset, key, _DATASET_SETTINGS, errors)
    _remove_default_marker(dataset, "dataset_filenames")
    for patch_key, patch in _find_sections(dataset, key, "Patch"):
        _remove_settings(patch, patch_key, _PATCH_SETTINGS, errors)

    def translate_section(
        section: _Section,
        section_key: str,
        name: str,
        settings: Mapping[str, Mapping[str, _Setting]],
        translate: Callable[[str, _Section], list[_Component]],
    ) -> None:
        def translate_component(component: _Component) -> list[_Component]:
            component_key = f"{section_key}.{name}.{component.name}"
            component_settings = settings.get(component.name, {})
            _remove_settings(component.arguments, component_key, component_settings, errors)
            with errors.collect(component_key):
                return translate(*component)
            return [component]

        _replace_components(section, name, translate_component)

    for group_key, group in _find_sections(dataset, key, "groups_src.*.groups_dest.*"):
        for name in ("transforms", "patch_transforms"):
            translate_section(group, group_key, name, _TRANSFORM_SETTINGS, _translate_transform)
        _forward_clip_bounds(group, group_key, errors)
    for list_key, entry in _find_sections(dataset, key, "augmentations.*"):
        translate_section(
            entry, list_key, "data_augmentations", _AUGMENTATION_SETTINGS, _translate_augmentation
        )


def _translate_transform(name: str, arguments: _Section) -> list[_Component]:
    match name, arguments:
        case "Statistics", _ if not arguments:
            return []  # It changes no voxel, and only KonfAI's perceptual criteria read its result.
        case "Flip" | "Permute", {"dims": dims} if "axes" not in arguments:
            del arguments["dims"]
            arguments["axes"] = [int(a) if a.isdecimal() else a for a in str(dims).split("|")]
        case "Padding", {"mode": mode} if "value" not in arguments:
            del arguments["mode"]
            if not (match := re.fullmatch(r"constant(?::(.+))?", str(mode))):
                raise PipelineError(f"mode: '{mode}' is not supported. Use MONAI's BorderPad.")
            arguments["value"] = match[1] or 0
        case "Resample", _:
            if arguments.get("interpolation", "") is None:
                del arguments["interpolation"]
            if arguments.get("align") == "extent":
                del arguments["align"]  # `shape` always preserves the edges.
                arguments |= {"align": "edges"} if arguments.get("spacing") else {}
        case "Mask", {"path": path} if "mask" not in arguments:
            arguments["mask"] = arguments.pop("path")
            if str(path).endswith(".mha"):
                raise PipelineError("path: add the mask to each case, and use `mask: <group>`")
        case "SelectLabel", {"labels": list(labels)} if labels:
            matches = [re.fullmatch(r"\(\s*(\d+)\s*,\s*(\d+)\s*\)", str(pair)) for pair in labels]
            if all(matches):
                mapping = {int(match[1]): int(match[2]) for match in matches if match}
                arguments["labels"] = list(mapping)
                return [_Component(name, arguments), _Component("RemapLabel", {"mapping": mapping})]
    return [_Component(name, arguments)]


def _forward_clip_bounds(group: _Section, key: str, errors: ErrorCollector) -> None:
    """Make each bound that a Clip saves the source range of the next Normalize."""
    transforms = _list_components(group, "transforms")
    components = transforms + _list_components(group, "patch_transforms")
    for index, (name, arguments) in enumerate(components):
        later_names = [component.name for component in components[index + 1 :]]
        for bound, default in (("min", -1024), ("max", 1024)) if name == "Clip" else ():
            if not arguments.pop(f"save_clip_{bound}", False) or "Normalize" not in later_names:
                continue
            distance = later_names.index("Normalize") + 1
            if not isinstance(value := arguments.setdefault(f"{bound}_value", default), str):
                components[index + distance].arguments.setdefault(f"source_{bound}", value)
            elif distance > 1 or index + 1 == len(transforms):
                # Directly after the Clip, Normalize measures the same bound.
                section_name = "transforms" if index < len(transforms) else "patch_transforms"
                errors.add_message(
                    f"{key}.{section_name}.Clip.save_clip_{bound}: a measured bound cannot be "
                    "saved. Add `Normalize: {lazy: true}` directly after this transform."
                )


def _translate_augmentation(name: str, arguments: _Section) -> list[_Component]:
    if name in _RANGE_ARGUMENTS and _RANGE_ARGUMENTS[name][0] not in arguments:
        argument, low, high = _RANGE_ARGUMENTS[name]
        if arguments.keys() & (bounds := {f"{argument}_min": low, f"{argument}_max": high}):
            arguments[argument] = [arguments.pop(*bound) for bound in bounds.items()]
    match name:
        case "Flip" if "f_prob" in arguments and "axis_prob" not in arguments:
            arguments["axis_prob"] = arguments.pop("f_prob")
        case "Rotate" if (
            arguments.keys() & {"a_min", "a_max", "in_plane"} and "degrees" not in arguments
        ):
            low, high = arguments.pop("a_min", 0), arguments.pop("a_max", 360)
            is_in_plane = arguments.pop("in_plane", False)
            are_numbers = isinstance(low, int | float) and isinstance(high, int | float)
            if not (are_numbers and (low == -high or high - low == 360)):
                raise PipelineError(
                    f"the range from a_min={low} to a_max={high} is not symmetric. Use `degrees`, "
                    "the maximum angle in either direction."
                )
            degrees = (high - low) / 2
            arguments["degrees"] = [degrees, 0, 0] if is_in_plane else degrees
        case "Elastix":
            name, arguments = "Elastic", {"grid_spacing": 16, "max_displacement": 16} | arguments
        case "ContrastAroundMean":
            name = "Contrast"
    return [_Component(name, arguments)]
