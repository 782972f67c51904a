"""Transforms that clip and rescale intensities, and the statistics that they measure.

Statistics are per channel. They are computed once, on the first read.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal, Self

import numpy as np

from pipeline.core.errors import PipelineError
from pipeline.core.statistics import (
    Array,
    Statistics,
    compute_block_percentiles,
    compute_histogram_percentiles,
    merge_statistics,
)
from pipeline.core.volume import LazyValue, Volume, reshape_per_channel
from pipeline.transforms.base import Context, Transform, check_volume_role
from pipeline.transforms.masks import MaskGroups, build_mask, list_mask_groups
from pipeline.transforms.views import InPlaceView, PointwiseView

ChannelValues = float | list[float]
"""One number for all channels, or one number for each channel."""
_NAMED_PERCENTILES = {"min": 0.0, "median": 50.0, "max": 100.0}


def parse_percentile(text: str) -> float:
    """Convert `min`, `median`, `max` or a string such as `percentile:99.5` to a percentage."""
    prefix, _, number = text.partition(":")
    if text in _NAMED_PERCENTILES:
        return _NAMED_PERCENTILES[text]
    is_number = number.strip().replace(".", "", 1).isdecimal()
    if prefix == "percentile" and is_number and float(number) <= 100:
        return float(number)
    raise ValueError(f"expected a number, min, median, max or percentile:<0 to 100>, got '{text}'")


@dataclass(frozen=True)
class VoxelPopulation:
    """The voxels over which a transform computes its statistics.

    Attributes:
        masked_volumes: One or more volumes, each with an optional mask on the same grid.
        pool_channels: Whether the voxels of all channels are pooled into one distribution.
        exclude_zeros: Whether voxels that are 0 are excluded.
    """

    masked_volumes: Sequence[tuple[Volume, Volume | None]]
    pool_channels: bool = False
    exclude_zeros: bool = False

    def compute_statistics(self) -> list[Statistics]:
        """Return the statistics of each channel."""
        statistics = merge_statistics(
            merge_statistics(
                list(map(Statistics.from_array, block)) for block in self._iter_blocks(volume, mask)
            )
            if mask or self.exclude_zeros
            else volume.compute_statistics()
            for volume, mask in self.masked_volumes
        )
        if not statistics[0].count and not self.exclude_zeros:
            case_phrase = " in every training case" * (len(self.masked_volumes) > 1)
            raise PipelineError(f"the mask is empty{case_phrase}, so no statistics can be computed")
        return [sum(statistics, Statistics())] if self.pool_channels else statistics

    def compute_percentiles(self, percents: Sequence[float]) -> Array:
        """Return exact percentiles as (channels, percents).

        A channel without a histogram needs two additional passes over its voxels.
        """
        percentiles = [
            compute_histogram_percentiles(statistics.histogram, percents)
            if statistics.histogram
            else compute_block_percentiles(partial(self._iter_channel, index), percents)
            for index, statistics in enumerate(self.compute_statistics())
        ]
        return np.stack(percentiles)

    def _iter_channel(self, channel_index: int) -> Iterator[Array]:
        for volume, mask in self.masked_volumes:
            for block in self._iter_blocks(volume, mask):
                yield from block if self.pool_channels else [block[channel_index]]

    def _iter_blocks(self, volume: Volume, mask: Volume | None) -> Iterator[list[Array]]:
        """Yield the selected voxels of each channel, one block at a time."""
        with volume.pin_buffers():
            for box in volume.iter_blocks():
                is_inside = mask.read(box).any(axis=0) if mask else np.True_
                if not is_inside.any():
                    yield [np.empty(0)] * volume.channels
                    continue
                block = [channel[is_inside] if mask else channel for channel in volume.read(box)]
                yield [channel[channel != 0] for channel in block] if self.exclude_zeros else block


@dataclass(frozen=True, kw_only=True)
class StatisticsTransform(Transform):
    """A transform with two parameters, each of which is either fixed or measured."""

    mask: MaskGroups | None = None
    """The source group or groups whose non-zero voxels select the voxels for the statistics."""
    fill_holes: bool = False
    """Whether the regions of zeros that `mask` encloses in 3D are selected too."""
    ignore_label: int | None = None
    """A value of `mask` that is treated as 0."""
    scope: Literal["case", "dataset"] = "case"
    """`case` measures each case separately. `dataset` measures once over the training cases and
    stores the result with the model."""
    lazy: bool = False
    """Whether to measure without changing the volume. A later transform of the same class with no
    values, mask or scope uses the result."""

    _parameter_names: ClassVar[tuple[str, str]]

    def __post_init__(self) -> None:
        if self._is_fixed and (self.mask or self.scope == "dataset"):
            name_text = " and ".join(self._parameter_names)
            raise ValueError(f"mask and scope have no effect when both {name_text} are numbers")
        if self.ignore_label is not None and not self.mask:
            raise ValueError(f"ignore_label={self.ignore_label} requires `mask`")
        if self.fill_holes and not self.mask:
            raise ValueError("fill_holes=True requires `mask`")
        is_merged = self.mask and len(list_mask_groups(self.mask)) > 1
        if self.ignore_label is not None and (is_merged or self.fill_holes):
            raise ValueError(
                f"ignore_label={self.ignore_label} requires one mask group without fill_holes"
            )

    @abstractmethod
    def _measure_parameters(self, population: VoxelPopulation) -> Sequence[Any]:
        """Return both parameters per channel. The result for a fixed parameter is ignored."""

    @abstractmethod
    def _update_voxels(self, parameters: list[Array], voxels: Array) -> None:
        """Transform float32 `voxels` in place."""

    def apply(self, volume: Volume, context: Context) -> Volume:
        check_volume_role("image", volume)
        for name, values in zip(self._parameter_names, self._fixed_values, strict=True):
            if isinstance(values, list) and len(values) not in (1, volume.channels):
                raise PipelineError(f"{name}={values} does not match {volume.channels} channels")
        get_parameters = context.lazy_parameters.get(type(self))
        if get_parameters is None or self.lazy or not self.uses_lazy_parameters:
            mask = self._build_mask(volume, context)
            if context.is_patch and mask and not mask.load_voxels().any():
                mask = None  # a patch outside the mask is measured over all its voxels
            measure_volume = partial(self._compute_parameters, VoxelPopulation([(volume, mask)]))
            get_parameters = partial(LazyValue[list[Array]]().get_or_compute, measure_volume)
        if self.lazy:
            context.lazy_parameters[type(self)] = get_parameters
            return volume
        return InPlaceView(volume, lambda voxels: self._update_voxels(get_parameters(), voxels))

    @property
    def uses_lazy_parameters(self) -> bool:
        """Whether all measurement options are defaults, so a lazy transform's result applies."""
        default_transform = type(self)()
        option_names = (*self._parameter_names, "mask", "scope", "lazy")
        return all(getattr(self, name) == getattr(default_transform, name) for name in option_names)

    def copy_with_parameters(self, source: Self) -> Self:
        """Return this transform with the two parameters of `source`, an earlier lazy transform."""
        return replace(self, **{name: getattr(source, name) for name in self._parameter_names})

    @property
    def needs_fit(self) -> bool:
        return self.scope == "dataset"

    def fit(self, cases: Sequence[tuple[Volume, Context]]) -> dict[str, Any]:
        masked_volumes = [(volume, self._build_mask(volume, context)) for volume, context in cases]
        parameters = self._compute_parameters(VoxelPopulation(masked_volumes))
        values = (parameter.ravel().tolist() for parameter in parameters)
        arguments: dict[str, Any] = dict(zip(self._parameter_names, values, strict=True))
        if self.fill_holes:  # The key is otherwise absent, as in the keys of precomputed volumes.
            arguments["fill_holes"] = False
        return arguments | {"mask": None, "ignore_label": None, "scope": "case"}

    def _build_mask(self, volume: Volume, context: Context) -> Volume | None:
        if not self.mask:
            return None
        mask = build_mask(volume.grid, context, self.mask, self.fill_holes)
        label = self.ignore_label
        return PointwiseView(mask, lambda labels: labels * (labels != label)) if label else mask

    @property
    def _fixed_values(self) -> list[Any]:
        """The value of each parameter, or None if it is measured."""
        values = (getattr(self, name) for name in self._parameter_names)
        return [None if isinstance(value, str) else value for value in values]

    @property
    def _is_fixed(self) -> bool:
        return None not in self._fixed_values

    def _compute_parameters(self, population: VoxelPopulation) -> list[Array]:
        fixed_values = self._fixed_values
        measurements = fixed_values if self._is_fixed else self._measure_parameters(population)
        value_pairs = zip(fixed_values, measurements, strict=True)
        values = (measured if fixed is None else fixed for fixed, measured in value_pairs)
        return list(map(reshape_per_channel, values))


