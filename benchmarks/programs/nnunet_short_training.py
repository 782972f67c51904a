"""Plans, preprocesses and trains dataset 1 with nnU-Net, for a few steps on a CPU.

    python nnunet_short_training.py SETTINGS_JSON

The settings have the fields of `benchmarks.nnunet_models.TrainingSettings`.
"""

import json
import math
import os
import sys
from pathlib import Path

import torch
from nnunetv2.experiment_planning import plan_and_preprocess_api as planning
from nnunetv2.run.run_training import get_trainer_from_args


def shrink_configuration(configuration, settings):
    """Reduce the batch, the network's width and the long axes of the patch, in place."""
    arguments = configuration["architecture"]["arch_kwargs"]
    widths, multiples = arguments["features_per_stage"], zip(*arguments["strides"], strict=True)
    arguments["features_per_stage"] = [width // settings["width_divisor"] for width in widths]
    configuration["batch_size"] = 2
    configuration["patch_size"] = [
        min(length, max(settings["max_patch_length"], math.prod(strides)))
        for length, strides in zip(configuration["patch_size"], multiples, strict=True)
    ]


def train_folds(settings):
    name, thread_count = settings["configuration"], torch.get_num_threads()
    planning.extract_fingerprints([1], num_processes=1)
    plans_name = planning.plan_experiments([1], settings["planner"])
    (plans_path,) = Path(os.environ["nnUNet_preprocessed"]).glob(f"*/{plans_name}.json")  # noqa: SIM112
    plans = json.loads(plans_path.read_text())
    planned_patch = plans["configurations"][name]["patch_size"]
    shrink_configuration(plans["configurations"][name], settings)
    plans_path.write_text(json.dumps(plans, indent=1))
    planning.preprocess([1], plans_name, [name], [1])
    torch.set_num_threads(thread_count)
    os.environ.update(nnUNet_n_proc_DA="0")  # The planner rejects this value.
    for fold in range(settings["fold_count"]):
        # In so few steps, the default SGD optimizer does not learn to predict any foreground.
        arguments = name, fold, "nnUNetTrainerAdam", plans_name
        trainer = get_trainer_from_args("1", *arguments, device=torch.device("cpu"))
        trainer.num_epochs, trainer.num_val_iterations_per_epoch = 5, 1
        trainer.num_iterations_per_epoch = settings["step_count"] // trainer.num_epochs
        trainer.run_training()
    if settings["predicts_planned_patch"]:
        plans["configurations"][name]["patch_size"] = planned_patch
        Path(trainer.output_folder_base, "plans.json").write_text(json.dumps(plans, indent=1))


if __name__ == "__main__":
    train_folds(json.loads(sys.argv[1]))
