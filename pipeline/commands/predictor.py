"""`pipeline.Predictor`, which predicts images in memory with a model that it loads once."""

import os
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from pipeline.core.errors import PipelineError, add_error_context, format_names
from pipeline.core.statistics import Array
from pipeline.core.volume import Volume
from pipeline.inference.model_ensemble import ModelEnsemble
from pipeline.inference.options import PredictionOptions
from pipeline.io.discovery.naming import infer_modality
from pipeline.io.formats.registry import get_scan_stem, open_scan
from pipeline.io.memory_images import create_simpleitk_image, requires_affine, wrap_image
from pipeline.io.paths import require_local_path
from pipeline.models.devices import resolve_devices
from pipeline.tasks.base import PRIMARY_OUTPUT


class _Input(NamedTuple):
    volume: Volume
    convert_result: Callable[[Array], Any]
    """Converts c, z, y, x voxels on the grid of `volume` to the kind of image that was passed."""


class Predictor:
    """Loads a model once, and predicts images in memory as `pipeline.predict` predicts files.

    Several threads may use one predictor. Its networks run on one image at a time.

    Args:
        model: The model file or checkpoint, or several that form an ensemble.
        members: The indices of the members to use. The default selects all members.
        combine: The rule that combines the members: "mean", "median" or "vote".
        probabilities: Whether `predict_with_maps` also returns the class probabilities.
        uncertainty: The maps that `predict_with_maps` also returns: "deviation", "entropy" or
            "mutual_information".
        mirror: The axes over whose flips the output is averaged, such as "zy". True means "zyx",
            and False means none. The default is the setting that the model stores.
        largest_component: Whether to retain only the largest connected component of each label, or
            a comma-separated list of what to retain it of: "foreground", label values and region
            names. The default is the setting that the model stores.
        min_component_size: The volume in mm³ below which a connected component of a label is
            removed. 0 removes none. The default is the setting that the model stores.
        window: The z, y, x size of the windows, instead of the setting that the model stores.
        overlap: The fraction by which windows overlap, instead of the setting that it stores.
        inputs: For each input group of the model, its key in a dict of images, if that differs.
        memory_budget: The memory budget of the process, such as "4GiB".
        trust_code: Whether the model file may run its embedded code and import any class.
        gpu: The index of the GPU. The default is CUDA's GPU 0, Apple's MPS or the CPU.
        cpu: Whether to predict on the CPU.
        ignore_modality: Whether to accept inputs whose declared modality or PET unit differs from
            that of the training cases.

    Attributes:
        input_groups: The names of the model's inputs. Results have the geometry of the first.

    Raises:
        PipelineError: If a model file or an argument is invalid.
    """

    def __init__(
        self,
        model: str | Path | Sequence[str | Path],
        *,
        members: Sequence[int] = (),
        combine: str = "mean",
        probabilities: bool = False,
        uncertainty: Sequence[str] = (),
        mirror: bool | str | None = None,
        largest_component: bool | str | None = None,
        min_component_size: float | None = None,
        window: Sequence[int] | None = None,
        overlap: float | None = None,
        inputs: Mapping[str, str] | None = None,
        memory_budget: str | float | None = None,
        trust_code: bool = False,
        gpu: int | None = None,
        cpu: bool = False,
        ignore_modality: bool = False,
    ) -> None:
        options = PredictionOptions.parse(
            model,
            members=members,
            combine=combine,
            probabilities=probabilities,
            uncertainty=uncertainty,
            mirror=mirror,
            largest_component=largest_component,
            min_component_size=min_component_size,
            window=window,
            overlap=overlap,
            inputs=inputs,
            memory_budget=memory_budget,
            trust_code=trust_code,
            ignore_modality=ignore_modality,
        )
        if len(devices := resolve_devices(gpu, cpu)) > 1:
            raise PipelineError(f"gpu={gpu}: expected one index. Create a Predictor for each GPU.")
        self._ensemble = ModelEnsemble(options)
        self._ensemble.settings.log_stored_settings()
        self.input_groups = tuple(self._ensemble.sources)
        # Without a budget, decoded scans and results are in memory, like the images passed in.
        self._scratch_directory = None if memory_budget is None else Path(tempfile.gettempdir())
        stack = ExitStack()
        self._case_predictor = stack.enter_context(self._ensemble.open_predictor(devices[0]))
        weakref.finalize(self, stack.close)

    def predict(self, image: Any, affine: ArrayLike | Mapping[str, ArrayLike] | None = None) -> Any:
        """Predict one case.

        Args:
            image: The path of a scan, a SimpleITK image, a NIfTI image of nibabel, a MetaTensor
                with the axes c, x, y, z, or an array or a tensor with the axes x, y, z and
                optionally c. For a model with several inputs, a dict of them by group.
            affine: For an array or a tensor, the 4x4 matrix that maps an index x, y, z to RAS
                millimeters, as in nibabel. A dict has one matrix for each array in `image`.

        Returns:
            The label map or the predicted image, of the same kind and with the same geometry as
            the first input. For a path, it is a SimpleITK image.

        Raises:
            PipelineError: If an input is missing or invalid, or does not fit the model.
        """
        return self._predict_outputs(image, affine, [PRIMARY_OUTPUT])[0]

    def predict_with_maps(
        self, image: Any, affine: ArrayLike | Mapping[str, ArrayLike] | None = None
    ) -> dict[str, Any]:
        """Predict one case as `predict` does, with the maps that the predictor's options select.

        Returns:
            The result of `predict` under the key "prediction", and each map under its name, such
            as "probabilities" or "entropy". All are images of the same kind.
        """
        map_names = self._ensemble.options.settings.map_names
        outputs = self._predict_outputs(image, affine, [PRIMARY_OUTPUT, *map_names])
        return dict(zip(["prediction", *map_names], outputs, strict=True))

    def _predict_outputs(self, image: Any, affine: Any, output_names: Sequence[str]) -> list[Any]:
        with ExitStack() as stack:
            inputs = {
                group: self._open_input(group, *arguments, stack)
                for group, arguments in self._assign_images(image, affine).items()
            }
            volumes = {group: source.volume for group, source in inputs.items()}
            predictor = self._case_predictor
            case = predictor.open_case("the image", volumes, self._scratch_directory)
            outputs = stack.enter_context(predictor.predict_case(stack.enter_context(case)))
            self._ensemble.postprocess_prediction(outputs[PRIMARY_OUTPUT])
            volume, convert_result = inputs[self.input_groups[0]]
            return [convert_result(outputs[name].read(volume.grid.box)) for name in output_names]

    def _assign_images(self, image: Any, affine: Any) -> dict[str, tuple[Any, Any]]:
        """Return the image and the affine of each input group."""
        if isinstance(image, Mapping):
            if not all(isinstance(key, str) for key in image):
                raise PipelineError(f"expected group names as keys, got {format_names(image)}")
            images, keys = image, self._ensemble.match_inputs(list(image))
        elif all(len(dataset.sources) == 1 for dataset in self._ensemble.datasets):
            keys = dict.fromkeys(self.input_groups, self.input_groups[0])
            images = {self.input_groups[0]: image}
        else:
            raise PipelineError(
                f"the model has several inputs: expected a dict with the keys "
                f"{format_names(self.input_groups)}, got {type(image).__name__}"
            )
        array_keys = [key for key in images if requires_affine(images[key])]
        affines = affine if isinstance(affine, Mapping) else dict.fromkeys(array_keys, affine)
        if affine is not None and not (array_keys and affines.keys() <= set(array_keys)):
            raise PipelineError(
                "affine= applies only to arrays and plain tensors, because other inputs have their "
                f"own geometry. The groups that are arrays: {format_names(array_keys)}."
            )
        return {group: (images[key], affines.get(key)) for group, key in keys.items()}

    def _open_input(self, group: str, image: Any, affine: Any, stack: ExitStack) -> _Input:
        """Open an image or a path until `stack` exits, and check its modality and its values."""
        role, path = self._ensemble.sources[group].role, None
        if isinstance(image, str | os.PathLike):
            path = require_local_path(os.fspath(image))
            volume = stack.enter_context(open_scan(path, role, self._scratch_directory))
            convert_result: Callable[[Array], Any] = partial(
                create_simpleitk_image,
                grid=volume.grid,
                dimension_count=volume.metadata.dimension_count,
            )
        else:
            with add_error_context(group):
                memory_image = wrap_image(image, affine)
            volume, path = memory_image.open_volume(role, group), memory_image.file_path
            convert_result = memory_image.convert_result
        file_stems = [get_scan_stem(path)] if path else []
        self._ensemble.check_modality(group, infer_modality(volume.metadata.modality, file_stems))
        volume = self._ensemble.match_unit(group, volume, volume.metadata)
        if volume.dtype.kind == "f":  # A read rejects NaN, also where no window would read it.
            for box in volume.iter_blocks():
                volume.read(box)
        return _Input(volume, convert_result)
