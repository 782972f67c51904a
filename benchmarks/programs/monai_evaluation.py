"""Evaluates one case with MONAI's metrics. The arguments are PREDICTION REFERENCE OUTPUT.

Each label is first cropped to its bounding box with SciPy, which MONAI's evaluators do not do.
"""

import json
import sys
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch
from monai import metrics
from scipy import ndimage

images = [sitk.ReadImage(path) for path in sys.argv[1:3]]
label_maps = [sitk.GetArrayFromImage(image) for image in images]
surface_options = {"include_background": True, "spacing": images[0].GetSpacing()[::-1]}
bounding_boxes = list(zip(*map(ndimage.find_objects, label_maps), strict=True))
scores_by_label = {}
for label in range(1, int(np.max(label_maps[1])) + 1):
    union_box = tuple(
        slice(
            min(predicted_slice.start, reference_slice.start),
            max(predicted_slice.stop, reference_slice.stop),
        )
        for predicted_slice, reference_slice in zip(*bounding_boxes[label - 1], strict=True)
    )
    label_masks = [
        torch.from_numpy(labels[union_box] == label)[None, None] for labels in label_maps
    ]
    scores = {
        "dice": metrics.compute_dice(*label_masks),
        "iou": metrics.compute_iou(*label_masks),
        "hd95": metrics.compute_hausdorff_distance(*label_masks, percentile=95, **surface_options),
        "mean_surface_distance": metrics.compute_average_surface_distance(
            *label_masks, symmetric=True, **surface_options
        ),
        "surface_dice": metrics.compute_surface_dice(*label_masks, [1.0], **surface_options),
    }
    scores_by_label[label] = {metric_name: score.item() for metric_name, score in scores.items()}
Path(sys.argv[3]).write_text(json.dumps(scores_by_label))
