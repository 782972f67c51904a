"""Tests of the computation from window outputs to finished blocks, against dense references."""

import numpy as np
import pytest
import torch
from scipy import ndimage, special
from scipy.spatial.transform import Rotation

from pipeline import PipelineError
from pipeline.core.geometry import Box, Grid, build_affine
from pipeline.core.windows import compute_window_weights
from pipeline.data.chains import TransformChain
from pipeline.inference import ensembling
from pipeline.inference.ensembling import EnsembleCombiner, MemberOutput
from pipeline.inference.resampling import BlockResampler
from pipeline.inference.sliding_window import SlidingWindowAggregator
from pipeline.inference.tensor_cache import SpillingTensorCache
from pipeline.models.model_file import TargetSpec
from pipeline.models.tiling import WindowLayout
from pipeline.tasks.base import compute_argmax
from pipeline.tasks.segmentation import SegmentationTask
from pipeline.tasks.synthesis import SynthesisTask
from pipeline.transforms.views import NeighborhoodView, PointwiseView

NETWORK_GRID = Grid((21, 18, 23), np.eye(4))
PERMUTATION = np.array([[0, 0, -1], [1, 0, 0], [0, -1, 0]])
OUTPUT_GRIDS = {
    "identity": NETWORK_GRID,
    "padded_permutation": Grid((25, 26, 40), build_affine(PERMUTATION, (35, -3, 22))),
    "cropped": Grid((9, 8, 10), build_affine(offset=(7, 3, 11))),
    "in_plane": Grid((21, 27, 12), build_affine(np.diag([1, 0.7, 1.9]), (0, -0.15, 0.45))),
    "scaled_permutation": Grid((30, 35, 41), build_affine(PERMUTATION * 0.73, (24.1, -3.2, 23))),
    "oblique": Grid(
        (24, 26, 28), build_affine(0.9 * Rotation.from_rotvec((0.3, 0.2, 0.5)).as_matrix(), -1.3)
    ),
}
WINDOWS = {
    "half_overlap": ((8, 8, 8), ([0, 4, 8, 12, 13], [0, 4, 8, 10], [0, 4, 8, 12, 15])),
    "uneven": ((9, 24, 12), ([0, 5, 12], [-3], [0, 11])),
    "slices": ((1, 18, 16), (range(21), [0], [0, 7])),
    "single": ((24, 24, 24), ([-1], [-3], [0])),
}
EMPTY_CHAIN = TransformChain("SEG", "SEG", False, (), ())


class RegionLayout(WindowLayout):
    """Predicts only the voxels in `region`."""

    def __init__(self, window_name, region=NETWORK_GRID.box, device="cpu"):
        window_shape, starts = WINDOWS[window_name]
        weights = torch.from_numpy(compute_window_weights(window_shape, "Gaussian"))
        super().__init__(weights.to(device), starts)
        self.region = region

    def iter_windows(self, box):
        windows = super().iter_windows(box)
        return (window for window in windows if (window & self.region).voxel_count)

    def sum_weights(self, box):
        weight_sum, region = self.weights.new_zeros(box.shape), box & self.region
        if region.voxel_count:
            weight_sum[region.get_relative_slices(box)] = super().sum_weights(region)
        return weight_sum


