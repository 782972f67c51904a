"""The step compiles as one graph and reads no value on the host, and compilation falls back."""

import pytest
import torch
from helpers import (
    CONFIG_DIRECTORY,
    CONSTANT_SGD_SETTINGS,
    CONV_KEY,
    DATASET_KEY,
    LOSSES_KEY,
    assert_identical,
    build_criteria,
    build_gan_overrides,
    build_model_overrides,
    create_phantom,
    train_and_load_weights,
    write_config,
    write_sitk_image,
)
from reference_loops import UNET_ARGUMENTS, create_trainer, override_compile_arguments
from structure_helpers import LIVER, TUMOR, write_case
from torch._subclasses import FakeTensorMode

import pipeline
from pipeline.data.device_cache import DeviceMemory
from pipeline.models.network import preserve_buffers
from pipeline.planning.budget import Hardware
from pipeline.training import compilation
from pipeline.training.compilation import is_compilation_profitable
from pipeline.training.progress import TrainingProgress

SHIPPED_CONFIG_NAMES = sorted(
    path.stem for path in CONFIG_DIRECTORY.glob("*.yml") if "Trainer:" in path.read_text()
)
MASKED_OVERRIDES = {
    f"{DATASET_KEY}.groups_src.CT.groups_dest.copy": {"is_input": False},
    f"{CONV_KEY}.ignore_label": 2,
    f"{CONV_KEY}.out_channels": 2,
    f"{CONV_KEY}.gradient_clip": 1,
    f"{CONV_KEY}.outputs_criterions": build_criteria(
        {
            "output": {
                "SEG": {"DiceCE": {}, "CrossEntropyLoss": {"group": 1}},
                "SEG;copy": {"MSELoss": {"schedulers": "CosineAnnealing"}},
            }
        }
    ),
    "Trainer.ema_decay": 0.9,
}
DROPOUT_OVERRIDES = build_model_overrides(
    "UNet", **UNET_ARGUMENTS | {"channels": [2, 2], "strides": [2]}, **CONSTANT_SGD_SETTINGS
) | {f"{DATASET_KEY}.subset": "case0"}


@pytest.fixture(
    params=[
        *SHIPPED_CONFIG_NAMES,
        *("planned_SEG", "planned_CT_image", "planned_gpu"),
        *("masked", "undrawn", "undrawn_regions"),
    ]
)
def create_config_trainer(request, tmp_path, monkeypatch):
    """A function that returns the trainer of a shipped, planned, masked or partial run."""
    for index in range(4):
        image, labels = create_phantom(index, (16, 16, 16))
        groups = {"CT": image, "SEG": labels}
        if "synthesis" in request.param or "CT_image" in request.param:
            groups = {"CT_image": image, "MR_T1_image": 400 - image}
        for group, voxels in groups.items():
            write_sitk_image(tmp_path / "dataset" / f"case{index}" / f"{group}.mha", voxels)
    store = pipeline.prepare("dataset")
    overrides = {f"{DATASET_KEY}.dataset_filenames": [str(store)]}
    if request.param == "masked":
        config_path = write_config(tmp_path, MASKED_OVERRIDES)
    elif request.param.startswith("undrawn"):
        write_case("a", {"liver": LIVER, "tumor": TUMOR}, root="partial")
        write_case("b", {"liver": LIVER}, root="partial")
        store = pipeline.prepare("partial", missing_structures="not-drawn")
        overrides = {f"{DATASET_KEY}.dataset_filenames": [str(store)]}
        regions = {"liver": [1, 3], "tumor": [3]} if "regions" in request.param else {}
        section = {f"{CONV_KEY}.regions": regions, f"{CONV_KEY}.out_channels": len(regions) or 3}
        config_path = write_config(tmp_path, section)
    elif request.param.startswith("planned"):
        hardware = Hardware("2 CPU cores", 74e9, 4 << 30, is_gpu=False, use_autocast=False)
        monkeypatch.setattr(Hardware, "from_device", lambda *_: hardware)
        options = {"target": request.param.removeprefix("planned_"), "time": "20s"}
        if request.param == "planned_gpu":
            options = {"time": "1d", "gpu_memory": "24GiB"}
            overrides |= {f"{DATASET_KEY}.batch_size": 1, f"{DATASET_KEY}.pin_memory": False}
        config_path = pipeline.init(store, **options)
    else:
        config_path = CONFIG_DIRECTORY / f"{request.param}.yml"
        depth = {"segmentation_2.5d": 1, "synthesis_gan": 12}.get(request.param, 16)
        overrides[f"{DATASET_KEY}.Patch.patch_size"] = [depth, 16, 16]
        if request.param == "synthesis_gan":  # The graph has one call of the network per slice.
            small_arguments = {"channels": [2, 2], "strides": [2], "num_res_units": 0}
            overrides |= {
                f"Trainer.Model.UNet.{key}": small_arguments[key] for key in small_arguments
            }

    def create_trainer_at_step_100(is_compiled):
        trainer = create_trainer(config_path, overrides | {"Trainer.compile": is_compiled})
        trainer.progress.step = 100  # The adversarial loss of the GAN starts at step 50.
        return trainer

    return create_trainer_at_step_100


