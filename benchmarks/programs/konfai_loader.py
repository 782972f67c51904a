"""Runs the training loader of KonfAI 1.8.7 as its TRAIN command does, without a network."""

import os
import sys
from pathlib import Path

from progress_counter import count_items_until_killed


def main():
    os.environ |= {
        "KONFAI_config_file": str(Path("Config.yml").absolute()),
        "KONFAI_ROOT": "Trainer",
        "KONFAI_STATE": "TRAIN",
        "KONFAI_CONFIG_MODE": "Done",
    }
    sys.path.append(os.curdir)  # The config imports custom_transforms.py from this directory.
    import torch
    from konfai.data.data_manager import DataTrain
    from konfai.utils import budget, config, ome_zarr, runtime
    from konfai.utils.dataset import decompressed

    torch.multiprocessing.set_sharing_strategy("file_system")
    with decompressed.run_scope():
        data_manager = config.apply_config("Trainer")(DataTrain)()
        data_manager.manual_seed = 0
        data_manager.prepare()
        loaders_by_rank, *_ = data_manager.get_data(1)
        loader = loaders_by_rank[0][0]
        budget.set_per_rank_budget(data_manager.resolved_budget().work_bytes(1))
        ome_zarr.bound_chunk_cache()
        runtime.bound_allocator_growth(*data_manager.allocation_scales())
        loader.dataset.load("Train")
        assert not loader.dataset.use_cache, "Expected KonfAI to stream; lower memory_budget"
        # The first epoch computes the statistics of each case, so it is excluded as warm-up.
        count_items_until_killed(lambda: loader, lambda batch: len(batch["CT"].tensor), len(loader))


if __name__ == "__main__":
    main()
