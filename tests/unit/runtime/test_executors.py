"""The thread executor. tests/distributed/test_dask.py covers the dask executor."""

import threading

import pytest

from pipeline import PipelineError
from pipeline.core.errors import FatalError
from pipeline.runtime.executors import ThreadExecutor


@pytest.mark.parametrize("worker_count", [1, 3])
def test_failed_case_does_not_affect_other_cases(worker_count):
    def convert_case(case, _report_progress):
        if case == "b":
            raise PipelineError("invalid header")
        return case.upper()

    case_results = ThreadExecutor().map_cases(
        "Test", "cba", convert_case, worker_count=worker_count
    )
    assert list(case_results.results.items()) == [("c", "C"), ("a", "A")]
    assert case_results.errors == {"b": "invalid header"}


@pytest.mark.parametrize("worker_count", [1, 3])
def test_fatal_error_propagates(worker_count):
    def raise_fatal_error(_case, _report_progress):
        raise FatalError("ambiguous role")

    with pytest.raises(FatalError, match="ambiguous role"):
        ThreadExecutor().map_cases("Test", "abc", raise_fatal_error, worker_count=worker_count)


def test_worker_limit_of_one_runs_cases_in_calling_thread():
    case_results = ThreadExecutor().map_cases(
        "Test", "abc", lambda *_: threading.get_ident(), worker_count=4, worker_limit=1
    )
    assert set(case_results.results.values()) == {threading.get_ident()}
