"""MONAI has the same attributes and results with lazy imports as with eager imports."""

import json
import subprocess
import sys

from helpers import build_model_overrides, write_config

MONAI_REPORT_SCRIPT = """
import json, sys
from pipeline.runtime.lazy_monai import enable_lazy_monai

if sys.argv[1] == "lazy":
    enable_lazy_monai()
import monai, torch

torch.manual_seed(0)
image = torch.rand(1, 1, 16, 16, 16)
network = monai.networks.nets.DynUNet(3, 1, 2, [3] * 3, [1, 2, 2], [2, 2], filters=[4] * 3)
network = torch.jit.script(network)
safe_globals = str(torch.serialization.get_safe_globals())
loss = monai.losses.DiceCELoss(to_onehot_y=True, softmax=True)(network(image), image > 0.5)
slow_imports = sorted({"matplotlib", "scipy.signal", "scipy.stats", "zarr"} & {*sys.modules})
smoothed_image = monai.transforms.GaussianSmooth()(image[0])

def get_origin(attribute):
    return [getattr(attribute, name, None) for name in ("__module__", "__name__")]

packages = monai.networks.nets, monai.losses, monai.transforms, monai.optimizers, monai.data
origins = {
    f"{package.__name__}.{name}": get_origin(attribute)
    for package in packages
    for name in dir(package)
    if name[0] != "_" and callable(attribute := getattr(package, name))
}
results = [monai.__version__, loss.item(), smoothed_image.sum().item(), hasattr(monai, "missing")]
results.append("MetaTensor" in safe_globals)
print(json.dumps({"slow_imports": slow_imports, "origins": origins, "results": results}))
"""


def get_monai_report(import_mode):
    return json.loads(
        subprocess.check_output([sys.executable, "-c", MONAI_REPORT_SCRIPT, import_mode])
    )


def test_lazy_mode_skips_slow_imports_and_preserves_results():
    lazy_report, eager_report = get_monai_report("lazy"), get_monai_report("eager")
    assert lazy_report["slow_imports"] == []
    assert len(eager_report["origins"]) > 500
    assert lazy_report["origins"] == eager_report["origins"]
    assert lazy_report["results"] == eager_report["results"]


def test_suggestion_includes_classes_not_yet_imported(tmp_path, store):
    config_path = write_config(tmp_path, build_model_overrides("DynUNett"))
    command = [sys.executable, "-m", "pipeline", "train", "--config", config_path]
    stderr = subprocess.run(command, capture_output=True, text=True).stderr
    assert "did you mean 'dynunet'?" in stderr.lower()
