"""A model that works on the CPU works in a run on a GPU."""

import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import salcheck
import words
import zoo
from zoo import Custom

ROWS, TARGETS = zoo.images(4, (5,)), [0, 1, 2, 0]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def assert_right_gradient(gpu, model, inputs=ROWS, **extras):
    expected = zoo.gradient_of(lambda x: model(x, **extras), inputs, TARGETS)
    for explainer in ("gradient", through_the_model):
        found = salcheck.explain(explainer, model, inputs, TARGETS, device=gpu, extra_inputs=extras)
        zoo.assert_same_maps(found, expected)
    assert zoo.run(model, inputs, device=gpu, extra_inputs=extras, repeats=1).ok


def through_the_model(batch):
    return zoo.gradient_of(batch.model.eval(), batch.inputs, batch.targets)


def test_tensors_that_are_plain_attributes_are_moved(gpu):
    def body(m, x):
        return m.net((x - m.mean) * m.more["scales"][0])

    model = Custom(body, net=zoo.mlp(5), mean=torch.rand(5), more={"scales": [torch.rand(5)]})
    assert_right_gradient(gpu, model)
    assert model.mean.is_cpu


@pytest.mark.parametrize("device", ["cpu", torch.device("cpu")])
def test_a_model_that_remembers_its_device_learns_the_new_one(gpu, device):
    def body(m, x):
        return m.net(x + torch.arange(5, device=m.device))

    assert_right_gradient(gpu, Custom(body, net=zoo.mlp(5), device=device))


def test_lengths_stay_on_the_cpu_and_other_whole_numbers_move(gpu):
    def body(m, x, lengths, kinds):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return m.out(m.lstm(packed)[1][0][0]) + m.kind(kinds)

    parts = {"lstm": nn.LSTM(3, 4), "out": nn.Linear(4, 3), "kind": nn.Embedding(2, 3)}
    extras = {"lengths": torch.tensor([6, 2, 4, 5]), "kinds": torch.tensor([0, 1, 1, 0])}
    assert_right_gradient(gpu, Custom(body, **parts), zoo.images(4, (6, 3)), **extras)


def test_a_recurrent_model_gets_gradients_without_dropout_or_a_warning(gpu):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "RNN module weights")
        assert_right_gradient(gpu, *zoo.family("lstm", 4))


def test_a_copied_recurrent_layer_is_flattened_on_the_device(gpu, monkeypatch):
    flattened, flatten = [], nn.RNNBase.flatten_parameters
    monkeypatch.setattr(
        nn.RNNBase, "flatten_parameters", lambda m: flattened.append(m) or flatten(m)
    )

    def spy(batch):
        assert batch.model.lstm in flattened
        return batch.inputs

    salcheck.explain(spy, *zoo.family("lstm"), device=gpu)


def test_a_model_stays_on_its_own_device_by_default(gpu):
    last = torch.device(gpu.type, getattr(torch, gpu.type).device_count() - 1)
    model = Custom(lambda m, x: m.net(x + torch.ones(5, device=last)), net=zoo.mlp(5)).to(last)
    assert zoo.run(model, ROWS.to(last), repeats=1).run["execution"]["device"] == str(last)


def test_a_text_model_may_name_its_device_in_its_code(gpu):
    class Moving(words.Bag):
        def forward(self, ids):
            return super().forward(ids.to(gpu))

    settings = {"inputs": words.TEXTS, "tokenizer": words.tokenizer(), "repeats": 1}
    expected = zoo.run(words.model("bag"), device="cpu", **settings)
    zoo.assert_same_pairs(zoo.run(zoo.seeded(Moving).to(gpu), **settings), expected, 1e-3)


def test_a_model_for_the_cpu_alone_stays_there_unless_a_device_is_named(gpu):
    model = Custom(lambda m, x: m.net(x + torch.ones(5)), net=zoo.mlp(5))
    with pytest.raises(salcheck.SalcheckError, match=f"works on the CPU, but not on {gpu}"):
        zoo.run(model, ROWS, device=gpu)
    with pytest.warns(UserWarning, match="The run is on the CPU"):
        result = zoo.run(model.to(gpu), ROWS, repeats=1)
    assert result.ok and result.run["execution"]["device"] == "cpu"


def test_a_fault_of_the_model_is_not_blamed_on_the_device(gpu):
    with pytest.raises(salcheck.SalcheckError, match="the model fails on inputs of shape"):
        zoo.run(zoo.mlp(7), ROWS, device=gpu)


def test_a_model_that_is_too_large_gets_advice(gpu):
    def body(m, x):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    with pytest.raises(salcheck.SalcheckError, match=r"does not fit.*bfloat16"):
        zoo.run(Custom(body, net=zoo.mlp(5)), ROWS, device=gpu)


