"""`pipeline export`: the predictions of its results, and the models that it rejects."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import onnx
import pytest
import SimpleITK as sitk
from export_helpers import (
    CASE_KEY,
    MODEL_SPECS,
    ModelSpec,
    assert_matches_predict,
    import_bundle_scripts,
    run_bundle,
    write_model,
    write_scans,
)
from helpers import (
    NEAREST_LEVEL_SOURCE,
    assert_grid_matches_image,
    create_phantom,
    get_sitk_grid,
    read_sitk_voxels,
    write_sitk_image,
)
from monai.bundle import ConfigWorkflow, verify_net_in_out
from monai.networks.nets import FlexibleUNet
from nnunet_helpers import create_channels, create_plans, write_results
from onnx_client import predict_onnx
from planning_helpers import create_cases, plan_config, train_planned_config

import pipeline
from pipeline import PipelineError
from pipeline.models.model_file import UNKNOWN_SPACINGS, load_model, save_model

SIMPLE_SPEC = ModelSpec([{"CT": [{"Standardize": {}}], "SEG": []}])
BRANCHING_SOURCE = f"""{NEAREST_LEVEL_SOURCE}
class NearestLevel(NearestLevel):
    def forward(self, x):
        return super().forward(x if x.shape[-1] > 8 else -x)
