"""Token attributions, against Captum and plain autograd."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from captum import attr
from torch import nn

import salcheck
import words
import zoo
from salcheck import SalcheckError
from words import TEXTS

TABLES = {
    "bag": "embedding",
    "lstm": "embedding",
    "bert": "bert.embeddings.word_embeddings",
    "roberta": "roberta.embeddings.word_embeddings",
    "gpt2": "transformer.wte",
    "gpt2_lm": "transformer.wte",
}
QUICK = {"explainers": ["gradient"], "repeats": 1, "progress": False, "pictures": 0}


def tokenizer_of(name, **options):
    return words.tokenizer(name.startswith("gpt2"), **options)


def alone(name, model):
    """The model as a function of one text's ids, with no padding."""

    def forward(ids):
        if name == "lstm":
            return model(ids, torch.ones_like(ids))
        logits = model(ids) if name == "bag" else model(ids).logits
        return logits[:, -1] if name == "gpt2_lm" else logits

    return forward


def by_captum(name, model, text, target=None):
    """Input x gradient at the embedding, for the tokens of the text itself."""
    found = tokenizer_of(name)(text, return_tensors="pt", return_special_tokens_mask=True)
    ids, forward = found["input_ids"], alone(name, model)
    method = attr.LayerGradientXActivation(forward, model.get_submodule(TABLES[name]))
    values = method.attribute(ids, forward(ids).argmax(1) if target is None else target)
    return values.detach().view(ids.shape[1], -1) * (1 - found["special_tokens_mask"].T)


@pytest.mark.parametrize("name", TABLES)
def test_attributions_equal_captums_on_the_embedding_layer(name):
    model = words.model(name)
    for tuned in (False, True):
        found = salcheck.explain(
            "input_x_gradient", model, TEXTS, tokenizer=tokenizer_of(name), tuned=tuned
        )
        for own, text in zip(found, TEXTS, strict=True):
            expected = by_captum(name, model, text)
            torch.testing.assert_close(own[: len(expected)], expected, atol=2e-6, rtol=1e-3)
            assert not own[len(expected) :].any()


@pytest.mark.parametrize("tuned", [False, True])
def test_token_types_that_share_the_table_keep_their_own_embeddings(tuned):
    names = ["input_ids", "token_type_ids", "attention_mask"]
    model, tokenizer = words.model("gpt2_lm"), tokenizer_of("gpt2", model_input_names=names)
    given = tokenizer(TEXTS[0], return_tensors="pt")
    point = model.transformer.wte(given.pop("input_ids"))
    (expected,) = torch.autograd.grad(model(inputs_embeds=point, **given).logits[0, -1, 1], point)
    found = salcheck.explain("gradient", model, TEXTS[:2], 1, tokenizer=tokenizer, tuned=tuned)
    torch.testing.assert_close(found[:1, :3], expected, atol=2e-6, rtol=1e-3)


def test_a_lookup_before_that_of_the_ids_is_left_alone():
    class Prompted(words.Bag):
        def forward(self, ids):
            prompt = self.embedding(torch.full_like(ids, 5))
            return self.rest(prompt, self.embedding(ids))

        def rest(self, prompt, point):
            return self.out(self.hidden(prompt * point).tanh().sum(1))

    model, ids = Prompted(), torch.randint(6, 20, (3, 4))
    point = model.embedding(ids)
    scores = model.rest(model.embedding.weight[5], point)[:, 1]
    (expected,) = torch.autograd.grad(scores.sum(), point)
    torch.testing.assert_close(salcheck.explain("gradient", model, ids, 1), expected)


def test_texts_that_go_through_the_model_in_groups_keep_their_own_maps():
    model, texts = (
        words.model("bert"),
        [" ".join([text] * (1 + n % 3)) for n, text in enumerate(TEXTS * 4)],
    )
    found = salcheck.explain(
        "input_x_gradient", model, texts, tokenizer=words.tokenizer(), tuned=True
    )
    for row in (0, 7, 11, 22):
        expected = by_captum("bert", model, texts[row])
        torch.testing.assert_close(found[row, : len(expected)], expected, atol=2e-6, rtol=1e-3)


