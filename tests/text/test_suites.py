"""Texts and token ids in suite files."""

import csv
import json
import re

import numpy as np
import pytest
import torch

import salcheck
import words
from salcheck import SalcheckError
from salcheck.inputs.suite_file import SuiteFile
from salcheck.plans.checked import check_plan
from salcheck.plans.snapshot import snapshot
from salcheck.plans.training import Arm
from words import TEXTS

ODD = ["NA", "007", "=1+1", 'a "fine"\r\nfilm; or, not', "  e\u0301 \U0001f600\u2028 ", "total"]
QUICK = 'explainers = ["gradient"]\nrepeats = 1\nprogress = false\nkeep_maps = "trained"\n'
BAG = 'factory = "words:model"\narguments = { name = "bag" }\ntokenizer = "words:tokenizer"'
IN_CSV = 'inputs = "texts.csv"\ntext = "text"\n'


def suite(folder, data, model=BAG, top=QUICK):
    path = folder / "suite.toml"
    path.write_text(f"{top}\n[model]\n{model}\n[data]\n{data}")
    return path


def write(path, separator=",", **columns):
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    with path.open("w", newline="", encoding="utf-8") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        else:
            writer = csv.DictWriter(file, list(columns), delimiter=separator)
            writer.writeheader()
            writer.writerows(rows)


