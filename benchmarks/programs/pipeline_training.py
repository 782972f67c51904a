"""Runs `pipeline train`, with a subclass of its trainer that measures the steps."""

import sys
from functools import cached_property

from progress_counter import get_settings
from step_measurement import configure_process, start_measurement


def main():
    configure_process()

    from pipeline import cli
    from pipeline.runtime.lazy_monai import enable_lazy_monai
    from pipeline.runtime.resources import enable_huge_pages

    # The command makes these calls before it imports torch.
    enable_lazy_monai()
    enable_huge_pages()

    from pipeline.training import ensemble_runner

    class MeasuredTrainer(ensemble_runner.Trainer):
        @cached_property
        def measure_step(self):
            return start_measurement(
                super().train_step,
                self.read_step_results,
                self.copy_to_device,
                lambda: (self.graph.main_network.module, self.is_compiled),
            )

        def copy_to_device(self, batch):
            device = self.graph.main_network.device
            batch.update({group: tensor.to(device, copy=True) for group, tensor in batch.items()})
            return batch

        def train_step(self, batch):
            self.measure_step(batch)

    ensemble_runner.Trainer = MeasuredTrainer
    settings = get_settings()
    device_options = ["--gpu", "0"] if settings["device"] == "cuda" else ["--cpu", "1"]
    sys.argv[1:] = ["train", "--config", settings["config_path"], *device_options]
    cli.main()


if __name__ == "__main__":
    main()
