"""Loading of a config file with its overrides. The file is never modified."""

import copy
import logging
import secrets
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.config import dataset_schema, konfai, model_schema, schema
from pipeline.config.fields import recover_section, validate_section
from pipeline.config.yaml_text import parse_yaml
from pipeline.core.errors import ErrorCollector, PipelineError, add_error_context
from pipeline.io.files import read_text
from pipeline.io.paths import is_uri

logger = logging.getLogger(__name__)


def load_config(path: Path, overrides: Mapping[str, Any] | None = None) -> schema.Config:
    """Read and validate a config.

    Args:
        path: The YAML file. Relative paths in it are resolved against its directory.
        overrides: Replacement values by dotted key, such as `{"Trainer.epochs": 2}`.

    Returns:
        A reproducible config: its paths are absolute, its network files are inlined, and it has a
        seed.

    Raises:
        PipelineError: If a file cannot be read, or a key is unknown or has an invalid value.
            The message lists every such key.
    """
    errors = ErrorCollector()
    config = read_config(path, overrides, errors)
    if config is None or errors.messages:
        raise PipelineError(format_config_errors(path, errors.messages))
    logger.debug("Loaded %s with overrides %s", path, overrides or {})
    return config


def format_config_errors(path: Path, messages: Sequence[str]) -> str:
    """Format the errors of the config at `path`, each on its own line."""
    if len(messages) == 1:
        return f"{path}: {messages[0]}"
    return "\n- ".join([f"{path} has {len(messages)} errors:", *messages])


def read_config(
    path: Path, overrides: Mapping[str, Any] | None, errors: ErrorCollector
) -> schema.Config | None:
    """Read a config as `load_config` does, but add its invalid keys to `errors` and omit them.

    Returns:
        The remainder of the config, or None if it lacks a required key.

    Raises:
        PipelineError: If the file cannot be parsed, or an override cannot be applied.
    """
    config_text = read_text(path)
    directory = path.absolute().parent
    with add_error_context(str(path)):
        content = parse_yaml(config_text)
        for key, value in (overrides or {}).items():
            with add_error_context(key):
                content = _apply_override(content, key.split("."), copy.deepcopy(value))
    konfai.translate_config(content, errors)
    if (config := recover_section(schema.Config, content, errors)) is None:
        return None
    content = config.to_dict()
    trainer_config, dataset_config = content["Trainer"], content["Trainer"]["Dataset"]
    if is_seed_generated := trainer_config["manual_seed"] is None:
        trainer_config["manual_seed"] = secrets.randbits(31)
    explicit_keys = config.Trainer.Dataset.model_fields_set
    if config.strategy.strategy_type == "kfold" and "validation" not in explicit_keys:
        dataset_config["validation"] = None
    roots = dataset_config["dataset_filenames"]
    dataset_config["dataset_filenames"] = [_resolve_dataset_root(root, directory) for root in roots]
    for key in ("subset", "validation"):
        if isinstance(selectors := dataset_config[key], list):
            dataset_config[key] = [_resolve_selector(item, directory) for item in selectors]
    _resolve_path(dataset_config, "split_indexfile", directory)
    _resolve_path(content["strategy"], "case_table", directory)
    if model_config := trainer_config["Model"]:
        definitions = {
            f"networks.{name}.": entry for name, entry in model_config["networks"].items()
        }
        for key, definition in (definitions | {"": model_config}).items():
            with errors.collect(f"Trainer.Model.{key}classpath"):
                _resolve_network(definition, directory)
    # After an error, a default has replaced the invalid value, and may cause a false conflict.
    later_errors = ErrorCollector() if errors.messages else errors
    if config := recover_section(schema.Config, content, later_errors):
        config._directory, config._is_seed_generated = directory, is_seed_generated
    return config


