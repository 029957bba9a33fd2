"""True float32 by default, whatever the caller has switched on, and bfloat16 by choice."""

import pytest
import torch
from test_gpu_plugins import ATTENTION, every_explainer

import salcheck
import words
import zoo


def switches():
    cudnn = torch.backends.cudnn
    return (
        *(cudnn.allow_tf32, torch.get_float32_matmul_precision(), cudnn.benchmark),
        *(torch.is_autocast_enabled("cuda"), torch.empty(0).device.type),
    )


def test_the_callers_switches_are_off_in_a_run_and_back_after_it(monkeypatch):
    seen, model, inputs = set(), zoo.cnn(), zoo.images()
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    torch.set_float32_matmul_precision("medium")
    torch.set_autocast_enabled("cuda", True)
    try:
        with torch.device("meta"):
            zoo.run(model, inputs, explainers=[lambda b: seen.add(switches()) or b.inputs])
            after = switches()
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.set_autocast_enabled("cuda", False)
    assert seen == {(False, "highest", False, False, "cpu")}
    assert after == (True, "medium", True, True, "meta")


def test_so_are_the_newer_switches():
    seen, matmul = set(), torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        zoo.run(explainers=[lambda batch: seen.add(matmul.fp32_precision) or batch.inputs])
        assert (seen, matmul.fp32_precision) == ({"ieee"}, "tf32")
    finally:
        matmul.fp32_precision = before


@pytest.mark.parametrize("family", ["mlp", "conv2d", "lstm", "torchvision vit", "hf convnext"])
def test_bfloat16_gives_nearly_the_same_gradient(family):
    model, inputs = zoo.family(family)
    expected = zoo.gradient_of(model, inputs, [0, 1, 2])
    for tuned in (False, True):
        found = salcheck.explain(
            "gradient", model, inputs, [0, 1, 2], precision="bfloat16", tuned=tuned
        )
        assert found.dtype == torch.float32
        assert 1e-4 < (found - expected).norm() / expected.norm() < 0.15


def test_bfloat16_is_recorded_halves_the_weights_and_keeps_the_verdicts():
    model, inputs = zoo.family("conv2d", 6)
    types = set()

    def spy(batch):
        types.add((batch.inputs.dtype, batch.model[0].weight.dtype))
        return batch.inputs

    settings = {"explainers": ["gradient", spy], "randomizations": ["full"], "views": ["signed"]}
    result = zoo.run(model, inputs, precision=torch.bfloat16, **settings)
    assert types == {(torch.float32, torch.bfloat16)}
    assert result.run["suite"]["precision"] == "bfloat16"
    assert "2 norms folded" in result.run["execution"]["path"]
    assert result.summary["verdict"].tolist() == ["sensitive", "unchanged"]
    assert "bfloat16" in repr(result)
    assert result.run["model"]["explained"] == "logits"


@pytest.mark.parametrize("kind", ["picture", "patches", "text"])
def test_in_bfloat16_the_same_explainers_apply(kind):
    coarse = {name: {"patch": 6} for name in ("rise", "lime", "kernel_shap")}
    model, inputs, settings = {
        "picture": lambda: (zoo.cnn(), zoo.images(2), {"explainers": every_explainer(**coarse)}),
        "patches": lambda: (*zoo.family("timm vit", 2), {"explainers": [*ATTENTION, "gradcam"]}),
        "text": lambda: (
            *(words.model("distilbert"), words.TEXTS[:3]),
            {"tokenizer": words.tokenizer(), "explainers": every_explainer()},
        ),
    }[kind]()
    settings |= {"randomizations": ["full"], "repeats": 1, "measures": ["deletion"]}
    found, exact = (
        zoo.run(model, inputs, precision=p, **settings) for p in ("bfloat16", "float32")
    )
    assert found.problems.to_dict("records") == exact.problems.to_dict("records")
    assert found.run["warnings"] == exact.run["warnings"]


def test_a_model_is_retrained_with_full_weights():
    model, inputs = zoo.family("mlp", 12)
    training = salcheck.Training(inputs=inputs, labels=[0, 1, 2] * 4, epochs=2)
    ((_, found),), ((_, exact),) = (
        salcheck.randomize("labels", model, inputs, training=training, precision=each)
        for each in ("bfloat16", "float32")
    )
    torch.testing.assert_close(found[0].weight, exact[0].weight, atol=0.01, rtol=0)


def test_saved_work_is_not_reused_at_another_precision(tmp_path, blank_report):
    settings = {"metrics": ["pearson"], "repeats": 1, "precision": "bfloat16"}
    zoo.run(out=tmp_path, **settings | {"precision": "float32"})
    zoo.assert_same_pairs(zoo.run(out=tmp_path, overwrite=True, **settings), zoo.run(**settings))


@pytest.mark.parametrize(
    ("model", "precision", "message"),
    [
        (zoo.cnn(), "float16", "'float32' or 'bfloat16'"),
        (zoo.cnn().double(), "bfloat16", "float64"),
    ],
)
def test_a_precision_that_cannot_be_had_is_refused(model, precision, message):
    with pytest.raises(salcheck.SalcheckError, match=f"precision: .*{message}"):
        zoo.run(model, precision=precision)