class RandomMember:
    """A member whose output is noise that depends on the window."""

    def __init__(self, task, layout, grid=NETWORK_GRID, seed=0):
        self.task, self.layout, self.grid, self.seed = task, layout, grid, seed
        self.batches = []

    def generate_output(self, window):
        rng = np.random.default_rng([self.seed, *np.add(window.start, 100)])
        output = rng.standard_normal((*window.shape, self.task.target.channels), np.float32)
        if self.task.target.final_activation:
            output = special.softmax(output, -1)
        return output

    def predict_windows(self, windows):
        self.batches.append(windows)
        outputs = np.stack([self.generate_output(window) for window in windows])
        return torch.from_numpy(outputs).movedim(-1, 1)

    def create_output(self, cache, chain=EMPTY_CHAIN):
        arguments = self.task.target.channels, self.layout, self.predict_windows, 3, cache
        return MemberOutput(SlidingWindowAggregator(self.grid, *arguments), self.task, chain)

    def compute_expected_output(self, grid, invert=lambda values: values):
        """Blend all windows in one array, and resample it with SciPy."""
        fill = np.reshape(self.task.get_fill_values(), (-1, 1, 1, 1))
        sums, weight_sum = np.zeros((len(fill), 60, 60, 60)), np.zeros((60, 60, 60))
        for window in self.layout.iter_windows(self.grid.box):
            slices, weights = window.add_offset((9, 9, 9)).slices, self.layout.weights.numpy()
            sums[slices] += np.moveaxis(self.generate_output(window), -1, 0) * weights
            weight_sum[slices] += weights
        values = np.tile(fill, (1, *self.grid.shape))
        slices = self.layout.region.add_offset((9, 9, 9)).slices
        values[self.layout.region.slices] = invert(sums[slices] / weight_sum[slices])
        index_map = np.linalg.inv(self.grid.affine) @ grid.affine
        positions = np.moveaxis(np.indices(grid.shape), 0, -1) @ index_map[:3, :3].T
        positions += index_map[:3, 3]
        margin = 0 if np.array_equal(index_map, index_map.round()) else 1
        is_inside = (positions >= -margin) & (positions <= np.add(self.grid.shape, margin - 1))
        coordinates = np.moveaxis(positions, -1, 0)
        resampled = [
            ndimage.map_coordinates(v, coordinates, order=1, mode="nearest") for v in values
        ]
        return np.where(is_inside.all(-1), resampled, fill)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(ensembling, "BLOCK_BYTES", 150_000)


def create_segmentation_task(class_count, **fields):
    labels = [100 * index for index in range(class_count)]
    target = TargetSpec(group="SEG", channels=class_count, output_labels=labels, **fields)
    return SegmentationTask(target)


def combine_members(members, grid, cache_bytes=1 << 30, chain=EMPTY_CHAIN, **options):
    """Return each output in full, and check that the blocks partition `grid`."""
    combiner = EnsembleCombiner(members[0].task, len(members), **options)
    specs, write_counts = combiner.output_specs, np.zeros(grid.shape)
    arrays = {name: np.zeros((specs[name].channel_count, *grid.shape)) for name in specs}
    cache = SpillingTensorCache(cache_bytes, None)
    outputs = [member.create_output(cache, chain) for member in members]
    try:
        for block, voxels_by_name in combiner.iter_blocks(outputs, grid):
            write_counts[block.slices] += 1
            for name, voxels in voxels_by_name.items():
                assert voxels.dtype == specs[name].dtype
                arrays[name][block.slices] = voxels
        assert cache.resident_bytes == 0
    finally:
        cache.close()
    assert (write_counts == 1).all()
    return arrays


@pytest.mark.parametrize("window_name", WINDOWS)
@pytest.mark.parametrize("grid_name", OUTPUT_GRIDS)
def test_image_equals_dense_blending_and_scipy_resampling(window_name, grid_name):
    task = SynthesisTask(TargetSpec(group="CT", channels=2, fill_value=-7))
    member, grid = RandomMember(task, RegionLayout(window_name)), OUTPUT_GRIDS[grid_name]
    image = combine_members([member], grid)[""]
    np.testing.assert_allclose(image, member.compute_expected_output(grid), atol=1e-4)
    windows = [window for batch in member.batches for window in batch]
    assert len(windows) == len(set(windows))
    assert all(len(batch) == 3 for batch in member.batches[:-1])


@pytest.mark.parametrize("class_count", [3, 13])
@pytest.mark.parametrize("grid_name", ["identity", "scaled_permutation", "oblique"])
def test_labels_with_a_skipped_region_do_not_depend_on_the_cache_size(class_count, grid_name):
    layout = RegionLayout("half_overlap", Box((2, 0, 9), (11, 7, 20)))
    grid = OUTPUT_GRIDS[grid_name]
    member = RandomMember(create_segmentation_task(class_count), layout)
    labels = combine_members([member], grid)[""]
    assert (labels[0] != 100 * member.compute_expected_output(grid).argmax(0)).sum() <= 1
    np.testing.assert_array_equal(combine_members([member], grid, cache_bytes=0)[""], labels)