def parse_overrides(settings: Iterable[str]) -> dict[str, Any]:
    """Parse the KEY=VALUE arguments of `--set`. Each value is parsed as YAML."""
    overrides: dict[str, Any] = {}
    for setting in settings:
        key, separator, value_text = setting.partition("=")
        with add_error_context(f"--set {setting}"):
            if not (key and separator):
                raise PipelineError("expected KEY=VALUE, such as Trainer.epochs=2")
            key, value = key.strip(), parse_yaml(value_text)
            for earlier_key, earlier_value in overrides.items():
                is_conflict = earlier_key == key and earlier_value != value
                if is_conflict or earlier_key.startswith(f"{key}."):
                    raise PipelineError(
                        f"{key} would discard the earlier --set {earlier_key}={earlier_value}"
                    )
            overrides[key] = value
    return overrides


def _apply_override(content: Any, keys: list[str], value: Any) -> Any:
    """Return a copy of `content` with `value` at the path `keys`."""
    if not keys:
        return value
    if isinstance(content, list):
        if not keys[0].isdigit() or (index := int(keys[0])) >= len(content):
            raise PipelineError(f"'{keys[0]}' is not an index in a list of length {len(content)}")
        element = _apply_override(content[index], keys[1:], value)
        return [*content[:index], element, *content[index + 1 :]]
    if not isinstance(content, dict | None):
        raise PipelineError(f"'{keys[0]}' cannot be set inside the value {content!r}")
    content = content or {}
    # A key, such as a class path, may contain dots, so match the longest existing key.
    depth = next((stop for stop in range(len(keys), 1, -1) if ".".join(keys[:stop]) in content), 1)
    key = ".".join(keys[:depth])
    return content | {key: _apply_override(content.get(key), keys[depth:], value)}


def _resolve_network(definition: dict[str, Any], config_directory: Path) -> None:
    """Inline the network file of `definition` and resolve its `initial_weights`, in place."""
    section = definition.get(name := model_schema.get_class_name(definition["classpath"]), {})
    if model_schema.is_network_file(definition["classpath"]):
        file_config = _read_network_file(config_directory / definition["classpath"])
        is_argument = "parameters" in file_config.arguments
        if not is_argument and isinstance(section.get("parameters"), dict | None):
            parameters = section.pop("parameters", None) or {}
            for key, value in konfai.translate_parameters(
                parameters, file_config.classpath
            ).items():
                if section.get(key) not in (None, value):
                    raise PipelineError(
                        f"{name}.parameters conflicts with {name}.{key}; remove one"
                    )
                section[key] = value
        definition["classpath"], section = file_config.classpath, file_config.arguments | section
        section["output_names"] = file_config.output_names | section.get("output_names", {})
    definition.pop(name, None)
    _resolve_path(section, "initial_weights", config_directory)
    definition[model_schema.get_class_name(definition["classpath"])] = section


def _read_network_file(path: Path) -> model_schema.NetworkFileConfig:
    yaml_text = read_text(path)
    with add_error_context(str(path)):
        konfai.check_network_file(content := parse_yaml(yaml_text))
        network_file = validate_section(model_schema.NetworkFileConfig, content)
        if model_schema.is_network_file(classpath := network_file.classpath):
            raise PipelineError(f"classpath: expected a class, not another file (got {classpath})")
        if reserved_keys := network_file.arguments.keys() & model_schema.NetworkConfig.model_fields:
            raise PipelineError(f"arguments: {min(reserved_keys)} is a reserved config key")
    return network_file


def _resolve_dataset_root(root_text: str, config_directory: Path) -> str:
    if is_uri((root := dataset_schema.DatasetRoot.from_string(root_text)).path):
        return root_text
    return str(root._replace(path=str(config_directory / Path(root.path).expanduser())))


def _resolve_path(section: dict[str, Any], key: str, config_directory: Path) -> None:
    if section.get(key):
        section[key] = str(config_directory / Path(section[key]).expanduser())


def _resolve_selector(selector: int | str, directory: Path) -> int | str:
    """Make the path in `selector` absolute, if it names a file."""
    if isinstance(selector, int):
        return selector
    file_name = selector.removeprefix("~")
    is_file = "/" in file_name or (directory / file_name).is_file()
    return selector.removesuffix(file_name) + str(directory / file_name) if is_file else selector
