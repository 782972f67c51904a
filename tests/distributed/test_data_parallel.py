"""Gradient reduction and coordination between two ranks, which communicate over loopback.

One pair of processes runs this file as a script. Each executes all `SCENARIOS`, and the tests
check the results that they save.
"""

import time
from pathlib import Path

import pytest
import torch
from rank_helpers import RANKS, run_script_on_ranks
from servers import wait_until
from torch import nn

from pipeline.core.errors import PipelineError
from pipeline.runtime.distributed import all_reduce_sum, get_rank, join_process_group
from pipeline.runtime.signals import StopFlag
from pipeline.tasks.losses import DiceCE
from pipeline.training.coordination import RankCoordinator
from pipeline.training.data_parallel import (
    GradientReducer,
    convert_sync_batch_norm,
    create_compile_backend,
)


def create_inputs(rank, shape=(2, 4)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(rank))


def create_layers(layer_count):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(layer_count)))


def create_reducer(module):
    """Return a reducer with one bucket for each parameter."""
    return GradientReducer(list(module.parameters()), bucket_bytes=1)


def get_gradients(module):
    return [parameter.grad for parameter in module.parameters()]


def count_buckets_during_backward():
    """Return, for two steps, the number of buckets launched before the first layer's backward."""
    layers, launched_counts = create_layers(4), []
    reducer = create_reducer(layers)  # The last layer is unused, and initially the first bucket.
    for _ in range(2):
        features = layers[0](create_inputs(get_rank()))
        features.register_hook(lambda _: launched_counts.append(reducer.launched_bucket_count))
        reducer.start_reduction()
        layers[1:3](features).sum().backward()
        reducer.finish_reduction()
    return launched_counts


def compute_branch_losses(layers, rank, features, pooled_features):
    """Return two losses. The ranks use layers 1 to 3 differently, and neither uses layer 4."""
    outputs = layers[1:4](features + pooled_features) if rank else layers[2](pooled_features)
    return layers[1](features).square().sum(), outputs.square().sum()


def accumulate_branch_gradients():
    """Rank 1 launches buckets before the all-reduce of its backward pass, and rank 0 after it."""
    layers, rank = create_layers(5), get_rank()
    reducer = create_reducer(layers)
    for step in range(3):
        features = layers[0](create_inputs(2 * step + rank))
        losses = compute_branch_losses(layers, rank, features, all_reduce_sum(features))
        losses[0].backward(retain_graph=True)
        if step or not rank:
            reducer.start_reduction()
        losses[1].backward()
        reducer.finish_reduction()
    return get_gradients(layers)


def backpropagate_after_last_pass():
    layers = create_layers(1)
    reducer = create_reducer(layers)
    reducer.start_reduction()
    layers(create_inputs(0)).sum().backward()
    with pytest.raises(PipelineError) as error_info:
        layers(create_inputs(0)).sum().backward()
    reducer.finish_reduction()
    return str(error_info.value)


def create_convolutions():
    torch.manual_seed(0)
    normalization = nn.BatchNorm2d(4, momentum=None)
    return nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), normalization, nn.Conv2d(4, 3, 1))


def compute_dice_loss(network, images):
    return DiceCE()(network(images), (images > 0).sum(1, keepdim=True))


def run_compiled_step():
    network = convert_sync_batch_norm(create_convolutions())
    network.to(memory_format=torch.channels_last if get_rank() else torch.contiguous_format)
    reducer, backend = create_reducer(network), create_compile_backend("aot_eager", bucket_bytes=1)
    compute_loss = torch.compile(compute_dice_loss, backend=backend, fullgraph=True)
    images, launched_counts = create_inputs(get_rank(), (2, 2, 5, 5)), []
    loss = compute_loss(network, images)
    # This hook runs between the first layer's backward pass and the accumulation of its gradient.
    for parameter in network[0].parameters():
        parameter.register_hook(lambda _: launched_counts.append(reducer.launched_bucket_count))
    reducer.start_reduction()
    loss.backward()
    reducer.finish_reduction()
    return min(launched_counts), loss.detach(), get_gradients(network), list(network.buffers())


def record_statuses():
    """Rank 1 started 100 s earlier, and receives a signal in the step with index 1."""
    stop_flag, statuses = StopFlag(), []
    coordinator = RankCoordinator(stop_flag, time.perf_counter() - 100 * get_rank())
    for index in coordinator.iterate_batches(range(4)):
        if index == 1 and get_rank():
            stop_flag.signal = 15
        statuses.append(tuple(coordinator.get_status()))
    return statuses


