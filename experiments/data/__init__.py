"""Datasets of questions: reading their files, building contexts of a given length, and locating gold evidence."""

from experiments.data.dataset import Dataset
from experiments.data.loader import open_task
from experiments.data.readers.change_detector import DataChanged
from experiments.data.task import Task

__all__ = ["DataChanged", "Dataset", "Task", "open_task"]
