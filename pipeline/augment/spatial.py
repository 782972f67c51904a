"""The built-in spatial augmentations, which all act about the center of the patch."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from pipeline.augment.base import PatchFrame, Range, Spatial
from pipeline.core.errors import PipelineError
from pipeline.core.geometry import Matrix, expand_per_axis
from pipeline.core.statistics import Array
from pipeline.transforms.spatial import Axis


@dataclass(frozen=True, kw_only=True)
class Flip(Spatial):
    """Mirror each axis at random. Omit x if the labels distinguish left from right."""

    axes: tuple[Axis, ...] = (0, 1, 2)
    """The axes that may be mirrored: 0, 1 and 2 are z, y and x."""
    axis_prob: list[float] | None = None
    """The probabilities of mirroring z, y and x. If null, each is 0.5."""

    def __post_init__(self) -> None:
        super().__post_init__()
        probabilities = [0.5] * 3 if self.axis_prob is None else self.axis_prob
        if len(probabilities) != 3 or not all(0 <= value <= 1 for value in probabilities):
            raise ValueError(f"expected probabilities of z, y and x, got {probabilities}")

    def matrix(self, random: Generator, frame: PatchFrame) -> Matrix:
        if self.axis_prob is None:
            is_mirrored = random.integers(2, size=3) == 0
        else:
            is_mirrored = random.random(3) < self.axis_prob
        return np.diag(
            [-1.0 if is_mirrored[axis] and axis in self.axes else 1.0 for axis in range(3)]
        )


@dataclass(frozen=True, kw_only=True)
class QuarterTurn(Spatial):
    """Rotate by 0, 90, 180 or 270 degrees."""

    axes: tuple[Axis, ...] | None = None
    """The rotation axes. If null, the axis is z, or the singleton axis of a 2D patch."""

    def matrix(self, random: Generator, frame: PatchFrame) -> Matrix:
        matrix = np.eye(3)
        for axis in self.axes or frame.singleton_axes[:1] or (0,):
            if frame.singleton_axes and axis not in frame.singleton_axes:
                raise PipelineError(
                    f"QuarterTurn: a 2D patch rotates only about axis {frame.singleton_axes[0]}, "
                    f"got axes={self.axes}"
                )
            matrix = matrix @ np.rint(_build_rotation(axis, 90 * int(random.integers(4))))
        return matrix


@dataclass(frozen=True, kw_only=True)
class Rotate(Spatial):
    """Rotate in physical space, so thick slices do not shear. A 2D patch rotates in its plane."""

    degrees: float | list[float] = 30.0
    """The maximum angle in either direction, about all axes or about z, y and x."""

    def __post_init__(self) -> None:
        super().__post_init__()
        expand_per_axis("degrees", self.degrees)

    def matrix(self, random: Generator, frame: PatchFrame) -> Matrix:
        angles = random.uniform(-1, 1, 3) * self.degrees
        matrix = np.eye(3)
        for axis in frame.singleton_axes or range(3):
            matrix = matrix @ _build_rotation(axis, angles[axis])
        return matrix


def _build_rotation(axis: int, degrees: float) -> Matrix:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    i, j = (other_axis for other_axis in range(3) if other_axis != axis)
    matrix = np.eye(3)
    matrix[i, i], matrix[i, j], matrix[j, i], matrix[j, j] = cos, -sin, sin, cos
    return matrix


@dataclass(frozen=True, kw_only=True)
class Scale(Spatial):
    """Scale the patch isotropically."""

    factor: Range = (0.7, 1.4)
    """The range of the magnification. Above 1, structures appear larger."""

    range_limits = {"factor": (0.1, 10)}

    def matrix(self, random: Generator, frame: PatchFrame) -> Matrix:
        inverse_scale = 1 / random.uniform(*self.factor)
        return np.diag([inverse_scale if axis in frame.spatial_axes else 1.0 for axis in range(3)])

    @property
    def reach(self) -> tuple[float, float]:
        return max(1.0, 1 / self.factor[0]), 0.0


@dataclass(frozen=True, kw_only=True)
class Elastic(Spatial):
    """Deform smoothly, by a cubic B-spline with random control points."""

    grid_spacing: float = 32.0
    """The distance between control points, in mm."""
    max_displacement: float = 8.0
    """The maximum displacement of a control point along each axis, in mm. Below 0.4 times
    `grid_spacing`, the deformation is invertible."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.grid_spacing <= 0 or self.max_displacement < 0:
            raise ValueError(
                "expected grid_spacing > 0 and max_displacement >= 0, "
                f"got {self.grid_spacing} and {self.max_displacement}"
            )

    def shifts(self, random: Generator, frame: PatchFrame) -> Array:
        steps = np.minimum(1, frame.grid.spacing / self.grid_spacing)
        z, y, x = (
            _compute_spline_weights(np.arange(length) * step + random.random())
            for length, step in zip(frame.grid.shape, steps, strict=True)
        )
        control_points = random.uniform(-1, 1, (3, len(z.T), len(y.T), len(x.T))).astype(np.float32)
        control_points[list(frame.singleton_axes)] = 0
        plane_shifts = y @ (self.max_displacement * control_points) @ x.T
        return np.asarray(np.einsum("zk,akyx->azyx", z, plane_shifts))

    @property
    def reach(self) -> tuple[float, float]:
        return 1.0, self.max_displacement


def _compute_spline_weights(positions: Array) -> Array:
    """Return the weights as (positions, control points), for control points at -1, 0, 1, ..."""
    distances = np.abs(positions[:, None] - np.arange(-1, math.floor(positions[-1]) + 3))
    outer_terms, inner_terms = np.maximum(0, 2 - distances), np.maximum(0, 1 - distances)
    return np.asarray((outer_terms**3 - 4 * inner_terms**3) / 6, np.float32)