def test_integrated_gradients_match_captum_with_the_mask_token_as_baseline():
    model, tokenizer, pair = words.model("bert"), words.tokenizer(), ("a fine film", "not bad")
    given = tokenizer(*pair, return_tensors="pt", return_special_tokens_mask=True)
    ids, types = given["input_ids"], given["token_type_ids"]
    method = attr.LayerIntegratedGradients(
        lambda ids: model(ids, token_type_ids=types.expand_as(ids)).logits,
        model.get_submodule(TABLES["bert"]),
    )
    masked = ids.where(given["special_tokens_mask"].bool(), tokenizer.mask_token_id)
    expected = method.attribute(ids, masked, 1, n_steps=200)
    explainer = {"name": "integrated_gradients", "steps": 200}
    found = salcheck.explain(explainer, model, [pair, "dull"], 1, tokenizer=tokenizer)
    torch.testing.assert_close(found[:1], expected.float(), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("name", ["bert", "gpt2_lm"])
def test_the_table_is_the_last_stage_and_is_looked_up_again(name):
    model, tokenizer = words.model(name), tokenizer_of(name)
    settings = QUICK | {"explainers": ["input_x_gradient"], "keep_maps": "all"}
    result = salcheck.run(model, TEXTS, 1, tokenizer=tokenizer, **settings)
    table = f"{TABLES[name]}.weight"
    assert [table in stage["tensors"] for stage in result.run["stages"]][-2:] == [False, True]
    randomized = salcheck.randomize("cascading", model, TEXTS, tokenizer=tokenizer)[-1][1]
    assert not randomized.get_parameter(table).equal(model.get_parameter(table))
    if name == "gpt2_lm":
        assert result.run["task"]["name"] == "generation"
        assert randomized.lm_head.weight is randomized.get_parameter(table)
    expected = by_captum(name, randomized, TEXTS[1], 1).sum(1)
    found = result.maps("input_x_gradient", "signed", "cascading")[1, : len(expected)]
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-3)


def test_a_baseline_token_is_looked_up_in_the_randomized_model():
    model, tokenizer = words.model("bert"), words.tokenizer()
    explainer = {"name": "integrated_gradients", "steps": 3, "max_steps": 3}
    settings = QUICK | {"explainers": [explainer], "keep_maps": "all", "randomizations": ["full"]}
    result = salcheck.run(model, TEXTS[:2], 1, tokenizer=tokenizer, **settings)
    randomized = salcheck.randomize("full", model, TEXTS[:2], tokenizer=tokenizer)[0][1]
    expected = salcheck.explain(explainer, randomized, TEXTS[:2], 1, tokenizer=tokenizer).sum(2)
    found = result.maps("integrated_gradients", "signed", "full")
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("name", ["bag", "bert", "gpt2_lm"])
def test_values_are_the_same_at_three_paddings_and_on_both_sides(name):
    model, found = words.model(name), []
    settings = QUICK | {
        "explainers": [{"name": "smoothgrad", "samples": 2}],
        "randomizations": ["full"],
        "measures": [{"name": "faithfulness", "steps": 3}, {"name": "instability", "draws": 1}],
        "keep_maps": "trained",
    }
    for length, side, size in ((16, "right", None), (23, "left", None), (40, "right", 2)):
        tokenizer = tokenizer_of(name, padding_side=side)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        given = tokenizer(TEXTS, padding="max_length", max_length=length, return_tensors="pt")
        mask = given["attention_mask"]
        extras = {} if name == "bag" else {"attention_mask": mask}
        result = salcheck.run(
            model, given["input_ids"], extra_inputs=extras, tokenizer=tokenizer, batch_size=size,
            **settings,
        )  # fmt: skip
        assert result.problems.empty
        maps = result.maps("smoothgrad")
        assert not maps[mask == 0].any()
        tables = result.pairs["value"], result.sample_measures["value"], result.summary["chance"]
        found.append(np.concatenate([maps[mask == 1], *tables]))
    np.testing.assert_allclose(found[1], found[0], atol=2e-4)
    np.testing.assert_allclose(found[2], found[0], atol=2e-4)


def test_explain_gives_left_padded_ids_their_maps_where_they_stand():
    model, tokenizer = words.model("bert"), words.tokenizer(padding_side="left")
    given = tokenizer(TEXTS, padding=True, return_tensors="pt")
    found = salcheck.explain("input_x_gradient", model, given, tokenizer=tokenizer)
    expected = by_captum("bert", model, TEXTS[0])
    torch.testing.assert_close(found[0, -len(expected) :], expected, atol=2e-6, rtol=1e-3)
    masks = found.sum(2) == found.sum(2).amax(1, keepdim=True)
    hits = salcheck.evaluate("pointing", found, model, given, tokenizer=tokenizer, masks=masks)
    assert hits[found.sum(2).amax(1) > 0].eq(1).all()


def test_no_explainer_can_move_padding_or_a_special_token():
    def change(batch):
        moved = batch.inputs + 5 * batch.noise() * ~batch.valid[..., None]
        gap = batch.score(moved) - batch.score(batch.inputs)
        return gap.view(-1, 1, 1).expand_as(batch.inputs)

    model, tokenizer = words.model("bert"), words.tokenizer()
    assert not salcheck.explain(change, model, TEXTS, tokenizer=tokenizer).any()


def test_maps_that_ignore_the_model_are_unchanged_and_text_has_its_own_defaults():
    settings = QUICK | {"explainers": ["position"], "repeats": 3}
    result = salcheck.run(words.model("bag"), TEXTS, tokenizer=words.tokenizer(), **settings)
    assert set(result.summary["verdict"]) == {"unchanged"}
    assert set(result.summary["metric"]) == {"spearman", "pearson", "topk"}
    assert set(result.agreement["other"]) == {"embedding_norm", "position"}
    assert result.problems.empty
    settings["metrics"] = ["ssim", "spearman"]
    result = salcheck.run(words.model("bag"), TEXTS, tokenizer=words.tokenizer(), **settings)
    assert result.problems[["plugin", "status"]].to_numpy().tolist() == [["ssim", "skipped"]]
    assert abs(result.summary["chance"]).max() < 0.2


