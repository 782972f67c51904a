"""Install the baseline frameworks, benchmark them and `pipeline`, and update docs/performance.md.

A suite whose results exist in WORK is skipped, unless --only names it. The page's tables are
updated for the suites that have results, and its summary plot once all do. A full run needs Linux,
an idle machine, 2 hours, 16 GiB of memory and 60 GiB of disk space.

The GPU suites run only if --only names them, and `--only gpu` selects both. They need no SARCOMA,
and do not update the page.
"""

import argparse
import os
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.context import BenchmarkContext
from benchmarks.report import update_performance_page

PREDICTION_SUITE_NAMES = [
    "planned_prediction",
    "imported_prediction",
    "prediction",
    "large_prediction",
]
SUITE_NAMES = [
    *("loader", "first_epoch", "prepare", "dicom"),
    *("training", "cpu_step", "data_loading", "commands"),
    *PREDICTION_SUITE_NAMES,
    *("evaluation", "budgets", "large_volume"),
]
GPU_SUITE_NAMES = ["gpu_prediction", "gpu_training"]


def parse_path(text: str) -> Path:
    return Path(text).resolve()


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "directories",
        type=parse_path,
        nargs="*",
        metavar="DIRECTORY",
        help="SARCOMA, the source scans of the datasets, and WORK, the directory for environments, "
        "data and results. For the GPU suites alone, WORK is a new temporary directory by default",
    )
    suite_names = [*SUITE_NAMES, "gpu", *GPU_SUITE_NAMES]
    parser.add_argument("--only", action="append", choices=suite_names, help="a suite; repeatable")
    parser.add_argument(
        "--tiny", action="store_true", help="test GPU or prediction suites on tiny inputs and a CPU"
    )
    parser.add_argument("--docs", type=Path, default=Path(__file__).parents[1] / "docs")
    group = parser.add_argument_group("prediction suites")
    group.add_argument(
        "--prepare", action="store_true", help="only build the datasets and train the models"
    )
    group.add_argument("--acdc", type=parse_path, help="ACDC, with nnU-Net's splits_final.json")
    group.add_argument("--hippocampus", type=parse_path, help="the Decathlon's Task04")
    group.add_argument("--hippocampus-fold", type=parse_path, help="a file of held-out case names")
    group.add_argument(
        "--workload",
        action="append",
        choices=["acdc", "hippocampus", "body_3", "body_25"],
        help="measure only this row of planned_prediction, and keep the saved ones; repeatable",
    )
    group.add_argument(
        "--revision", default="1952358", help="the git revision that large_prediction compares with"
    )
    return parser


def run_suite(context: BenchmarkContext, suite_name: str) -> None:
    suite = import_module(f"benchmarks.suites.{suite_name}")
    if context.options.prepare:
        context.create_empty_directory("")
        suite.prepare_suite(context)
    else:
        with context.record_suite(suite_name):
            suite.run_suite(context)


def run_gpu_suites(context: BenchmarkContext, suite_names: list[str]) -> None:
    """Run every suite even if one fails, because access to a GPU may not be repeatable."""
    if not (context.is_tiny or import_module("torch").cuda.is_available()):
        sys.exit("the GPU suites require a CUDA GPU. With --tiny, they test themselves on the CPU.")
    failed_names = []
    for suite_name in suite_names:
        try:
            run_suite(context, suite_name)
        except (Exception, SystemExit) as error:
            sys.excepthook(type(error), error, error.__traceback__)
            failed_names.append(suite_name)
    print(f"\nThe results are in {context.results_directory}")
    if failed_names:
        sys.exit(f"these suites failed: {', '.join(failed_names)}")


def main() -> None:
    options = (parser := build_parser()).parse_args()
    only_names, directories = options.only or [], options.directories
    gpu_names = [name for name in GPU_SUITE_NAMES if {name, "gpu"} & set(only_names)]
    cpu_names = [name for name in only_names if name in SUITE_NAMES]
    if len(directories) > 2 or (len(directories) < 2 and (cpu_names or not gpu_names)):
        parser.error(f"expected the 2 directories SARCOMA and WORK, got {len(directories)}")
    has_other_suites = not only_names or not set(cpu_names) <= set(PREDICTION_SUITE_NAMES)
    if options.tiny and has_other_suites:
        parser.error(f"--tiny requires --only with GPU suites or {PREDICTION_SUITE_NAMES}")
    if options.prepare and (has_other_suites or gpu_names):
        parser.error(f"--prepare requires --only with suites from {PREDICTION_SUITE_NAMES}")
    # Without cached bytecode, each measured command would compile its modules again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    work_directory = directories.pop() if directories else Path(tempfile.mkdtemp("-benchmarks"))
    context = BenchmarkContext(next(iter(directories), None), work_directory, options)
    pending_names = context.find_pending_suites(SUITE_NAMES)
    for suite_name in cpu_names if only_names else pending_names:
        run_suite(context, suite_name)
    if (cpu_names or not only_names) and not (options.tiny or options.prepare):
        update_performance_page(options.docs, context.results_directory, SUITE_NAMES)
    if gpu_names:
        run_gpu_suites(context, gpu_names)


main()