"""
# This module makes `pipeline` and its dependencies that MONAI lacks unavailable to a process.
IMPORT_BLOCKER = """
import sys
sys.modules.update(dict.fromkeys(["pipeline", "pydantic", "numba", "SimpleITK", "tensorstore"]))
"""


def export_bundle(spec, **options):
    return pipeline.export(write_model(spec), format="bundle", output="bundle", **options)


def assert_is_anonymous(paths):
    private_texts = [CASE_KEY, sys.prefix, str(Path(pipeline.__file__).parent), str(Path.cwd())]
    for path in filter(Path.is_file, paths):
        assert not [text for text in private_texts if text.encode() in path.read_bytes()], path


def write_embedded_model(source=NEAREST_LEVEL_SOURCE, spec=SIMPLE_SPEC):
    model = load_model(write_model(spec))
    fields = {"classpath": "exact:NearestLevel", "arguments": {"levels": [-0.5, 0.5, 2]}}
    fields["code"] = {"exact.py": f"{source}\nopen('executed', 'w').close()"}
    model = model.replace_settings(model=model.signature.model.model_copy(update=fields))
    gain = next(iter(model.states[0].values())).sum() * 0
    save_model(path := Path("embedded.pth"), model._replace(states=[{"gain": gain}]))
    return path


@pytest.mark.parametrize("name", ["ensemble", "slice_synthesis", "nnunet", "regions"])
def test_onnx_client_reproduces_predict(name):
    model_path, scan_paths = write_model(MODEL_SPECS[name]), write_scans(MODEL_SPECS[name])
    path = pipeline.export(model_path, format="onnx", output="out/net.onnx")
    onnx.checker.check_model(path, full_check=True)
    assert_matches_predict(predict_onnx(Path("out/net.json"), scan_paths), model_path, scan_paths)
    assert_is_anonymous(Path("out").iterdir())
    assert b"pkg.torch" not in path.read_bytes()
    network = json.loads(Path("out/net.json").read_text())["network"]
    dims = onnx.load(path).graph.input[0].type.tensor_type.shape.dim
    assert [dim.dim_param or dim.dim_value for dim in dims] == network["input_shape"]
    assert sys.modules["openvino_telemetry"] is None


@pytest.mark.parametrize("name", MODEL_SPECS)
def test_bundle_reproduces_predict(name):
    scan_paths = write_scans(MODEL_SPECS[name], ".mha" if name == "regions" else ".nii.gz")
    run_bundle(export_bundle(MODEL_SPECS[name]), dataset_dir="scans", output_dir="out")
    result = sitk.ReadImage("out/case/CT_pred.nii.gz")
    assert_matches_predict(read_sitk_voxels(result), "model.pth", scan_paths)
    assert_grid_matches_image(get_sitk_grid(result), sitk.ReadImage(scan_paths[0]))
    assert not Path("evaluated").exists()
    assert_is_anonymous(path for path in Path("bundle").rglob("*") if path.suffix != ".pyc")


def test_planned_model_runs_as_bundle_without_pipeline(cli, tmp_path):
    plan_config(create_cases(spacing=(1, 1, 2)))
    model_path = train_planned_config(step_count=10)
    assert cli("export", model_path, "--format", "bundle", "--output", "bundle")[0] == 0
    scan_paths = write_scans(SIMPLE_SPEC)
    (tmp_path / "sitecustomize.py").write_text(IMPORT_BLOCKER)
    lines = Path("bundle/docs/README.md").read_text().splitlines()
    (command,) = (line.split()[1:] for line in lines if line.startswith("python "))
    replacements = {"IMAGE.nii.gz": scan_paths[0]}
    arguments = [replacements.get(word, word.replace("BUNDLE", "bundle")) for word in command]
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, *arguments], env=environment, check=True)
    assert_matches_predict(read_sitk_voxels("OUTPUT/CT_pred.nii.gz"), model_path, scan_paths)


def test_bundle_reads_conflicting_nifti_geometry_as_predict_does():
    (path,) = write_scans(SIMPLE_SPEC)
    image = nibabel.load(path)
    image.set_sform(np.eye(4), code="aligned", update_affine=False)
    nibabel.save(nibabel.Nifti1Image(image.get_fdata(), None, image.header), path)
    run_bundle(export_bundle(SIMPLE_SPEC), image=str(path), output_dir="out")
    assert_matches_predict(read_sitk_voxels("out/CT_pred.nii.gz"), "model.pth", [path])


def test_bundle_resolves_a_tie_of_shapes_by_the_header_spacing():
    (path,) = write_scans(SIMPLE_SPEC)  # It is oblique, and has 15 slices of 3 mm.
    image = nibabel.load(path)
    affine = image.affine * [1, 1, 1 - 2e-7, 1]
    image.set_sform(affine, code="scanner", update_affine=False)
    nibabel.save(nibabel.Nifti1Image(image.get_fdata(), None, image.header), path)
    resampling = {"spacing": [1, 1, 6], "align": "edges", "interpolation": "cubic"}
    spec = ModelSpec([{"CT": [{"Standardize": {}}, {"Resample": resampling}], "SEG": []}])
    run_bundle(export_bundle(spec), image=str(path), output_dir="out")
    assert_matches_predict(read_sitk_voxels("out/CT_pred.nii.gz"), "model.pth", [path])


def test_bundle_rejects_scan_outside_spacing_range():
    (path,) = write_scans(SIMPLE_SPEC)
    export_bundle(SIMPLE_SPEC._replace(dataset={"spacings": [[1, 1, 1]] * 2}))
    with pytest.raises(RuntimeError) as error_info:
        run_bundle("bundle", image=str(path))
    assert "3 mm along z, and the model was trained on 1 to 1" in str(error_info.value.__cause__)


def test_bundle_metadata_follows_monai_conventions():
    export_bundle(MODEL_SPECS["regions"])
    config_path, metadata_path = "bundle/configs/inference.json", "bundle/configs/metadata.json"
    with import_bundle_scripts("bundle"):
        workflow = ConfigWorkflow(config_path, workflow_type="infer")
        workflow.initialize()
        assert workflow.check_properties() == []
        verify_net_in_out("network_def", metadata_path, config_path, device="cpu")
    metadata = json.loads(Path(metadata_path).read_text())
    assert {"task", "description", "authors", "copyright"} < metadata.keys()
    output = metadata["network_data_format"]["outputs"]["pred"]
    assert (output["num_channels"], output["channel_def"]) == (2, {"0": " @whole", "1": "core"})


@pytest.mark.parametrize("name", ["regions", "nnunet"])
def test_bundle_scripts_are_standalone_python_310(name):
    libraries = {"monai", "nibabel", "numpy", "scipy", "torch", *sys.stdlib_module_names}
    for path in export_bundle(MODEL_SPECS[name]).glob("scripts/*.py"):
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 10))):
            if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                module_name = getattr(node, "module", node.names[0].name)
                assert module_name.partition(".")[0] in libraries, path


def test_bundle_predicts_2d_image_with_channels():
    spec = SIMPLE_SPEC._replace(in_channels=3, dataset={"patch": {"patch_size": [1, 8, 8]}})
    source = {"role": "image", "channels": 3, "orientations": ["LPS"], "modalities": []}
    export_bundle(spec._replace(dataset=spec.dataset | {"sources": {"CT": source}}))
    pixels = np.random.default_rng(0).integers(0, 255, (13, 19, 3), np.uint8)
    sitk.WriteImage(sitk.GetImageFromArray(pixels, isVector=True), "CT.png")
    run_bundle("bundle", image="CT.png", output_dir="out")
    assert_matches_predict(read_sitk_voxels("out/CT_pred.nii.gz"), "model.pth", [Path("CT.png")])


def test_bundle_imports_again_unless_it_was_edited():
    export_bundle(MODEL_SPECS["ensemble"], members=[1])
    expected = load_model(Path("model.pth")).select_members([1])
    actual = load_model(pipeline.import_model("bundle", "imported.pth"))
    for name in type(expected.signature).model_fields.keys() - {"dataset"}:
        assert getattr(actual.signature, name) == getattr(expected.signature, name)
    assert actual.signature.dataset.label_names == expected.signature.dataset.label_names
    assert all(actual.states[0][key].equal(value) for key, value in expected.states[0].items())
    Path("bundle/configs/description.json").write_text("{}")
    with pytest.raises(PipelineError, match=r"Restore configs/description\.json"):
        pipeline.import_model("bundle", "edited.pth")


@pytest.mark.parametrize("format", ["onnx", "bundle"])
def test_every_cause_of_a_rejection_is_listed(format):
    resampling = {"Resample": {"spacing": 2}}
    chain = ["SobelGradients", {"TensorCast": {"dtype": "int16"}}, resampling, "Crop", resampling]
    spec = ModelSpec([{"CT": [*chain, {"Clip": {"lazy": True}}, "Clip"], "SEG": ["custom:Step"]}])
    with pytest.raises(PipelineError) as error_info:
        pipeline.export(write_model(spec), format=format, output="out")
    assert [line.strip() for line in str(error_info.value).splitlines()[1:]] == [
        "CT: SobelGradients is neither built in nor an exportable MONAI transform",
        "CT: TensorCast rounds an image to int16",
        "CT: Resample is merged with the previous resampling",
        "CT: Clip has the unsupported argument lazy=True",
    ]
    assert not Path("out").exists()


def test_bundle_reorients_a_single_slice_for_an_imported_model():
    spec = SIMPLE_SPEC._replace(
        dataset={"spacings": UNKNOWN_SPACINGS}, settings={"imported_from": "nnU-Net"}
    )
    direction = (1, 0, 0, 0, 0, 1, 0, -1, 0)
    write_sitk_image(
        Path("CT.nii.gz"), create_phantom(0, (12, 22, 26))[0][6:7], direction=np.array(direction)
    )
    run_bundle(export_bundle(spec), image="CT.nii.gz", output_dir="out")
    result = sitk.ReadImage("out/CT_pred.nii.gz")
    assert_matches_predict(read_sitk_voxels(result), "model.pth", [Path("CT.nii.gz")])
    assert_grid_matches_image(get_sitk_grid(result), sitk.ReadImage("CT.nii.gz"))


def test_embedded_network_needs_trust_and_onnx():
    model_path, scan_paths = write_embedded_model(), write_scans(SIMPLE_SPEC)
    with pytest.raises(PipelineError, match="--trust-code"):
        pipeline.export(model_path, format="onnx", output="out")
    assert not Path("executed").exists()
    with pytest.raises(PipelineError, match="NearestLevel is defined by embedded code"):
        pipeline.export(model_path, format="bundle", output="out", trust_code=True)
    assert pipeline.export(model_path, format="onnx", output="out", trust_code=True).is_file()
    image = read_sitk_voxels(scan_paths[0])
    expected = np.digitize((image - image.mean()) / image.std(), [0, 1.25])
    np.testing.assert_array_equal(predict_onnx(Path("out/model.json"), scan_paths), expected)


def test_network_that_branches_on_the_window_size_is_rejected():
    windows = {"overlap": [0, 0, 0], "max_voxels": 4096, "size_multiples": [0, 0, 4]}
    spec = SIMPLE_SPEC._replace(settings={"windows": [windows]})
    model_path = write_embedded_model(BRANCHING_SOURCE, spec)
    with pytest.raises(PipelineError, match="depend on the window size"):
        pipeline.export(model_path, format="onnx", output="net.onnx", trust_code=True)
    assert not Path("net.onnx").exists()


def test_bundle_of_a_trusted_model_downloads_no_weights(monkeypatch):
    monkeypatch.setattr("monai.networks.nets.efficientnet._load_state_dict", lambda *_: None)
    model = load_model(
        write_model(SIMPLE_SPEC._replace(dataset={"patch": {"patch_size": [1, 32, 32]}}))
    )
    arguments = {"in_channels": 1, "out_channels": 3, "backbone": "efficientnet-b0"}
    fields = {"classpath": "FlexibleUNet", "arguments": arguments | {"pretrained": True}}
    model = model.replace_settings(model=model.signature.model.model_copy(update=fields))
    save_model(
        Path("flexible.pth"), model._replace(states=[FlexibleUNet(**arguments).state_dict()])
    )
    pipeline.export("flexible.pth", format="bundle", output="bundle", trust_code=True)
    config = json.loads(Path("bundle/configs/inference.json").read_text())
    assert config["network_def"]["pretrained"] is False


def test_fine_tuned_nnunet_model_runs_as_bundle():
    plans = create_plans(3, True, ("CTNormalization", "ZScoreNormalization"))
    source_path = pipeline.import_model(
        write_results("results", plans | {"transpose_forward": [0, 2, 1]}), "imported.pth"
    )
    first, second = create_channels((10, 18, 20), 2)
    scans = {"first": first, "second": second, "SEG": np.digitize(first, [90, 110]).astype("u1")}
    case = {name: (voxels, {"spacing": (1.1, 0.9, 1.6)}) for name, voxels in scans.items()}
    plan_config([case], from_model=source_path, target="SEG")
    model_path = train_planned_config()
    bundle = pipeline.export(model_path, format="bundle", output="bundle")
    run_bundle(bundle, dataset_dir="dataset", output_dir="out")
    scan_paths = [Path("dataset/case0/first.mha"), Path("dataset/case0/second.mha")]
    assert_matches_predict(read_sitk_voxels("out/case0/first_pred.nii.gz"), model_path, scan_paths)


def test_network_argument_is_never_a_bundle_expression():
    model = load_model(write_model(SIMPLE_SPEC))
    model.signature.model.arguments["norm_name"] = "$print(1)"
    save_model(Path("model.pth"), model)
    with pytest.raises(PipelineError, match="would evaluate the network argument norm_name"):
        pipeline.export("model.pth", format="bundle", output="bundle")


def test_existing_files_are_replaced_only_on_request():
    export_bundle(MODEL_SPECS["ensemble"])
    Path("bundle/notes.txt").write_text("retained")
    with pytest.raises(PipelineError, match="Pass -y"):
        export_bundle(SIMPLE_SPEC)
    export_bundle(SIMPLE_SPEC, overwrite=True)
    assert os.listdir("bundle/models") == ["model.pt"]
    assert Path("bundle/notes.txt").exists()
    with pytest.raises(PipelineError, match="was not created by this command"):
        pipeline.export("model.pth", format="bundle", output=".", overwrite=True)
    Path("net.json").write_text("{}")
    with pytest.raises(PipelineError, match=r"would replace net\.json"):
        pipeline.export("model.pth", format="onnx", output="net.onnx")
    with pytest.raises(PipelineError, match="Did you mean 'onnx'"):
        pipeline.export("model.pth", format="onx", output="other.onnx")


def test_inspect_summarizes_model(cli):
    status, text = cli("inspect", write_model(MODEL_SPECS["ensemble"]))
    assert status == 0
    assert CASE_KEY not in text
    assert "--trust-code" not in text
    expected_texts = [
        "model.pth segments SEG from CT, PET.",
        "PET image 1 PET undeclared RAS",
        "300 %lesion#1",
        "0.8x0.8x2 to 1.7x1.7x3 mm",
        "member 1: CT: Crop(), Clip(min_value=[-10], max_value=[280]), Standardize(mean=[90]",
        "Members: 2, whose probabilities are averaged",
        "an overlap of 25%, 0%, 50%",
        "Mirroring: x",
        "a minimum component size of 20 mm³ for label 7",
        "pipeline predict SCANS --model model.pth --output OUTPUT",
    ]
    assert [entry for entry in expected_texts if entry not in " ".join(text.split())] == []


def test_inspect_names_a_class_that_requires_trust(cli):
    status, text = cli("inspect", write_model(ModelSpec([{"CT": ["library:Filter"], "SEG": []}])))
    assert status == 0
    assert "'library:Filter'" in text
    assert "--trust-code" in text


def test_inspect_lists_embedded_code_without_running_it(cli):
    status, text = cli("inspect", write_embedded_model())
    assert (status, Path("executed").exists()) == (0, False)
    assert "exact.py" in text
    assert "--trust-code" in text
    assert "no such file" in cli("inspect", "missing.pth")[0]
    assert "require a store" in cli("inspect", "embedded.pth", "--verify")[0]
