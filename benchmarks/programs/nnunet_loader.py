"""Runs the training loader of nnU-Net 2.8.1, with default augmentation and no deep supervision."""

import os

from progress_counter import count_items_until_killed, get_settings


def main():
    settings = get_settings()
    # nnU-Net reads these variables when it is imported.
    os.environ |= settings["environment"] | {"nnUNet_n_proc_DA": str(settings["worker_count"])}

    import torch
    from nnunetv2.run.run_training import get_trainer_from_args

    trainer = get_trainer_from_args("1", "3d_fullres", "all", device=torch.device("cpu"))
    trainer.configuration_manager.configuration["patch_size"] = settings["patch_size"]
    trainer.batch_size, trainer.enable_deep_supervision = settings["batch_size"], False
    training_loader, validation_loader = trainer.get_dataloaders()
    # Stop the validation workers, which would compete for the cores.
    getattr(validation_loader, "_finish", lambda: None)()
    count_items_until_killed(lambda: [next(training_loader)], lambda batch: len(batch["data"]), 8)


if __name__ == "__main__":
    main()