def set_compile_backend(monkeypatch, transform_outputs=tuple, fullgraph=False):
    """Make `torch.compile` run its graphs eagerly, and return the list of those graphs."""
    graphs = []

    def compile_graph(graph, _example_inputs, **_options):
        graphs.append(graph)
        return lambda *inputs: transform_outputs(graph(*inputs))

    override_compile_arguments(monkeypatch, backend=compile_graph, fullgraph=fullgraph)
    return graphs


def test_each_phase_compiles_as_one_graph(create_config_trainer, monkeypatch, caplog):
    graphs = set_compile_backend(monkeypatch, fullgraph=True)
    trainer = create_config_trainer(is_compiled=True)
    for step in range(2):  # A new learning rate or loss weight must not cause a recompilation.
        trainer.train_step(trainer.training_loader.load_batch(step))
    trainer.read_step_results()
    assert trainer.is_compiled, caplog.text
    assert len(graphs) == len(trainer.phases)


def test_step_runs_on_fake_tensors(create_config_trainer, monkeypatch):
    # Direct calls of oneDNN, which only a CPU uses, have no kernel for fake tensors.
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    trainer = create_config_trainer(is_compiled=False)
    batch = trainer.training_loader.load_batch(0)
    with FakeTensorMode(allow_non_fake_inputs=True) as fake_mode:
        batch.update({group: fake_mode.from_tensor(tensor) for group, tensor in batch.items()})
        trainer.train_step(batch)
        assert all(phase.optimizer.torch_optimizer.state for phase in trainer.phases)
        with pytest.raises(RuntimeError, match=r"_local_scalar_dense|tolist|data-dependent"):
            trainer.read_step_results()  # This shows that a read on the host would have failed.


@pytest.mark.parametrize("overrides", [DROPOUT_OVERRIDES, build_gan_overrides(0.1, 0.002)])
def test_comparison_changes_no_weight_buffer_or_random_state(
    tmp_path, store, monkeypatch, capsys, overrides
):
    graphs = set_compile_backend(monkeypatch)
    expected_weights = train_and_load_weights(tmp_path, overrides)
    assert not graphs  # `auto` does not compile on a CPU.
    actual_weights = train_and_load_weights(tmp_path, overrides | {"Trainer.compile": True})
    assert graphs and "without compilation" not in capsys.readouterr().out
    torch.testing.assert_close(actual_weights, expected_weights)


def raise_compiler_error(_outputs):
    raise RuntimeError("no C++ compiler")


def double_values(outputs):
    return [output * 2 if output.is_floating_point() else output for output in outputs]


def double_gradients(outputs):
    return [2 * output - output.detach() if output.requires_grad else output for output in outputs]


@pytest.mark.parametrize(
    ("transform_outputs", "overrides", "expected_cause"),
    [
        (raise_compiler_error, {}, "torch.compile failed with RuntimeError: no C++ compiler"),
        (double_values, {}, "the compiled loss is"),
        (double_gradients, {}, "the compiled gradient differs from the eager one by 100%"),
        (tuple, {f"{CONV_KEY}.optimizer": {"name": "LBFGS", "max_iter": 1}}, "LBFGS reads"),
    ],
)
def test_run_continues_eagerly_and_states_cause(
    tmp_path, store, monkeypatch, capsys, transform_outputs, overrides, expected_cause
):
    overrides = overrides | {LOSSES_KEY: "CrossEntropyLoss", f"{DATASET_KEY}.subset": "case0"}
    expected_weights = train_and_load_weights(tmp_path, overrides)
    set_compile_backend(monkeypatch, transform_outputs)
    actual_weights = train_and_load_weights(tmp_path, overrides | {"Trainer.compile": True})
    output = " ".join(capsys.readouterr().out.split())
    assert output.count(f"continues without compilation, because {expected_cause}") == 1
    assert_identical(actual_weights, expected_weights)


