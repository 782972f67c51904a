"""The components that configs/inference.json instantiates.

MONAI's tensors have the axes channel, x, y, z, and affines to RAS. The other modules of this
package use channel, z, y, x and LPS. This module converts between them.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import torch
from monai.data import MetaTensor, NibabelWriter
from monai.inferers import Inferer
from monai.networks.nets import BasicUNetPlusPlus
from monai.transforms import MapTransform
from monai.utils import optional_import

from .monai_transforms import convert_affine
from .prediction import NetworkFunction, predict_case
from .volumes import Array, Record, Volume

_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_NIFTI_EXTENSIONS = (".nii", ".nii.gz")
_SCAN_EXTENSIONS = (*_NIFTI_EXTENSIONS, ".mha", ".mhd", ".nrrd", ".nhdr")
_MILLIMETERS_BY_UNIT = {"meter": 1000, "micron": 0.001}


def get_bundle_root() -> str:
    return str(Path(__file__).parents[1])


def read_description(bundle_root: str) -> Record:
    description: Record = json.loads(Path(bundle_root, "configs/description.json").read_bytes())
    return description


def list_cases(bundle_root: str, dataset_dir: str, paths: Mapping[str, str]) -> list[Record]:
    """Return the file of each input for each case.

    Args:
        bundle_root: The directory of the bundle.
        dataset_dir: A directory of scans, or of cases that have a file named after each input.
        paths: The files of a single case by config key, or empty strings to use `dataset_dir`.

    Raises:
        ValueError: If `dataset_dir` has no case, or a case lacks an input.
    """
    if all(paths.values()) and not dataset_dir:
        return [{key: str(path) for key, path in paths.items()}]
    if any(paths.values()):
        raise ValueError(f"pass either --dataset_dir or --{' and --'.join(paths)}")
    if not dataset_dir:  # Tools instantiate the config to inspect it, without running it.
        return []
    directory = Path(str(dataset_dir))
    if len(paths) == 1 and (scans := _list_scans(directory)):
        return [dict.fromkeys(paths, path) for path in scans.values()]
    names = [entry["name"] for entry in read_description(bundle_root)["inputs"]]
    cases = []
    for case_directory in sorted(filter(Path.is_dir, directory.glob("[!.]*"))):
        if missing_names := set(names) - (scans := _list_scans(case_directory)).keys():
            raise ValueError(f"{case_directory} has no scan named {min(missing_names)}")
        cases.append({key: scans[name] for key, name in zip(paths, names, strict=True)})
    if not cases:
        raise ValueError(f"{directory} has no case directory with scans named {', '.join(names)}")
    return cases


def _list_scans(directory: Path) -> dict[str, str]:
    """Return the scans of `directory` by their names, which must be distinct without extensions."""
    scans: dict[str, str] = {}
    for path in sorted(directory.glob("[!.]*")):
        if path.name.endswith(_SCAN_EXTENSIONS):
            name = Path(path.name.removesuffix(".gz")).stem
            if scans.setdefault(name, str(path)) != str(path):
                raise ValueError(f"{scans[name]} and {path} would have the same output file")
    return scans


class LoadScand(MapTransform):
    """Loads each file with the geometry that ITK gives it, as the training cases were loaded.

    `LoadImaged` resolves a NIfTI header whose sform, qform and pixdim disagree in another way.
    """

    def __call__(self, data: Any) -> Record:
        data = dict(data)
        for key in self.keys:
            path = data[key]
            voxels, affine = (_read_nifti if path.endswith(_NIFTI_EXTENSIONS) else _read_itk)(path)
            if not np.isfinite(voxels).all():
                raise ValueError(f"{path} has voxels that are NaN or infinite")
            meta = {"filename_or_obj": path}
            data[key] = MetaTensor(voxels.astype(np.float32), torch.from_numpy(affine), meta)
        return dict(data)


def _read_nifti(path: str) -> tuple[Array, Array]:
    image: Any = nibabel.load(path)
    header, shape = image.header, (*image.shape, 1)[:3]
    sform, sform_code = header.get_sform(coded=True)
    qform, qform_code = header.get_qform(coded=True)
    affine = np.array(qform if qform_code else _LPS_TO_RAS)
    is_sheared = False
    if sform_code:
        directions = sform[:3, :3] / np.linalg.norm(sform[:3, :3], axis=0)
        is_sheared = not np.allclose(directions.T @ directions, np.eye(3), rtol=0, atol=1e-4)
        if not qform_code or (sform_code == 1 and not is_sheared):
            affine = sform
    if qform_code or not is_sheared:
        affine[:3, :3] *= header["pixdim"][1:4] / np.linalg.norm(affine[:3, :3], axis=0)
    affine[:3] *= _MILLIMETERS_BY_UNIT.get(header.get_xyzt_units()[0], 1)
    return np.moveaxis(np.asarray(image.dataobj).reshape(*shape, -1), -1, 0), affine


def _read_itk(path: str) -> tuple[Array, Array]:
    sitk, is_installed = optional_import("SimpleITK")
    if not is_installed:
        raise ValueError(f"reading {path} requires SimpleITK. Install it, or pass a NIfTI file.")
    image = sitk.ReadImage(path)
    if image.GetDimension() == 2:
        image = sitk.JoinSeries(image)
    affine = np.eye(4)
    affine[:3, :3] = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    affine[:3, 3] = image.GetOrigin()
    voxels = sitk.GetArrayFromImage(image).reshape(*image.GetSize()[::-1], -1)
    return voxels.T, _LPS_TO_RAS @ affine


class VolumeWriter(NibabelWriter):
    """Retains a z axis of length 1, unless a 2D image can express the slice's geometry."""

    def set_data_array(self, data_array: Any, *args: Any, **kwargs: Any) -> None:
        self.data_obj = data_array.movedim(0, -1).squeeze(-1)
        if self.data_obj.ndim == 3 and data_array.affine[2].tolist() == [0, 0, 1, 0]:
            self.data_obj = self.data_obj.squeeze(2)


