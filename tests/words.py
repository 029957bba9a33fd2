"""A small tokenizer, and small models for it."""

import torch
from torch import nn

import zoo

TEXTS = [
    "a fine film",
    "the plot was dull and the acting was worse",
    "unwatchable, sadly",
    "not a bad film at all",
    "the music is fine but the film is long and the end is dull",
    "worse than dull",
]
_WORDS = "a fine film the plot was dull and acting worse un ##watch ##able , sadly not bad at all"
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_WORDS.split()]
VOCABULARY += ["music", "is", "but", "long", "end", "than", "<", ">", "b"]


def tokenizer(decoder=False, **options):
    """A decoder's adds no special token, and has none for padding or masking."""
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    numbers = {token: number for number, token in enumerate(VOCABULARY)}
    made = tokenizers.Tokenizer(tokenizers.models.WordPiece(numbers, unk_token="[UNK]"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    options |= {"unk_token": "[UNK]", "eos_token": "[SEP]"}
    options.setdefault("model_input_names", ["input_ids", "attention_mask"])
    if not decoder:
        made.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
        options |= {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "cls", "sep", "mask")}
        options["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=made, **options)


class Bag(nn.Module):
    """A user's own model, which knows padding by its id."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(len(VOCABULARY), 8, padding_idx=0)
        self.hidden, self.out = nn.Linear(8, 12), nn.Linear(12, 2)

    def forward(self, ids):
        real = (ids != 0)[..., None]
        return self.out((self.hidden(self.embedding(ids)).tanh() * real).sum(1) / real.sum(1))


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(len(VOCABULARY), 8)
        self.lstm, self.out = nn.LSTM(8, 8), nn.Linear(8, 2)

    def forward(self, ids, attention_mask):
        states = self.lstm(self.embedding(ids.T))[0]
        return self.out(states[attention_mask.sum(1) - 1, torch.arange(len(ids))])


def model(name):
    own = {"bag": Bag, "lstm": TimeFirst}
    return zoo.seeded(own.get(name) or (lambda: _hugging_face(name))).eval()


def _hugging_face(name):
    import transformers as hf

    small = {"vocab_size": len(VOCABULARY), "initializer_range": 0.2}
    if name in ("gpt2", "gpt2_lm"):
        config = hf.GPT2Config(
            n_embd=16, n_layer=2, n_head=2, n_positions=48, bos_token_id=3, eos_token_id=3, **small
        )
        return (hf.GPT2ForSequenceClassification if name == "gpt2" else hf.GPT2LMHeadModel)(config)
    small |= {"max_position_embeddings": 48, "pad_token_id": 0}
    if name == "distilbert":
        config = hf.DistilBertConfig(dim=16, n_layers=2, n_heads=2, hidden_dim=32, **small)
        return hf.DistilBertForSequenceClassification(config)
    small |= {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = {"bert": hf.BertConfig, "masked": hf.BertConfig, "roberta": hf.RobertaConfig}[name]
    auto = hf.AutoModelForMaskedLM if name == "masked" else hf.AutoModelForSequenceClassification
    return auto.from_config(config(intermediate_size=32, **small))
