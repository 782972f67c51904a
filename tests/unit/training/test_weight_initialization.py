"""The strategy's `weight_init` and `bias_init` determine the distribution of initial weights."""

import math

import pytest
from helpers import DATASET_KEY, build_model_overrides, train_and_load_weights


@pytest.mark.parametrize(
    ("initializer", "initializer_parameters", "expected_std"),
    [
        ("default", None, 1 / math.sqrt(3 * 125)),
        ("uniform", {"a": -1, "b": 1}, 1 / math.sqrt(3)),
        ("normal", {"std": 0.02}, 0.02),
        ("xavier_uniform", None, math.sqrt(2 / (125 * 13))),
        ("xavier_normal", {"gain": 3}, 3 * math.sqrt(2 / (125 * 13))),
        ("kaiming_uniform", {"mode": "fan_out"}, math.sqrt(2 / (125 * 12))),
        ("kaiming_normal", None, math.sqrt(2 / 125)),
    ],
)
def test_initializer_produces_expected_distribution(
    tmp_path, store, initializer, initializer_parameters, expected_std
):
    is_normal = "normal" in initializer
    strategy_config = {
        "weight_init": initializer,
        "weight_init_params": initializer_parameters,
        "bias_init": "ones" if is_normal else "zeros",
    }
    overrides = build_model_overrides(
        "Conv3d", in_channels=1, out_channels=12, kernel_size=5, padding=2, optimizer={"lr": 0}
    )
    overrides |= {"strategy": strategy_config, f"{DATASET_KEY}.subset": "case0"}
    weights = train_and_load_weights(tmp_path, overrides)
    assert weights["weight"].std().item() == pytest.approx(expected_std, rel=0.06)
    assert (weights["weight"].abs().max() > 2 * expected_std) == is_normal
    assert weights["bias"].tolist() == [float(is_normal)] * 12
