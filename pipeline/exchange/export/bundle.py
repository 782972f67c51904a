"""The writing of a MONAI bundle that runs without this package, and its later import."""

import hashlib
import shutil
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from jinja2 import Environment, PackageLoader, StrictUndefined

from pipeline.core.errors import PipelineError, add_error_context, escape_line, format_names
from pipeline.exchange.export.bundle_network import CONFIG_PREFIXES, NetworkTranslator
from pipeline.exchange.export.steps import is_exportable_transform
from pipeline.io.files import read_json, read_text, write_json
from pipeline.io.migration import Record
from pipeline.models.checkpoints import load_checkpoint
from pipeline.models.model_file import (
    MODEL_FORMAT,
    ModelFile,
    Signature,
    get_software_versions,
    parse_model,
)

BUNDLE_DIRECTORIES = ("configs", "docs", "models", "scripts")
SIGNATURE_FILE = "configs/pipeline_signature.json"
"""The file from which `import` restores the model. It also marks a bundle as an export."""
LICENSE_TEXT = """\
The files in scripts/ are licensed under the Apache License, Version 2.0.
No license has been specified for the weights in models/. Their owner should state one here.
"""
_SCHEMA_URL = (
    "https://github.com/Project-MONAI/MONAI-extra-test-data/releases/download/0.8.1/"
    "meta_schema_20240725.json"
)
_REQUIRED_PACKAGES = ("nibabel", "scipy")


def list_weight_files(member_count: int) -> list[str]:
    """Return the path in a bundle of each member's state dict."""
    return ["models/model.pt", *(f"models/model_{index}.pt" for index in range(1, member_count))]