@pytest.mark.parametrize("grid_shape", [(50, 44, 56), (70, 44, 56)])
def test_pruning_classes_does_not_change_the_labels(monkeypatch, grid_shape):
    member = RandomMember(create_segmentation_task(6), RegionLayout("uneven"))
    logits = np.zeros((30, 30, 30, 6), np.float32)
    logits[..., 0], logits[12:, 3:9, :, 2], logits[3:8, :, 15:, 4] = 1, 3, 2
    # Class 5 has the highest score only between the voxels of classes 0 and 2.
    logits[11, 3:9, :, 5], logits[12, 3:9, :, 5] = 0.9, 2.9
    member.generate_output = lambda window: logits[window.add_offset((0, 3, 0)).slices[1:]]
    grid = Grid(grid_shape, build_affine(0.41 * np.eye(3), -0.3))
    channel_counts, resample_block = set(), BlockResampler.resample_block

    def record_channels(resampler, values, *arguments):
        channel_counts.add(len(values))
        return resample_block(resampler, values, *arguments)

    monkeypatch.setattr(BlockResampler, "resample_block", record_channels)
    labels = combine_members([member], grid)[""][0]
    np.testing.assert_array_equal(labels, 100 * member.compute_expected_output(grid).argmax(0))
    assert set(np.unique(labels)) == {0, 200, 400, 500} and min(channel_counts) == 2


@pytest.mark.parametrize("combination_rule", ["mean", "median", "vote"])
def test_members_may_differ_in_grid_windows_and_activation(combination_rule):
    logit_task, grid = create_segmentation_task(3), OUTPUT_GRIDS["in_plane"]
    other_grid = Grid(NETWORK_GRID.shape, build_affine(PERMUTATION * 1.2, (21.1, 0.3, 22.2)))
    softmax_task = create_segmentation_task(3, final_activation="softmax")
    members = [
        RandomMember(logit_task, RegionLayout("half_overlap", Box((0, 0, 0), (4, 18, 23)))),
        RandomMember(softmax_task, RegionLayout("uneven"), other_grid, seed=1),
        RandomMember(logit_task, RegionLayout("slices"), seed=2),
        RandomMember(logit_task, RegionLayout("single"), seed=3),
    ]
    scores = np.stack([member.compute_expected_output(grid) for member in members])
    scores[[0, 2, 3]] = special.softmax(scores[[0, 2, 3]], 1)
    expected_scores = {
        "mean": scores.mean(0),
        "median": np.median(scores, 0),
        "vote": (scores == scores.max(1, keepdims=True)).mean(0),
    }[combination_rule]
    options = {"combination_rule": combination_rule, "map_names": ["probabilities", "deviation"]}
    arrays = combine_members(members, grid, cache_bytes=20_000, **options)
    expected_scores /= expected_scores.sum(0)
    np.testing.assert_allclose(arrays["probabilities"], expected_scores, atol=1e-4)
    np.testing.assert_allclose(arrays["deviation"][0], np.sqrt(scores.var(0).mean(0)), atol=1e-4)


def test_layout_without_windows_predicts_the_background():
    member = RandomMember(
        create_segmentation_task(3), RegionLayout("uneven", Box.from_shape((0, 0, 0)))
    )
    arrays = combine_members([member], OUTPUT_GRIDS["oblique"], map_names=["probabilities"])
    assert not member.batches
    assert not arrays[""].any()
    assert (arrays["probabilities"][0] == 1).all()


def test_cells_do_not_span_the_region_between_distant_windows():
    grid, window_shape, cell_sizes = Grid((64, 64, 64), np.eye(4)), (8, 8, 8), []

    class CornerLayout(WindowLayout):
        def iter_windows(self, box):
            windows = super().iter_windows(box)
            return (window for window in windows if window.start in ((0, 0, 0), (56, 56, 56)))

    def predict_windows(windows):
        return torch.ones(len(windows), 1, *window_shape)

    def record_cell(values, box):
        cell_sizes.append(box.voxel_count)
        return values

    layout = CornerLayout(torch.ones(window_shape), [range(0, 64, 8)] * 3)
    cache, boxes = SpillingTensorCache(1 << 30, None), list(grid.box.iter_tiles(window_shape))
    aggregator = SlidingWindowAggregator(grid, 1, layout, predict_windows, 1, cache)
    blocks = aggregator.read_boxes(boxes, torch.zeros(1, 1, 1, 1), record_cell)
    assert [block.mean().item() for block in blocks if block is not None] == [1, 1]
    assert cell_sizes == [8**3, 8**3]


class InvertingChain:
    def __init__(self, invert_prediction):
        self.invert_prediction = invert_prediction


