"""Tests of gradient reduction with NCCL. Each rank runs this file as a script on its own GPU."""

import copy
import os

import pytest
import torch
from rank_helpers import run_script_on_ranks
from torch import nn

from pipeline.runtime.distributed import get_rank, join_process_group
from pipeline.tasks.losses import DiceCE
from pipeline.training.data_parallel import (
    GradientReducer,
    convert_sync_batch_norm,
    create_compile_backend,
)


def compute_loss(network, images):
    return DiceCE()(network(images), (images > 0).sum(1, keepdim=True))


def check_gradients(device):
    """Compare the reduced gradients, eager and compiled, with those of the global batch."""
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    reference = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Conv2d(4, 3, 1))
    network, images = copy.deepcopy(reference).to(device), torch.randn(4, 2, 8, 8)
    compute_loss(reference, images).backward()
    with join_process_group(device):
        network = convert_sync_batch_norm(network)
        reducer = GradientReducer(list(network.parameters()), bucket_bytes=1)
        backend = create_compile_backend(bucket_bytes=1)
        for loss_function in (compute_loss, torch.compile(compute_loss, backend=backend)):
            network.zero_grad()
            loss = loss_function(network, images.chunk(2)[get_rank()].to(device))
            reducer.start_reduction()
            loss.backward()
            reducer.finish_reduction()
            for actual, expected in zip(network.parameters(), reference.parameters(), strict=True):
                torch.testing.assert_close(actual.grad.cpu(), expected.grad, atol=1e-4, rtol=1e-3)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_reduced_gradients_equal_those_of_the_global_batch(tmp_path):
    run_script_on_ranks(__file__, tmp_path)


if __name__ == "__main__":
    torch.cuda.set_device(rank_device := torch.device("cuda", int(os.environ["RANK"])))
    check_gradients(rank_device)
