"""Tiny encoders of real architectures, and a bundle trained on one, so that most tests download nothing."""

import json
import zlib

import numpy as np

from foldstream.exits import log_softmax
from foldstream.readings import Reading
from foldstream.schema import class_spans
from foldstream_stream import synthetic

# With random weights, an encoder needs many steps before it learns anything.
TINY = ("--learning-rate=2e-3", "--folds=2", "--batch-size=8")
SPECIALS = {"cls_token": "[CLS]", "pad_token": "[PAD]", "sep_token": "[SEP]", "unk_token": "[UNK]"}


def save_encoder(folder, family="bert", labels=None):
    """Random weights. With labels it has a classifier's head, as a fine-tuned model would."""
    import torch
    import transformers
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

    split = pre_tokenizers.BertPreTokenizer()
    words = {
        word for post in synthetic.posts(2000) for word, _ in split.pre_tokenize_str(post["text"].lower())
    }
    vocabulary = {word: number for number, word in enumerate([*SPECIALS.values(), *sorted(words)])}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), split
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    inputs = ["input_ids", "attention_mask"]
    wrapper = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, model_input_names=inputs, **SPECIALS
    )
    wrapper.save_pretrained(folder)

    sizes = {"vocab_size": 200, "max_position_embeddings": 66, "pad_token_id": 1, "initializer_range": 0.08}
    sizes |= {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
    sizes |= {"hidden_dim" if family == "distilbert" else "intermediate_size": 64}
    if labels:
        sizes["id2label"] = dict(enumerate(labels))
    torch.manual_seed(0)
    kind = transformers.AutoModelForSequenceClassification if labels else transformers.AutoModel
    model = kind.from_config(transformers.AutoConfig.for_model(family, **sizes))
    for weight in model.parameters():
        if weight.ndim == 1:  # Biases start at zero, where a graph that forgot them would pass.
            weight.data += 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return folder


def write_posts(path, posts):
    path.write_text("".join(json.dumps(post) + "\n" for post in posts))
    return path


def run(*arguments):
    """A command, in this process."""
    from foldstream.cli import app

    app([str(argument) for argument in arguments], result_action="return_value", exit_on_error=False)


def train(folder, posts, *options):
    run(
        "train",
        write_posts(folder / "train.jsonl", posts),
        "--out",
        folder / "bundle",
        "--threads=1",
        *options,
    )
    return folder / "bundle"


def train_arguments(folder, *options, posts=1200):
    data = write_posts(folder / "train.jsonl", synthetic.posts(posts))
    encoder = folder / "encoder" if (folder / "encoder").exists() else save_encoder(folder / "encoder")
    tuned = ["--encoder", encoder, "--learning-rate=3e-3", "--threads=1"]
    return ["train", data, "--out", folder / "bundle", *tuned, *(options or synthetic.COLUMNS)]


class ChecksumModel:
    """Stands in for the encoder where a run is about the bus: scores follow from the text's checksum."""

    def __init__(self, manifest):
        self.spans, self.columns = class_spans(manifest.targets), len(manifest.extra_names)
        self.info = {"graph": "checksum", "device": "cpu"}

    def read(self, texts):
        sums = np.array([zlib.crc32(text.encode()) for text in texts])[:, None]
        logits = sums // (np.arange(self.spans[-1].stop) * 97 + 1) % 64 / 16
        scores = log_softmax(logits, self.spans).astype(np.float32)
        embedding = np.zeros((len(texts), self.columns), np.float32)
        return Reading(scores, embedding, np.ones(len(texts), np.int32), np.zeros(len(texts), bool))
