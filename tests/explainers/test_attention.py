import copy
from inspect import signature

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import salcheck
import zoo
from salcheck.model.attention import capture, kernels, reader
from salcheck.model.trace import tensors_in
from salcheck_plugins.explainers import attention as built_in

NAMES = "attention", "rollout", "gradient_rollout", "legrad"
TEXT = {"explained": "inputs_embeds", "channel_axis": 2}


def asked(question, model, inputs, targets=1, **settings):
    """What a function of the batch gives, where the samples are one batch."""
    answers = []

    @salcheck.explainer(rows_cycle=True)
    def ask(batch):
        answers.append(question(batch))
        return batch.inputs

    salcheck.explain(ask, model, inputs, targets, **settings)
    (answer,) = answers
    return answer


def every_map(batch, **options):
    return {name: getattr(built_in, name)(batch, **options) for name in NAMES}


def by_hand(weights, score, readout, own_scores):
    """The four methods as their papers state them, with whole matrices."""
    identity = torch.eye(weights[0].shape[-1])
    rolled = relevance = identity
    gradients = torch.autograd.grad(score.sum(), weights, retain_graph=True)
    for layer, gradient in zip(weights, gradients, strict=True):
        step = layer.mean(1) + identity
        rolled = step / step.sum(-1, keepdim=True) @ rolled
        relevance = (
            relevance.double() + (layer * gradient).relu().mean(1).double() @ relevance.double()
        )
    own = [
        torch.autograd.grad(score.sum(), layer, retain_graph=True)[0].relu().mean((1, 2))
        for score, layer in zip(own_scores, weights, strict=True)
    ]
    matrices = weights[-1].mean(1), rolled, (relevance - identity).float()
    rows = [readout @ matrix for matrix in matrices] + [torch.stack(own).mean(0)]
    return {name: row.detach() for name, row in zip(NAMES, rows, strict=True)}


def assert_on_patches(found, expected, side, size):
    for name in NAMES:
        patches = expected[name][:, -side * side :].view(-1, 1, side, side)
        zoo.assert_same_maps(found[name], zoo.enlarged(patches, size))


