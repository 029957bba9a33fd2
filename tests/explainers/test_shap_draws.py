import torch
from hypothesis import given
from hypothesis import strategies as st

from salcheck_plugins.explainers import shap_draws as draws


@given(st.integers(0, 2**32 - 1), st.integers(1, 200), st.integers(1, 40))
def test_the_predicted_draws_are_those_that_shap_makes(seed, references, samples):
    found, expected = (f(seed, references, samples) for f in (draws._predicted, draws._observed))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_shap_that_draws_otherwise_is_asked_for_every_sample(monkeypatch):
    monkeypatch.setattr(draws, "_observed", lambda seed, *_: (torch.tensor([seed]), torch.ones(1)))
    monkeypatch.setattr(draws, "_are_predictable", draws._are_predictable.__wrapped__)
    assert draws.shap_draws.__wrapped__(5, 7, 1)[0].tolist() == [5]
