"""Finds every error of a config that has failed, so that one run reports them all.

A valid config never reaches the search, so its classes are instantiated only once.
"""

# A file that is missing or cannot be parsed is reported without importing torch.
__lazy_modules__ = ["pipeline.training.component_checks"]

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pipeline.config.loading import format_config_errors, read_config
from pipeline.core.errors import ErrorCollector, MultipleErrors, PipelineError
from pipeline.training.component_checks import check_components


@contextmanager
def report_all_errors(config_path: Path, overrides: Mapping[str, Any] | None) -> Iterator[None]:
    """Add the other errors of the config at `config_path` to an error that the block raises."""
    try:
        yield
    except PipelineError as error:
        if type(error) not in (PipelineError, MultipleErrors):  # It does not concern the config.
            raise
        errors = ErrorCollector()
        with suppress(PipelineError):  # The block has reported a file that cannot be parsed.
            if config := read_config(config_path, overrides, errors):
                check_components(config, errors)
        # The search misses an error that depends on the data, and repeats any other.
        keys = [f"{message.partition(': ')[0]}: " for message in errors.messages]
        for message in error.messages:
            if not any(key in message for key in keys):
                errors.add_message(message)
        if len(errors.messages) == 1:
            raise
        raise PipelineError(format_config_errors(config_path, errors.messages)) from error
