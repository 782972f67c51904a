"""Runs a test module as a script on two ranks, which communicate over loopback."""

import os
import subprocess
import sys

from servers import LOOPBACK_ADDRESS, find_free_port

RANKS = (0, 1)


def run_script_on_ranks(script_path, working_directory):
    """Run the script once for each of `RANKS`, and assert that every process succeeds."""
    env = os.environ | {
        "MASTER_ADDR": LOOPBACK_ADDRESS,
        "MASTER_PORT": str(find_free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": str(len(RANKS)),
        "LOCAL_WORLD_SIZE": str(len(RANKS)),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    command = [sys.executable, script_path]
    processes = [
        subprocess.Popen(command, cwd=working_directory, env=env | {"RANK": str(rank)})
        for rank in RANKS
    ]
    try:
        for process in processes:
            assert process.wait(300) == 0
    finally:
        for process in processes:
            process.kill()