@dataclass(frozen=True, kw_only=True)
class Clip(StatisticsTransform):
    """Limit an image's values to a range."""

    min_value: ChannelValues | str = "min"
    """The lower bound: a number, one number per channel, `min`, `median`, `max`, or a percentile
    such as `percentile:0.5`."""
    max_value: ChannelValues | str = "max"
    """The upper bound, in the same forms as `min_value`."""
    margin: float = 0.0
    """Each measured bound moves outward by this fraction of the distance between the bounds."""

    _parameter_names = ("min_value", "max_value")

    def __post_init__(self) -> None:
        super().__post_init__()
        lower, upper = self._fixed_values if self._is_fixed else self._percents
        is_measured = self._fixed_values == [None, None]
        if (self._is_fixed or is_measured) and np.any(np.greater(lower, upper)):
            raise ValueError(f"min_value {self.min_value} is above max_value {self.max_value}")
        if self.margin < 0 or (self.margin and not is_measured):
            raise ValueError(f"margin={self.margin} must be >= 0 and requires two measured bounds")

    def fit(self, cases: Sequence[tuple[Volume, Context]]) -> dict[str, Any]:
        return super().fit(cases) | {"margin": 0.0}

    @property
    def uses_lazy_parameters(self) -> bool:
        return super().uses_lazy_parameters and not self.margin

    @property
    def _percents(self) -> list[Any]:
        bounds = self.min_value, self.max_value
        return [parse_percentile(bound) if isinstance(bound, str) else 0 for bound in bounds]

    def _measure_parameters(self, population: VoxelPopulation) -> Sequence[Any]:
        if set(self._percents) <= {0, 100}:
            statistics = population.compute_statistics()
            extrema = np.array([(moments.minimum, moments.maximum) for moments in statistics])
            lower, upper = (extrema[:, int(percent == 100)] for percent in self._percents)
        else:
            lower, upper = population.compute_percentiles(self._percents).T
        return lower - self.margin * (upper - lower), upper + self.margin * (upper - lower)

    def _update_voxels(self, parameters: list[Array], voxels: Array) -> None:
        lower, upper = parameters
        if self._fixed_values[1] is None:  # a fixed lower bound overrides a measured upper bound
            upper = np.maximum(lower, upper)
        voxels.clip(lower, upper, out=voxels)


