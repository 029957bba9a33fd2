import numpy as np
import pandas as pd
import pytest

from salcheck.errors import SalcheckError
from salcheck.inputs.data import DataTable, load_data
from salcheck.schema import validate

CLEAN = "id,split,label,a,b\n7,test,dog,1.5,1200.25\n8,train,ant,0,0\n9,test,cat,-2,4\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


def load(base, text, **keys):
    (base / "t.csv").write_bytes(text.encode())
    return load_data(DataTable(inputs="t.csv", **keys), base)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        SEMICOLONS,
        "sep=;\n" + SEMICOLONS.replace("1200", "1.200"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", ",\n") + ",,,,,\n",
        CLEAN.replace("\n", "\n\n"),
        CLEAN.replace("1200.25", '"1,200.25"'),
        CLEAN.replace("id,split,label", "ID,Split ,LABEL").replace("9,test", "9,Test"),
        CLEAN.removeprefix("id"),
        "Measurements, March\n\n" + CLEAN,
        "Export;;;;\nDate;2024;;;\n;;;;\n" + SEMICOLONS,
    ],
)
def test_saved_forms_give_the_clean_result(tmp_path, text):
    data = load(tmp_path, text, labels="label", split="test")
    assert data.inputs.tolist() == [[1.5, 1200.25], [-2, 4]]
    assert (data.labels.tolist(), data.ids.tolist()) == ([2, 1], [0, 2])
    assert (data.feature_names, data.class_names) == (["a", "b"], ["ant", "cat", "dog"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n\n3,n/a\n", "line 4: the column 'b' holds 'n/a'"),
        ("a,b\n1,2\n3\n5,6\n", "line 3: the column 'b' is empty"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "line 3 has a value in column 3"),
        ("a,b\n" + "1,2\n" * 300 + "3,4,5\n", "line 302"),
        ("a\tb\n1,234\t2\n", "decimals or thousands"),
        ("a;b\n1,5;2.5\n2,5;1\n", "'2.5'.*decimal commas"),
        ("1.5,2\n3,4\n", "header = false"),
        ("5.1,3.5,setosa\n4.9,3,setosa\n", "header = false"),
        ("id,a\n1,2\n2,3\nTotal,5\n", "totals"),
        ("a,a\n1,2\n", "two columns"),
        ("a,b\n", "no rows"),
        ("", "empty"),
    ],
    ids=range(12),
)
def test_faults_are_named_with_their_line(tmp_path, text, message):
    with pytest.raises(SalcheckError, match=message):
        load(tmp_path, text)


@pytest.mark.parametrize("column", ["Label", "target", "y", "patient_id", "sceneId", "group"])
def test_bookkeeping_columns_never_become_features_unasked(tmp_path, column):
    text = f"a,{column}\n0.5,1\n"
    with pytest.raises(SalcheckError, match="does not look like a feature"):
        load(tmp_path, text)
    assert load(tmp_path, text, ignore=[column]).inputs.tolist() == [[0.5]]
    assert load(tmp_path, text, features=[column, "a"]).inputs.tolist() == [[1, 0.5]]


@pytest.mark.parametrize(("other", "remedy"), [("well", "as `labels`"), ("2", "Correct the cell")])
def test_a_column_of_text_is_told_from_a_bad_cell(tmp_path, other, remedy):
    with pytest.raises(SalcheckError, match=remedy):
        load(tmp_path, f"a,finding\n0.5,sick\n1.5,{other}\n")


def test_settings_resolve_the_doubts(tmp_path):
    data = load(tmp_path, "1.5,2,1\n3,4,0\n", header=False, labels=2)
    assert (data.inputs.tolist(), data.labels.tolist()) == ([[1.5, 2], [3, 4]], [1, 0])
    assert load(tmp_path, "400,410\n1,2\n", header=True).feature_names == ["400", "410"]
    assert load(tmp_path, "a\tb\n1,250\t2\n", decimal=",").inputs.tolist() == [[1.25, 2]]


def test_group_names_are_not_read_as_numbers(tmp_path):
    assert load(tmp_path, "a,g\n1,1.1\n2,1.10\n", group="g").groups.tolist() == ["1.1", "1.10"]


