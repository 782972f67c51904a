"""Preprocesses a dataset with nnU-Net 2.8.1, or runs its default trainer and measures the steps.

nnU-Net imports SimpleITK, but calls it only to read and write images. The plans select its nibabel
reader, so an empty module replaces SimpleITK.
"""

import json
import multiprocessing
import os
import sys
from functools import cached_property
from pathlib import Path
from types import ModuleType

from progress_counter import get_settings
from step_measurement import configure_process, start_measurement

CONFIGURATION_NAME = "3d_fullres"


def preprocess_cases(plans, dataset_metadata, output_directory):
    from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    plans_manager = PlansManager(plans)
    configuration = plans_manager.get_configuration(CONFIGURATION_NAME)
    output_directory = output_directory / configuration.data_identifier
    output_directory.mkdir()
    case_arguments = [
        (
            str(output_directory / case_directory.name),
            [str(case_directory / "CT.nii")],
            str(case_directory / "SEG.nii"),
            plans_manager,
            configuration,
            dataset_metadata,
        )
        for case_directory in Path(get_settings()["dataset_directory"]).iterdir()
    ]
    with multiprocessing.Pool(min(8, len(os.sched_getaffinity(0)))) as pool:
        pool.starmap(DefaultPreprocessor(verbose=False).run_case_save, case_arguments)


def run_training(plans, dataset_metadata):
    """Train with the settings of `nnUNetv2_train`, in one epoch that does not end."""
    import torch
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    class MeasuredTrainer(nnUNetTrainer):
        @cached_property
        def measure_step(self):
            return start_measurement(
                super().train_step,
                lambda: None,  # Each step copies its loss to the host.
                self.copy_to_device,
                lambda: (self.network, isinstance(self.network, torch._dynamo.OptimizedModule)),
            )

        def copy_to_device(self, batch):
            targets = [target.to(self.device) for target in batch["target"]]
            return {"data": batch["data"].to(self.device), "target": targets}

        def train_step(self, batch):
            self.measure_step(batch)

    device = torch.device(get_settings()["device"])
    if device.type == "cuda":
        torch.set_num_threads(1)
        torch.set_num_interop_threads(1)
        torch.backends.cudnn.benchmark = True
    plans = plans | {"continue_training": False}
    trainer = MeasuredTrainer(plans, CONFIGURATION_NAME, "all", dataset_metadata, device)
    trainer.num_iterations_per_epoch = sys.maxsize
    trainer.run_training()


def main():
    configure_process()
    sys.modules["SimpleITK"] = ModuleType("SimpleITK")
    # This is the default before Python 3.14. It lets nnU-Net's workers share their memory.
    multiprocessing.set_start_method("fork")
    (directory,) = Path(os.environ["nnUNet_preprocessed"]).iterdir()  # noqa: SIM112
    plans = json.loads((directory / "nnUNetPlans.json").read_text())
    dataset_metadata = json.loads((directory / "dataset.json").read_text())
    if "dataset_directory" in get_settings():
        preprocess_cases(plans, dataset_metadata, directory)
    else:
        run_training(plans, dataset_metadata)


if __name__ == "__main__":
    main()