def test_fill_value_of_an_image_is_not_inverted():
    task, grid = SynthesisTask(TargetSpec(group="CT", channels=1, fill_value=-7)), NETWORK_GRID
    member = RandomMember(task, RegionLayout("uneven", Box((2, 0, 9), (11, 7, 20))))
    chain = InvertingChain(lambda volume: PointwiseView(volume, lambda voxels: 3 * voxels + 1))
    expected_image = member.compute_expected_output(grid, lambda values: 3 * values + 1)
    image = combine_members([member], grid, chain=chain)[""]
    np.testing.assert_allclose(image, expected_image, atol=1e-4)


def test_inverse_that_reads_neighbors_is_rejected():
    member = RandomMember(SynthesisTask(TargetSpec(group="CT", channels=1)), RegionLayout("uneven"))
    chain = InvertingChain(lambda volume: NeighborhoodView(volume, lambda v, _: v, (1, 1, 1)))
    with pytest.raises(PipelineError, match="must compute each voxel from the same voxel"):
        combine_members([member], NETWORK_GRID, chain=chain)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_output_is_rejected(value):
    member = RandomMember(create_segmentation_task(3), RegionLayout("single"))
    output = np.zeros((24, 24, 24, 3), np.float32)
    output[20, 20, 20, 1] = value
    member.generate_output = lambda _: output
    with pytest.raises(PipelineError, match="NaN or infinite"):
        combine_members([member], OUTPUT_GRIDS["in_plane"])


@pytest.mark.parametrize("grid_name", ["scaled_permutation", "oblique"])
def test_blending_and_resampling_read_no_value_on_the_host(grid_name):
    """The meta device has no values, and its tensors cannot be combined with the host's."""
    layout, task = RegionLayout("single", device="meta"), create_segmentation_task(3)
    outputs = torch.empty(1, 3, *layout.window_shape, dtype=torch.bfloat16, device="meta")
    cache, fill_values = SpillingTensorCache(1 << 30, None), torch.empty(3, 1, 1, 1, device="meta")
    aggregator = SlidingWindowAggregator(NETWORK_GRID, 3, layout, lambda _: outputs, 1, cache)
    resampler = BlockResampler(NETWORK_GRID, grid := OUTPUT_GRIDS[grid_name])
    box = resampler.find_network_box(grid.box)
    (values,) = aggregator.read_boxes([box], fill_values, lambda values, _: values)
    scores = task.compute_scores(resampler.resample_block(values, box, grid.box, fill_values))
    assert task.decode_scores(scores).shape == (1, *grid.shape)


@pytest.mark.parametrize("memory_order", [(0, 1, 2, 3), (1, 0, 2, 3), (3, 2, 0, 1), (1, 2, 3, 0)])
@pytest.mark.parametrize("shape", [(5, 4, 7, 19), (3, 1, 9, 1), (1, 2, 2, 2), (4, 1, 1, 1)])
def test_argmax_equals_numpy_with_ties(shape, memory_order):
    scores = np.random.default_rng(0).integers(3, size=shape)
    tensor = torch.empty_permuted(shape, memory_order).copy_(torch.from_numpy(scores))
    np.testing.assert_array_equal(compute_argmax(tensor), scores.argmax(0))


def test_cache_spills_the_tensor_with_the_latest_use_and_restores_its_strides():
    tensors = [torch.rand(2, 3, 4).permute(2, 0, 1) for _ in range(3)]
    cache = SpillingTensorCache(2 * tensors[0].nbytes, None)
    for key, next_use in enumerate((1, 9, 5)):
        cache.put(key, tensors[key], next_use)
    assert cache.pop(0) is tensors[0]
    assert cache.pop(2) is tensors[2]
    restored_tensor = cache.pop(1)
    assert restored_tensor.stride() == tensors[1].stride()
    assert torch.equal(restored_tensor, tensors[1])
    assert cache.pop(1) is None
    cache.close()


def test_cache_reuses_file_space_for_tensors_of_other_sizes():
    cache = SpillingTensorCache(0, None)
    cache.put("resident", torch.zeros(1), next_use=0)
    for element_count in range(1 << 18, 0, -30_001):
        cache.put("spilled", tensor := torch.rand(element_count), next_use=1)
        assert torch.equal(cache.pop("spilled"), tensor)
    assert cache.file_bytes == 4 << 18
    cache.close()
