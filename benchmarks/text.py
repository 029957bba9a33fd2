"""salcheck against a careful loop over Captum, on DistilBERT and sentences of 5 to 60 tokens.

python benchmarks/text.py [--rounds N] [--sentences N] [--repeats N]
"""

import argparse
import copy
import csv
import statistics

import numpy as np
from captum import attr
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import peers
import salcheck
import salcheck_suites
from compare import largest_gap
from memory import measured

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BLOCKS = [f"distilbert.transformer.layer.{number}" for number in range(5, -1, -1)]
STAGES = ["classifier", "pre_classifier", *BLOCKS, "distilbert.embeddings"]
TIMES_INPUT = {"gradient": False, "input_x_gradient": True}
METRICS = ["spearman", "topk"]
BATCH = 16


def sentences(count):
    """Those of the suite `sentiment`. Its file is sorted by length, as users' files are not."""
    with salcheck_suites.sentiment().with_suffix(".csv").open(newline="") as file:
        texts = [row["text"] for row in csv.DictReader(file)]
    return np.random.default_rng(0).permutation(texts)[:count].tolist()


def with_salcheck(model, tokenizer, texts, repeats):
    return salcheck.run(
        model,
        texts,
        tokenizer=tokenizer,
        explainers=list(TIMES_INPUT),
        metrics=METRICS,
        views=["magnitude"],
        repeats=repeats,
        progress=False,
    )


def careful_loop(trained, tokenizer, texts, repeats):
    """Each map is computed once, and one copy of the model serves every stage and repeat."""
    model, batches, values = copy.deepcopy(trained), [], {}

    def logits(ids, mask):
        return model(ids, attention_mask=mask).logits

    for start in range(0, len(texts), BATCH):
        given = tokenizer(texts[start : start + BATCH], padding=True, return_tensors="pt")
        ids, mask = given["input_ids"], given["attention_mask"]
        batches.append((ids, mask, logits(ids, mask).argmax(1)))

    def maps(explainer):
        table = model.get_input_embeddings()
        method = attr.LayerGradientXActivation(logits, table, None, TIMES_INPUT[explainer])
        return [
            own[1 : length - 1].detach().abs().sum(1).numpy()
            for ids, mask, targets in batches
            for own, length in zip(method.attribute(ids, targets, mask), mask.sum(1), strict=True)
        ]

    before = {explainer: maps(explainer) for explainer in TIMES_INPUT}
    for repeat in range(repeats):
        model.load_state_dict(trained.state_dict())
        for stage in STAGES:
            peers.redraw(model, stage, repeat)
            for explainer in TIMES_INPUT:
                after = maps(explainer)
                for name in METRICS:
                    found = peers.score(peers.METRICS[name], before[explainer], after)
                    values[explainer, stage, name, repeat] = found
    return values


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="the median of these is shown")
    parser.add_argument("--sentences", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    model = AutoModelForSequenceClassification.from_pretrained(MODEL).eval()
    work = model, AutoTokenizer.from_pretrained(MODEL), sentences(arguments.sentences)
    ours, loops = [], []
    for _ in range(arguments.rounds):
        with measured() as taken:
            result = with_salcheck(*work, arguments.repeats)
        ours.append(taken)
        with measured() as taken:
            expected = careful_loop(*work, arguments.repeats)
        loops.append(taken)
    own, loop = (statistics.median(t.seconds for t in times) for times in (ours, loops))
    gap, peak = largest_gap(result, expected), max(taken.gigabytes for taken in ours)
    print("| workload | salcheck, s | loop, s | ratio | largest gap | peak GB |")
    print("|---" * 6 + "|")
    print(f"| text | {own:.3f} | {loop:.3f} | {loop / own:.1f}x | {gap:.0e} | {peak:.2f} |")