def write_bundle(
    model: ModelFile, description: Record, network: NetworkTranslator, directory: Path
) -> None:
    """Write `BUNDLE_DIRECTORIES` to the new `directory`."""
    for name in BUNDLE_DIRECTORIES:
        (directory / name).mkdir(parents=True)
    for name, state in zip(list_weight_files(len(model.states)), model.states, strict=True):
        with (directory / name).open("wb") as file:
            torch.save(dict(state), file)
    for path in (*Path(__file__).with_name("scripts").glob("*.py"), *network.source_paths):
        shutil.copyfile(path, directory / "scripts" / path.name)
    keys = ["image", *(f"image_{index}" for index in range(1, len(description["inputs"])))]
    bundle_metadata = _build_metadata(description, network.package_names)
    write_json(directory / "configs/description.json", description)
    write_json(directory / "configs/inference.json", _build_config(description, network, keys))
    write_json(directory / "configs/metadata.json", _escape_strings(bundle_metadata))
    environment = Environment(
        loader=PackageLoader("pipeline.exchange.export"),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["cell"] = lambda value: escape_line(value).replace("|", r"\|")
    template = environment.get_template("README.md")
    readme = template.render(description, metadata=bundle_metadata, keys=keys)
    (directory / "docs/README.md").write_text(readme, encoding="utf-8")
    record = {"signature": _anonymize_signature(model.signature), "digests": _hash_code(directory)}
    write_json(directory / SIGNATURE_FILE, MODEL_FORMAT.add_version(record))


def read_exported_bundle(directory: Path) -> ModelFile:
    """Return the model of a bundle that `write_bundle` wrote, with the bundle's current weights.

    Raises:
        PipelineError: If its config or its scripts were edited, or a file is invalid.
    """
    content = read_json(path := directory / SIGNATURE_FILE)
    with add_error_context(str(path)):
        try:
            member_count, digests = len(content["signature"]["encodings"]), dict(content["digests"])
        except (LookupError, TypeError, ValueError):
            raise PipelineError("expected the keys signature.encodings and digests") from None
    if edited_files := {name for name, _ in digests.items() ^ _hash_code(directory).items()}:
        raise PipelineError(
            f"{directory} was changed after its export, so the imported model might differ from "
            f"it. Restore {format_names(sorted(edited_files))}."
        )
    states = [load_checkpoint(directory / name) for name in list_weight_files(member_count)]
    with add_error_context(str(path)):
        return parse_model(content | {"states": states})


def _hash_code(directory: Path) -> dict[str, str]:
    """Return the digest of each file that defines the computation, regardless of line endings."""
    names = ["configs/description.json", "configs/inference.json"]
    names += sorted(f"scripts/{path.name}" for path in directory.glob("scripts/[!.]*.py"))
    return {
        name: hashlib.sha256(read_text(directory / name).encode()).hexdigest() for name in names
    }


def _anonymize_signature(signature: Signature) -> Record:
    """Return `signature` without case keys, embedded code and custom target transforms."""
    record = signature.to_dict()
    record["dataset"] |= {"trained_on": [[]] * len(signature.encodings), "patients": {}}
    record["model"]["code"] = {}
    for source in (source for encoding in record["encodings"] for source in encoding.values()):
        for chain in source["groups_dest"].values():
            for key in ("transforms", "patch_transforms"):
                chain[key] = [entry for entry in chain[key] if is_exportable_transform(*entry)]
    return record


def _build_config(description: Record, network: NetworkTranslator, keys: Sequence[str]) -> Record:
    return {
        "bundle_root": {"_target_": "scripts.workflow.get_bundle_root"},
        "dataset_dir": "",
        **dict.fromkeys(keys, ""),
        "output_dir": "eval",
        "device": "$torch.device('cuda:0' if torch.cuda.is_available() else 'cpu')",
        "network_def": network.component,
        "preprocessing": {"_target_": "scripts.workflow.LoadScand", "keys": keys},
        "dataset": {
            "_target_": "Dataset",
            "data": {
                "_target_": "scripts.workflow.list_cases",
                "bundle_root": "@bundle_root",
                "dataset_dir": "@dataset_dir",
                "paths": {key: f"@{key}" for key in keys},
            },
            "transform": "@preprocessing",
        },
        "inferer": {
            "_target_": "scripts.workflow.CaseInferer",
            "bundle_root": "@bundle_root",
            "device": "@device",
        },
        "postprocessing": {
            "_target_": "SaveImaged",
            "keys": "pred",
            "output_dir": "$str(@output_dir)",
            "output_postfix": "pred",
            "output_dtype": description["output"]["dtype"],
            "data_root_dir": "$str(@dataset_dir)",
            "separate_folder": False,
            "resample": False,
            "writer": "scripts.workflow.VolumeWriter",
        },
        "evaluator": {
            "_target_": "scripts.workflow.CaseEvaluator",
            "dataset": "@dataset",
            "keys": keys,
            "network": "@network_def",
            "inferer": "@inferer",
            "postprocessing": "@postprocessing",
        },
        "run": ["$@evaluator.run()"],
    }


def _build_metadata(description: Record, package_names: set[str]) -> Record:
    network, output, inputs = description["network"], description["output"], description["inputs"]
    versions, input_text = get_software_versions(), ", ".join(entry["name"] for entry in inputs)
    distributions = metadata.packages_distributions() if package_names - {"monai", "torch"} else {}
    packages = [name for key in package_names for name in distributions.get(key, [])]
    packages = sorted({*_REQUIRED_PACKAGES, *packages} - {"monai", "torch"})
    sizes = enumerate(network["patch_size"])
    shape = [size or "*" for axis, size in sizes if axis not in network["removed_axes"]]
    volumes = zip(network["input_volumes"], network["input_channels"], strict=True)
    input_names = [name for name, channel_count in volumes for _ in range(channel_count)]
    modality = "/".join(inputs[0]["modalities"]) or "n/a"
    output_format = "classes" if output["class_matrix"] or output["region_order"] else "labels"
    is_image = output["type"] == "image"
    return {
        "schema": _SCHEMA_URL,
        "version": "0.1.0",
        "changelog": {"0.1.0": f"Exported by pipeline {versions['pipeline']}."},
        "monai_version": versions["monai"],
        "pytorch_version": versions["torch"],
        "numpy_version": versions["numpy"],
        "required_packages_version": {name: metadata.version(name) for name in packages},
        "supported_apps": {},
        "name": output["name"],
        "task": f"{'Synthesis' if is_image else 'Segmentation'} of {output['name']}",
        "description": f"Predicts {output['name']} from {input_text}. The spatial axes of the "
        "network are z, y, x, which is the reverse of MONAI's order.",
        "authors": "unspecified",
        "copyright": "unspecified",
        "network_data_format": {
            "inputs": {"image": _describe_tensor("magnitude", input_names, shape, modality)},
            "outputs": {
                "pred": _describe_tensor(
                    "magnitude" if is_image else output_format,
                    list(_iter_channel_names(output)),
                    shape,
                )
            },
        },
    }


def _describe_tensor(
    format: str, channel_names: Sequence[str], shape: list[Any], modality: str = "n/a"
) -> Record:
    return {
        "type": "image",
        "format": format,
        "modality": modality,
        "num_channels": len(channel_names),
        "spatial_shape": shape,
        "dtype": "float32",
        "value_range": [],
        "is_patch_data": True,
        "channel_def": {str(index): name for index, name in enumerate(channel_names)},
    }


def _iter_channel_names(output: Record) -> Iterator[str]:
    """Yield the name of the image, the class or the region of each output channel."""
    names = [
        entry["name"] or (f"label {entry['value']}" if entry["value"] else "background")
        for entry in output["classes"]
    ]
    channel_count, regions = len(output["fill_values"]), output["regions"]
    for channel in range(channel_count):
        if output["type"] == "image":
            yield output["name"]
        elif (output["class_matrix"] or output["region_order"]) and len(regions) == channel_count:
            yield regions[channel]["name"]
        elif output["class_matrix"]:
            yield " + ".join(
                n for n, row in zip(names, output["class_matrix"], strict=True) if row[channel]
            )
        else:
            yield f"region {channel}" if output["region_order"] else names[channel]


def _escape_strings(value: Any) -> Any:
    """Put a space before each string that MONAI would evaluate, because it has no escape syntax."""
    if isinstance(value, dict):
        return {key: _escape_strings(element) for key, element in value.items()}
    return f" {value}" if isinstance(value, str) and value.startswith(CONFIG_PREFIXES) else value
