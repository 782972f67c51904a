"""Commands run end to end: the modules that they import, their output, and the demo."""

import subprocess
import sys
from importlib.resources import files

from helpers import SMALL_NETWORK_ARGUMENTS, build_model_overrides, write_config, write_dataset
from matplotlib.image import imread


def run_with_import_trace(*arguments):
    """Run a command in a subprocess. Return its exit code, its stderr and the imported modules."""
    command = [sys.executable, "-X", "importtime", "-m", "pipeline", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True)
    stderr_lines = process.stderr.splitlines()
    module_names = {
        line.split("|")[-1].strip() for line in stderr_lines if line.startswith("import time")
    }
    stderr = "\n".join(line for line in stderr_lines if not line.startswith("import time"))
    return process.returncode, stderr, module_names


def test_commands_import_only_required_modules(tmp_path):
    exit_code, _, module_names = run_with_import_trace("--help")
    assert (exit_code, module_names & {"torch", "numpy", "pydantic"}) == (0, set())
    exit_code, _, module_names = run_with_import_trace(
        "prepare", write_dataset(tmp_path / "dataset")
    )
    assert (exit_code, module_names & {"torch", "dask"}) == (0, set())
    exit_code, stderr, module_names = run_with_import_trace("train", "-c", tmp_path / "missing.yml")
    assert exit_code and "missing.yml" in stderr and "torch" not in module_names
    network_overrides = build_model_overrides(
        "UNet", **SMALL_NETWORK_ARGUMENTS, channels=[4, 8], strides=[2]
    )
    exit_code, stderr, module_names = run_with_import_trace(
        "train", "-c", write_config(tmp_path, network_overrides)
    )
    assert (exit_code, module_names & {"SimpleITK", "dask", "matplotlib", "scipy.stats"}) == (
        0,
        set(),
    )
    assert stderr == ""  # There is no deprecation warning, and no "nanobind: leaked" report.


def test_unknown_key_is_reported_in_one_line(tmp_path):
    exit_code, stderr, _ = run_with_import_trace(
        "train", "--config", write_config(tmp_path), "--set", "Trainer.epoch=2"
    )
    assert exit_code == 1
    assert stderr.endswith("Trainer.epoch: unknown key. Did you mean 'epochs'?")
    assert len(stderr.splitlines()) == 1


def test_quiet_commands_print_nothing_on_success(tmp_path, cli):
    assert cli("prepare", write_dataset(tmp_path / "dataset"), "--quiet") == (0, "")
    assert cli("train", "--config", write_config(tmp_path), "--quiet") == (0, "")


def test_demo_trains_model_and_plots_prediction(tmp_path, cli):
    (demo_directory := tmp_path / "demo").mkdir()
    (demo_directory / ".pipeline-demo").touch()
    config_text = (files("pipeline.example") / "demo.yml").read_text()
    config_text = config_text.replace("epochs: 5", "epochs: 1")
    (demo_directory / "Config.yml").write_text(config_text.replace("time: 45s", "time: null"))
    exit_code, stdout = cli("demo", "demo")
    assert exit_code == 0
    assert float(stdout.split("reached a mean Dice of ")[1][:5]) > 0.5
    assert imread(demo_directory / "prediction.png").std() > 0.1
