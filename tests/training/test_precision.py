"""A new run takes the fastest precision of its device, and a resumed run keeps its own."""

from types import SimpleNamespace

import pytest

from codec.config import resolve
from codec.training.request import Request

CPU, TPU = SimpleNamespace(platform="cpu"), SimpleNamespace(platform="tpu")
T4, H100, B200 = (SimpleNamespace(platform="gpu", compute_capability=number) for number in ("7.5", "9.0", "10.0"))


def precision_of(device, recipe, *overrides, out="runs/new", init=None):
    request = Request(recipe and str(recipe), overrides, {}, init)
    return request.task(request.run(out), device)[0].config.train.precision


def test_a_new_run_takes_bfloat16_where_the_device_has_it_unless_told_otherwise(tmp_path):
    assert [precision_of(device, "tiny") for device in (CPU, T4)] == ["float32"] * 2
    assert [precision_of(device, "tiny") for device in (H100, B200, TPU)] == ["bfloat16"] * 3
    (tmp_path / "own.yaml").write_text("extends: tiny\ntrain:\n  precision: float32\n")
    for told in (["tiny", "train.precision=float32"], ["tiny", "train.true_float32=true"], [tmp_path / "own.yaml"]):
        assert precision_of(H100, *told) == "float32"


@pytest.mark.parametrize(
    ("own", "device", "usual"),
    [("float32", H100, "bfloat16"), pytest.param("bfloat16", CPU, "float32", marks=pytest.mark.slow)],
)
def test_a_resumed_run_keeps_its_precision_and_fine_tuning_chooses_anew(recipe, ok, own, device, usual):
    ok("train", recipe, f"train.precision={own}", "--out", "run")
    assert resolve("run/config.yaml").train.precision == own
    assert precision_of(device, recipe, out="run") == precision_of(device, "run", out=None) == own
    assert precision_of(device, recipe, f"train.precision={usual}", out="run") == usual
    assert precision_of(device, None, init="run") == usual
    assert precision_of(device, None, f"train.precision={own}", init="run") == own
