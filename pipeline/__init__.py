"""Train networks on medical volumes of any size in bounded memory.

Each command is a function of this package. The functions are imported on first use, so that the
command line starts without torch. Messages are printed through the logger named "pipeline".
"""

__lazy_modules__ = [
    "pipeline.commands.benchmark",
    "pipeline.commands.demo",
    "pipeline.commands.evaluate",
    "pipeline.commands.export",
    "pipeline.commands.import_model",
    "pipeline.commands.init",
    "pipeline.commands.inspect",
    "pipeline.commands.loader",
    "pipeline.commands.predict",
    "pipeline.commands.predictor",
    "pipeline.commands.prepare",
    "pipeline.commands.train",
]

from pipeline.commands.benchmark import benchmark
from pipeline.commands.demo import demo
from pipeline.commands.evaluate import evaluate
from pipeline.commands.export import export
from pipeline.commands.import_model import import_model
from pipeline.commands.init import init
from pipeline.commands.inspect import inspect
from pipeline.commands.loader import loader
from pipeline.commands.predict import predict
from pipeline.commands.predictor import Predictor
from pipeline.commands.prepare import prepare
from pipeline.commands.train import resume, train
from pipeline.core.errors import PipelineError
from pipeline.runtime.logs import install_default_handler

__all__ = [
    "PipelineError",
    "Predictor",
    "benchmark",
    "demo",
    "evaluate",
    "export",
    "import_model",
    "init",
    "inspect",
    "loader",
    "predict",
    "prepare",
    "resume",
    "train",
]

install_default_handler()