@pytest.mark.parametrize(
    ("device_type", "progress", "member_count", "tile_count", "expected"),
    [
        ("cuda", TrainingProgress(250, 100), 1, 1, True),
        ("cpu", TrainingProgress(250, 100), 1, 1, False),
        ("mps", TrainingProgress(250, 100), 1, 1, False),
        ("cuda", TrainingProgress(250, 10), 1, 1, False),
        ("cuda", TrainingProgress(250, 10), 5, 1, True),
        ("cuda", TrainingProgress(250, 100), 1, 16, False),
        ("cuda", TrainingProgress(250, 100, max_seconds=60), 1, 1, False),
        ("cuda", TrainingProgress(250, 100, step=24000), 1, 1, False),
    ],
)
def test_auto_compiles_long_runs_on_cuda(
    monkeypatch, device_type, progress, member_count, tile_count, expected
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    device = torch.device(device_type)
    assert is_compilation_profitable(device, progress, member_count, tile_count) is expected


@pytest.mark.parametrize(
    ("free_gib", "expected"), [(10, False), (23, False), (24, True), (26, True), (79, True)]
)
def test_cuda_graphs_need_three_times_the_peak_memory(free_gib, expected):
    free_bytes, peak_bytes = free_gib << 30, 8 << 30
    assert DeviceMemory(free_bytes, peak_bytes).can_fit_cuda_graphs is expected
    cache_bytes = DeviceMemory(free_bytes, peak_bytes).cache_budget_bytes
    assert DeviceMemory(free_bytes - cache_bytes, peak_bytes).can_fit_cuda_graphs is expected


def test_reassigned_buffer_is_restored():
    layer = torch.nn.BatchNorm1d(1)
    buffer = layer.running_mean
    with preserve_buffers(torch.nn.Sequential(layer)):
        layer.running_mean = buffer.add_(1) + 1
    assert layer.running_mean is buffer
    assert buffer.item() == 0


@pytest.fixture
def create_mock_trainer(tmp_path, store, monkeypatch):
    """A function that returns a trainer whose compiled function calls `hook` on its outputs."""

    def create_trainer_with_hook(hook, overrides=None):
        def compile_function(function, **_options):
            def run_forward(inputs):
                hook(outputs := function(inputs))
                return outputs

            return run_forward

        monkeypatch.setattr(torch, "compile", compile_function)
        monkeypatch.setattr(torch.compiler, "reset", lambda: None)
        return create_trainer(write_config(tmp_path, {"Trainer.compile": True} | (overrides or {})))

    return create_trainer_with_hook


def fail_in_backward(outputs):
    outputs.group_losses[0].register_hook(raise_compiler_error)


def test_backward_failure_with_several_ranks_raises(create_mock_trainer, monkeypatch):
    trainer = create_mock_trainer(fail_in_backward)
    monkeypatch.setattr(compilation, "get_world_size", lambda: 2)
    with pytest.raises(pipeline.PipelineError, match="compile: false"):
        trainer.train_step(trainer.training_loader.load_batch(0))


@pytest.mark.parametrize(
    ("late_hook", "width"), [(fail_in_backward, 2), (raise_compiler_error, None)]
)
def test_failure_after_the_first_step_falls_back(create_mock_trainer, late_hook, width):
    trainer = create_mock_trainer(
        lambda outputs: trainer.progress.step and late_hook(outputs),
        {f"{DATASET_KEY}.Patch.patch_size": [4, 4, 0], f"{DATASET_KEY}.subset": "case0"},
    )
    trainer.train_step(batch := trainer.training_loader.load_batch(0))
    assert trainer.is_compiled
    batch.update({group: tensor[..., :width] for group, tensor in batch.items()})
    trainer.train_step(batch)
    assert not trainer.is_compiled
