"""Explainers and measures that take tokens out, against loops over the model itself."""

from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import pytest
import torch
from torch.testing import assert_close

import salcheck
import words
from words import TEXTS

MASK = words.VOCABULARY.index("[MASK]")
# "unwatchable, sadly": the places of each word's tokens.
WORDS = [[1, 2, 3], [4], [5]]
QUICK = {"repeats": 1, "progress": False, "pictures": 0}


@pytest.fixture(scope="module")
def given():
    return {"tokenizer": words.tokenizer()}


def score_without(model, places, text=TEXTS[2]):
    ids = words.tokenizer()(text, return_tensors="pt")["input_ids"]
    ids[0, places] = MASK
    return model(ids)[0, 1].item()


def by_word(explainer, model, given):
    found = salcheck.explain(explainer, model, [TEXTS[2], TEXTS[1]], 1, words=True, **given)
    return torch.stack([found[0, places].sum() for places in WORDS])


def test_occlusion_masks_a_token_or_a_word_at_a_time(given):
    model = words.model("bag")
    intact = score_without(model, [])
    found = salcheck.explain("occlusion", model, TEXTS[1:3], 1, **given)[1, :, 0]
    expected = [intact - score_without(model, [place]) for place in range(1, 6)]
    assert_close(found, torch.tensor([0, *expected, 0, 0, 0, 0, 0]))
    expected = [intact - score_without(model, places) for places in WORDS]
    assert_close(by_word("occlusion", model, given), torch.tensor(expected))


def test_kernel_shap_gives_each_word_its_shapley_value(given):
    model, expected = words.model("bag"), torch.zeros(3)
    for order in permutations(range(3)):
        for at, word in enumerate(order):
            later = [place for each in order[at + 1 :] for place in WORDS[each]]
            gain = score_without(model, later) - score_without(model, later + WORDS[word])
            expected[word] += gain / 6
    assert_close(by_word("kernel_shap", model, given), expected)


@pytest.mark.parametrize(("name", "share"), [("lime", 1), ("rise", 0.5)])
def test_lime_and_rise_find_the_terms_of_a_model_that_adds_up_its_words(given, name, share):
    model = words.model("bag")
    falls = [score_without(model, []) - score_without(model, places) for places in WORDS]
    expected = share * torch.tensor(falls)
    assert_close(by_word(name, model, given), expected, atol=0.1 * expected.abs().max(), rtol=0)


def test_average_drop_dims_whole_words(given):
    model, maps = words.model("bag"), torch.tensor([[0.0, 1, 0, 0, 0, 0, 0]])
    ids = given["tokenizer"](TEXTS[2], return_tensors="pt")["input_ids"]
    both = model(torch.cat([ids, ids.index_fill(1, torch.tensor([4, 5]), MASK)])).softmax(1)
    drop, target = (1 - both[1] / both[0]).max(0)
    found = salcheck.evaluate("average_drop", maps, model, TEXTS[2:3], target, words=True, **given)
    assert found.item() == pytest.approx(drop.item(), abs=1e-6)


@pytest.mark.parametrize("measure", ["faithfulness", "subset_correlation", "infidelity"])
def test_a_default_fill_does_not_depend_on_the_other_texts(given, measure):
    model, maps = words.model("bag"), torch.arange(16.0).cos().expand(2, -1)
    first, second = (
        salcheck.evaluate(measure, maps, model, [TEXTS[4], other], **given) for other in TEXTS[:2]
    )
    assert_close(first[0], second[0])


def test_the_controls_count_each_word_once_and_with_all_its_tokens(given):
    model, settings = words.model("bag"), {"keep_maps": "trained", "randomizations": []}
    result = salcheck.run(
        model, TEXTS[1:3], explainers=["gradient"], words=True, **settings, **given, **QUICK
    )
    assert result.maps("position")[1, :7].tolist() == [0, 1, 0, 0, 2, 3, 0]
    ids = [words.VOCABULARY.index(piece) for piece in ("un", "##watch", "##able")]
    assert_close(result.maps("embedding_norm")[1, 1], model.embedding.weight[ids].norm(dim=1).sum())


def test_integrated_gradients_take_more_steps_until_they_are_complete(given):
    model = words.model("bag")
    model.hidden.weight.data *= 20

    def gaps(**options):
        explainer = {"name": "integrated_gradients", "steps": 4, **options}
        sums = salcheck.explain(explainer, model, TEXTS, 1, **given).sum((1, 2))
        counts = [len(given["tokenizer"].tokenize(text)) for text in TEXTS]
        rises = [
            score_without(model, [], text) - score_without(model, list(range(1, count + 1)), text)
            for text, count in zip(TEXTS, counts, strict=True)
        ]
        return (sums / torch.tensor(rises) - 1).abs()

    assert gaps().max() < 0.01 < gaps(max_steps=4).max()


