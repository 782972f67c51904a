"""Writes results into docs/performance.md, between `<!-- name -->` and `<!-- end -->` markers."""

import json
import platform
import re
import shutil
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import psutil
from matplotlib.figure import Figure

from pipeline.runtime.resources import get_core_count

_NUMERIC_CELL_PATTERN = re.compile(r"[*\d,.%x]*")


def describe_machine() -> str:
    cpu_info = Path("/proc/cpuinfo").read_text()
    model_match = re.search(r"model name\s*: (.*)", cpu_info)
    cpu_model = model_match[1] if model_match else platform.machine()
    cpu_flags = [flag for flag in ("avx2", "avx512f", "avx512_bf16") if f" {flag} " in cpu_info]
    gpu_description = "a GPU" if Path("/dev/nvidiactl").exists() else "no GPU"
    return (
        f"{get_core_count()} cores of {cpu_model} ({', '.join(cpu_flags)}), "
        f"{psutil.virtual_memory().total / (1 << 30):.0f} GiB, {gpu_description}, "
        f"Python {platform.python_version()}, torch {version('torch')}"
    )


def format_markdown_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Format a table whose numeric columns are right-aligned."""
    text_rows = [list(map(str, row)) for row in rows]
    alignments = [
        "--:" if all(map(_NUMERIC_CELL_PATTERN.fullmatch, column)) else "---"
        for column in zip(*text_rows, strict=True)
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, alignments, *text_rows])


def replace_marked_blocks(text: str, blocks_by_name: dict[str, str]) -> str:
    for name, block in blocks_by_name.items():
        marker = f"<!-- {name} -->\n"
        start_offset = text.index(marker) + len(marker)
        end_offset = text.index("<!-- end -->", start_offset)
        text = f"{text[:start_offset]}{block}\n{text[end_offset:]}"
    return text


def update_performance_page(
    docs_directory: Path, results_directory: Path, suite_names: Sequence[str]
) -> None:
    """Write the tables of the suites that have results, and the summary if all of them do."""
    page_path = docs_directory / "performance.md"
    page_text = page_path.read_text(encoding="utf-8")
    result_paths = [results_directory / f"{name}.json" for name in suite_names]
    results_by_suite = {
        path.stem: json.loads(path.read_text()) for path in result_paths if path.exists()
    }
    blocks_by_name = {}
    for suite_name, results in results_by_suite.items():
        blocks_by_name |= results["tables"]
        if f"<!-- {suite_name} machine -->" in page_text:
            blocks_by_name[f"{suite_name} machine"] = f"Measured on {results['machine']}."
    if pending_names := [name for name in suite_names if name not in results_by_suite]:
        print(f"The summary plot is not updated. Pending suites: {', '.join(pending_names)}")
    else:
        suite_results = results_by_suite.values()
        machines = dict.fromkeys(results["machine"] for results in suite_results)
        blocks_by_name["machine"] = "; ".join(machines) + "."
        speedups = [entry for results in suite_results for entry in results["speedups"]]
        save_speedup_plot(speedups, results_directory / "ratios.png")
    page_path.write_text(replace_marked_blocks(page_text, blocks_by_name), encoding="utf-8")
    for plot_path in results_directory.glob("*.png"):
        shutil.copy(plot_path, docs_directory)
    print(f"Wrote {page_path}")


def save_speedup_plot(speedups: Sequence[tuple[str, float]], path: Path) -> None:
    titles, speedup_values = zip(*sorted(speedups, key=lambda entry: entry[1]), strict=True)
    figure = Figure(figsize=(10, 1 + 0.2 * len(titles)), layout="constrained")
    axes = figure.subplots()
    colors = [
        "#c0392b" if speedup < 1 else "#e0a030" if speedup < 2 else "#2a7d4f"
        for speedup in speedup_values
    ]
    bars = axes.barh(
        range(len(titles)), [speedup - 1 for speedup in speedup_values], left=1, color=colors
    )
    axes.bar_label(bars, [f"{speedup:.2g}" for speedup in speedup_values], padding=2, fontsize=7)
    axes.axvline(2, color="black", linestyle=":", linewidth=0.8)
    axes.set(xscale="log", xlabel="speedup over the baseline", ylim=(-1, len(titles)))
    tick_values = [0.1, 0.25, 0.5, 1, 2, 4, 10, 25]
    axes.set_xticks(tick_values, map(str, tick_values))
    axes.set_xlim(min(speedup_values) / 1.4, max(speedup_values) * 1.4)
    axes.set_yticks(range(len(titles)), titles, fontsize=7)
    figure.savefig(path, dpi=100)
