"""The models and their inputs: pretrained, or with seeded weights and no download."""

import csv
from functools import cache

import numpy as np
import torch

import salcheck_suites
from salcheck_suites import digits, photos

RESNET = "resnet18.a1_in1k"
VIT = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@cache
def with_photos(name, untrained):
    """A model of timm, and eight photos: scikit-image's six, and two of them mirrored."""
    import timm

    torch.manual_seed(0)
    # A block whose last scale is zero would pass no gradient.
    options = {"zero_init_last": False} if name == RESNET else {}
    model = timm.create_model(name, pretrained=not untrained, **options).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    inputs = torch.stack([prepare(photo.convert("RGB")) for photo in photos.dataset()["inputs"]])
    return model, torch.cat([inputs, inputs[:2].flip(3)])


def with_digits(untrained):
    """The digit CNN and MNIST. Untrained, it gets noise, which needs no mlxtend."""
    if untrained:
        torch.manual_seed(0)
        return digits.DigitCNN().eval(), torch.rand(5000, 1, 28, 28)
    return digits.trained_cnn(), torch.tensor(digits.dataset()["inputs"])


def distilbert(untrained):
    """The model and its tokenizer."""
    from transformers import AutoModelForSequenceClassification as Classifier
    from transformers import AutoTokenizer, DistilBertConfig

    if untrained:
        torch.manual_seed(0)
        return Classifier.from_config(DistilBertConfig()).eval(), word_tokenizer()
    return Classifier.from_pretrained(DISTILBERT).eval(), AutoTokenizer.from_pretrained(DISTILBERT)


def sentences():
    """Those of the suite `sentiment`. Its file is sorted by length, as users' files are not."""
    with salcheck_suites.sentiment().with_suffix(".csv").open(newline="") as file:
        texts = [row["text"] for row in csv.DictReader(file)]
    return np.random.default_rng(0).permutation(texts).tolist()


def word_tokenizer():
    """It has a token for each word and punctuation mark of the sentences."""
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    special = {
        f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")
    }
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="[UNK]"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    trainer = tokenizers.trainers.WordLevelTrainer(special_tokens=list(special.values()))
    splitter.train_from_iterator(sentences(), trainer)
    splitter.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return PreTrainedTokenizerFast(tokenizer_object=splitter, **special)
