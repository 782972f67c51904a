"""Lazy imports for MONAI, so that a command loads only the submodules that it uses.

`import monai` loads every submodule, and with them matplotlib, scipy.signal, scipy.stats and zarr.
This costs about 100 MiB and several seconds in each process that builds a MONAI network.
"""

import sys
import traceback
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace, TracebackType

# TorchScript and Dynamo read a function's globals directly, and cannot resolve a lazy import.
_COMPILED_PACKAGES = ("monai.networks.", "monai.losses.")


def enable_lazy_monai() -> None:
    """Make MONAI's internal imports lazy (PEP 810), unless it has been imported already.

    This changes the import system, so only entry points call it, and never a library function.
    """
    if hasattr(sys, "set_lazy_imports") and "monai" not in sys.modules:
        sys.meta_path.insert(0, _MonaiFinder())


class _MonaiFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] != "monai":
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _MonaiLoader(name, spec.loader.path)
        return spec


class _MonaiLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        namespace = vars(module)
        is_package = self.is_package(self.name)
        if is_package or not self.name.startswith(_COMPILED_PACKAGES):
            namespace["__lazy_modules__"] = _AllModuleNames()
        if is_package:  # `monai.networks.nets` must resolve after `import monai`.
            namespace["__getattr__"] = partial(_import_submodule, self.name)
        super().exec_module(module)
        if self.name == "monai.utils.module":  # monai/__init__.py calls `load_submodules`.
            namespace["load_submodules"] = lambda *_, **__: ([], [])
            namespace["traceback_mod"] = SimpleNamespace(format_exception=_format_import_error)
        if self.name == "monai":  # Register MetaTensor for `torch.load(weights_only=True)`.
            import_module("monai.data.meta_tensor")


class _AllModuleNames:
    def __contains__(self, name: str) -> bool:
        return True


def _format_import_error(_type: object, error: Exception, stack: TracebackType) -> list[str]:
    """Format the error of a missing optional dependency, without suggesting a similar name.

    `traceback.format_exception` lists and compares all installed modules for each such error.
    """
    return [*traceback.format_tb(stack), f"{type(error).__name__}: {error}\n"]


def _import_submodule(package_name: str, name: str) -> ModuleType:
    if name.startswith("__") or not find_spec(f"{package_name}.{name}"):
        raise AttributeError(f"module '{package_name}' has no attribute '{name}'")
    return import_module(f"{package_name}.{name}")
