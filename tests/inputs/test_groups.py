import numpy as np
import pandas as pd
import pytest

from salcheck.data.columns import group_codes
from salcheck.errors import SalcheckError
from salcheck.inputs.data import DataTable, groups_by_split, load_data
from salcheck.schema import validate


def load(base, columns, **keys):
    np.save(base / "x.npy", np.eye(4))
    pd.DataFrame(columns).to_csv(base / "m.csv", index=False)
    return load_data(validate(DataTable, {"inputs": "x.npy", "metadata": "m.csv"} | keys), base)


@pytest.mark.parametrize(
    "name",
    ["patient", "PatientID", "Patient No.", "subject-id", "USUBJID", "anon_patient_id", "MRN"],
)
def test_repeated_people_need_a_decision(tmp_path, name):
    columns = {name: [7, 7, 7, 9]}
    with pytest.raises(SalcheckError, match=f'2 different values for 4.*group = "{name}".*false'):
        load(tmp_path, columns)
    assert load(tmp_path, columns, group=name).groups.tolist() == ["7", "7", "7", "9"]
    assert load(tmp_path, columns, group=False).groups is None


@pytest.mark.parametrize(
    ("columns", "keys"),
    [
        ({"patient_id": [1, 2, 3, 4]}, {}),
        ({"patient_id": [1, 2, None, None], "site": list("aaaa")}, {}),
        ({"patient_age": [50] * 4, "inpatient": [1] * 4, "is_patient": [1] * 4}, {}),
        ({"patient": [1, 2, 3, 3], "split": ["test"] * 3 + ["train"]}, {"split": "test"}),
        ({"subject": [0, 0, 1, 1]}, {"labels": "subject"}),
    ],
)
def test_other_columns_do_not_stop_the_run(tmp_path, columns, keys):
    assert load(tmp_path, columns, **keys).ids[:3].tolist() == [0, 1, 2]


def test_people_are_noticed_in_a_file_of_labels_and_among_ignored_features(tmp_path):
    columns = {"subject": ["a", "A", "b", "c"], "label": [0, 1, 0, 1]}
    with pytest.raises(SalcheckError, match=r'group = "m\.csv:subject"'):
        load(tmp_path, columns, metadata=None, labels="m.csv")
    with pytest.raises(SalcheckError, match='group = "subject"'):
        load(tmp_path, columns, metadata=None, inputs="m.csv", features=["label"])


def test_group_cannot_be_true():
    with pytest.raises(SalcheckError, match="group: should name a column, or be false"):
        validate(DataTable, {"inputs": "x.npy", "group": True})


@pytest.mark.parametrize("other", ["p1", "P 1", "P\u00a01"])
def test_group_names_that_differ_in_case_or_spaces_are_refused(tmp_path, other):
    names, message = ["P1", "P2", "P3", other], "'P1' and .* differ only in letter case or spaces"
    with pytest.raises(SalcheckError, match=message):
        load(tmp_path, {"who": names, "split": list("aaab")}, group="who", limit=1)
    with pytest.raises(SalcheckError, match=message):
        groups_by_split(DataTable(inputs="x.npy", metadata="m.csv", group="who"), tmp_path)
    with pytest.raises(SalcheckError, match=f"groups: {message}"):
        group_codes(names, 4)


def test_other_group_names_stay_apart():
    assert group_codes(["1-11", "11-1", "1_11", "1-11"], 4).tolist() == [0, 1, 2, 0]
    with pytest.raises(SalcheckError, match="'a' and 'a '"):
        group_codes(["a", "a "], 2)