def start_step_before_other_rank():
    """Rank 1 remains in its first step until rank 0 is in its second. A barrier would time out."""
    coordinator, marker_path = RankCoordinator(StopFlag(), 0), Path("second_step_started")
    for index in coordinator.iterate_batches(range(3)):
        if (get_rank(), index) == (0, 1):
            marker_path.touch()
        elif (get_rank(), index) == (1, 0):
            wait_until(marker_path.exists, timeout_seconds=30)
        coordinator.get_status()
    return index


def record_read_failures():
    def read_batches(failure_index):
        for index in range(4):
            if (get_rank(), index) == (1, failure_index):
                raise OSError("cannot read")
            yield index

    results = {}
    for failure_index in (0, 3):
        coordinator, batches = RankCoordinator(StopFlag(), 0), []
        with pytest.raises((OSError, PipelineError)) as error_info:
            batches.extend(coordinator.iterate_batches(read_batches(failure_index)))
        results[failure_index] = batches, error_info.typename
    return results


SCENARIOS = (
    count_buckets_during_backward,
    accumulate_branch_gradients,
    backpropagate_after_last_pass,
    run_compiled_step,
    record_statuses,
    start_step_before_other_rank,
    record_read_failures,
)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """The return values of each scenario, in rank order."""
    directory = tmp_path_factory.mktemp("ranks")
    run_script_on_ranks(__file__, directory)
    results_by_rank = [torch.load(directory / f"{rank}.pt") for rank in RANKS]
    return dict(zip(SCENARIOS, zip(*results_by_rank, strict=True), strict=True))


def test_buckets_are_launched_before_the_backward_pass_ends(results):
    assert results[count_buckets_during_backward] == ([0, 2], [0, 2])


def test_gradients_equal_one_process_with_several_passes_and_unused_parameters(results):
    layers = create_layers(5)
    for step in range(3):
        features = [layers[0](create_inputs(2 * step + rank)) for rank in RANKS]
        losses = [compute_branch_losses(layers, i, features[i], sum(features)) for i in RANKS]
        (sum(map(sum, losses)) / 2).backward()
    assert layers[4].weight.grad is None
    for gradients in results[accumulate_branch_gradients]:
        torch.testing.assert_close(gradients, get_gradients(layers))


def test_gradient_after_its_reduction_is_rejected(results):
    for message in results[backpropagate_after_last_pass]:
        assert "shape (4, 4) received a gradient after its reduction" in message


def test_batch_norm_and_loss_compile_as_one_graph_and_equal_one_process(results):
    network = create_convolutions()
    images = torch.cat([create_inputs(rank, (2, 2, 5, 5)) for rank in RANKS])
    (loss := compute_dice_loss(network, images)).backward()
    for _, *actual in results[run_compiled_step]:
        torch.testing.assert_close(actual, [loss, get_gradients(network), list(network.buffers())])


def test_buckets_are_launched_before_a_compiled_backward_pass_ends(results):
    assert [launched_count for launched_count, *_ in results[run_compiled_step]] == [4, 4]


def test_ranks_agree_on_elapsed_time_and_stop_signal(results):
    statuses, other_statuses = results[record_statuses]
    assert statuses == other_statuses
    assert all(elapsed_seconds > 100 for elapsed_seconds, _ in statuses)
    assert [signal_number for _, signal_number in statuses] == [0, 0, 15, 15]


def test_step_starts_without_waiting_for_other_rank(results):
    assert results[start_step_before_other_rank] == (2, 2)


def test_read_failure_stops_all_ranks_before_the_same_step(results):
    assert results[record_read_failures] == (
        {0: ([], "RankCommunicationError"), 3: ([0, 1, 2], "RankCommunicationError")},
        {0: ([], "OSError"), 3: ([0, 1, 2], "OSError")},
    )


def test_one_rank_reads_no_batch_ahead_and_reports_current_status():
    stop_flag, batches = StopFlag(), iter(range(3))
    coordinator = RankCoordinator(stop_flag, time.perf_counter())
    assert next(coordinator.iterate_batches(batches)) == 0
    assert next(batches) == 1
    stop_flag.signal = 15
    assert coordinator.get_status().signal_number == 15


if __name__ == "__main__":
    with join_process_group(torch.device("cpu")):
        torch.save([scenario() for scenario in SCENARIOS], f"{get_rank()}.pt")
