"""The conversion of a case's source volumes to the inputs of one model's members."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from pipeline.config.instantiation import ClassResolver
from pipeline.core.errors import PipelineError
from pipeline.core.geometry import Box, Grid, compute_orientation, format_shape
from pipeline.core.statistics import Array
from pipeline.core.volume import ArrayVolume, Volume
from pipeline.data.alignment import (
    Resampling,
    SpacingRange,
    exceeds_spacing_tolerance,
    find_slice_axis,
    find_thick_axis,
    select_orientation,
)
from pipeline.data.case import Case
from pipeline.data.chains import build_chains, get_input_names
from pipeline.data.patch_extractor import PatchExtractor, infer_tensor_specs
from pipeline.io.formats.base import ScratchVolume
from pipeline.models.model_file import PaddingMode, Signature
from pipeline.runtime.executors import map_in_threads
from pipeline.runtime.resources import get_available_memory
from pipeline.transforms.views import find_full_volume_view, reorient_volume

logger = logging.getLogger(__name__)

SourceVolumes = Mapping[str, Volume]
"""The source volumes of one case, by group."""


class Preprocessor:
    """Reorients, resamples and transforms the scans of a case as those of the training cases.

    Attributes:
        chains: The transform chains of each distinct encoding, by its first member's index.
    """

    def __init__(self, signature: Signature, resolver: ClassResolver) -> None:
        self._dataset, encodings = signature.dataset, signature.encodings
        self._chain_keys = [encodings.index(groups) for groups in encodings]
        self.chains = {key: build_chains(encodings[key], resolver) for key in set(self._chain_keys)}
        min_spacing, max_spacing = np.array(self._dataset.spacings)
        self._spacing_range = SpacingRange(min_spacing, max_spacing, self._dataset.patch)
        self._available_bytes = get_available_memory()[0]
        self._resamplings = WeakKeyDictionary[Volume, Resampling | None]()
        self._logged_orientations: set[str] = set()
        self._is_imported = signature.imported_from is not None
        # Without align_orientations, training cases of different planes may share the thick axis.
        slice_axis = find_slice_axis(self._dataset.patch)
        self._slice_axis = find_thick_axis(min_spacing) if slice_axis is None else slice_axis

    def orient_input(self, group: str, volume: Volume) -> Volume:
        """Check the channel count of `volume`, and return it in the training orientation."""
        signature = self._dataset.sources[group]
        if volume.channels != signature.channels:
            raise PipelineError(
                f"{group} has {volume.channels} channels; the model expects {signature.channels}"
            )
        if not signature.orientations:
            return volume
        if self._is_imported:  # The other tool reorients every scan, and may then permute its axes.
            return reorient_volume(volume, signature.orientations[0])
        orientation = select_orientation(volume.grid, signature.orientations, self._slice_axis)
        return reorient_volume(volume, orientation)

    def get_resampled_spacing(self, volumes: SourceVolumes) -> list[float] | None:
        """Return the x, y, z spacing in mm to which a case is resampled, or None if it is not.

        The result is cached, and `create_extractors` reuses it for the same `volumes`.
        """
        resampling = self._plan_resampling("", volumes)
        return resampling.spacing[::-1].round(6).tolist() if resampling else None

    def create_extractors(self, case_name: str, volumes: SourceVolumes) -> list[PatchExtractor]:
        """Return each member's extractor. Members with equal encodings share one."""
        resampling = self._plan_resampling(case_name, volumes)
        cases = {key: self._open_case(case_name, volumes, resampling, key) for key in self.chains}
        extractors = {key: self._create_extractor(case, resampling) for key, case in cases.items()}
        self._log_spacing_mismatch(case_name, extractors[0].grid, resampling)
        self._log_reslicing(case_name, volumes, extractors[0].grid)
        self._log_unknown_orientation(case_name, volumes)
        return [extractors[key] for key in self._chain_keys]

    def _create_extractor(self, case: Case, resampling: Resampling | None) -> PatchExtractor:
        patch_config, groups = self._dataset.patch, get_input_names(case.chains)
        if resampling:
            patch_config = resampling.adapt_patch(patch_config, case.get_common_grid(groups).shape)
        return PatchExtractor(case, patch_config, groups)

    def _open_case(
        self, case: str, volumes: SourceVolumes, resampling: Resampling | None, chain_key: int = 0
    ) -> Case:
        def open_group(group: str) -> Volume:
            volume = self.orient_input(group, volumes[group])
            return resampling.apply(volume) if resampling else volume

        return Case(case, self.chains[chain_key], open_group, self._available_bytes)

    def _plan_resampling(self, case_name: str, volumes: SourceVolumes) -> Resampling | None:
        """Return the resampling of a scan, which is computed once and shared by all members."""
        open_case = partial(self._open_case, case_name, volumes)
        groups = list(self._dataset.sources)
        if (first_input := volumes[groups[0]]) not in self._resamplings:
            resampling = self._spacing_range.plan_resampling(open_case(None), open_case, groups)
            self._resamplings[first_input] = resampling
        return self._resamplings[first_input]

    def _log_unknown_orientation(self, case: str, volumes: SourceVolumes) -> None:
        """Warn once for each orientation in which a 3D scan is used without being checked."""
        group, source = next(iter(self._dataset.sources.items()))
        if source.orientations or 1 in (grid := volumes[group].grid).shape:
            return
        transforms = (entry for chain in self.chains[0].values() for entry in chain.transforms)
        if any(entry.config.name.endswith(":Orientation") for entry in transforms):
            return
        if (orientation := compute_orientation(grid)) not in self._logged_orientations:
            self._logged_orientations.add(orientation)
            logger.warning(
                "Note: the orientation of the training scans is unknown, so %s is used as it is "
                "stored (%s). If theirs differs, import the model with --orientation.",
                case,
                orientation,
            )

    def _log_reslicing(self, case: str, volumes: SourceVolumes, grid: Grid) -> None:
        """Warn if a model that was trained on thick slices gets a scan from another plane."""
        group = next(iter(self._dataset.sources))
        training_axis = find_thick_axis(self._spacing_range.minimum)
        thick_axis = find_thick_axis(volumes[group].grid.spacing)
        if training_axis is None or thick_axis is None:
            return
        # The orientation and the transforms may both have permuted the axes.
        slice_step = volumes[group].grid.compute_index_map(grid)[:3, thick_axis] * grid.spacing
        if np.abs(slice_step).argmax() != training_axis:
            logger.warning(
                "Note: the slices of %s are in another plane than those of the training cases. "
                "The scan is resliced, so its prediction may be inaccurate.",
                case,
            )

    def _log_spacing_mismatch(self, case: str, grid: Grid, resampling: Resampling | None) -> None:
        status_text = "not resampled, because a transform resizes it or 1 mm is a placeholder"
        if resampling:
            status_text = f"resampled to {format_shape(grid.spacing[::-1])} mm"
            grid = resampling.source_grid
        elif not exceeds_spacing_tolerance(self._spacing_range.compute_factors(grid)):
            return
        message = "Note: %s has voxels of %s mm, and the model was trained on %s. The scan is %s."
        spacing_text = format_shape(grid.spacing[::-1])
        logger.warning(message, case, spacing_text, self._spacing_range, status_text)


