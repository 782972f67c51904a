"""The TensorBoard images and the TensorBoard server of a run."""

import json
import re
import urllib.request
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    DATASET_KEY,
    build_model_overrides,
    create_phantom,
    train_and_load_weights,
    write_config,
)
from PIL import Image
from reference_loops import UNET_ARGUMENTS, VALIDATION_OVERRIDES
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pipeline import PipelineError
from pipeline.training.trainer import Trainer


def test_data_log_writes_images_of_groups_and_module_outputs(tmp_path, store):
    overrides = build_model_overrides("UNet", **UNET_ARGUMENTS) | {
        f"{DATASET_KEY}.Patch": {},
        f"{DATASET_KEY}.batch_size": 1,
        "Trainer.data_log": ["SEG/IMAGE/1", "CT/IMAGES/3", "output/VIDEO/1", "model:0/SIGNAL/2"],
    }
    train_and_load_weights(tmp_path, VALIDATION_OVERRIDES | overrides)
    event_accumulator = EventAccumulator("Statistics/RUN").Reload()

    def read_image(tag_prefix):
        (tag,) = (tag for tag in event_accumulator.Tags()["images"] if tag.startswith(tag_prefix))
        return Image.open(BytesIO(event_accumulator.Images(tag)[0].encoded_image_string))

    middle_slice = create_phantom(3)[1][10]
    pixels = np.array(read_image("validation/SEG").convert("L"))
    np.testing.assert_allclose(pixels, middle_slice / middle_slice.max() * 255, atol=1)
    assert read_image("train/CT").size == (3 * 29, 24)
    video = read_image("train/output")
    assert (video.format, video.size) == ("GIF", (28, 24))
    assert read_image("validation/model:0/SIGNAL").width > 100
    with pytest.raises(PipelineError, match=r"data_log: CTT: .*Did you mean 'CT'"):
        train_and_load_weights(tmp_path, {"Trainer.data_log": "CTT/IMAGE/1"})


def test_tensorboard_is_served_on_loopback_until_run_ends(
    tmp_path, store, cli, monkeypatch, capsys
):
    original_train, server_info = Trainer.train, {}
    url_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def train_and_query_server(*arguments):
        original_train(*arguments)
        url = re.search(r"http://127\.0\.0\.1:\d+/", capsys.readouterr().out)[0]
        server_info.update(json.load(url_opener.open(f"{url}data/logdir")), url=url)

    monkeypatch.setattr(Trainer, "train", train_and_query_server)
    assert cli("train", "--config", write_config(tmp_path), "-tb")[0] == 0
    assert Path(server_info["logdir"]) == Path("Statistics/RUN")
    with pytest.raises(OSError, match="refused"):
        url_opener.open(server_info["url"])
