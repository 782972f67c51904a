"""The options that `predict` and `Predictor` have in common."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Self

from pipeline.core.errors import PipelineError
from pipeline.core.units import parse_bytes_option
from pipeline.inference.predictor import PredictionSettings
from pipeline.inference.window_plan import ManualWindows
from pipeline.io.paths import require_local_path


@dataclass(frozen=True)
class PredictionOptions:
    """The validated options that select the models and determine their results."""

    model_paths: Sequence[Path]
    member_indices: Sequence[int]
    """Indices into the members of all models, in order. An empty sequence selects all."""
    settings: PredictionSettings
    largest_component: bool | str | None
    """True means each label, and a string lists labels or unions. None selects the models'."""
    min_component_size: float | None
    """The minimum size for each label in mm³, where 0 means none. None selects the models'."""
    input_names: Mapping[str, str]
    """The values of `--input`: the name that the inputs use for a group of the model."""
    trust_code: bool
    ignore_modality: bool

    @classmethod
    def parse(
        cls,
        model: str | Path | Sequence[str | Path],
        *,
        members: Sequence[int] = (),
        combine: str = "mean",
        probabilities: bool = False,
        uncertainty: Sequence[str] = (),
        mirror: bool | str | None = None,
        largest_component: bool | str | None = None,
        min_component_size: float | None = None,
        window: Sequence[int] | None = None,
        overlap: float | None = None,
        inputs: Mapping[str, str] | None = None,
        memory_budget: str | float | None = None,
        trust_code: bool = False,
        ignore_modality: bool = False,
    ) -> Self:
        """Validate the arguments of `pipeline.predict` that have these names.

        Raises:
            PipelineError: If a value is invalid for every model.
        """
        models = [model] if isinstance(model, str | os.PathLike) else model
        if not (model_paths := list(map(require_local_path, models))):
            raise PipelineError("--model: expected at least one model file")
        for index, path in enumerate(model_paths):
            if path.resolve() in map(Path.resolve, model_paths[:index]):
                raise PipelineError(f"--model {path} is specified twice")
        if not isinstance(inputs, Mapping | None):
            raise PipelineError(f"inputs={inputs!r}: expected a dict, such as {{'CT_image': 'CT'}}")
        budget_bytes = None
        if memory_budget is not None:
            budget_bytes = parse_bytes_option("--memory-budget", memory_budget)
        settings = PredictionSettings(
            combine_rule=combine,
            map_names=list(dict.fromkeys(["probabilities"] * probabilities + list(uncertainty))),
            mirror_axes=None if mirror is None else _parse_mirror_axes(mirror),
            manual_windows=_parse_windows(window, overlap),
            budget_bytes=budget_bytes,
        )
        return cls(
            model_paths=model_paths,
            member_indices=sorted(set(members)),
            settings=settings,
            largest_component=_parse_largest_component(largest_component),
            min_component_size=_parse_min_component_size(min_component_size),
            input_names=dict(inputs or {}),
            trust_code=trust_code,
            ignore_modality=ignore_modality,
        )

    def describe_result_options(self) -> dict[str, object]:
        """Return the JSON value of each option that changes a prediction, by command-line name."""
        windows = self.settings.manual_windows
        return {
            "member": list(self.member_indices),
            "combine": self.settings.combine_rule,
            "mirror": ["zyx"[axis] for axis in self.settings.mirror_axes or ()],
            "largest-component": self.largest_component or False,
            "min-component-size": self.min_component_size or None,
            "window": list(windows.size) if windows and windows.size else None,
            "overlap": windows.overlap if windows else None,
        }


def _parse_mirror_axes(mirror: bool | str) -> list[int]:
    axis_names = mirror.lower().replace(",", "") if isinstance(mirror, str) else "zyx" * mirror
    if not set(axis_names) <= set("zyx"):
        raise PipelineError(f"--mirror-axes {mirror}: expected a subset of zyx, such as zy")
    return sorted(set(map("zyx".index, axis_names)))


def _parse_largest_component(value: object) -> bool | str | None:
    if value is None or isinstance(value, str):
        return value
    if value not in (True, False):
        raise PipelineError(
            f"largest_component={value!r}: expected True, False, None, or a string such as "
            "'foreground' or '1,3'"
        )
    return bool(value)


def _parse_min_component_size(size: float | None) -> float | None:
    if size is not None and not (isinstance(size, Real) and 0 <= float(size) < math.inf):
        raise PipelineError(f"--min-component-size {size}: expected a volume of at least 0 mm³")
    return size if size is None else float(size)


def _parse_windows(window: Sequence[int] | None, overlap: float | None) -> ManualWindows | None:
    if window is None and overlap is None:
        return None
    if window is not None:
        lengths: list[object] = list(window) if hasattr(window, "__len__") else []
        if len(lengths) != 3 or not all(isinstance(n, Integral) and int(n) > 0 for n in lengths):
            raise PipelineError(f"--window {window}: expected 3 positive integers, for z, y and x")
        window = tuple(map(int, window))
    if overlap is None:
        return ManualWindows(window)
    if not (isinstance(overlap, Real) and 0 <= float(overlap) < 1):
        raise PipelineError(f"--overlap {overlap}: expected a fraction of at least 0 and below 1")
    return ManualWindows(window, float(overlap))
