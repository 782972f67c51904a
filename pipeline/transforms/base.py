"""The interface of transforms."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeline.core.errors import PipelineError
from pipeline.core.statistics import Array
from pipeline.core.volume import Role, Volume


@dataclass(frozen=True)
class Context:
    """A transform's access to the other groups of its case.

    Attributes:
        get_source: Returns a source group as it is stored.
        get_output: Returns the output of a destination group's transform chain. For any other
            name, it returns the source group.
        get_peer_input: Returns the input of the transform that has the caller's name in another
            group's chain, or that chain's output if it has no such transform.
        reference_group: The source group of the first input.
        budget_bytes: The memory that a transform may use while its chain is being built.
        lazy_parameters: The parameters that `lazy` transforms of this chain recorded for later
            transforms, by transform class.
        is_patch: Whether the volume is a patch, as it is in `patch_transforms`.
    """

    get_source: Callable[[str], Volume]
    get_output: Callable[[str], Volume]
    get_peer_input: Callable[[str], Volume]
    reference_group: str
    budget_bytes: int
    lazy_parameters: dict[type, Any] = field(default_factory=dict)
    is_patch: bool = False


@dataclass(frozen=True)
class GroupDependencies:
    """The groups whose transform chains a transform reads, and which are therefore fitted first.

    Attributes:
        outputs: The names that `apply` passes to `Context.get_output`.
        peer_inputs: The names that `apply` passes to `Context.get_peer_input`.
    """

    outputs: Sequence[str] = ()
    peer_inputs: Sequence[str] = ()


class Transform(ABC):
    """One element of a transform chain. Subclasses must implement `apply`."""

    @abstractmethod
    def apply(self, volume: Volume, context: Context) -> Volume:
        """Build the transformed view of `volume`, without reading voxels where possible.

        Args:
            volume: The output of the previous transform, or the source group.
            context: The other groups of the same case.

        Returns:
            A volume that computes a box when that box is read.
        """

    def get_dependencies(self) -> GroupDependencies | None:
        """Return the groups whose chains `apply` reads, or None if it may read any chain.

        The default is None for any user-defined `apply`, including one that overrides a built-in
        transform's, and no groups for a built-in `apply`.
        """
        is_builtin = self.apply.__module__.startswith("pipeline.transforms.")
        return GroupDependencies() if is_builtin else None

    @property
    def needs_fit(self) -> bool:
        """Whether an argument must be computed from the training cases before `apply` is called."""
        return False

    def fit(self, cases: Sequence[tuple[Volume, Context]]) -> dict[str, Any]:
        """Compute the arguments that depend on the training cases.

        Args:
            cases: This transform's input and context in each training case.

        Returns:
            JSON-compatible arguments, which override those in the config.
        """
        return {}

    def relabel(self, labels: Array) -> Array:
        """Return the output value for each of the input label values in `labels`."""
        return labels

    def undo(self, prediction: Volume) -> Volume:
        """Convert predicted values from this transform's output units to its input units.

        Each voxel of the result may depend only on the same voxel of `prediction`. Spatial
        transforms need no inverse, because the grids' affines map the positions.
        """
        return prediction


def check_volume_role(role: Role, volume: Volume) -> None:
    """Raise a PipelineError unless `volume` has `role` and is not one-hot encoded."""
    if volume.role != role:
        role_names = {"image": "an image", "label": "a label map"}
        raise PipelineError(f"expected {role_names[role]}, got {role_names[volume.role]}")
    if role == "label" and volume.is_one_hot:
        raise PipelineError("expected label values, got one-hot channels; apply before OneHot")