class WindowReader:
    """Reads batches of windows from the transformed inputs of one case."""

    def __init__(self, extractor: PatchExtractor, padding_mode: PaddingMode = "constant") -> None:
        self.extractor, self._padding_mode = extractor, padding_mode
        self._specs = infer_tensor_specs([extractor], 1, may_alter_values=True)

    def cache_inputs(
        self, max_bytes: int, scratch_directory: Path | None, stack: ExitStack
    ) -> None:
        """Compute the inputs once, because overlapping windows read each voxel several times.

        An input of up to `max_bytes` is kept in memory. A larger one is written to a temporary
        file, which `stack` deletes, if that is faster to read.
        """
        for group, volume in self.extractor.volumes.items():
            copy: ArrayVolume | ScratchVolume
            if find_full_volume_view(volume):  # Its result is buffered, within the memory budget.
                continue
            if volume.nbytes <= max_bytes:
                voxels = np.empty((volume.channels, *volume.grid.shape), volume.dtype)
                copy = ArrayVolume(voxels, volume.grid, volume.role)
            elif any(view.is_expensive for view in volume.iter_lineage()):
                voxel_format = volume.channels, volume.dtype, volume.role
                copy = ScratchVolume(volume.grid, *voxel_format, scratch_directory)
                stack.enter_context(closing(copy))
            else:
                continue
            copy.is_one_hot = volume.is_one_hot
            map_in_threads(partial(_copy_block, volume, copy), volume.iter_blocks())
            self.extractor = self.extractor.copy_with_volume(group, copy)

    def get_first_input(self) -> Volume:
        return next(iter(self.extractor.volumes.values()))

    def read_windows(self, windows: Sequence[Box]) -> list[Tensor]:
        """Return one host tensor per input group, with the axes window, channel, z, y, x."""
        inputs = []
        for group, spec in self._specs.items():
            batch = np.empty((len(windows), spec.channel_count, *windows[0].shape), spec.dtype)
            for window, patch in zip(windows, batch, strict=True):
                self.extractor.extract_patch(group, window, patch)
                if self._padding_mode != "constant":
                    self._replace_padding(window, patch)
            inputs.append(torch.from_numpy(batch))
        return inputs

    def _replace_padding(self, window: Box, patch: Array) -> None:
        if (box := window & self.extractor.grid.box) != window:
            widths = np.c_[np.subtract(box.start, window.start), np.subtract(window.stop, box.stop)]
            voxels = patch[box.get_relative_slices(window)]
            patch[...] = np.pad(voxels, [(0, 0), *widths], self._padding_mode)


def _copy_block(source: Volume, destination: ArrayVolume | ScratchVolume, box: Box) -> None:
    if isinstance(destination, ArrayVolume):
        source.read_into(box, destination.voxels[box.slices])
    else:
        destination.write_block(box, source.read(box))
