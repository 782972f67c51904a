"""The parts of `python -m benchmarks --only gpu` that run without a GPU and without nnU-Net."""

import pytest

from benchmarks.gpu_workloads import WORKLOADS
from benchmarks.suites.gpu_training import classify_kernel
from pipeline.config.loading import load_config


@pytest.mark.parametrize(
    ("kernel_name", "expected_kind"),
    [
        ("sm90_xmma_wgrad_indexed_implicit_gemm_bf16bf16_bf16f32_f32_nhwckrsc", "Convolutions"),
        ("triton_red_fused__native_batch_norm_legit_convolution_3", "Compiled (Triton)"),
        ("void cudnn::engines_precompiled::nchwToNhwcKernel<__half>", "Layout conversions"),
        ("void cudnn::bn_fw_tr_1C11_kernel_NCHW<float>", "Normalization"),
        ("void at::native::multi_tensor_apply_kernel<LpNormFunctor>", "Optimizer and EMA"),
        ("nvjet_tst_128x128_64x6_2x1_v_bz_TNT", "Matrix products"),
        ("Memcpy HtoD (Pinned -> Device)", "Memory copies"),
        ("void at::native::grid_sampler_3d_kernel<float, int>", "Resampling"),
        ("void at::native::vectorized_elementwise_kernel<4>", "Other"),
    ],
)
def test_kernel_is_classified_by_name(kernel_name, expected_kind):
    assert classify_kernel(kernel_name) == expected_kind


@pytest.mark.parametrize("workload", WORKLOADS, ids=["large", "small"])
def test_workload_config_is_valid(tmp_path, workload):
    config = load_config(workload.write_pipeline_config(tmp_path, tmp_path / "dataset.zarr"))
    assert tuple(config.Trainer.Dataset.Patch.patch_size) == workload.patch_size
    assert config.Trainer.Dataset.batch_size == workload.batch_size
