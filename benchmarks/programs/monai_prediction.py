"""Predicts a directory of scans with MONAI's sliding window. The arguments are MODEL INPUT OUTPUT.

MODEL is a `BaselineModel` as JSON. The preprocessing calls torch directly, which is faster than
MONAI's transforms.
"""

import json
import math
import sys
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import SimpleITK as sitk
import torch
from baseline_network import load_network
from monai.inferers import sliding_window_inference

BATCH_VOXELS = 64**3
MIN_CHANNELS_LAST_COUNT = 8  # With fewer channels, channels-first interpolation is faster.


def resample_to_shape(volume, shape):
    if volume.shape[2:] == tuple(shape):
        return volume
    if volume.shape[1] >= MIN_CHANNELS_LAST_COUNT:
        volume = volume.contiguous(memory_format=torch.channels_last_3d)
    return torch.nn.functional.interpolate(volume, shape, mode="trilinear")


def predict_slices(network, windows):
    return network(windows.squeeze(2)).unsqueeze(2)


@torch.inference_mode()
def predict_labels(model, network, voxels, spacing):
    image = torch.from_numpy(voxels.astype(np.float32, copy=False))[None, None]
    if model["intensities"]:
        min_value, max_value, mean, std = model["intensities"]
        image.clamp_(min_value, max_value)
    else:
        mean, std = image.mean(), image.std(correction=0)
    target_spacing = np.where(model["spacing"] or 0, model["spacing"] or 0, spacing)
    shape = np.rint(np.multiply(voxels.shape, spacing) / target_spacing).astype(int)
    image = resample_to_shape(image.sub_(mean).div_(std), shape.tolist())
    batch_size = max(1, BATCH_VOXELS // math.prod(model["patch_size"]))
    predictor = partial(predict_slices, network) if model["patch_size"][0] == 1 else network
    logits = sliding_window_inference(
        image, model["patch_size"], batch_size, predictor, 0.5, "gaussian", cval=image.min().item()
    )
    # On a CPU, max(0).indices is faster than argmax(0).
    return resample_to_shape(logits, voxels.shape)[0].max(0).indices.byte().numpy()


def predict_file(model, network, scan_path, output_path):
    if scan_path.suffix == ".mha":
        scan = sitk.ReadImage(scan_path)
        voxels, spacing = sitk.GetArrayFromImage(scan), scan.GetSpacing()[::-1]
        label_image = sitk.GetImageFromArray(predict_labels(model, network, voxels, spacing))
        label_image.CopyInformation(scan)
        sitk.WriteImage(label_image, output_path)
    else:  # The spacing is from pixdim, because the sform of ACDC's scans is wrong.
        scan = nibabel.load(scan_path)
        voxels, spacing = np.asarray(scan.dataobj).T, scan.header.get_zooms()[::-1]
        labels = predict_labels(model, network, voxels, spacing)
        nibabel.save(nibabel.Nifti1Image(labels.T, scan.affine), output_path)


def main():
    model, input_directory, output_directory = json.loads(sys.argv[1]), *map(Path, sys.argv[2:])
    network = load_network(model)
    for scan_path in sorted(input_directory.iterdir()):
        predict_file(model, network, scan_path, output_directory / scan_path.name)


if __name__ == "__main__":
    main()
