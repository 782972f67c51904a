"""CUDA tests of the computation from window outputs to finished blocks, against the CPU."""

from contextlib import closing

import numpy as np
import pytest
import torch

from pipeline.core.geometry import Grid, build_affine
from pipeline.data.chains import TransformChain
from pipeline.inference.ensembling import EnsembleCombiner, MemberOutput
from pipeline.inference.sliding_window import SlidingWindowAggregator
from pipeline.inference.tensor_cache import SpillingTensorCache
from pipeline.inference.window_plan import ManualWindows, plan_windows
from pipeline.models.model_file import TargetSpec
from pipeline.tasks.segmentation import SegmentationTask

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

NETWORK_GRID, WINDOW_SHAPE = Grid((40, 50, 60), np.eye(4)), (32, 32, 32)
LINEAR_MAPS = {
    "identity": np.eye(3),
    "scaled_permutation": 0.73 * np.array([[0, 0, 1], [1, 0, 0], [0, 1, 0]]),
    "oblique": np.array([[0.8, 0.3, 0], [-0.3, 0.8, 0.1], [0, -0.1, 0.9]]),
}


def predict_outputs(device, grid, class_count, member_count, cache_bytes=1 << 30):
    labels = [300 * index for index in range(class_count)]
    task = SegmentationTask(TargetSpec(group="SEG", channels=class_count, output_labels=labels))
    map_names = ["probabilities", "deviation", "mutual_information"] if member_count > 1 else []
    combiner = EnsembleCombiner(task, member_count, "median", map_names)
    plan = plan_windows(ManualWindows(), NETWORK_GRID.shape, WINDOW_SHAPE)
    layout, chain = (
        plan.create_layout(None, torch.device(device)),
        TransformChain("", "", False, (), ()),
    )

    def create_output(seed, cache):
        logits = np.random.default_rng(seed).normal(size=(1, *WINDOW_SHAPE, class_count))
        output = torch.from_numpy(logits).half().to(device).movedim(-1, 1)
        arguments = class_count, layout, lambda _: output, 1, cache
        return MemberOutput(SlidingWindowAggregator(NETWORK_GRID, *arguments), task, chain)

    specs = combiner.output_specs
    arrays = {name: np.zeros((specs[name].channel_count, *grid.shape)) for name in specs}
    with closing(SpillingTensorCache(cache_bytes, None)) as cache:
        outputs = [create_output(seed, cache) for seed in range(member_count)]
        for block, voxels_by_name in combiner.iter_blocks(outputs, grid):
            for name, voxels in voxels_by_name.items():
                arrays[name][block.slices] = voxels
    return arrays


@pytest.mark.parametrize(("class_count", "member_count"), [(3, 2), (13, 1)])
@pytest.mark.parametrize("map_name", LINEAR_MAPS)
def test_outputs_equal_those_of_the_cpu_for_every_cache_size(map_name, class_count, member_count):
    arguments = (
        Grid((50, 60, 70), build_affine(LINEAR_MAPS[map_name], -2)),
        class_count,
        member_count,
    )
    expected_arrays, arrays = (
        predict_outputs("cpu", *arguments),
        predict_outputs("cuda", *arguments),
    )
    np.testing.assert_equal(predict_outputs("cuda", *arguments, cache_bytes=0), arrays)
    assert (arrays.pop("") != expected_arrays[""]).mean() < 1e-4
    for name, array in arrays.items():
        np.testing.assert_allclose(array, expected_arrays[name], atol=2e-4)
