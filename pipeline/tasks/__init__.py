"""The learning tasks. Importing this package does not load torch."""

__lazy_modules__ = ["pipeline.models.model_file"]

from pipeline.core.volume import Role
from pipeline.models.model_file import TargetSpec
from pipeline.tasks.base import Task
from pipeline.tasks.segmentation import SegmentationTask
from pipeline.tasks.synthesis import SynthesisTask

__all__ = ["Task", "create_task", "get_task_class"]

_TASK_CLASSES: tuple[type[Task], ...] = (SegmentationTask, SynthesisTask)


def get_task_class(role: Role) -> type[Task]:
    """Return the class of the task whose targets and predictions have `role`."""
    return next(task_class for task_class in _TASK_CLASSES if task_class.role == role)


def create_task(target: TargetSpec) -> Task:
    """Return the task whose stored form is `target`."""
    return get_task_class("label" if target.class_by_label else "image")(target)
