import dataclasses
import functools
import sys

import pytest
import torch

import salcheck
import zoo
from salcheck.registry.catalogue import catalogue

PLUGINS = '''
def doubled(batch, *, factor: float = 2):
    """Twice the gradient."""
    return factor * batch.gradient()
'''


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a distribution on the path as pip would, in the middle of the process."""
    monkeypatch.syspath_prepend(tmp_path)

    def install(package, entry_point, code=PLUGINS):
        (tmp_path / f"{package}.py").write_text(code)
        info = tmp_path / f"{package}-1.2.dist-info"
        info.mkdir(exist_ok=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.2\n")
        (info / "entry_points.txt").write_text(f"[salcheck.explainers]\n{entry_point}\n")
        monkeypatch.delitem(sys.modules, package, raising=False)
        monkeypatch.syspath_prepend(tmp_path)

    return install


def test_a_strangers_plugin_is_found_validated_and_recorded(install):
    zoo.run(repeats=1)
    install("acme", "doubled = acme:doubled")
    (record,) = zoo.run(explainers=[{"name": "doubled", "factor": 3}]).run["suite"]["explainers"]
    assert (record["package"], record["version"], record["options"]) == (
        "acme",
        "1.2",
        {"factor": 3},
    )
    assert record["description"] == "Twice the gradient."
    with pytest.raises(salcheck.SalcheckError, match="factor: should be a valid number"):
        zoo.run(explainers=[{"name": "doubled", "factor": "big"}])


def test_an_edited_entry_point_takes_effect_at_once(install):
    install("acme", "first = acme:doubled")
    assert zoo.run(explainers=["first"], repeats=1).ok
    install("acme", "other = acme:doubled")
    assert zoo.run(explainers=["other"], repeats=1).ok
    with pytest.raises(salcheck.SalcheckError, match="no explainer 'first'"):
        zoo.run(explainers=["first"])


def test_a_name_that_two_packages_claim_is_an_error_naming_both(install):
    install("acme", "gradcam = acme:doubled")
    with pytest.raises(salcheck.SalcheckError, match="claimed by acme and salcheck"):
        zoo.run(explainers=["gradcam"])
    assert zoo.run(explainers=["gradient", "acme:doubled"], repeats=1).ok


def test_a_broken_plugin_is_listed_with_its_cause_and_is_not_imported_by_others(install, tmp_path):
    code = f"open({str(tmp_path / 'imported')!r}, 'w').close()\nimport missing_library"
    install("broken", "bad = broken:bad", code)
    assert zoo.run(repeats=1).ok
    assert not (tmp_path / "imported").exists()
    errors = {entry["name"]: entry["error"] for entry in catalogue("explainer")}
    assert "missing_library" in errors.pop("bad")
    assert set(errors.values()) == {None}


def test_functions_partials_objects_and_lambdas_all_serve():
    def scaled(batch, *, by=1.0):
        return by * batch.gradient()

    class Object:
        def __call__(self, batch):
            return batch.gradient().numpy()

    explainers = [
        scaled,
        functools.partial(scaled, by=2.0),
        Object(),
        lambda b: b.gradient(),
        lambda b: b.gradient()[:, 0],
    ]
    summary = zoo.run(explainers=explainers, randomizations=["full"], views=["signed"]).summary
    assert list(summary["explainer"]) == [
        "scaled(by=1.0)",
        "scaled(by=2.0)",
        "Object",
        "<lambda>",
        "<lambda> 2",
    ]
    assert summary["mean"].nunique() == 1


def failing_late(batch):
    if not batch.model.conv1.weight.equal(zoo.cnn().conv1.weight):
        raise RuntimeError("boom")
    return batch.inputs


def no_stages(layers):
    raise RuntimeError("boom")


@pytest.mark.parametrize(
    ("key", "plugin", "reason"),
    [
        ("explainers", failing_late, "RuntimeError: boom"),
        ("explainers", lambda batch: batch.inputs[:, :, :5], "shape (6, 1, 5, 12)"),
        ("explainers", lambda batch: None, "NoneType"),
        ("explainers", lambda batch: sys.exit(3), "SystemExit"),
        ("metrics", lambda a, b: (a * b).sum(), "expected a value a map"),
        ("controls", lambda batch: 1 / 0, "ZeroDivisionError"),
        ("measures", lambda maps, batch: 1 / 0, "ZeroDivisionError"),
        ("randomizations", no_stages, "boom"),
        (
            "randomizations",
            lambda layers: [salcheck.Stage("s", layers, lambda w: 1 / 0)],
            "ZeroDivisionError",
        ),
        (
            "randomizations",
            lambda layers: [salcheck.Stage("s", retarget=lambda *_: 9)],
            "outside 0 to 2",
        ),
    ],
)
def test_a_plugin_that_fails_costs_only_its_own_cells(key, plugin, reason):
    others = {"explainers": ["gradient"], "metrics": ["spearman"], "randomizations": ["cascading"]}
    listed = [{"name": plugin, "label": "culprit"}, *others.get(key, [])]
    result = zoo.run(repeats=1, **{key: listed})
    ((label, status, cause, kind),) = result.problems.to_numpy()
    assert (label, status, f"{kind}s") == ("culprit", "failed", key)
    assert reason in cause
    assert not result.ok
    zoo.assert_same_pairs(result, zoo.run(repeats=1), 0)


def test_options_may_have_any_name_and_any_default():
    @dataclasses.dataclass(kw_only=True)
    class Odd:
        n: int = 1
        N: int = 2
        model_config: list[int] = dataclasses.field(default_factory=list)

        def __call__(self, batch):
            return batch.inputs * (self.n + self.N + sum(self.model_config))

    found = salcheck.explain({"name": Odd, "n": "5", "model_config": [3]}, zoo.cnn(), zoo.images())
    assert found.equal(zoo.images() * 10)
    assert salcheck.explain(Odd, zoo.cnn(), zoo.images()).equal(zoo.images() * 3)
    assert salcheck.compare(torch.cosine_similarity, [[1.0, 0]], [[0.0, 1]]).item() == 0


def test_annotations_may_name_what_only_a_type_checker_imports():
    def scaled(batch: Unknown, *, by: int = 1, like: Unknown | None = None) -> Unknown:  # noqa: F821
        return by * batch.inputs

    model, inputs = zoo.cnn(), zoo.images()
    found = salcheck.explain({"name": scaled, "by": "2", "like": "any"}, model, inputs)
    assert found.equal(2 * inputs)
