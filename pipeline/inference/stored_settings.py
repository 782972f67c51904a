"""The mirroring and the component filters that models store, and the options that replace them."""

import logging
from collections.abc import Sequence

from pipeline.core.errors import PipelineError, suggest_name
from pipeline.inference.options import PredictionOptions
from pipeline.models.model_file import ComponentFilter, Signature, TargetSpec

logger = logging.getLogger(__name__)


class ResolvedSettings:
    """Combines `options` with the settings of the models, which apply where an option is None.

    Attributes:
        component_filters: The filters of the combined prediction.

    Raises:
        PipelineError: If an option names a label or a region that the models do not predict.
    """

    def __init__(self, options: PredictionOptions, signatures: Sequence[Signature]) -> None:
        self._options, self._signatures = options, signatures
        filter_lists = list(map(self._list_stored_filters, signatures))
        # A stored filter applies only if the held-out cases of every model support it.
        self._stored_filters = [f for f in filter_lists[0] if all(f in row for row in filter_lists)]
        self._has_dropped_filters = max(map(len, filter_lists)) > len(self._stored_filters)
        manual_filters = _create_manual_filters(options, signatures[0].dataset.target)
        self.component_filters = manual_filters + self._stored_filters

    def describe_result_options(self) -> dict[str, object]:
        """Return the JSON value of each option that changes a prediction, by command-line name."""
        stored_options = dict.fromkeys(self._describe_stored_settings(), "stored in the model")
        return self._options.describe_result_options() | stored_options

    def log_stored_settings(self) -> None:
        """Log each stored setting that is in effect, and the option that disables it."""
        for option, description in self._describe_stored_settings().items():
            argument = f"--{option} 0" if option == "min-component-size" else f"--no-{option}"
            logger.info("The model applies %s. To disable this, pass %s.", description, argument)
        if self._has_dropped_filters:
            logger.warning("Note: only the component filters that all models store are applied.")

    def _list_stored_filters(self, signature: Signature) -> list[ComponentFilter]:
        """Return the filters of `signature` that no option replaces."""
        options = self._options
        return [
            entry
            for entry in signature.component_filters
            if (options.min_component_size if entry.min_size else options.largest_component) is None
        ]

    def _describe_stored_settings(self) -> dict[str, str]:
        """Describe the stored settings that are in effect, by the option that replaces them."""
        dataset, filters = self._signatures[0].dataset, self._stored_filters
        descriptions = {
            "largest-component": dataset.describe_filters(f for f in filters if not f.min_size),
            "min-component-size": dataset.describe_filters(f for f in filters if f.min_size),
        }
        axes = sorted({axis for signature in self._signatures for axis in signature.mirror_axes})
        if axes and self._options.settings.mirror_axes is None:
            descriptions["mirror"] = "mirroring along " + "".join("zyx"[axis] for axis in axes)
        return {option: text for option, text in descriptions.items() if text}


def _create_manual_filters(options: PredictionOptions, target: TargetSpec) -> list[ComponentFilter]:
    single_labels = [[label] for label in target.list_foreground_labels()]
    unions = single_labels if options.largest_component else []
    if isinstance(options.largest_component, str):
        unions = _parse_unions(options.largest_component, target)
    filters = [ComponentFilter(labels=labels) for labels in unions]
    if min_size := options.min_component_size:
        filters += [ComponentFilter(labels=labels, min_size=min_size) for labels in single_labels]
    return filters


def _parse_unions(names: str, target: TargetSpec) -> list[list[int]]:
    """Return the labels of each comma-separated label value, region name or "foreground"."""
    labels = target.list_foreground_labels()
    unions = {"foreground": labels, **target.scoring.regions} | {str(n): [n] for n in labels}
    try:
        return [unions[name.strip()] for name in names.split(",")]
    except KeyError as error:
        raise PipelineError(
            f"--largest-component-of {names}: the model has no label or region {error}. "
            + suggest_name(error.args[0], unions)
        ) from None
