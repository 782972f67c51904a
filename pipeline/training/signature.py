"""Builds the signature of a model file: the metadata that `predict` needs for the weights."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from pipeline.config.fields import validate_section
from pipeline.data.alignment import rank_orientations
from pipeline.data.chains import serialize_chains
from pipeline.data.data_module import DataModule
from pipeline.io.pet_units import infer_unit
from pipeline.models.model_file import Signature, TargetSpec, get_software_versions
from pipeline.strategies import Member
from pipeline.strategies.ensemble import Ensemble


def build_signature(
    ensemble: Ensemble,
    member: Member,
    data_module: DataModule,
    target: TargetSpec,
    network_arguments: Mapping[str, Any],
    inherited_training_keys: Iterable[str],
) -> Signature:
    """Return the signature of one member's model.

    Args:
        ensemble: The run that the member belongs to.
        member: The member that is trained.
        data_module: The member's data, with its fitted transform chains.
        target: The description of the network's output.
        network_arguments: The resolved constructor arguments of the main network.
        inherited_training_keys: The keys of the cases that `initial_weights` were trained on.
    """
    trainer_config, case_index = ensemble.config.Trainer, ensemble.case_index
    assert trainer_config.Model is not None
    extractors = [data_module.extractors[case] for case in dict.fromkeys(member.train)]
    first_case, source_specs, chains = extractors[0].case, {}, data_module.chains
    units = {group: case_index.require_unit(group) for group in trainer_config.Dataset.groups_src}
    for group in data_module.find_required_groups(first_case.name):
        volumes = [extractor.case.open_source(group) for extractor in extractors]
        if case_index.aligns_orientations:
            orientations = case_index.get_orientations(group)
        else:
            orientations = rank_orientations(volume.grid for volume in volumes)
        modalities, unit = case_index.get_modalities(member.train, group), units.get(group)
        if not unit and volumes[0].role == "image" and modalities == ["PET"]:
            unit = infer_unit(volumes)  # Only DICOM declares a unit.
        source_specs[group] = {
            "role": volumes[0].role,
            "channels": volumes[0].channels,
            "orientations": orientations,
            "modalities": modalities,
            "unit": unit,
        }
    training_keys = ensemble.collect_training_keys(member, first_case.reference_group)
    spacings = [extractor.grid.spacing for extractor in extractors]
    structures = case_index.structure_tables.get(chains[target.group].source_group)
    dataset_section = {
        "sources": source_specs,
        "spacings": [np.min(spacings, axis=0).tolist(), np.max(spacings, axis=0).tolist()],
        "patch": trainer_config.Dataset.Patch,
        "target": target,
        "label_names": structures.label_names if structures else case_index.label_names,
        "label_colors": structures.colors if structures else {},
        "trained_on": [sorted({*training_keys, *inherited_training_keys})],
        "patients": ensemble.patient_grouping.rule,
    }
    local_sources = ensemble.resolver.read_local_sources()
    model_section = {
        "classpath": trainer_config.Model.classpath,
        "arguments": network_arguments,
        "patch": trainer_config.Model.network.Patch,
        "autocast": trainer_config.autocast,
        "code": {name: source.decode("latin-1") for name, source in local_sources.items()},
    }
    record = {"dataset": dataset_section, "model": model_section, "windows": [None]}
    record |= {"encodings": [serialize_chains(chains)], "software": get_software_versions()}
    return validate_section(Signature, record)