def test_comprehensiveness_matches_a_loop_that_masks_the_top_tokens():
    model, tokenizer = words.model("bert"), words.tokenizer()
    ids = tokenizer(TEXTS[4], return_tensors="pt")["input_ids"]
    maps, drops = zoo.images(1, ids.shape[1:]), []
    top = 1 + maps[0, 1:-1].argsort(descending=True)
    for count in (3, 7):
        masked = ids.index_fill(1, top[:count], tokenizer.mask_token_id)
        both = model(torch.cat([ids, masked])).logits.softmax(1)[:, 1]
        drops.append((both[0] - both[1]).item())
    measure = {"name": "deletion", "fractions": [0.2, 0.5], "summary": "drop"}
    found = salcheck.evaluate(measure, maps, model, TEXTS[4:5], 1, tokenizer=tokenizer)
    assert found.item() == pytest.approx(np.mean(drops), abs=1e-6)


def test_words_are_the_sums_of_their_tokens_and_rationales_are_spans():
    model, tokenizer = words.model("bert"), words.tokenizer()
    settings = QUICK | {"randomizations": [], "keep_maps": "trained", "measures": ["mass_in_mask"]}
    settings |= {"masks": [[(2, 6)], [(2, 7)]], "explainers": ["input_x_gradient"], "pictures": 2}
    texts = [TEXTS[0], TEXTS[2]]
    result = salcheck.run(model, texts, tokenizer=tokenizer, words=True, **settings)
    tokens = by_captum("bert", model, TEXTS[2]).abs().sum(1)
    expected = torch.tensor([0, tokens[1:4].sum(), 0, 0, tokens[4], tokens[5], 0])
    torch.testing.assert_close(result.maps("input_x_gradient")[1], expected)
    values = result.sample_measures.query("explainer == 'input_x_gradient' and view == 'magnitude'")
    assert values["value"].iloc[1] == pytest.approx((expected[1] / expected.sum()).item(), 1e-4)
    shown = result.pictures.query("kind == 'text' and sample == 1")["image"].item()
    assert shown.tolist() == [" [CLS] ", "un", "watch", "able", ",", " sadly", " [SEP] "]


def test_truncation_is_recorded_and_said():
    with pytest.warns(UserWarning, match="2 of 6 texts were cut to 9 tokens"):
        result = salcheck.run(
            words.model("bag"), TEXTS, tokenizer=words.tokenizer(), max_tokens=9, **QUICK
        )
    assert result.run["data"]["text"]["truncated"] == [1, 4]


def test_labels_retrains_the_table_on_texts():
    training = salcheck.Training(TEXTS * 2, [1, 0, 0, 1, 0, 0] * 2, epochs=2)
    settings = QUICK | {"randomizations": [{"name": "labels", "repeats": 1}], "training": training}
    result = salcheck.run(words.model("bag"), TEXTS[:3], tokenizer=words.tokenizer(), **settings)
    assert result.ok and result.pairs["value"].notna().all()
    assert result.pairs["value"].min() < 1
    with ThreadPoolExecutor(1) as executor, warnings.catch_warnings():
        warnings.filterwarnings("error", "A model was trained in the calling process")
        settings |= {"tokenizer": words.tokenizer(), "executor": executor}
        assert salcheck.run(words.model("bag"), TEXTS[:3], **settings).pairs.equals(result.pairs)


class Columns(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Embedding(40, 2), nn.Embedding(40, 2)

    def forward(self, ids):
        return (self.first(ids) + self.second(ids)).mean(1)


@pytest.mark.parametrize(
    ("inputs", "settings", "message"),
    [
        (["a film", "  "], {}, "text 1 is empty"),
        (["a film", None], {}, "sample 1 is None, not a text"),
        ("a film", {}, "Put this one in a list"),
        (TEXTS, {"tokenizer": None}, "need the model's `tokenizer`"),
        (TEXTS, {"max_tokens": 2}, "max_tokens: expected from 4"),
        (TEXTS, {"masks": [[1, 0]] * 6}, "masks: sample 0 should be a list of spans"),
        (TEXTS, {"task": "generation"}, "logits for the token that follows"),
        (TEXTS, {"model": "masked"}, "does not fit the model's output"),
        (TEXTS, {"model": Columns()}, "the ids enter 2 embeddings"),
        (torch.tensor([[5, 99], [5, 6]]), {"tokenizer": None}, "sample 0 has token ids outside"),
        (torch.tensor([[5, 6], [0, 0]]), {"tokenizer": None}, "sample 1 has no position"),
    ],
)
def test_bad_text_is_refused_with_its_cause(inputs, settings, message):
    settings = {"tokenizer": words.tokenizer(), "model": "bag"} | settings
    model = settings.pop("model")
    with pytest.raises(SalcheckError, match=message):
        model = words.model(model) if isinstance(model, str) else model
        salcheck.run(model, inputs, **settings, **QUICK)