def test_integrated_gradients_spend_no_steps_on_a_score_that_barely_rises(given):
    model = words.model("bag")
    model.out.weight.data *= 1e-7

    explainers = [{"name": "integrated_gradients", "steps": 1, "max_steps": n} for n in (1, 512)]
    assert_close(
        *(salcheck.explain(e, model, TEXTS, 1, **given) for e in explainers), atol=0, rtol=0
    )


def test_a_signed_sum_that_is_only_rounding_gets_no_verdict(given):
    settings = QUICK | {"explainers": ["gradient"], "randomizations": ["full"], "repeats": 3}
    result = salcheck.run(words.model("bert"), TEXTS, keep_maps="all", **settings, **given)
    assert not result.maps("gradient", "signed").any()
    assert set(result.summary.query("view == 'signed'")["verdict"]) == {"undefined"}
    assert result.maps("gradient", "magnitude").any(1).all()


def test_attention_is_what_the_first_token_attends_to(given):
    model = words.model("bert")
    found = salcheck.explain("attention", model, TEXTS[:2], **given)[0, :5, 0]
    model.set_attn_implementation("eager")
    ids = given["tokenizer"](TEXTS[0], return_tensors="pt")["input_ids"]
    assert_close(found, model(ids, output_attentions=True).attentions[-1][0, :, 0].mean(0))


def test_workers_and_saved_runs_give_the_same_values_and_left_padded_maps(tmp_path):
    model, tokenizer = words.model("bag"), words.tokenizer(padding_side="left")
    settings = QUICK | {"explainers": ["occlusion", "expected_gradients"], "keep_maps": "trained"}
    settings |= {"tokenizer": tokenizer, "top_classes": 2, "randomizations": ["full"]}
    here = salcheck.run(model, TEXTS[:3], **settings)
    with ThreadPoolExecutor(1) as executor:
        salcheck.run(model, TEXTS[:3], out=tmp_path, executor=executor, **settings)
    saved = salcheck.load(tmp_path)
    assert here.problems.empty
    assert_close(saved.pairs["value"].to_numpy().copy(), here.pairs["value"].to_numpy().copy())
    assert saved.maps("occlusion", rows=[1])[0].nonzero()[:, 0].tolist() == [7, 8, 9]


@pytest.mark.parametrize(
    ("task", "score"),
    [
        ("regression", lambda output: output[:, 0]),
        ("multilabel", lambda output: output.amax(1)),
        (
            {"name": "embedding", "references": torch.ones(1, 2)},
            lambda output: torch.cosine_similarity(output, torch.ones(1, 2)),
        ),
    ],
)
def test_other_tasks_are_explained_on_text(given, task, score):
    model = words.model("bag")
    ids = given["tokenizer"](TEXTS[0], return_tensors="pt")["input_ids"]
    found = salcheck.explain("occlusion", model, TEXTS[:2], task=task, **given)
    output = model(torch.cat([ids, ids.index_fill(1, torch.tensor([2]), MASK)]))
    if task == "multilabel":
        output = output[:, output[0].argmax(), None]
    assert_close(found[0, 2, 0], score(output)[0] - score(output)[1])


@pytest.mark.parametrize(
    ("kind", "name"),
    [("task", "generation"), ("control", "embedding_norm"), ("control", "position")],
)
def test_the_kit_has_a_case_for_plugins_that_need_text(kind, name):
    salcheck.check(kind, name)


def test_the_kit_finds_a_text_plugin_that_depends_on_its_batch():
    def centred(batch):
        return batch.tokens - batch.tokens.float().mean()

    with pytest.raises(AssertionError, match=r"\[batch\], on text"):
        salcheck.check("control", centred)


def test_generation_gives_the_probability_of_the_next_token_and_can_explain_another():
    model, tokenizer = words.model("gpt2_lm"), words.tokenizer(decoder=True)
    ids = tokenizer(TEXTS[0], return_tensors="pt")["input_ids"]
    hidden = ids.index_fill(1, torch.tensor([1]), tokenizer.unk_token_id)
    both = model(torch.cat([ids, hidden])).logits[:, -1].softmax(1)
    measure = {"name": "deletion", "fractions": [0.3], "summary": "drop"}
    maps = torch.eye(9)[[1, 1]]
    found = salcheck.evaluate(measure, maps, model, TEXTS[:2], tokenizer=tokenizer)
    assert_close(found[0], (both[0] - both[1])[both[0].argmax()])
    settings = QUICK | {"explainers": ["input_x_gradient"], "randomizations": ["random_class"]}
    result = salcheck.run(model, TEXTS[:2], tokenizer=tokenizer, **settings)
    assert result.problems.empty and result.pairs.query("metric == 'pearson'")["value"].max() < 1
