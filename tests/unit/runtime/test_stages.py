"""Tests of the pipelined execution of cases."""

import threading
from collections import defaultdict

import pytest

from pipeline.core.errors import FatalError, PipelineError
from pipeline.runtime.stages import map_staged_cases, run_stages

CASES = list("abcdef")
STAGES = ("read", "compute", "write")
TIMEOUT_SECONDS = 120


class RecordingTask:
    """A staged task that calls `on_stage(case, stage)`, and records its threads and open cases."""

    def __init__(self, on_stage=lambda case, stage: None):
        self.on_stage, self.threads_by_stage = on_stage, defaultdict(set)
        self.open_cases, self.max_open_count = set(), 0

    def __call__(self, case, report_progress):
        self.open_cases.add(case)
        self.max_open_count = max(self.max_open_count, len(self.open_cases))
        try:
            for stage in STAGES:
                self.threads_by_stage[stage].add(threading.current_thread())
                self.on_stage(case, stage)
                if stage != "write":
                    yield
        finally:
            self.open_cases.remove(case)
        return case.upper()


def raise_at(failing_case, failing_stage, error):
    def on_stage(case, stage):
        if (case, stage) == (failing_case, failing_stage):
            raise error

    return on_stage


def test_three_cases_are_in_different_stages_at_once():
    barrier = threading.Barrier(3, timeout=TIMEOUT_SECONDS)

    def on_stage(case, stage):
        if (case, stage) in [("a", "write"), ("b", "compute"), ("c", "read")]:
            barrier.wait()

    task = RecordingTask(on_stage)
    results = map_staged_cases("", CASES, [task], overlap_stages=True).results
    assert list(results.items()) == [(case, case.upper()) for case in CASES]
    assert task.max_open_count == 3
    assert task.threads_by_stage["compute"] == {threading.current_thread()}


def test_one_case_is_open_without_overlap():
    task = RecordingTask()
    assert list(map_staged_cases("", CASES, [task], overlap_stages=False).results) == CASES
    assert run_stages(task, "g", lambda _: None) == "G"
    assert task.max_open_count == 1


@pytest.mark.parametrize("overlap_stages", [False, True])
def test_tasks_compute_concurrently_and_share_the_cases(overlap_stages):
    barrier, computed_cases = threading.Barrier(2, timeout=TIMEOUT_SECONDS), []

    def create_task():
        call_indices = iter(range(len(CASES)))

        def on_stage(case, stage):
            if stage == "compute":
                computed_cases.append(case)
                if next(call_indices) == 0:
                    barrier.wait()

        return RecordingTask(on_stage)

    tasks = [create_task(), create_task()]
    assert list(map_staged_cases("", CASES, tasks, overlap_stages).results) == CASES
    assert sorted(computed_cases) == CASES
    assert [len(task.threads_by_stage["compute"]) for task in tasks] == [1, 1]


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("overlap_stages", [False, True])
def test_user_error_fails_only_its_case(stage, overlap_stages):
    task = RecordingTask(raise_at("c", stage, PipelineError("invalid")))
    outcomes = map_staged_cases("", CASES, [task], overlap_stages)
    assert (list(outcomes.results), outcomes.errors) == (list("abdef"), {"c": "invalid"})


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("task_count", [1, 2])
@pytest.mark.parametrize("error_type", [KeyboardInterrupt, FatalError, RuntimeError])
def test_other_error_cancels_the_job_and_closes_all_cases(stage, task_count, error_type):
    previous_threads = set(threading.enumerate())
    tasks = [RecordingTask(raise_at("b", stage, error_type("cause"))) for _ in range(task_count)]
    with pytest.raises(error_type, match="cause"):
        map_staged_cases("", CASES, tasks, overlap_stages=True)
    assert not any(task.open_cases for task in tasks)
    assert set(threading.enumerate()) <= previous_threads
