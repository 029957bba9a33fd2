import numpy as np
import pandas as pd
import pytest

from salcheck.errors import SalcheckError
from salcheck.inputs.suite_file import SuiteFile

TABLE = pd.DataFrame(np.arange(12.0).reshape(4, 3) + 0.5, columns=["age", "body mass", "dose"])
FACTORIES = """
import pandas as pd, torch

def make(file, form):
    table = pd.read_csv(file)
    labels = table.pop("label").to_numpy()
    if form == "frame":
        return {"inputs": table, "labels": labels}
    rows = table.to_numpy() if form == "array" else list(torch.tensor(table.to_numpy()))
    return {"inputs": rows, "labels": labels, "feature_names": list(table)}
"""


def training(base, table, explained_as="csv", trained_as="csv", more=""):
    def source(name, form, frame):
        frame.assign(label=[0, 1, 0, 1]).to_csv(base / name, index=False)
        if form == "csv":
            return f'inputs = "{name}"\nlabels = "label"\n'
        return f"factory = 'd.py:make'\narguments = {{ file = '{base / name}', form = '{form}' }}\n"

    (base / "d.py").write_text(FACTORIES)
    (base / "s.toml").write_text(
        '[model]\nfactory = "torch.nn:Linear"\narguments = { in_features = 3, out_features = 2 }\n'
        f"[data]\n{source('test.csv', explained_as, TABLE)}{more}\n"
        f"[training]\n{source('train.csv', trained_as, table)}"
    )
    return SuiteFile.find(base / "s.toml").training()


@pytest.mark.parametrize("explained_as", ["csv", "frame", "array"])
@pytest.mark.parametrize("trained_as", ["csv", "frame", "array", "items"])
def test_columns_are_matched_by_name_before_they_are_standardized(
    tmp_path, explained_as, trained_as
):
    moved = TABLE.iloc[:, [1, 2, 0]].set_axis(["Body_Mass", "dose", "AGE"], axis=1)
    given = training(tmp_path, moved, explained_as, trained_as, "mean = [1, 20, 300]")
    np.testing.assert_array_equal(given.inputs, TABLE - [1, 20, 300])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.drop(columns="dose"), "lacks the feature 'dose'"),
        (TABLE.rename(columns={"dose": "dosis"}), "lacks the feature 'dose'.*'dosis'"),
        (TABLE.assign(height=1.5), "'height' is not a feature of the explained samples"),
    ],
)
def test_other_columns_are_refused(tmp_path, table, message):
    with pytest.raises(SalcheckError, match=f"training: .*{message}"):
        training(tmp_path, table)


def test_listed_features_pass_over_other_columns_and_training_needs_no_group(tmp_path):
    table = TABLE.iloc[:, ::-1].assign(patient=1)
    given = training(tmp_path, table, more='features = ["age", "body mass", "dose"]')
    np.testing.assert_array_equal(given.inputs, TABLE)