def lively(model):
    """With weights large enough that attention is far from uniform."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.2
    return model.eval()


def eager(model):
    model = copy.deepcopy(model)
    model.set_attn_implementation("eager")
    return model


def outputs_of(blocks, which=0):
    kept = []
    for block in blocks:
        block.register_forward_hook(lambda *call: kept.append(list(tensors_in(call[2]))[which]))
    return kept


def of_kind(model, ending):
    return [module for module in model.modules() if type(module).__name__.endswith(ending)]


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
def test_hugging_face_vit_matches_its_own_attentions(kernel):
    model, images = zoo.family("hf vit")
    lively(model).set_attn_implementation(kernel)
    targets, open_model = torch.tensor([2, 0, 1]), eager(model)
    tokens = outputs_of(of_kind(open_model, "ViTLayer"))
    output = open_model(images, output_attentions=True)
    score = output.logits[range(3), targets]
    own = [model.classifier(model.vit.layernorm(t.mean(1)))[range(3), targets] for t in tokens]
    found, maps = asked(lambda b: (b.attention(), every_map(b)), model, images, targets)
    assert_on_patches(maps, by_hand(output.attentions, score, torch.eye(17)[0], own), 4, 32)
    torch.testing.assert_close(found.weights, list(output.attentions))
    gradients = torch.autograd.grad(score.sum(), output.attentions)
    torch.testing.assert_close(found.gradients, list(gradients), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("options", "readout"),
    [
        ({"reg_tokens": 2}, [1] + [0] * 18),
        ({"reg_tokens": 2, "global_pool": "avg"}, [0] * 3 + [1 / 16] * 16),
        ({"class_token": False, "global_pool": "avg", "fc_norm": False}, [1 / 16] * 16),
    ],
)
def test_timm_vit_with_each_kind_of_pooling_matches_its_unfused_attention(options, readout):
    from timm.models import VisionTransformer

    model = VisionTransformer(16, 4, num_classes=3, embed_dim=8, depth=3, num_heads=2, **options)
    images, open_model = zoo.images(2, (3, 16, 16)), copy.deepcopy(lively(model))
    for block in open_model.blocks:
        block.attn.fused_attn = False
    weights = outputs_of(block.attn.attn_drop for block in open_model.blocks)
    tokens, score = outputs_of(open_model.blocks), open_model(images)[:, 1]
    own = [model.head(model.fc_norm(model.norm(each.mean(1))))[:, 1] for each in tokens]
    expected = by_hand(weights, score, torch.tensor(readout).float(), own)
    assert_on_patches(asked(every_map, model, images), expected, 4, 16)


def test_legrad_matches_torchcam():
    from torchcam.methods import LeGrad

    model, images = zoo.family("torchvision vit")
    lively(model)
    found = asked(lambda b: [built_in.legrad(b, depth=k) for k in (1, 2)], model, images, [2, 0, 1])
    for depth, maps in enumerate(found, 1):
        with LeGrad(model, list(model.encoder.layers)[-depth:]) as method:
            (expected,) = method([2, 0, 1], model(images), normalized=False)
        zoo.assert_same_maps(maps, zoo.enlarged(expected[:, None], 32))


def test_dinov2_is_explained_under_the_embedding_task():
    model, images = zoo.family("hf dinov2")
    model, references = lively(model.dinov2), torch.randn(2, 16)
    open_model = eager(model)
    tokens = outputs_of(of_kind(open_model, "Dinov2Layer"))
    output = open_model(images, output_attentions=True)
    score, *own = (
        F.cosine_similarity(embedding, references[1:])
        for embedding in (output.pooler_output, *(model.layernorm(t.mean(1)) for t in tokens))
    )
    found = asked(every_map, model, images, task={"name": "embedding", "references": references})
    assert_on_patches(found, by_hand(output.attentions, score, torch.eye(17)[0], own), 4, 32)


class Text(nn.Module):
    """Counts positions and finds its token by the mask, as Hugging Face's classifiers do not."""

    def __init__(self, body, reads):
        super().__init__()
        self.body, self.reads, self.head = body, reads, nn.Linear(8, 3)

    def forward(self, inputs_embeds, attention_mask, **options):
        counts = attention_mask.cumsum(1)
        if "position_ids" in signature(self.body.forward).parameters:
            options["position_ids"] = (counts - 1).clamp_min(0)
        output = self.body(inputs_embeds=inputs_embeds, attention_mask=attention_mask, **options)
        hidden = output.last_hidden_state
        if self.reads == "mean":
            pooled = (hidden * attention_mask[..., None]).sum(1) / counts[:, -1:]
        else:
            place = (counts if self.reads == "last" else attention_mask).argmax(1)
            pooled = hidden[torch.arange(len(hidden)), place]
        return {"logits": self.head(pooled), "attentions": output.attentions}


def text_config(name):
    small = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 9}
    small |= {"max_position_embeddings": 8, "bos_token_id": 1, "eos_token_id": 1}
    own = {"distilbert": {"hidden_dim": 8}, "gpt2": {}}.get(name, {"intermediate_size": 8})
    if name == "llama":
        own |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    return hf.AutoConfig.for_model(name, **small | own)


def padded(side):
    mask = (torch.arange(7) < torch.tensor([[4], [7], [2]])).long()
    return torch.randn(3, 7, 8), mask if side == "right" else mask.flip(1)


