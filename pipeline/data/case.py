"""The transformed views of one case, and the fitting of transform chains on training cases."""

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np

from pipeline.config.fields import ComponentConfig
from pipeline.config.instantiation import ClassResolver
from pipeline.core.errors import PipelineError, add_error_context
from pipeline.core.geometry import Grid
from pipeline.core.volume import Volume, compute_label_values, select_label_dtype
from pipeline.data.chains import ConfiguredTransform, TransformChains, get_input_names
from pipeline.transforms import Context, GroupDependencies, Transform
from pipeline.transforms.views import cast_volume, resample_to_grid

logger = logging.getLogger(__name__)

_CYCLE_MESSAGE = "{} depends on itself, through the groups that its transforms read"


class _UnfittedTransformError(PipelineError):
    """A view was read before one of its transforms was fitted."""


class Case:
    """The source groups of one case, and lazily built views of its destination groups.

    Args:
        name: The case name.
        chains: The transform chains that define the destination groups.
        open_group: Opens a source group of this case by name.
        budget_bytes: The memory that a transform may use while its view is being built.
        reorient_volume: Maps a source group's name and volume to the volume in the training
            orientation.
        find_precomputed: Maps this case, a destination group and a transform count to the
            stored output of that many transforms, or to None.

    Attributes:
        reference_group: The source group of the first input.
        opened_sources: The source groups that have been opened so far, by name.
        recorded_parameters: The parameters that `lazy` transforms recorded, by chain and type.
    """

    def __init__(
        self,
        name: str,
        chains: TransformChains,
        open_group: Callable[[str], Volume],
        budget_bytes: int,
        reorient_volume: Callable[[str, Volume], Volume] = lambda _, volume: volume,
        find_precomputed: Callable[["Case", str, int], Volume | None] = lambda *_: None,
    ) -> None:
        self.name, self.chains = name, chains
        self.reference_group = chains[get_input_names(chains)[0]].source_group
        self.opened_sources: dict[str, Volume] = {}
        self.recorded_parameters: defaultdict[str, dict[type, Any]] = defaultdict(dict)
        self._open_group, self._budget_bytes = open_group, budget_bytes
        self._find_precomputed, self._reorient_volume = find_precomputed, reorient_volume
        self._views: dict[tuple[str, int], Volume | None] = {}  # By chain and transform count.

    def open_source(self, group: str) -> Volume:
        """Return the source group `group`, or the source of the destination group `group`."""
        if (group := self._resolve_source_group(group)) not in self.opened_sources:
            self.opened_sources[group] = self._open_group(group)
        return self.opened_sources[group]

    def get_output(self, chain_name: str) -> Volume:
        """Return the destination group `chain_name`, after all the `transforms` of its chain."""
        return self.get_transform_input(chain_name, len(self.chains[chain_name].transforms))

    def get_transform_input(self, chain_name: str, index: int) -> Volume:
        """Return the view that the transform at `index` of the chain `chain_name` receives."""
        if (chain_name, index) not in self._views:
            self._views[chain_name, index] = None  # Detects a cycle of undeclared dependencies.
            self._views[chain_name, index] = self._build_view(chain_name, index)
        if (view := self._views[chain_name, index]) is None:
            raise PipelineError(_CYCLE_MESSAGE.format(chain_name))
        return view

    def create_context(self, chain_name: str, transform_name: str | None = None) -> Context:
        """Return the context for `transform_name` in the chain `chain_name`."""

        def get_view(stop_transform: str | None, group: str) -> Volume:
            if group not in self.chains or group == chain_name:
                return self._build_chain_input(group)
            index = self.chains[group].count_transforms_before(stop_transform)
            return self.get_transform_input(group, index)

        getters = (self.open_source, partial(get_view, None), partial(get_view, transform_name))
        parameters = self.recorded_parameters[chain_name]
        return Context(*getters, self.reference_group, self._budget_bytes, parameters)

    def get_common_grid(self, group_names: Sequence[str]) -> Grid:
        """Return the grid of the destination groups `group_names`, or raise if they differ."""
        grid = self.get_output(group_names[0]).grid
        for group_name in group_names[1:]:
            if not (other_grid := self.get_output(group_name).grid).is_equivalent(grid):
                raise PipelineError(
                    f"{group_names[0]} and {group_name} are on different grids ({grid}; "
                    f"{other_grid}), so their patches would be misaligned. End the transforms of "
                    f"{group_name} with `Resample: {{like: {group_names[0]}}}`."
                    + " Their shapes are equal, so one header may be wrong."
                    * (other_grid.shape == grid.shape)
                )
        return grid

    def _resolve_source_group(self, group: str) -> str:
        is_source = any(chain.source_group == group for chain in self.chains.values())
        return group if is_source or group not in self.chains else self.chains[group].source_group

    def _build_view(self, chain_name: str, transform_count: int) -> Volume:
        chain = self.chains[chain_name]
        if transform_count == 0:
            return self._build_chain_input(chain.source_group)
        *earlier_entries, entry = chain.transforms[:transform_count]
        if volume := self._find_precomputed(self, chain_name, transform_count):
            for index, earlier_entry in enumerate(earlier_entries):
                if earlier_entry.is_lazy:  # Building its view records its parameters.
                    self.get_transform_input(chain_name, index + 1)
            return volume
        volume = self.get_transform_input(chain_name, transform_count - 1)
        if entry.transform.needs_fit:
            raise _UnfittedTransformError(
                f"{chain_name} was read before {entry.config_key} was fitted. "
                f"Return {chain_name} from `get_dependencies` of the transform that reads it."
            )
        return entry.apply(volume, self.create_context(chain_name, entry.config.name))

    def _build_chain_input(self, group: str) -> Volume:
        """Return a source group in the training orientation, and with labels as integers."""
        volume, reference_volume = self.open_source(group), self.open_source(self.reference_group)
        if volume.role == "label" and volume.dtype != np.uint8:
            label_values = compute_label_values(volume)
            volume = cast_volume(volume, select_label_dtype(label_values[0], label_values[-1]))
        if volume.grid.has_same_voxels(reference_volume.grid):
            reference_volume = self._reorient_volume(self.reference_group, reference_volume)
            return resample_to_grid(volume, reference_volume.grid)
        return self._reorient_volume(self._resolve_source_group(group), volume)


