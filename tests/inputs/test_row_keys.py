"""Sample number i has the label i % 3 and the value i, so a wrong match shows."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from salcheck.errors import SalcheckError
from salcheck.inputs.data import DataTable, load_data

ROWS = np.arange(8)
SHUFFLED = [5, 2, 7, 0, 3, 6, 1, 4]
WHOLE = pd.DataFrame({"a": ROWS + 0.5, "label": ROWS % 3})
LABELS = WHOLE[["label"]]


def matched(base, described, features=None, index=True, **keys):
    """The samples that were loaded, once each is known to have its own label."""
    described.to_csv(base / "m.csv", index=index)
    if features is None:
        np.save(base / "x.npy", ROWS[:, None] + 0.5)
    else:
        features.to_csv(base / "x.csv", index="id" not in features)
    keys = {"metadata": "m.csv", "labels": "label"} | keys
    data = load_data(DataTable(inputs="x.npy" if features is None else "x.csv", **keys), base)
    samples = data.inputs[:, 0].int().tolist()
    assert data.labels.tolist() == [sample % 3 for sample in samples]
    return samples


@given(st.permutations(range(8)), st.sampled_from([None, "id", "ID", "Unnamed: 0"]), st.booleans())
def test_row_numbers_in_any_order_from_0_or_1(tmp_path_factory, order, name, from_one):
    table = LABELS.set_axis(pd.Index(ROWS + from_one, name=name)).iloc[order]
    base = tmp_path_factory.mktemp("rows")
    assert matched(base, table) == list(ROWS)
    assert matched(base, table, metadata=None, labels="m.csv") == list(ROWS)


@given(st.lists(st.integers(0, 7), min_size=1, unique=True), st.booleans(), st.booleans())
def test_a_filtered_table_is_matched_or_refused_never_shifted(
    tmp_path_factory, kept, from_one, renumbered
):
    renumbered &= len(kept) < 8
    table = LABELS.iloc[kept].set_axis(
        (ROWS[: len(kept)] if renumbered else np.array(kept)) + from_one
    )
    try:
        samples = matched(tmp_path_factory.mktemp("rows"), table)
    except SalcheckError as error:
        assert "a column `index`" in str(error)
    else:
        assert samples == sorted(kept)


@pytest.mark.parametrize(("kept", "start"), [([6, 0, 2], 0), ([7, 3], 1)])
def test_the_first_or_last_row_shows_where_a_filtered_table_counts_from(tmp_path, kept, start):
    assert matched(tmp_path, LABELS.set_axis(ROWS + start).iloc[kept]) == sorted(kept)


@pytest.mark.parametrize(
    "ids", [np.array(SHUFFLED) * 7, list("hgfedcba"), [0, 1, 2, 3, 4, 0, 1, 2], ROWS + 2]
)
@pytest.mark.parametrize("name", [None, "id"])
def test_ids_that_are_no_row_numbers_leave_the_order(tmp_path, ids, name):
    assert matched(tmp_path, LABELS.set_axis(pd.Index(ids, name=name))) == list(ROWS)


@pytest.mark.parametrize("ids", [ROWS, ROWS + 1, ROWS + 10**18, list("abcdefgh")])
@pytest.mark.parametrize(
    ("features", "described"),
    [(SHUFFLED, ROWS), (ROWS, SHUFFLED), (SHUFFLED[:3], ROWS), (SHUFFLED, SHUFFLED[::-2])],
)
def test_an_id_that_the_features_have_too_is_matched_by_value(tmp_path, ids, features, described):
    whole = WHOLE.assign(id=ids)
    samples = matched(
        tmp_path, whole.iloc[described][["id", "label"]], whole.iloc[features][["id", "a"]], False
    )
    assert samples == [sample for sample in features if sample in described]


@pytest.mark.parametrize(
    ("features", "described"),
    [
        (WHOLE.iloc[SHUFFLED], LABELS.iloc[SHUFFLED]),
        (WHOLE.iloc[SHUFFLED], LABELS.iloc[::-1]),
        (WHOLE.iloc[SHUFFLED[:4]], LABELS),
        (WHOLE.iloc[SHUFFLED[:4]], LABELS.iloc[SHUFFLED[:4]].reset_index(drop=True)),
        (WHOLE.iloc[SHUFFLED[:4]].reset_index(drop=True), LABELS.iloc[SHUFFLED[:4]]),
        (WHOLE.assign(id=ROWS + 1).iloc[SHUFFLED], LABELS.iloc[SHUFFLED]),
    ],
)
def test_features_keep_the_row_numbers_of_their_origin(tmp_path, features, described):
    samples = matched(tmp_path, described, features.drop(columns="label"))
    assert samples == features.a.astype(int).tolist()


def test_a_file_of_labels_is_matched_by_the_ids_of_the_metadata(tmp_path):
    table = LABELS.assign(id=[f"s{row}" for row in ROWS])
    table.iloc[SHUFFLED].to_csv(tmp_path / "y.csv", index=False)
    assert matched(tmp_path, table[["id"]], index=False, labels="y.csv") == list(ROWS)


@pytest.mark.parametrize(
    ("described", "features", "message"),
    [
        (LABELS.iloc[[2, 5]], None, "from 0 or from 1"),
        (LABELS.set_axis([5, 2, None, 0, 3, 6, 1, 4]), None, "line 4: .*row numbers, but here ''"),
        (LABELS.iloc[:5], None, "does not show which are left out"),
        (LABELS.assign(id=SHUFFLED), None, "unnamed first column and the column 'id'.*disagree"),
        (LABELS, WHOLE.iloc[SHUFFLED], "same row numbers in another order"),
        (LABELS.iloc[::-1], WHOLE.assign(id=SHUFFLED), "may hold rows of x.csv, or values"),
        (LABELS.assign(id=ROWS + 1), WHOLE.assign(id=ROWS), "first has '8'.*second has '0'"),
        (LABELS.assign(id=ROWS // 2), WHOLE.assign(id=ROWS), "line 3 repeats the id '0' of line 2"),
        (LABELS.assign(scan_id=SHUFFLED), WHOLE.assign(scan_id=ROWS), "scan_id '5', but.*'0'"),
    ],
)
def test_doubts_are_named(tmp_path, described, features, message):
    features = None if features is None else features.drop(columns="label")
    with pytest.raises(SalcheckError, match=message):
        matched(tmp_path, described, features)
