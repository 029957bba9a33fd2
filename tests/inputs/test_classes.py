"""Labels as people spell them give the classes of the clean labels, or a message."""

import pytest

from salcheck import SalcheckError
from salcheck.inputs.classes import class_indices


def test_a_rare_capital_does_not_change_the_order_of_classes():
    labels = ["pos", "Pos", "neg", "pos"]
    assert class_indices(labels, labels, None, 2)[0].tolist() == [1, 1, 0, 1]


def test_a_frequent_one_that_would_is_refused():
    labels = ["Pos", "Pos", "neg", "pos"]
    with pytest.raises(SalcheckError, match=r"both 'Pos' and 'pos'.*classes = "):
        class_indices(labels, labels, None, 2)
    assert class_indices(labels, labels, ["neg", "pos"], 2)[0].tolist() == [1, 1, 0, 1]
