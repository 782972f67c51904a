"""The base classes of augmentations."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.random import Generator

from pipeline.core.geometry import Grid, Matrix
from pipeline.core.statistics import Array
from pipeline.core.volume import Role

Range = tuple[float, float]


class PatchFrame(NamedTuple):
    """The coordinate frame of the patch that is augmented.

    Attributes:
        grid: The grid of the patch, including the neighboring slices of a 2.5D patch.
        singleton_axes: The axes that are not spatial axes of the network's input. Augmentations
            neither rotate out of plane nor blur along them.
    """

    grid: Grid
    singleton_axes: tuple[int, ...]

    @property
    def spatial_axes(self) -> list[int]:
        return [axis for axis in range(3) if axis not in self.singleton_axes]


class GroupInfo(NamedTuple):
    """The destination group whose patch is augmented."""

    name: str
    role: Role
    is_input: bool


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """The base class of random transforms of a sample."""

    prob: float = 1.0
    """The probability that a sample is augmented."""

    range_limits: ClassVar[dict[str, Range]] = {}
    """The allowed interval of each field that is a [low, high] range."""

    def __post_init__(self) -> None:
        if not 0 <= self.prob <= 1:
            raise ValueError(f"prob must be a probability from 0 to 1, got {self.prob}")
        for name, (minimum, maximum) in self.range_limits.items():
            low, high = getattr(self, name)
            if not minimum <= low <= high <= maximum:
                raise ValueError(
                    f"{name} must be [low, high] within [{minimum}, {maximum}], got {[low, high]}"
                )

    def get_class_name(self) -> str:
        """Return the name of the class that the config refers to, for messages."""
        return type(self).__name__


@dataclass(frozen=True, kw_only=True)
class Spatial(Augmentation):
    """The base class of augmentations that move voxels.

    A subclass only draws parameters, by overriding `matrix` or `shifts`. The parameters of all of a
    sample's spatial augmentations are composed into one warp.
    """

    def matrix(self, random: Generator, frame: PatchFrame) -> Matrix:
        """Draw the linear map from offsets in the patch to offsets in the case.

        Args:
            random: The generator for every random draw.
            frame: The grid and the singleton axes of the patch.

        Returns:
            A 3 x 3 matrix that acts on z, y, x offsets in mm from the center of the patch.
        """
        return np.eye(3)

    def shifts(self, random: Generator, frame: PatchFrame) -> Array | None:
        """Draw each voxel's additional displacement.

        Args:
            random: The generator for every random draw.
            frame: The grid and the singleton axes of the patch.

        Returns:
            The displacements in mm with the axes 3, z, y, x, or None for no displacement.
        """
        return None

    @property
    def reach(self) -> tuple[float, float]:
        """The maximum scale of `matrix` and the maximum shift in mm, for the memory plan."""
        return 1.0, 0.0


@dataclass(frozen=True, kw_only=True)
class PatchAugmentation(Augmentation, ABC):
    """An augmentation that modifies a patch after it has been extracted."""

    copy_count: ClassVar[int] = 4
    """The peak memory in float32 copies of the patch, for the memory plan."""

    @abstractmethod
    def applies_to(self, group: GroupInfo) -> bool:
        """Return whether this augmentation modifies `group`."""

    @abstractmethod
    def apply(self, voxels: Array, random: Generator, frame: PatchFrame, group: GroupInfo) -> None:
        """Modify one group's patch in place.

        Args:
            voxels: The patch, in c, z, y, x order. An image is float32.
            random: The generator for every random draw. It has the same state for each group.
            frame: The grid and the singleton axes of the patch.
            group: The name and the role of the group.
        """


@dataclass(frozen=True, kw_only=True)
class Intensity(PatchAugmentation):
    """The base class of augmentations that change the values of images, but not of label maps.

    A subclass implements `apply`.
    """

    groups: list[str] | None = None
    """The images to augment. If null, all input images and no targets are augmented."""

    def applies_to(self, group: GroupInfo) -> bool:
        is_selected = group.is_input if self.groups is None else group.name in self.groups
        return is_selected and group.role == "image"
