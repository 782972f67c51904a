"""A disk cache of the predictions of held-out cases, which the last stages of a run all need.

The selection of windows and post-processing, the scores and the validation files would otherwise
each run the networks on the same cases. An entry is named by a digest of everything that determines
its voxels, so it cannot be outdated, and all jobs of a run can share the directory.
"""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from isal import igzip, isal_zlib

from pipeline.config.instantiation import ClassResolver
from pipeline.inference.inputs import SourceVolumes
from pipeline.inference.predictor import CasePredictor, OpenCase, PredictionSettings
from pipeline.io.files import write_atomically
from pipeline.io.formats.base import ScratchVolume
from pipeline.io.store.volume import StoredVolume
from pipeline.models.model_file import ModelFile
from pipeline.runtime.executors import ProgressCallback
from pipeline.tasks.base import PRIMARY_OUTPUT

_MAX_CACHE_BYTES, _MAX_FREE_SPACE_FRACTION = 1 << 30, 0.1
_HEADER_BYTES = 8
# The stub of isal declares its error class as an instance.
_ENTRY_ERRORS = (OSError, EOFError, cast(type[Exception], isal_zlib.error))
# These fields of a signature do not affect the networks' output, except for `sources` and
# `spacings`. Those change when members are merged, so an entry's name has their effect on its case.
_EXCLUDED_FIELDS: dict[str, Any] = {
    "component_filters": True,
    "dataset": {"sources": True, "spacings": True},
    "windows": {"__all__": {"case_count", "relative_cost"}},
}


class CachingPredictor(CasePredictor):
    """Predicts stored cases, one at a time, and reuses the predictions in `cache_directory`.

    `settings` must have the defaults of all options that affect the prediction.
    An entry is a gzip file of the networks' voxel count and the prediction before post-processing.
    An entry that cannot be read or written is ignored, as is a `cache_directory` that is missing.
    """

    def __init__(
        self,
        model: ModelFile,
        resolver: ClassResolver,
        device: torch.device,
        settings: PredictionSettings,
        cache_directory: Path,
    ) -> None:
        super().__init__([(model, resolver)], device, settings)
        self._model, self._cache_directory, self._case_key = model, cache_directory, ""
        self._device_type = device.type

    @contextmanager
    def open_case(
        self, case_name: str, volumes: SourceVolumes, scratch_directory: Path | None
    ) -> Iterator[OpenCase]:
        with super().open_case(case_name, volumes, scratch_directory) as case:
            self._case_key = self._compute_case_key(case_name, volumes)
            yield case

    @contextmanager
    def predict_case(
        self,
        case: OpenCase,
        is_interleaved: bool = False,
        report_progress: ProgressCallback = lambda _: None,
    ) -> Iterator[dict[str, ScratchVolume]]:
        path = self._cache_directory / f"{self._case_key}.gz"
        # Entries are not interleaved. The writer of an interleaved format converts the layout.
        if path.exists():
            voxel_format = self.combiner.output_specs[PRIMARY_OUTPUT]
            with closing(ScratchVolume(case.grid, *voxel_format, case.scratch_directory)) as volume:
                if (voxel_count := _read_entry(path, volume)) is not None:
                    self.voxel_count += voxel_count
                    yield {PRIMARY_OUTPUT: volume}
                    return
        initial_voxel_count = self.voxel_count
        with super().predict_case(case, False, report_progress) as outputs:
            with suppress(OSError):
                _write_entry(path, outputs[PRIMARY_OUTPUT], self.voxel_count - initial_voxel_count)
            yield outputs

    @cached_property
    def _model_digest(self) -> str:
        digest = hashlib.sha256(
            repr(self._model.signature.model_dump(exclude=_EXCLUDED_FIELDS)).encode()
        )
        for value in (value for state in self._model.states for value in state.values()):
            if isinstance(value, torch.Tensor):
                values = value.detach().cpu().to_dense().contiguous().flatten()
                digest.update(values.view(torch.uint8).numpy().data)
            else:
                digest.update(repr(value).encode())
        return digest.hexdigest()

    def _compute_case_key(self, case: str, volumes: SourceVolumes) -> str:
        (preprocessor,), dataset = self.preprocessors, self._model.signature.dataset
        key_fields: list[object] = [self._model_digest, self._device_type, case]
        for group in dataset.sources:
            volume = volumes[group]
            assert isinstance(volume, StoredVolume)
            oriented_grid = preprocessor.orient_input(group, volume).grid
            key_fields += [volume.identity, oriented_grid.affine.tolist()]
        if preprocessor.get_resampled_spacing(volumes):
            key_fields.append(dataset.spacings)
        return hashlib.sha256(json.dumps(key_fields).encode()).hexdigest()


def _read_entry(path: Path, volume: ScratchVolume) -> int | None:
    """Fill `volume` and return the entry's voxel count, or return None if it is unreadable."""
    with suppress(*_ENTRY_ERRORS), igzip.open(path, "rb") as file:
        voxel_count = int.from_bytes(file.read(_HEADER_BYTES))
        volume.file.seek(0)
        shutil.copyfileobj(file, volume.file)
        volume.file.flush()
        return voxel_count if volume.file.tell() == volume.nbytes else None
    return None


def _write_entry(path: Path, volume: ScratchVolume, voxel_count: int) -> None:
    """Write an entry, unless its uncompressed size would exceed the remaining capacity."""
    free_bytes = shutil.disk_usage(path.parent).free
    used_bytes = sum(entry.stat().st_size for entry in path.parent.glob("*.gz"))
    if used_bytes + volume.nbytes <= min(_MAX_CACHE_BYTES, _MAX_FREE_SPACE_FRACTION * free_bytes):
        with write_atomically(path) as partial_path, igzip.open(partial_path, "wb", 1) as file:
            file.write(voxel_count.to_bytes(_HEADER_BYTES))
            volume.file.seek(0)
            shutil.copyfileobj(volume.file, file)
