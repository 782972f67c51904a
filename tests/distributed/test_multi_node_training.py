"""Two torchrun launchers connect over loopback. Separate working directories simulate two nodes."""

import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from helpers import (
    CONV_KEY,
    DATASET_KEY,
    create_phantom,
    load_member_weights,
    train_and_load_weights,
    write_config,
    write_sitk_image,
)
from servers import LOOPBACK_ADDRESS, find_free_port, run_module

import pipeline

BASE_OVERRIDES = {f"{DATASET_KEY}.validation": "2:4", "Trainer.epochs": 2}


@pytest.fixture
def node_directories(tmp_path, store):
    directories = [tmp_path / "node0", tmp_path / "node1"]
    for directory in directories:
        pipeline.prepare(shutil.copytree(tmp_path / "dataset", directory / "dataset"))
        write_config(directory, BASE_OVERRIDES)
    return directories


def run_on_nodes(node_directories, *arguments):
    """Run a command under torchrun on each node, and return the exit codes and the outputs."""
    rendezvous_arguments = (
        "--nnodes",
        2,
        "--master-addr",
        LOOPBACK_ADDRESS,
        "--master-port",
        find_free_port(),
    )
    command = "-m", "pipeline", *arguments, "-c", "Config.yml", "--cpu", 1
    with ExitStack() as exit_stack:
        launchers = [
            exit_stack.enter_context(
                run_module(
                    "torch.distributed.run",
                    *(
                        *rendezvous_arguments,
                        "--node-rank",
                        node_rank,
                        "--local-addr",
                        LOOPBACK_ADDRESS,
                        *command,
                    ),
                    cwd=directory,
                    env={"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    text=True,
                )
            )
            for node_rank, directory in enumerate(node_directories)
        ]
        outputs = [launcher.communicate(timeout=120)[0] for launcher in launchers]
    return [launcher.returncode for launcher in launchers], outputs


def test_training_and_resuming_on_two_nodes_equals_one_rank(tmp_path, node_directories):
    overrides = BASE_OVERRIDES | {
        f"{CONV_KEY}.schedulers": {"ConstantLR": {"factor": 1}},
        f"{CONV_KEY}.initial_weights": "initial.pt",
    }
    # Node 1 has different initial weights, which those of node 0 must replace.
    for seed, directory in zip((0, 0, 1), (tmp_path, *node_directories), strict=True):
        torch.manual_seed(seed)
        torch.save(torch.nn.Conv3d(1, 3, 1).state_dict(), directory / "initial.pt")
    expected_weights = train_and_load_weights(
        tmp_path, overrides | {f"{DATASET_KEY}.batch_size": 4}
    )
    for directory in node_directories:
        write_config(directory, overrides | {"Trainer.save_validation": True})
    exit_codes, outputs = run_on_nodes(node_directories, "train", "--set", "Trainer.epochs=1")
    assert exit_codes == [0, 0], outputs
    exit_codes, outputs = run_on_nodes(node_directories, "resume")
    assert exit_codes == [0, 0], outputs
    assert "on 2 ranks" in outputs[0]
    assert "Resuming after step 4" in outputs[0]
    actual_weights = load_member_weights(node_directories[0] / "Checkpoints/RUN/models/final.pth")
    torch.testing.assert_close(actual_weights, expected_weights, atol=1e-6, rtol=1e-4)
    assert len(list(node_directories[0].glob("Checkpoints/RUN/validation/*/SEG.mha"))) == 2
    assert not list(filter(Path.is_file, node_directories[1].glob("[CS]*/**/*")))


def test_nodes_with_different_data_or_config_are_rejected(node_directories):
    write_sitk_image(node_directories[1] / "dataset/case1/SEG.mha", create_phantom(9)[1])
    pipeline.prepare(node_directories[1] / "dataset")
    write_config(node_directories[1], BASE_OVERRIDES | {"Trainer.epochs": 3})
    exit_codes, outputs = run_on_nodes(node_directories, "train")
    assert exit_codes == [1, 1]
    for output in outputs:
        assert "SEG of case case1: rank 0 has" in output
        assert "Trainer.epochs: rank 0 has 2, rank 1 has 3" in output
    assert not (node_directories[0] / "Checkpoints").exists()
