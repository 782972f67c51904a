"""The conversion of a MONAI bundle to a model file."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pipeline.config.dataset_schema import PatchConfig
from pipeline.config.fields import to_list
from pipeline.core.errors import PipelineError, escape_line
from pipeline.exchange.assembly import assemble_model, check_state
from pipeline.exchange.bundle.config import (
    CONFIG_SUFFIXES,
    BundleConfig,
    Component,
    Invocation,
    Unresolved,
    read_config_file,
)
from pipeline.exchange.bundle.network import probe_network, translate_inferer, translate_network
from pipeline.exchange.bundle.postprocessing import translate_postprocessing
from pipeline.exchange.bundle.preprocessing import (
    INPUT_KEY,
    TARGET_GROUP,
    Entry,
    Preprocessing,
    translate_preprocessing,
)
from pipeline.exchange.bundle.translation import Arguments, Translation
from pipeline.io.discovery.naming import infer_modality
from pipeline.models.checkpoints import load_checkpoint
from pipeline.models.model_file import ModelFile, SourceSignature, StateDict
from pipeline.models.state_dicts import unwrap_state_dict
from pipeline.transforms import Canonical

logger = logging.getLogger(__name__)

_DEFAULT_CHECKPOINT_PATH = "models/model.pt"
# Bundles from before MONAI 1.2 have one of the last two keys instead of the first two.
_STATEMENT_KEYS = ("initialize", "run", "evaluating", "inference")
_PASSIVE_HANDLER_PATTERN = re.compile(
    r"\w*(Stats|Image|Logfile|MLFlow|Trt)Handler|GarbageCollector"
)
_GROUP_NAME_PATTERN = re.compile(r"[A-Za-z][\w-]{0,63}")
# The network receives arrays in MONAI's order, which is x, y, z.
_TRANSPOSITION = Entry("Permute", {"axes": [2, 1, 0]})


class _EvaluatorArguments(Arguments):
    ignored_names = (
        *("network", "inferer", "postprocessing", "val_data_loader", "val_handlers", "device"),
        *("amp", "amp_kwargs", "compile", "compile_kwargs", "epoch_length", "non_blocking"),
        *("key_val_metric", "additional_metrics", "metric_cmp_fn"),
    )
    mode: Literal["eval"] = "eval"
    decollate: Literal[True] = True


class _Workflow(NamedTuple):
    """The resolved values of the parts of an inference config. A missing part is None."""

    network: Any
    preprocessing: Any
    inferer: Any
    postprocessing: Any
    checkpoint_loaders: list[Component]


def find_inference_config(directory: Path) -> Path | None:
    """Return the inference config of the bundle at `directory`, or None if there is none."""
    paths = (directory / "configs" / f"inference{suffix}" for suffix in CONFIG_SUFFIXES)
    return next(filter(Path.is_file, paths), None)


def import_bundle(
    config_path: Path, checkpoint_name: str | None = None, orientation: str | None = None
) -> ModelFile:
    """Translate a bundle's inference config and weights, without running any of its code.

    Args:
        config_path: The result of `find_inference_config`.
        checkpoint_name: The file in `models` to load instead of the one that the config names.
        orientation: The orientation to give each scan, if the bundle does not reorient scans.

    Raises:
        PipelineError: If the bundle is invalid. The message lists all that cannot be translated.
    """
    directory, translation = config_path.parent.parent, Translation()
    config, metadata = BundleConfig(directory, config_path), _read_metadata(config_path.parent)
    workflow = _find_workflow(translation, config)
    transforms = translation.list_transforms(workflow.preprocessing, "preprocessing")
    preprocessing = translate_preprocessing(translation, transforms)
    spacing_mode = (preprocessing.find_arguments("Spacing") or {}).get("mode")
    transforms = translation.list_transforms(workflow.postprocessing, "postprocessing")
    postprocessing = translate_postprocessing(
        translation, transforms, workflow.preprocessing, spacing_mode
    )
    if postprocessing.inversion and preprocessing.find_arguments("NormalizeIntensity") is not None:
        translation.notes.append(
            "Invertd of MONAI 1.6.2 also applies the inverse of NormalizeIntensityd to the "
            "prediction, which can corrupt it. The model inverts only the spatial transforms."
        )
    orientations = _select_orientations(translation, preprocessing, orientation)

    if workflow.network is None:
        translation.add_problem("network", "this key is required")
    component = translation.read_component(workflow.network, "network")
    network = component and translate_network(translation, component)
    arguments = component.arguments if component else {}
    input_format = _get_tensor_format(metadata, "inputs")
    channel_count = arguments.get("in_channels", input_format.get("num_channels", 1))
    spatial_dims = 2 if arguments.get("spatial_dims") == 2 else 3
    inferer_component = translation.read_component(workflow.inferer, "inferer")
    inferer = translate_inferer(translation, inferer_component, spatial_dims)

    state = target = None
    with translation.collect_errors("weights"):
        expected_state = network[1].state_dict() if network else {}
        state = _load_state(translation, config, workflow, checkpoint_name, expected_state)
    if network and inferer:
        output_properties = None
        with translation.collect_errors("network"):
            if type(channel_count) is not int or channel_count < 1:
                raise PipelineError(f"expected a number of input channels, got {channel_count!r}")
            output_properties = probe_network(network[1], channel_count, inferer.window_shape)
        with translation.collect_errors("postprocessing"):
            if output_properties and postprocessing.is_discrete:
                names = _get_channel_names(_get_tensor_format(metadata, "outputs"))
                target, label_names = postprocessing.create_target(*output_properties, names)
    if problems := list(dict.fromkeys(translation.problems)):
        lines = (f"  {escape_line(problem)}" for problem in problems)
        raise PipelineError("\n".join([f"{config_path} cannot be translated:", *lines]))

    assert network and inferer and state and target
    sources, chains = _create_sources(preprocessing, channel_count, input_format, orientations)
    title = " ".join(str(metadata[key]) for key in ("name", "version") if metadata.get(key))
    model = assemble_model(
        [state],
        network=network[0],
        sources=sources,
        transforms={**chains, target.group: []},
        target=target,
        label_names=label_names,
        patch=PatchConfig(
            patch_size=inferer.window_shape, pad_value=inferer.pad_value, sampling="random"
        ),
        spacings=preprocessing.compute_spacings(),
        windows=inferer.settings,
        padding_mode=inferer.padding_mode,
        component_filters=postprocessing.create_filters(target),
        imported_from=escape_line(f"the MONAI bundle {title}".strip()),
    )
    for note in dict.fromkeys(translation.notes):
        logger.warning("Note: %s", note)
    return model


def _find_workflow(translation: Translation, config: BundleConfig) -> _Workflow:
    """Return the parts that the evaluator uses, or else those under their conventional keys."""
    handlers = config.resolve_key("handlers")
    if "evaluator" not in config:
        if "run" in config:
            translation.notes.append(
                "The config has no evaluator, and `run` is not evaluated. The model is translated "
                "from the keys network, preprocessing, inferer and postprocessing."
            )
        loaders = _find_loaders(translation, [handlers, config.resolve_key("checkpointloader")])
        keys = "preprocessing", "inferer", "postprocessing"
        network = config.resolve_key("network", "network_def")
        preprocessing, inferer, postprocessing = map(config.resolve_key, keys)
        return _Workflow(network, preprocessing, inferer, postprocessing, loaders)
    evaluator = translation.read_component(config.resolve_key("evaluator"), "evaluator")
    arguments = evaluator.arguments if evaluator else {}
    if evaluator and evaluator.class_name != "SupervisedEvaluator":
        translation.add_problem(
            "evaluator", f"expected SupervisedEvaluator, got {evaluator.target}"
        )
    elif evaluator:
        translation.parse_arguments(evaluator, _EvaluatorArguments)
    invoked_components = []
    for statement in (s for key in _STATEMENT_KEYS for s in to_list(config.resolve_key(key))):
        if isinstance(statement, Invocation) and statement.component != evaluator:
            invoked_components.append(statement.component)
        elif isinstance(statement, Unresolved) and statement.uses_component:
            translation.check_resolved(statement)
    loaders = _find_loaders(translation, [arguments.get("val_handlers"), *invoked_components])
    data_loader = arguments.get("val_data_loader")
    dataset = data_loader.arguments.get("dataset") if isinstance(data_loader, Component) else None
    if isinstance(dataset, Component) and dataset.class_name.endswith("Dataset"):
        if "." in dataset.class_name or "Patch" in dataset.class_name:
            translation.add_problem(dataset.key, f"the dataset {dataset.target} has no translation")
        preprocessing = dataset.arguments.get("transform")
    else:
        preprocessing = config.resolve_key("preprocessing")
    inferer, postprocessing = arguments.get("inferer"), arguments.get("postprocessing")
    return _Workflow(arguments.get("network"), preprocessing, inferer, postprocessing, loaders)


def _find_loaders(translation: Translation, handlers: Any) -> list[Component]:
    """Return each `CheckpointLoader` in nested lists of handlers, and reject unknown handlers."""
    if isinstance(handlers, list):
        return [loader for element in handlers for loader in _find_loaders(translation, element)]
    if isinstance(handlers, Component) and handlers.class_name == "CheckpointLoader":
        # Bundles disable it with an expression that tests whether the checkpoint exists.
        return [] if handlers.is_disabled is True else [handlers]
    if isinstance(handlers, Component) and _PASSIVE_HANDLER_PATTERN.fullmatch(handlers.class_name):
        return []
    if handler := translation.read_component(handlers, "handlers"):
        translation.add_problem(handler.key, f"the handler {handler.target} has no translation")
    return []


def _load_state(
    translation: Translation,
    config: BundleConfig,
    workflow: _Workflow,
    checkpoint_name: str | None,
    expected_state: StateDict,
) -> StateDict | None:
    """Load the weights, and compare them with `expected_state` unless that is empty."""
    loaders = {loader.key: loader for loader in workflow.checkpoint_loaders}
    if len(loaders) > 1:
        raise PipelineError(f"expected one CheckpointLoader, got {' and '.join(loaders)}")
    arguments = next((loader.arguments for loader in loaders.values()), {})
    path_text = arguments.get("load_path", _DEFAULT_CHECKPOINT_PATH)
    if checkpoint_name:
        path_text = f"models/{checkpoint_name}"
    if not translation.check_resolved(path_text):
        return None
    checkpoint = load_checkpoint(config.resolve_path(str(path_text)))
    if isinstance(load_dict := arguments.get("load_dict"), dict) and isinstance(checkpoint, dict):
        names = [name for name in load_dict if load_dict[name] == workflow.network]
        if not names and isinstance(workflow.network, Component):
            raise PipelineError("the load_dict of CheckpointLoader does not contain the network")
        checkpoint = next((checkpoint[name] for name in names if name in checkpoint), checkpoint)
    state = unwrap_state_dict(checkpoint, expected_state)
    if expected_state:
        check_state(state, expected_state)
    return state


def _select_orientations(
    translation: Translation, preprocessing: Preprocessing, orientation: str | None
) -> list[str]:
    """Return the value of `SourceSignature.orientations`."""
    if orientation is not None and preprocessing.find_arguments("Orientation"):
        translation.add_problem("--orientation", "the bundle already reorients scans")
    elif (orientation := orientation or preprocessing.find_orientation()) is not None:
        try:
            return [Canonical(orientation=orientation.upper()).orientation]
        except ValueError as error:
            translation.add_problem("orientation", str(error))
    return []


def _create_sources(
    preprocessing: Preprocessing,
    channel_count: int,
    input_format: Mapping[str, Any],
    orientations: list[str],
) -> tuple[dict[str, SourceSignature], dict[str, list[dict[str, Any]]]]:
    """Return the signature and the transform entries of each input group."""
    chains, channel_names = preprocessing.chains, _get_channel_names(input_format)
    is_stacked = list(chains) == [INPUT_KEY] and not preprocessing.has_channel_axis
    if is_stacked and channel_count > 1 and all(e.is_channel_wise for e in chains[INPUT_KEY]):
        names = [channel_names.get(str(index), "") for index in range(channel_count)]
        is_valid = all(map(_GROUP_NAME_PATTERN.fullmatch, names))
        if not is_valid or len({TARGET_GROUP, *map(str.casefold, names)}) <= channel_count:
            names = [f"{INPUT_KEY}_{index:04}" for index in range(channel_count)]
        chains = dict.fromkeys(names, chains[INPUT_KEY])
    if len(chains) not in (1, channel_count):
        raise PipelineError(
            f"the bundle concatenates {len(chains)} scans, and the network has {channel_count} "
            "input channels; expected one channel for each scan"
        )
    sources = {}
    for group in chains:
        # The metadata of a bundle with several inputs has one modality for all of them.
        texts = [group] if len(chains) > 1 else [str(input_format.get("modality", ""))]
        modality = infer_modality(None, texts)
        sources[group] = SourceSignature(
            role="image",
            channels=channel_count // len(chains),
            orientations=orientations,
            modalities=[modality] if modality else [],
        )
    return sources, {
        group: [{entry.name: entry.arguments} for entry in (*chain, _TRANSPOSITION)]
        for group, chain in chains.items()
    }


def _read_metadata(config_directory: Path) -> dict[str, Any]:
    path = config_directory / "metadata.json"
    return read_config_file(path) if path.exists() else {}


def _get_tensor_format(metadata: Mapping[str, Any], section: str) -> Mapping[str, Any]:
    """Return the description of the first tensor in the `inputs` or `outputs` of the metadata."""
    try:
        return dict(next(iter(metadata["network_data_format"][section].values())))
    except (LookupError, TypeError, ValueError, AttributeError, StopIteration):
        return {}


def _get_channel_names(tensor_format: Mapping[str, Any]) -> dict[str, str]:
    names = tensor_format.get("channel_def")
    return {key: str(name) for key, name in names.items()} if isinstance(names, dict) else {}
