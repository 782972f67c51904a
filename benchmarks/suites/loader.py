"""Measures the patches per second of `pipeline.loader` and of the baselines' loaders."""

from functools import partial

from benchmarks import configs
from benchmarks.configs import GRID_SAMPLING, RANDOM_SAMPLING, RESAMPLE, STANDARDIZE
from benchmarks.context import PIPELINE_COMMAND, BenchmarkContext, format_mebibytes, format_speedup
from benchmarks.loaders import LoaderProcessFactory
from benchmarks.throughput import measure_throughput
from pipeline.runtime.resources import get_core_count

STREAMED_LOADER_NAME = "pipeline, streamed"
CACHED_LOADER_NAME = "pipeline, cached"
DEFAULT_CHUNKS_LOADER_NAME = "pipeline, streamed, chunks for 64³"
PRIMARY_WORKLOAD = "64³"
# The values are the dataset's name, the patch size and the batch size.
WORKLOADS_BY_TITLE = {
    PRIMARY_WORKLOAD: ("body", (64, 64, 64), 2),
    "128³": ("body", (128, 128, 128), 2),
    "256²": ("body", (1, 256, 256), 16),
    "40x56x72, irregular dataset": ("irregular", (40, 56, 72), 3),
    "16³, small dataset": ("small_200", (16, 16, 16), 16),
}


def prepare_store_for_patch(
    context: BenchmarkContext, factory: LoaderProcessFactory, store_name: str
):
    """Prepare a store whose chunks divide the patch size of `factory`."""
    store_path = context.scratch_directory / f"{store_name}.zarr"
    dataset_section = configs.build_dataset_section(store_path, GRID_SAMPLING, factory.patch_size)
    config_path = configs.write_config(context.create_empty_directory("chunking"), dataset_section)
    source_directory = context.get_dataset(factory.dataset_name)
    arguments = ["prepare", source_directory, "--output", store_path, "--config", config_path]
    context.measure_command([*PIPELINE_COMMAND, *arguments])
    return store_path


def iterate_scenarios(context: BenchmarkContext, workload_title: str):
    """Yield the title and the processes of each comparison for `workload_title`."""
    factory = LoaderProcessFactory(context, *WORKLOADS_BY_TITLE[workload_title])
    default_store_path = context.prepare_store(factory.dataset_name)
    store_path = prepare_store_for_patch(context, factory, workload_title)
    is_primary, core_count = workload_title == PRIMARY_WORKLOAD, get_core_count()
    create_streamed_processes = partial(
        factory.create_pipeline_processes, STREAMED_LOADER_NAME, store_path
    )
    create_cached_processes = partial(
        factory.create_pipeline_processes, CACHED_LOADER_NAME, store_path, use_cache=True
    )

    def create_monai_processes(loader_name, worker_count, **settings):
        return factory.create_in_memory_processes(
            loader_name, "monai_loader", worker_count, **settings
        )

    def create_torchio_processes(**settings):
        create_processes = partial(factory.create_in_memory_processes, "TorchIO", "torchio_loader")
        return create_processes(0, **settings) + create_processes(core_count, **settings)

    yield "Grid", create_streamed_processes(GRID_SAMPLING) + factory.create_konfai_processes()

    processes = create_streamed_processes(RANDOM_SAMPLING) + create_cached_processes(
        RANDOM_SAMPLING
    )
    if factory.patch_size[0] == 1:
        processes += factory.create_pipeline_processes(
            DEFAULT_CHUNKS_LOADER_NAME, default_store_path, RANDOM_SAMPLING
        )
    if is_primary:
        processes += create_monai_processes("MONAI with workers", core_count, track_metadata=True)
        processes += create_torchio_processes()
    processes += create_monai_processes("MONAI", 0, track_metadata=True)
    processes += create_monai_processes("MONAI without MetaTensor", 0, track_metadata=False)
    yield "Random", processes
    if factory.dataset_name == "small_200":
        return

    processes = create_streamed_processes(RANDOM_SAMPLING, **configs.UNCONDITIONAL_AUGMENTATION)
    processes += create_cached_processes(RANDOM_SAMPLING, **configs.UNCONDITIONAL_AUGMENTATION)
    processes += create_monai_processes("MONAI", core_count, track_metadata=False, augment=True)
    if is_primary:
        processes += create_monai_processes("MONAI", 0, track_metadata=False, augment=True)
        processes += create_torchio_processes(augment=True)
    yield "Augmented", processes

    if is_primary or workload_title == "128³":
        processes = create_streamed_processes({"sampling": "random"}, **configs.NNUNET_AUGMENTATION)
        yield "nnU-Net's augmentation", processes + factory.create_nnunet_processes()
    if is_primary:
        overrides = {"image_chain": RESAMPLE | STANDARDIZE, "label_chain": RESAMPLE}
        baseline_processes = factory.create_konfai_processes(**overrides, memory_budget="1GiB")
        yield (
            "Resampled grid",
            create_streamed_processes(GRID_SAMPLING, **overrides) + baseline_processes,
        )
        overrides = {"image_chain": configs.FULL_VOLUME_TRANSFORM, "shuffle_window": 2}
        baseline_processes = factory.create_konfai_processes((0, 1, 2), **overrides)
        yield (
            "Full-volume transform",
            create_streamed_processes(GRID_SAMPLING, **overrides) + baseline_processes,
        )


def measure_rows(context: BenchmarkContext, workload_title: str):
    for scenario_title, processes in iterate_scenarios(context, workload_title):
        title = f"{scenario_title}, {workload_title}"
        throughputs = measure_throughput(processes, 20 if workload_title == PRIMARY_WORKLOAD else 5)
        patch_rates = {
            loader_name: throughput.items_per_second
            for loader_name, throughput in throughputs.items()
        }
        baseline_names = [
            loader_name for loader_name in patch_rates if not loader_name.startswith("pipeline")
        ]
        fastest_baseline = max(baseline_names, key=patch_rates.__getitem__)
        for loader_name, patch_rate in patch_rates.items():
            if loader_name in baseline_names:
                speedup_cells = [
                    format_speedup(patch_rates[pipeline_name] / patch_rate)
                    if pipeline_name in patch_rates
                    else ""
                    for pipeline_name in (STREAMED_LOADER_NAME, CACHED_LOADER_NAME)
                ]
            else:
                speedup_cells = ["", ""]
                speedup = patch_rate / patch_rates[fastest_baseline]
                context.add_speedup(f"{title}, {loader_name}, against {fastest_baseline}", speedup)
            yield [
                title if loader_name == STREAMED_LOADER_NAME else "",
                loader_name,
                f"{patch_rate:,.{0 if patch_rate > 30 else 1}f}",
                format_mebibytes(throughputs[loader_name].peak_bytes),
                *speedup_cells,
            ]


def run_suite(context: BenchmarkContext) -> None:
    header = ["Workload", "Loader", "Patches/s", "MiB", "Speedup, streamed", "Speedup, cached"]
    context.add_table("loader", header, measure_rows(context, PRIMARY_WORKLOAD))
    other_titles = (
        workload_title
        for workload_title in WORKLOADS_BY_TITLE
        if workload_title != PRIMARY_WORKLOAD
    )
    rows = (row for workload_title in other_titles for row in measure_rows(context, workload_title))
    context.add_table("other patch sizes", header, rows)