def one_step(model, inputs, labels):
    nn.functional.cross_entropy(model(inputs), labels).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


def knows_no_device(model, inputs, labels, seed):
    one_step(model, inputs, labels)


def moves_its_batches(model, inputs, labels, seed):
    device = next(model.parameters()).device
    one_step(model, torch.from_numpy(inputs.numpy()).to(device), labels.to(device))


def makes_tensors_on_the_cpu(model, inputs, labels, seed):
    one_step(model, inputs + torch.zeros(5), labels)


@pytest.mark.parametrize("fit", [knows_no_device, moves_its_batches, makes_tensors_on_the_cpu])
def test_a_users_fit_trains_as_on_the_cpu(gpu, fit):
    settings = {"training": salcheck.Training(inputs=ROWS, labels=TARGETS, fit=fit)}
    settings |= {"randomizations": ["labels"], "metrics": ["pearson"], "repeats": 1}
    model = zoo.mlp(5)
    found, expected = (zoo.run(model, ROWS, device=each, **settings) for each in (gpu, "cpu"))
    assert found.ok
    zoo.assert_same_pairs(found, expected, 1e-3)


def test_retraining_and_randomized_models_keep_a_recurrent_layers_dropout(gpu):
    model, inputs = zoo.family("lstm", 4)
    seen = set()
    training = salcheck.Training(
        inputs=inputs, labels=TARGETS, fit=lambda model, *_: seen.add(model.lstm.dropout)
    )
    zoo.run(model, inputs, device=gpu, training=training, randomizations=["labels"], repeats=1)
    ((_, random),) = salcheck.randomize("full", model, inputs, device=gpu)
    assert seen == {0.5} and random.lstm.dropout == 0.5
    assert random(inputs).equal(random(inputs))


def test_the_callers_default_device_stays_out(gpu):
    model, inputs = zoo.family("conv2d")
    expected = zoo.run(model, inputs, device=gpu, metrics=["pearson"], repeats=1)
    with gpu:
        found = zoo.run(model, inputs, device=gpu, metrics=["pearson"], repeats=1)
        assert torch.empty(0).device == gpu
    zoo.assert_same_pairs(found, expected, 1e-4)


@needs_cuda
def test_a_model_on_the_cpu_moves_to_cuda_and_resnet_18_is_tuned_and_exact_there():
    from torchvision.models import resnet18

    model, inputs = zoo.as_if_trained(resnet18()), zoo.images(4, (3, 224, 224))
    with torch.autocast("cuda"):
        execution = zoo.run(model, inputs, repeats=1, randomizations=["full"]).run["execution"]
        found = salcheck.explain(lambda b: b.score(b.inputs)[:, None, None, None] + 0 * b.inputs,
                                 model, inputs, 0)  # fmt: skip
    assert execution["device"] == "cuda:0" and "20 norms folded" in execution["path"]
    expected = model.double()(inputs.double())[:, 0].float()
    torch.testing.assert_close(found[:, 0, 0, 0], expected, rtol=2e-5, atol=0)


@needs_cuda
def test_cudas_generator_is_left_alone_when_cuda_starts_in_the_run():
    program = """
import torch, salcheck
torch.manual_seed(5)
assert not torch.cuda.is_initialized()
salcheck.explain(lambda b: torch.randn_like(b.inputs), torch.nn.Linear(4, 3), torch.rand(2, 4))
after = torch.rand(3, device="cuda")
torch.manual_seed(5)
assert torch.rand(3, device="cuda").equal(after)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@needs_cuda
def test_batches_are_sized_by_free_memory_and_halved_when_it_really_runs_out():
    model, inputs = zoo.plain_cnn(), zoo.images(4, (3, 512, 512))
    settings = {"randomizations": ["full"], "repeats": 1, "metrics": ["pearson"]}
    settings |= {"explainers": [{"name": "integrated_gradients", "steps": 256}]}
    roomy = zoo.run(model, inputs, **settings)
    torch.cuda.empty_cache()
    ballast = torch.empty(
        torch.cuda.mem_get_info()[0] - (3 << 30), dtype=torch.uint8, device="cuda"
    )
    sized, halved = (zoo.run(model, inputs, batch_size=n, **settings) for n in (None, 1024))
    del ballast
    torch.cuda.empty_cache()
    assert sized.run["execution"]["rows"] < roomy.run["execution"]["rows"]
    assert halved.ok and 1 < halved.run["execution"]["rows"] < 1024
    zoo.assert_same_pairs(halved, roomy, 1e-3)
