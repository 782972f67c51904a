"""KonfAI's own example configs, which are outside the repository."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    CONFIG_DIRECTORY,
    create_phantom,
    read_metrics,
    write_dataset,
    write_sitk_image,
)

import pipeline
from pipeline import PipelineError
from pipeline.config.yaml_text import parse_yaml

EXAMPLE_DIRECTORY = Path(__file__).parents[3] / "shared/reference/konfai-examples"
pytestmark = pytest.mark.skipif(not EXAMPLE_DIRECTORY.is_dir(), reason="requires ../shared")

# These settings only shorten the run.
SHORT_RUN_OVERRIDES = {"Trainer.epochs": 1} | {
    f"Trainer.{key}": False
    for key in ("tune_windows", "tune_mirroring", "tune_postprocessing", "save_validation")
}
GENERATOR_ARGUMENTS = {"in_channels": 5, "out_channels": 1, "kernel_size": 1}


def write_synthesis_dataset():
    image, labels = create_phantom(0, (2, 24, 28))
    for group, voxels in {"CT": image, "MR": 400 - image, "MASK": np.sign(labels)}.items():
        write_sitk_image(Path(f"Dataset/case0/{group}.mha"), voxels)


def read_failing_config(file_name):
    """Return the content of a synthesis example, and the keys of the errors that one run lists."""
    write_synthesis_dataset()
    shutil.copyfile(EXAMPLE_DIRECTORY / "Synthesis" / file_name, "Config.yml")
    with pytest.raises(PipelineError) as error_info:
        pipeline.train("Config.yml")
    keys = {line.partition(": ")[0] for line in str(error_info.value).split("\n- ")[1:]}
    return parse_yaml(Path("Config.yml").read_text())["Trainer"], keys


def rename_output(network, old_name, new_name):
    network["outputs_criterions"][new_name] = network["outputs_criterions"].pop(old_name)


def remove_perceptual_loss(network):
    targets = network["outputs_criterions"]["output"]["targets_criterions"]
    del targets["CT"]["criterions_loader"]["SAM_Perceptual"]


def train_and_read_metrics(trainer_config):
    pipeline.train("Config.yml", {"Trainer": trainer_config} | SHORT_RUN_OVERRIDES, cpu=1)
    return read_metrics(trainer_config["train_name"])[-1]


def test_segmentation_example_trains_beside_our_network_file():
    shutil.copyfile(EXAMPLE_DIRECTORY / "Segmentation/Config.yml", "Config.yml")
    shutil.copy(CONFIG_DIRECTORY / "UNet.yml", ".")
    write_dataset(Path("Dataset"), 2, shape=(1, 24, 28))
    assert pipeline.train("Config.yml", SHORT_RUN_OVERRIDES, cpu=1).is_file()
    assert read_metrics("SEG_BASELINE")[-1]["train/SEG/CrossEntropyLoss"] > 0


def test_synthesis_example_trains_after_the_listed_changes():
    trainer_config, keys = read_failing_config("Config.yml")
    output_key = "Trainer.Model.UNetpp5.outputs_criterions.Head:Tanh"
    assert keys == {
        "Trainer.Model.classpath",
        output_key,
        f"{output_key}.targets_criterions.CT.criterions_loader.SAM_Perceptual",
        "Trainer.data_log",
    }
    network = trainer_config["Model"]["UNetpp5"] | GENERATOR_ARGUMENTS
    trainer_config["Model"] = {"classpath": "torch.nn:Conv2d", "Conv2d": network}
    rename_output(network, "Head:Tanh", "output")
    remove_perceptual_loss(network)
    trainer_config["data_log"][2] = "output/IMAGES/5"
    metrics = train_and_read_metrics(trainer_config)
    assert metrics["train/CT/MAE"] == pytest.approx(metrics["train/CT/L1Loss"])
    assert metrics["train/CT;MASK/MAE"] > 0


def test_gan_example_trains_after_the_listed_changes():
    trainer_config, keys = read_failing_config("Config_GAN.yml")
    generator_key = "Trainer.Model.Gan.UNetpp5"
    discriminator_key = "Trainer.Model.Gan.Discriminator"
    output_key = f"{generator_key}.outputs_criterions.Generator_A_to_B:;accu;Head:Tanh"
    assert keys == {
        "Trainer.Model.classpath",
        generator_key,
        discriminator_key,
        output_key,
        f"{output_key}.targets_criterions.CT.criterions_loader.SAM_Perceptual",
        f"{generator_key}.outputs_criterions.Discriminator_pB:Head:Conv",
        f"{discriminator_key}.outputs_criterions.Discriminator_B:Head:Conv",
        f"{discriminator_key}.outputs_criterions.Discriminator_pB_detach:Head:Conv",
        "Trainer.Dataset.groups_src.CT.groups_dest.CT.is_input",
        "Trainer.data_log",
    }
    generator, discriminator = trainer_config["Model"]["Gan"].values()
    generator |= GENERATOR_ARGUMENTS
    discriminator |= {"in_channels": 1, "out_channels": 1, "kernel_size": 4, "stride": 4}
    discriminator["passes"] = {"real": ["CT"], "fake": ["output"]}
    trainer_config["Model"] = {
        "classpath": "torch.nn:Conv2d",
        "Conv2d": generator,
        "networks": {"Discriminator": {"classpath": "torch.nn:Conv3d", "Conv3d": discriminator}},
    }
    rename_output(generator, "Generator_A_to_B:;accu;Head:Tanh", "output")
    remove_perceptual_loss(generator)
    rename_output(generator, "Discriminator_pB:Head:Conv", "fake")
    rename_output(discriminator, "Discriminator_B:Head:Conv", "real")
    rename_output(discriminator, "Discriminator_pB_detach:Head:Conv", "fake")
    trainer_config["Dataset"]["groups_src"]["CT"]["groups_dest"]["CT"]["is_input"] = False
    trainer_config["data_log"][2] = "output/IMAGES/5"
    metrics = train_and_read_metrics(trainer_config)
    for name in ("fake/1", "Discriminator/real/1", "Discriminator/fake/0"):
        assert metrics[f"train/{name}/PatchGanLoss"] > 0