@pytest.mark.parametrize(
    ("name", "reads", "side", "kernel"),
    [
        ("bert", "first", "left", "sdpa"),
        ("bert", "mean", "right", "eager"),
        ("distilbert", "mean", "left", "sdpa"),
        ("gpt2", "last", "left", "eager"),
        ("gpt2", "last", "left", "sdpa"),
        ("gpt2", "last", "right", "sdpa"),
        ("llama", "last", "right", "sdpa"),
    ],
)
def test_a_padded_text_gets_the_maps_of_the_text_alone(name, reads, side, kernel):
    if name == "distilbert" and hf.__version__.startswith("4."):
        side = "right"  # It takes no position_ids yet, so padding on the left moves the text.
    body = hf.AutoModel.from_config(text_config(name), attn_implementation=kernel)
    model, (inputs, mask) = lively(Text(body, reads)), padded(side)
    found = asked(every_map, model, inputs, extra_inputs={"attention_mask": mask}, **TEXT)
    body.set_attn_implementation("eager")
    blocks = of_kind(body, ("BertLayer", "Block", "DecoderLayer"))
    tokens = outputs_of(blocks, -1 if name == "distilbert" else 0)
    norm = getattr(body, "ln_f", getattr(body, "norm", nn.Identity()))
    for row, real in enumerate(mask.bool()):
        tokens.clear()
        output = model(inputs[None, row, real], mask[None, row, real], output_attentions=True)
        each = torch.eye(real.sum())
        readout = {"first": each[0], "last": each[-1], "mean": each.mean(0)}[reads]
        own = [model.head(norm(block.mean(1)))[:, 1] for block in tokens]
        expected = by_hand(output["attentions"], output["logits"][:, 1], readout, own)
        for method, maps in found.items():
            torch.testing.assert_close(
                maps[row, real, 0], expected[method][0], atol=1e-6, rtol=1e-3
            )
            assert not maps[row, ~real].any()
    assert all(maps.any() for maps in found.values())


@pytest.mark.parametrize("name", ["bert", "distilbert"])
def test_hugging_face_text_classifiers_ignore_how_much_padding_follows(name):
    model = lively(hf.AutoModelForSequenceClassification.from_config(text_config(name)))
    inputs, mask = (each[[0, 2]] for each in padded("right"))
    long, short = (
        asked(every_map, model, inputs[:, :n], extra_inputs={"attention_mask": mask[:, :n]}, **TEXT)
        for n in (7, 4)
    )
    for method in NAMES:
        zoo.assert_same_maps(long[method], F.pad(short[method], (0, 0, 0, 3)))


def test_the_gpt2_classifier_ignores_how_much_padding_comes_first():
    config = text_config("gpt2")
    config.pad_token_id = 0
    model = lively(hf.AutoModelForSequenceClassification.from_config(config))
    inputs, mask = (each[[0, 2]] for each in padded("left"))
    extras = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp_min(0)}
    long = asked(every_map, model, inputs, extra_inputs=extras, **TEXT)
    short = asked(every_map, model, inputs[:1, 3:], **TEXT)
    for method in NAMES:
        zoo.assert_same_maps(long[method][:1], F.pad(short[method], (0, 0, 3, 0)))


@given(
    st.sampled_from(["none", "causal", "boolean", "added"]),
    st.sampled_from([None, 0.3]),
    st.sampled_from([1, 2, 4]),
)
def test_the_open_kernel_gives_what_the_fused_one_does(masking, scale, groups):
    query, (key, value) = torch.randn(2, 4, 5, 3), torch.randn(2, 2, groups, 5, 3)
    mask = {"boolean": torch.rand(2, 1, 5, 5) < 0.3, "added": torch.randn(5, 5)}.get(masking)
    arguments = query, key, value, mask, 0.0, masking == "causal"
    options = {"scale": scale, "enable_gqa": groups < 4}
    found, _ = kernels.scaled_dot_product_attention(*arguments, **options)
    torch.testing.assert_close(found, F.scaled_dot_product_attention(*arguments, **options))


