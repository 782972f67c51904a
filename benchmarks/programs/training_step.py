"""Runs the training step on batches from `pipeline`'s loader or MONAI's, or on one fixed batch."""

import itertools

from progress_counter import count_items_until_killed, get_settings

from benchmarks.datasets import read_voxels
from pipeline.data.loader import Batch
from pipeline.models.devices import configure_backends, select_devices
from pipeline.runtime.resources import configure_cpu_allocator
from pipeline.strategies.ensemble import load_ensemble
from pipeline.training.builder import build_trainer


def create_batch_source(trainer, source_name):
    """Return a function that returns the batches of one epoch."""
    if source_name == "pipeline":
        return lambda: trainer.training_loader
    first_batch = trainer.training_loader.load_batch(0)
    if source_name == "fixed":
        device = trainer.graph.networks[""].device
        first_batch.update({group: tensor.to(device) for group, tensor in first_batch.items()})
        return lambda: itertools.repeat(first_batch)

    import monai_loader

    def convert_batch(monai_batch):
        batch = Batch(CT=monai_batch["CT"], SEG=monai_batch["SEG"].byte())
        batch.cuts = first_batch.cuts
        return batch

    loader = monai_loader.create_loader(**get_settings(), read_voxels=read_voxels)
    return lambda: map(convert_batch, loader)


def main():
    ensemble = load_ensemble("Config.yml", None)
    devices = select_devices(None, cpu=False)
    if devices[0].type == "cpu":
        configure_cpu_allocator()
    with configure_backends(ensemble.config.Trainer):
        trainer = build_trainer(ensemble, ensemble.members[0], devices)
        trainer.set_training_mode(True)
        iterate_batches = create_batch_source(trainer, get_settings()["source_name"])

        def run_step(batch):
            trainer.train_step(batch)
            # Otherwise, a GPU would run the enqueued steps while this process is suspended.
            trainer.read_step_results()

        count_items_until_killed(lambda: map(run_step, iterate_batches()), lambda _: 1, 3)


if __name__ == "__main__":
    main()
