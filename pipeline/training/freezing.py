"""The exclusion of modules from training."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from pipeline.core.errors import PipelineError, suggest_name
from pipeline.models.layers import convert_module, replace_modules


def freeze_modules(root: nn.Module, paths: Sequence[str]) -> None:
    """Fix the parameters and the running statistics of the modules at `paths`.

    The optimizer, its weight decay and the gradient reduction skip a parameter that requires no
    gradient, so this must precede their construction.

    Raises:
        PipelineError: If a path names no module with weights, or no parameter remains trainable.
    """
    if not paths:
        return
    modules = {
        name.replace(".", ":"): module
        for name, module in root.named_modules(remove_duplicate=False)
        if name and module.state_dict()
    }
    frozen_layers = set[nn.Module]()
    for path in paths:
        if (module := modules.get(normalized_path := path.replace(".", ":"))) is None:
            names = sorted(modules, key=lambda name: name.count(":"))
            hint = suggest_name(normalized_path, names)
            raise PipelineError(f"there is no module '{path}' that has weights. {hint}")
        frozen_layers.update(module.requires_grad_(False).modules())
    if not any(parameter.requires_grad for parameter in root.parameters()):
        raise PipelineError(f"{list(paths)} includes all parameters, so none would be trained")
    replace_modules(root, lambda layer: _fix_statistics(layer) if layer in frozen_layers else layer)


def _fix_statistics(layer: nn.Module) -> nn.Module:
    """Return a layer that remains in evaluation mode, if `layer` tracks running statistics."""
    if not getattr(layer, "track_running_stats", False):
        return layer

    class FrozenNorm(type(layer)):  # type: ignore[misc]
        def train(self, mode: bool = True) -> Any:
            return super().train(False)

    return convert_module(layer.eval(), FrozenNorm)