@given(st.sampled_from([(), (2,)]), st.sampled_from([None, 5]), st.integers(0, 2), st.booleans())
def test_open_multi_head_attention_gives_what_torch_does(batch, width, masking, pads):
    layer = lively(nn.MultiheadAttention(6, 3, bias=width is None, kdim=width, vdim=width))
    query, key = torch.randn(4, *batch, 6), torch.randn(4, *batch, width or 6)
    each_head = (torch.rand(3 * sum(batch or [1]), 4, 4) < 0.5) & (torch.arange(4) > 0)
    options = {
        "attn_mask": [None, torch.ones(4, 4).triu(1).bool(), each_head][masking],
        "key_padding_mask": (torch.arange(4) > 2).expand(*batch, 4) if pads else None,
        "average_attn_weights": pads,
    }

    def unfused(_, *args, **kwargs):
        return kernels.multi_head_attention_forward(*args, **kwargs)[0]

    with salcheck.Intercept(unfused, ["multi_head_attention_forward"]):
        found = layer(query, key, key, **options)
    assert found[0].grad_fn is not None
    torch.testing.assert_close(found, layer(query, key, key, **options))


def signal_model(body, **parts):
    layers = [nn.TransformerEncoderLayer(4, 2, 8, batch_first=True) for _ in range(2)]
    return lively(zoo.Custom(body, one=layers[0], two=layers[1], head=nn.Linear(4, 3), **parts))


def signals():
    return zoo.images(3, (5, 4)) * 4 - 2


def first_token(m, x):
    return m.head(m.two(m.one(x))[:, 0])


def test_layers_with_a_native_fast_path_are_read_with_the_samples_on_either_axis():
    model, inputs = signal_model(first_token), signals()
    found = asked(lambda b: b.attention(), model, inputs)
    for layer, weights, x in zip(
        (model.one, model.two), found.weights, (inputs, model.one(inputs)), strict=True
    ):
        torch.testing.assert_close(weights, layer.self_attn(x, x, x, average_attn_weights=False)[1])
    model.one.self_attn.batch_first = model.two.self_attn.batch_first = False
    model.body = lambda m, x: m.head(m.two(m.one(x.transpose(0, 1)))[0])
    torch.testing.assert_close(asked(lambda b: b.attention(), model, inputs), found)


def test_a_head_that_takes_the_maximum_reads_the_tokens_that_win():
    model, inputs = signal_model(lambda m, x: m.head(m.two(m.one(x)).max(1).values)), signals()
    winners = F.one_hot(model.two(model.one(inputs)).argmax(1), 5).any(1)
    assert asked(lambda b: b.attention().readout > 0, model, inputs).equal(winners)


def test_a_head_that_works_in_place_gives_the_same_maps():
    def in_place(m, x):
        tokens, logits = m.two(m.one(x)), torch.ones(len(x), 3)
        logits += m.head(tokens.mul_(2)[:, 0])
        logits[:, 0] = 0
        return logits

    model, inputs = signal_model(in_place), signals()
    found = asked(every_map, model, inputs)
    model.body = lambda m, x: 1 + m.head(2 * m.two(m.one(x))[:, 0])
    torch.testing.assert_close(found, asked(every_map, model, inputs))


def test_randomized_models_keep_the_trained_readout_and_are_captured_once(monkeypatch):
    model, inputs = signal_model(lambda m, x: m.head(m.two(m.one(x)).max(1).values)), signals()
    captures, seen, begin = [], [], capture.Capture.__init__
    monkeypatch.setattr(capture.Capture, "__init__", lambda *a: captures.append(begin(*a)))
    settings = {"randomizations": ["full"], "channel_axis": 2}
    zoo.run(model, inputs, explainers=["rollout"], **settings)
    for_one = len(captures)
    zoo.run(model, inputs, explainers=list(NAMES), **settings)
    assert len(captures) == 2 * for_one

    @salcheck.explainer(rows_cycle=True)
    def noting(batch):
        seen.append(batch.attention())
        return batch.over_tokens(seen[-1].weights[0].mean((1, 2)))

    zoo.run(model, inputs, explainers=[noting], **settings)
    whole = [each for each in seen if len(each.readout) == 3]
    assert len({float(each.weights[0][0, 0, 0, 0]) for each in whole}) == 4
    assert all(each.readout.equal(whole[0].readout) for each in whole)