@dataclass(frozen=True, kw_only=True)
class _LinearRescaling(StatisticsTransform):
    """A transform that computes (value - center) / width + shift."""

    inverse: bool = True
    """For a target, whether predictions are converted back to the original units."""

    def _compute_coefficients(self, parameters: list[Array]) -> tuple[Array, Array, float]:
        """Return the center, width and shift. By default, `parameters` are center and width."""
        return parameters[0], parameters[1], 0.0

    def _update_voxels(self, parameters: list[Array], voxels: Array) -> None:
        center, width, shift = self._compute_coefficients(parameters)
        voxels -= center
        voxels *= 1 / (width + (width == 0))  # the width of a constant image is 0
        if shift:
            voxels += shift

    def undo(self, prediction: Volume) -> Volume:
        if self.lazy or not self.inverse:
            return prediction
        if not self._is_fixed:
            raise PipelineError(
                "a prediction cannot be converted back to the target's units, because a new case "
                "has no target to compute these statistics from. Add `scope: dataset`, set "
                f"{' and '.join(self._parameter_names)}, or add `inverse: false`."
            )
        parameters = list(map(reshape_per_channel, self._fixed_values))
        center, width, shift = self._compute_coefficients(parameters)
        return PointwiseView(prediction, lambda block: (block - shift) * width + center, np.float32)


@dataclass(frozen=True, kw_only=True)
class Standardize(_LinearRescaling):
    """Subtract the mean and divide by the standard deviation."""

    mean: ChannelValues | None = None
    """The mean, for all channels or per channel. If null, it is measured."""
    std: ChannelValues | None = None
    """The standard deviation, for all channels or per channel. If null, it is measured."""

    _parameter_names = ("mean", "std")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.std is not None and np.min(self.std) <= 0:
            raise ValueError(f"std must be above 0, got {self.std}")

    def _measure_parameters(self, population: VoxelPopulation) -> Sequence[Any]:
        statistics = population.compute_statistics()
        return list(np.transpose([(moments.mean, moments.std or 1.0) for moments in statistics]))


@dataclass(frozen=True, kw_only=True)
class Normalize(_LinearRescaling):
    """Map the range [`source_min`, `source_max`] linearly to [`min_value`, `max_value`]."""

    min_value: float = -1.0
    """The lower end of the output range."""
    max_value: float = 1.0
    """The upper end of the output range."""
    source_min: ChannelValues | None = None
    """The lower end of the input range. If null, it is the measured minimum."""
    source_max: ChannelValues | None = None
    """The upper end of the input range. If null, it is the measured maximum."""

    _parameter_names = ("source_min", "source_max")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_value >= self.max_value:
            raise ValueError(f"min_value {self.min_value} is not below max_value {self.max_value}")
        if self._is_fixed and np.any(np.greater(self.source_min or 0, self.source_max or 0)):
            raise ValueError(f"source_min {self.source_min} is above source_max {self.source_max}")

    def _measure_parameters(self, population: VoxelPopulation) -> Sequence[Any]:
        statistics = population.compute_statistics()
        return list(np.transpose([(moments.minimum, moments.maximum) for moments in statistics]))

    def _compute_coefficients(self, parameters: list[Array]) -> tuple[Array, Array, float]:
        lower, upper = parameters
        return lower, (upper - lower) / (self.max_value - self.min_value), self.min_value