@pytest.mark.parametrize(
    ("name", "separator"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t"), ("a.jsonl", "")]
)
def test_texts_stay_as_they_are_written(tmp_path, name, separator):
    write(tmp_path / name, separator, text=ODD, label=["good", "bad"] * 3)
    file = SuiteFile.find(suite(tmp_path, f'inputs = "{name}"\ntext = "text"\nlabels = "label"'))
    loaded = file.load(file.keys.data)
    assert loaded.inputs == [(text,) for text in ODD]
    assert loaded.labels.tolist() == [1, 0] * 3


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_pairs_spans_groups_and_splits_are_read(tmp_path, name):
    write(
        tmp_path / name, first=TEXTS[:3], second=TEXTS[3:], why=[[[2, 6], [12, 15]], [], [[0, 2]]],
        author=["x", "y", "x"], split=["test", "train", "test"],
    )  # fmt: skip
    keys = 'text = "first"\ntext_pair = "second"\nmasks = "why"\ngroup = "author"\nsplit = "test"'
    path = suite(tmp_path, f'inputs = "{name}"\n{keys}\nmax_tokens = 12')
    salcheck.check("suite", path)
    data = SuiteFile.find(path).suite().data
    samples = data.read(np.arange(2))
    assert samples.ids.tolist() == [0, 2] and data.groups.tolist() == [0, 0]
    assert [words.VOCABULARY[i] for i in samples.inputs[samples.masks]] == ["fine", "not", "un"]


@pytest.mark.parametrize(("name", "task"), [("bert", "classification"), ("gpt2_lm", "generation")])
def test_hub_loads_a_text_model_with_its_tokenizer(tmp_path, name, task):
    model, tokenizer = words.model(name), words.tokenizer(name == "gpt2_lm")
    model.save_pretrained(tmp_path / "saved")
    write(tmp_path / "texts.csv", text=TEXTS[:2])
    path = suite(tmp_path, IN_CSV, 'hub = "saved"')
    with pytest.raises(SalcheckError, match=r"Set `tokenizer` in \[model\]"):
        salcheck.run_suite(path)
    tokenizer.save_pretrained(tmp_path / "saved")
    result = salcheck.run_suite(path, randomizations=[])
    assert result.run["task"]["name"] == task
    expected = salcheck.explain("gradient", model, TEXTS[:2], tokenizer=tokenizer).abs().sum(2)
    torch.testing.assert_close(result.maps("gradient"), expected, atol=1e-5, rtol=1e-3)


def test_token_ids_come_from_an_array(tmp_path):
    ids = words.tokenizer()(TEXTS, padding=True, return_tensors="pt")["input_ids"]
    np.save(tmp_path / "ids.npy", ids.numpy().astype(np.uint16))
    np.save(tmp_path / "masks.npy", ids.numpy() > 8)
    path = suite(tmp_path, 'inputs = "ids.npy"\nmasks = "masks.npy"', BAG.rpartition("\n")[0])
    result = salcheck.run_suite(path, randomizations=[])
    expected = salcheck.explain("gradient", words.model("bag"), ids).abs().sum(2)
    torch.testing.assert_close(result.maps("gradient"), expected)


@pytest.mark.filterwarnings("ignore:The model's accuracy")
def test_a_plan_retrains_on_texts_and_notices_a_changed_one(tmp_path):
    columns = {"label": [1, 0, 0, 1, 0, 1], "split": ["validation"] * 3 + ["train"] * 3}
    plan = (
        '[plan]\nquestion = "q"\nhypothesis = "h"\nunit = "sample"\nrisks = ["r"]\n'
        'budget = { minutes = 5 }\nrule = { metric = "pearson", view = "magnitude",'
        ' outcome = "retained", below = 0.5 }'
    )
    keys = f'{IN_CSV}labels = "label"\nsplit = "validation"\n[training]\nepochs = 1\n{plan}'
    path = suite(
        tmp_path, keys, top=f'{QUICK}randomizations = [{{ name = "labels", repeats = 1 }}]'
    )
    taken = []
    for last in ("a fine film", TEXTS[5]):
        write(tmp_path / "texts.csv", text=[*TEXTS[:5], last], **columns)
        taken.append(snapshot(check_plan(SuiteFile.find(path)))["data"]["the training samples"])
    assert taken[0] != taken[1]
    result = salcheck.run_suite(path)
    assert result.ok and result.pairs["value"].notna().all()
    assert result.run["plan"]["rule"]["metric"] == "pearson"


@pytest.mark.parametrize(
    ("name", "content", "keys", "message"),
    [
        ("a.csv", 'text,n\n"a\nfilm",1\n ,2', "", "a.csv, line 4: 'text' is empty"),
        ("a.jsonl", '{"text": "a"}\n\n{"n": 1}', "", "a.jsonl, line 3: 'text' is empty"),
        ("a.jsonl", '{"text": 7}', "", "line 1: 'text' is 7, not a text"),
        ("a.jsonl", '[{"text": "a"}]', "", "line 1 is not a JSON object"),
        ("a.csv", "review\na film", "", "has no column 'text'"),
        ("a.csv", "text\nlong, dull", "", "line 2 has a value in column 2"),
        ("a.tsv", 'text\tn\n"a film\t1\ndull\t0', "", "line 2 is not regular CSV"),
        ("a.csv", 'text,m\na film,"[2, 6]"', 'masks = "m"', "line 2 has [2, 6]. Expected spans"),
        ("a.csv", 'text,m\na film,"[[7, 9]]"', 'masks = "m"', "span that begins after its text"),
        ("a.csv", "text\na film", "mean = 0.5", "data.mean: it does not apply to text"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, name, content, keys, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(SalcheckError, match=re.escape(message)):
        SuiteFile.find(suite(tmp_path, f'inputs = "{name}"\ntext = "text"\n{keys}')).suite()


def test_a_tokenizer_comes_from_a_folder_and_an_ablation_is_refused(tmp_path):
    words.tokenizer().save_pretrained(tmp_path / "saved")
    splits = ["train", "validation", "test"] * 2
    write(tmp_path / "texts.csv", text=TEXTS, label=[0, 0, 0, 1, 1, 1], split=splits)
    model = BAG.replace("words:tokenizer", "saved")
    file = SuiteFile.find(suite(tmp_path, f'{IN_CSV}labels = "label"\nsplit = "test"', model))
    assert file.suite().data.inputs[0].tolist() == words.tokenizer()(TEXTS[2])["input_ids"]
    with pytest.raises(SalcheckError, match="an ablation cannot train on texts"):
        Arm(file, None)