def fit_transforms(
    chains: TransformChains,
    case_names: Sequence[str],
    open_case: Callable[[str, TransformChains], Case],
    resolver: ClassResolver,
) -> TransformChains:
    """Replace each argument that depends on the training cases, such as `median`, by its value.

    Args:
        chains: The chains to fit, which are not modified.
        case_names: The cases to fit them on.
        open_case: Opens a case by name, with partially fitted chains.
        resolver: Resolves the class paths of the transforms.

    Returns:
        Chains in which no transform needs fitting.

    Raises:
        PipelineError: If the dependencies between the chains form a cycle, or a transform reads an
            unfitted chain that its `get_dependencies` omits.
    """
    entries = (entry for chain in chains.values() for entry in chain.transforms)
    is_order_exact = all(_get_dependencies(entry.transform) for entry in entries)
    pending_keys, failure_count = deque(_sort_unfitted_transforms(chains)), 0
    while pending_keys:
        name, index = pending_keys.popleft()
        entry, fit_inputs = (chain := chains[name]).transforms[index], []
        try:
            for case in (open_case(case_name, chains) for case_name in case_names):
                with add_error_context(f"case {case.name}"):
                    volume = case.get_transform_input(name, index)
                    fit_inputs.append((volume, case.create_context(name)))
            with add_error_context(key := entry.config_key):
                arguments = entry.config.arguments | entry.transform.fit(fit_inputs)
                config = ComponentConfig.model_validate({entry.config.name: arguments})
        except _UnfittedTransformError:
            # The order lacks undeclared dependencies, so retry until every pending fit has failed.
            if is_order_exact or failure_count >= len(pending_keys):
                raise
            pending_keys.append((name, index))
            failure_count += 1
            continue
        logger.debug("Fitted %s on %d cases: %s", key, len(fit_inputs), arguments)
        entry = ConfiguredTransform.from_config(key, config, (name, chain.source_group), resolver)
        transforms = (*chain.transforms[:index], entry, *chain.transforms[index + 1 :])
        chains = {**chains, name: replace(chain, transforms=transforms)}
        failure_count = 0
    return chains


def _get_dependencies(transform: Transform) -> GroupDependencies | None:
    """Return the declared dependencies. A user's class must declare them, not inherit them."""
    is_builtin = type(transform).__module__.startswith("pipeline.")
    is_declared = is_builtin or "get_dependencies" in vars(type(transform))
    return transform.get_dependencies() if is_declared else None


def _sort_unfitted_transforms(chains: TransformChains) -> list[tuple[str, int]]:
    """Return the chain name and index of each unfitted transform, in dependency order."""
    sorter, unfitted_keys = TopologicalSorter[tuple[str, int]](), set()
    for name, chain in chains.items():
        for index, entry in enumerate(chain.transforms):
            sorter.add((name, index), (name, index - 1))
            if entry.transform.needs_fit:
                unfitted_keys.add((name, index))
            dependencies = _get_dependencies(entry.transform) or GroupDependencies()
            edges: list[tuple[str, str | None]] = [(group, None) for group in dependencies.outputs]
            edges += [(group, entry.config.name) for group in dependencies.peer_inputs]
            for group, stop_transform in edges:
                if group in chains and group != name:
                    stop_index = chains[group].count_transforms_before(stop_transform)
                    sorter.add((name, index), (group, stop_index - 1))
    try:
        return [key for key in sorter.static_order() if key in unfitted_keys]
    except CycleError as error:
        name, _ = error.args[1][0]
        raise PipelineError(f"Trainer.Dataset.groups_src: {_CYCLE_MESSAGE.format(name)}") from None