class CaseInferer(Inferer):
    """Predicts a full case with all members, including their preprocessing and post-processing.

    Args:
        bundle_root: The directory of the bundle.
        device: The device of the network.
    """

    def __init__(self, bundle_root: str, device: torch.device | str) -> None:
        self._bundle_root, self._device = bundle_root, device
        self._description = read_description(bundle_root)

    def __call__(self, inputs: Any, network: Any, *args: Any, **kwargs: Any) -> MetaTensor:
        """Return the prediction for `inputs`, a list with one unbatched MetaTensor per input."""

        def load_member(index: int) -> NetworkFunction:
            path = Path(self._bundle_root, self._description["members"][index]["file"])
            network.load_state_dict(torch.load(path, self._device, weights_only=True))
            return run_network

        @torch.no_grad()
        def run_network(batch: Array) -> Array:
            output = network(torch.from_numpy(batch).to(self._device))
            if not isinstance(output, torch.Tensor):  # One network returns its main output last.
                output = output[-1 if isinstance(network, BasicUNetPlusPlus) else 0]
            return np.asarray(output.float().cpu().numpy())

        scans = {}
        for entry, scan in zip(self._description["inputs"], inputs, strict=True):
            affine = convert_affine(scan.affine.numpy())
            voxels = np.asarray(scan.cpu(), np.float32).transpose(0, 3, 2, 1)
            scans[entry["name"]] = Volume(voxels, affine, entry["role"])
        network.to(self._device).eval()
        voxels = predict_case(self._description, scans, load_member).transpose(0, 3, 2, 1)
        return MetaTensor(voxels.copy(), meta=dict(inputs[0].meta))


class CaseEvaluator:
    """Passes each case of `dataset`, with its prediction under `pred`, to `postprocessing`.

    Unlike MONAI's evaluators, it does not require pytorch-ignite.
    """

    def __init__(
        self,
        dataset: Sequence[Record],
        keys: Sequence[str],
        network: torch.nn.Module,
        inferer: Inferer,
        postprocessing: Callable[[Record], object],
    ) -> None:
        self._dataset, self._keys, self._network = dataset, keys, network
        self._inferer, self._postprocessing = inferer, postprocessing

    def run(self) -> None:
        if not len(self._dataset):
            raise ValueError(f"pass either --dataset_dir or --{' and --'.join(self._keys)}")
        for case in self._dataset:
            scans: Any = [case[key] for key in self._keys]
            self._postprocessing(case | {"pred": self._inferer(scans, self._network)})