def test_those_that_ignore_the_target_do_and_the_others_do_not():
    model, images = zoo.family("hf dinov2")  # Its head reads the class token and the patches' mean.
    first, second = (asked(every_map, model, images, target) for target in (0, 1))
    assert [first[name].equal(second[name]) for name in NAMES] == [True, True, False, False]


def test_pieces_bound_the_memory_and_change_no_map(monkeypatch):
    model, inputs = signal_model(first_token), signals()
    whole, sizes = asked(every_map, model, inputs), []
    monkeypatch.setattr(reader, "WEIGHTS_BYTES", 2 * (2 * 2 * 5 * 5 * 4))
    torch.testing.assert_close(asked(every_map, model, inputs), whole)
    asked(lambda b: b.attention(lambda found: sizes.append(len(found.real))), model, inputs)
    assert sizes == [2, 1]


def frozen_body(m, x):
    with torch.no_grad():
        tokens = m.two(m.one(x))
    return m.head(tokens[:, 0])


def test_without_gradients_the_weights_still_serve():
    frozen, inputs = signal_model(frozen_body), signals()
    found = salcheck.explain("rollout", frozen, inputs)
    with pytest.raises(salcheck.NotApplicable, match="gradient"):
        salcheck.explain("legrad", frozen, inputs)
    frozen.body = first_token
    zoo.assert_same_maps(found, salcheck.explain("rollout", frozen, inputs))


def heads_first(m, x):
    heads = m.one.linear1(x).unflatten(2, (2, 4)).permute(2, 0, 1, 3)
    return m.head((x + ((heads @ heads.mT).softmax(-1) @ heads).sum(0))[:, 0])


def learned_queries(m, x):
    queries = m.one.linear1.weight[:5].expand(len(x), -1, -1)
    return m.head(m.two.self_attn(queries, x, x)[0].mean(1))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (
            lambda m, x: m.head(x * m.one.linear1(x)[..., :4].softmax(1)).sum(1),
            "no attention layer",
        ),
        (lambda m, x: m.head(m.two.self_attn(x[:, :2], x, x)[0].mean(1)), "cross-attention"),
        (learned_queries, "cross-attention"),
        (lambda m, x: m.head((m.one(x) + m.two(x))[:, 0]), "no single chain"),
        (lambda m, x: m.head((h := m.one(x))[:, 0] + m.two(h)[:, 0]), "no single chain"),
        (lambda m, x: m.head(m.two(m.one(x)[:, :3])[:, 0]), "drops or moves tokens"),
        (lambda m, x: m.head(m.two(m.one(x).flip(1))[:, 0]), "drops or moves tokens"),
        (heads_first, "not laid out sample by sample"),
    ],
)
def test_what_cannot_be_laid_over_the_input_is_skipped_with_the_reason(body, reason):
    with pytest.raises(salcheck.NotApplicable, match=reason):
        salcheck.explain("rollout", signal_model(body), signals())


def test_windowed_attention_is_skipped():
    with pytest.raises(salcheck.NotApplicable, match="windows of 16 of its 64 tokens"):
        salcheck.explain("rollout", *zoo.family("torchvision swin"))


def test_a_capture_that_changes_the_scores_is_refused(monkeypatch):
    def wrong(*args, **kwargs):
        (output, shown), weights = kernels.multi_head_attention_forward(*args, **kwargs)
        return (1.1 * output, shown), weights

    monkeypatch.setitem(kernels.UNFUSED, "multi_head_attention_forward", wrong)
    with pytest.raises(salcheck.NotApplicable, match="scores change"):
        salcheck.explain("attention", signal_model(first_token), signals())


def test_a_depth_beyond_the_model_is_refused():
    with pytest.raises(salcheck.SalcheckError, match="depth: it is 3, but the model has 2 layers"):
        salcheck.explain({"name": "rollout", "depth": 3}, signal_model(first_token), signals())
