"""Fixtures for all tests."""

import os
import sys
from pathlib import Path

import pytest
from helpers import write_dataset
from servers import LOOPBACK_ADDRESS, find_free_port

import pipeline
from pipeline.cli import main

# These apply to the entire session, so that a thread that outlives its test still uses loopback.
for variable_name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[variable_name]
os.environ |= {
    "AWS_ENDPOINT_URL": f"http://{LOOPBACK_ADDRESS}:{find_free_port()}",
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_REGION": "us-east-1",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "no_proxy": LOOPBACK_ADDRESS,
}
# With this variable, `init` neither times the device nor uses the cache, also in a subprocess.
os.environ["PIPELINE_SPEED"] = "74"
# Importing openvino sends a usage event through this package. If its import fails, a stub is used.
sys.modules["openvino_telemetry"] = None


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def store(tmp_path):
    return pipeline.prepare(write_dataset(tmp_path / "dataset"))


@pytest.fixture
def cli(monkeypatch, capsys):
    """A function that runs a command and returns its exit code or error message, and stdout."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["pipeline", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code or 0, capsys.readouterr().out

    return run_command


@pytest.fixture
def public_data():
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("requires the public datasets in ../shared/data")
    return directory