@pytest.mark.parametrize(
    "text",
    [
        "1\n0\n2\n",
        "digit\n1\n0\n2\n",
        "March export\n\nLabel\n1\n0\n2\n",
        "b\na\nc\n",
        "index,Label\n2,2\n0,1\n1,0\n",
    ],
)
def test_a_file_of_labels_may_have_a_header(tmp_path, text):
    np.save(tmp_path / "x.npy", np.zeros((3, 2)))
    (tmp_path / "y.csv").write_text(text)
    assert load_data(DataTable(inputs="x.npy", labels="y.csv"), tmp_path).labels.tolist() == [
        1,
        0,
        2,
    ]


FRAME = pd.DataFrame({"label": ["chât", "été"], "größe": [1.234, -2.0], "b": [3, 4]})


def assert_reads_the_frame(base, name, **keys):
    data = load_data(validate(DataTable, {"inputs": name, "labels": "label"} | keys), base)
    np.testing.assert_array_equal(data.inputs, np.float32([[1.234, 3], [-2, 4]]))
    assert (data.feature_names, data.class_names) == (["größe", "b"], ["chât", "été"])


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("t.xlsx", lambda path: FRAME.to_excel(path)),
        ("t.xlsx", lambda path: FRAME.to_excel(path, index=False, startrow=2, startcol=1)),
        ("t.xlsx", lambda path: FRAME.assign(b=[" 3,0", "4"]).to_excel(path)),
        ("t.parquet", lambda path: FRAME.to_parquet(path)),
        ("t.parquet", lambda path: FRAME.set_index("label").to_parquet(path)),
        ("t.parquet", lambda path: FRAME.set_axis([9, 4]).convert_dtypes().to_parquet(path)),
        ("t.parquet", lambda path: FRAME.astype({"label": "category", "b": str}).to_parquet(path)),
    ],
)
def test_workbooks_and_parquet_files(tmp_path, name, write):
    write(tmp_path / name)
    assert_reads_the_frame(tmp_path, name)


@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
def test_they_keep_row_numbers_and_name_their_faults(tmp_path, suffix):
    path = tmp_path / f"t.{suffix}"
    write = pd.DataFrame.to_excel if suffix == "xlsx" else pd.DataFrame.to_parquet
    np.save(tmp_path / "x.npy", np.eye(2))
    write(FRAME[::-1], path)
    for keys in ({"labels": path.name}, {"metadata": path.name, "labels": "label"}):
        assert load_data(DataTable(inputs="x.npy", **keys), tmp_path).labels.tolist() == [0, 1]
    write(FRAME.assign(b=pd.array([3, None], "Int64")), path)
    with pytest.raises(SalcheckError, match=f"line {2 + (suffix == 'xlsx')}: the column 'b'"):
        assert_reads_the_frame(tmp_path, path.name)
    path.write_text(CLEAN)
    with pytest.raises(SalcheckError, match=f"cannot read t.{suffix} as a .{suffix} file"):
        assert_reads_the_frame(tmp_path, path.name)


def test_one_of_several_worksheets_must_be_named(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        FRAME[::-1].to_excel(book, sheet_name="Old")
        FRAME.to_excel(book, sheet_name="New")
    with pytest.raises(SalcheckError, match="worksheets Old, New"):
        assert_reads_the_frame(tmp_path, "t.xlsx")
    assert_reads_the_frame(tmp_path, "t.xlsx:New")


@pytest.mark.parametrize(("encoding", "separator"), [("Windows-1252", ","), ("utf-16", "\t")])
def test_other_encodings_are_read_when_named(tmp_path, encoding, separator):
    FRAME.to_csv(tmp_path / "t.csv", sep=separator, encoding=encoding)
    with pytest.raises(SalcheckError, match=r'not UTF-8.*encoding = "cp1252"'):
        assert_reads_the_frame(tmp_path, "t.csv")
    with pytest.raises(SalcheckError, match="encoding: 'excel' is not a text encoding"):
        assert_reads_the_frame(tmp_path, "t.csv", encoding="excel")
    assert_reads_the_frame(tmp_path, "t.csv", encoding=encoding)
    keys = {"inputs": "x.npy", "labels": "t.csv", "encoding": encoding}
    np.save(tmp_path / "x.npy", np.eye(2))
    assert load_data(DataTable(**keys), tmp_path).class_names == ["chât", "été"]
