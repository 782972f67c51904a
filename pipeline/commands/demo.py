"""The `pipeline demo` command."""

import logging
import shlex
import shutil
from importlib.resources import files
from pathlib import Path

from pipeline.commands.evaluate import evaluate
from pipeline.commands.predict import predict
from pipeline.commands.prepare import prepare
from pipeline.commands.train import train
from pipeline.evaluation.figures import render_overlay
from pipeline.evaluation.matching import MatchedCases
from pipeline.example import write_phantom
from pipeline.io.files import check_output_directory
from pipeline.io.paths import require_local_path

logger = logging.getLogger(__name__)

_PHANTOM_COUNT, _HELD_OUT_CASES = 20, "16:20"
_MARKER_FILE_NAME = ".pipeline-demo"


def demo(output_directory: str | Path = "pipeline-demo") -> float:
    """Write a dataset of phantoms, then run `prepare`, `train`, `predict` and `evaluate` on it.

    Args:
        output_directory: The directory for the dataset, the config and all results. A config from
            an earlier run is reused, including any edits.

    Returns:
        The mean Dice on the held-out phantoms.

    Raises:
        PipelineError: If `output_directory` is not empty and was not created by this command.
    """
    root = require_local_path(output_directory)
    check_output_directory(root, _MARKER_FILE_NAME)
    root.mkdir(parents=True, exist_ok=True)
    (root / _MARKER_FILE_NAME).touch()
    dataset, config, predictions = root / "dataset", root / "Config.yml", root / "predictions"
    runs_path, logs_path = root / "Checkpoints", root / "Statistics"

    logger.info("Writing %d phantoms to %s", _PHANTOM_COUNT, dataset)
    for index in range(_PHANTOM_COUNT):
        write_phantom(dataset / f"phantom_{index:02}", seed=index)
    if not config.exists():
        config.write_bytes((files("pipeline.example") / "demo.yml").read_bytes())

    _log_command("prepare", dataset)
    prepare(dataset)
    directory_options = "--checkpoints-dir", runs_path, "--statistics-dir", logs_path
    _log_command("train", "--config", config, "-y", *directory_options)
    model_path = train(config, overwrite=True, checkpoints_dir=runs_path, statistics_dir=logs_path)
    shutil.rmtree(predictions, ignore_errors=True)
    predict_options = "--cases", _HELD_OUT_CASES, "--model", model_path, "--output", predictions
    _log_command("predict", dataset, *predict_options)
    case, *_ = predict(dataset, model_path, predictions, cases=[_HELD_OUT_CASES], trust_code=True)
    _log_command("evaluate", predictions, dataset, "--output", evaluation := root / "evaluation")
    dice = float(evaluate(predictions, dataset, evaluation)["held_out"]["mean"])

    output_paths = root / "prediction.png", evaluation / "report.html"
    matched_cases = MatchedCases.from_paths(predictions, dataset, [case], None, None)
    image_context = matched_cases.open_background_image(case, root)
    with matched_cases.open_pair(case, None, root) as pair, image_context as image:
        output_paths[0].write_bytes(render_overlay(pair, image))
    logger.info("\nThe demo reached a mean Dice of %.3f. See %s and %s", dice, *output_paths)
    return dice


def _log_command(*arguments: str | Path) -> None:
    logger.info("\n$ pipeline %s", shlex.join(map(str, arguments)))
