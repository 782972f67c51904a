"""Runs the entry point of `nnUNetv2_predict`, with the same arguments.

nnU-Net imports SimpleITK, but the plans select its nibabel reader, so an empty module replaces it.
The replacement is at module level, because nnU-Net's spawned workers import this file too.
"""

import sys
from types import ModuleType

sys.modules["SimpleITK"] = ModuleType("SimpleITK")


def enable_slicewise_argmax():
    """Decode one slice at a time in this process, which gives nnU-Net's result in less memory.

    numpy's argmax copies all logits. For a body CT with 25 classes, they take 10 GiB.
    """
    import torch
    from nnunetv2.utilities.label_handling.label_handling import LabelManager

    decode_logits = LabelManager.convert_logits_to_segmentation
    LabelManager.convert_logits_to_segmentation = lambda manager, logits: torch.stack(
        [decode_logits(manager, slice_logits).short() for slice_logits in logits.unbind(1)]
    )


if __name__ == "__main__":
    from nnunetv2.inference.predict_from_raw_data import predict_entry_point

    enable_slicewise_argmax()
    predict_entry_point()
