"""`rnn` and `rcnn`: two bidirectional GRU layers, pooled by attention, mean and maximum."""

import logging
from pathlib import Path

import numpy as np
import torch
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from torch import Tensor, nn

from foldstream.arrays import Floats
from foldstream.errors import FoldstreamError
from foldstream_export.budget import export_within_budget
from foldstream_export.draft import Draft
from foldstream_export.folds import FoldTrainer, start_torch
from foldstream_export.kinds import Job, Trained, reads_characters
from foldstream_export.learner import AttentionHead, Learner

log = logging.getLogger(__name__)
_VECTOR, _STATE, _MOST_WORDS = 96, 64, 50_000


class Recurrent(Learner):
    def __init__(self, tokenizer: Tokenizer, vectors: Floats, classes: int, *, convolve: bool) -> None:
        super().__init__()
        self.tokenizer, self.pad_id, self.window = tokenizer, 0, tokenizer.truncation["max_length"]
        self.classes, self.width, self.depths = classes, 2 * _STATE, (2,)
        self.words = nn.Embedding.from_pretrained(torch.tensor(vectors, dtype=torch.float32), freeze=False)
        sizes = (vectors.shape[1], self.width)
        self.ahead = nn.ModuleList(nn.GRU(size, _STATE, batch_first=True) for size in sizes)
        self.behind = nn.ModuleList(nn.GRU(size, _STATE, batch_first=True) for size in sizes)
        self.convolve = nn.Linear(3 * self.width, self.width) if convolve else None
        self.drop = nn.Dropout(0.3)
        self.attend, self.classify = AttentionHead(self.width, classes), nn.Linear(2 * self.width, classes)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        mask, states = attention_mask[..., None].float(), self.words(input_ids)
        # Reversed within each text, so that padding reaches no state. Packing is far slower on CPU.
        places = torch.ones_like(attention_mask).cumsum(dim=1)
        mirror = torch.where(attention_mask > 0, attention_mask.sum(dim=1, keepdim=True) - places, places - 1)

        def reverse(values: Tensor) -> Tensor:
            return values.gather(1, mirror[..., None].expand_as(values))

        for ahead, behind in zip(self.ahead, self.behind, strict=True):
            states = self.drop(states)
            states = torch.cat([ahead(states)[0], reverse(behind(reverse(states))[0])], dim=2) * mask
        if self.convolve:
            edge = torch.zeros_like(states[:, :1])
            beside = [torch.cat([edge, states[:, :-1]], dim=1), torch.cat([states[:, 1:], edge], dim=1)]
            states = self.convolve(torch.cat([states, *beside], dim=2)).relu()
        mean = (mask.transpose(1, 2) @ states)[:, 0] / mask.sum(dim=1)
        pooled = torch.cat([mean, states.masked_fill(mask == 0, -1e4).amax(dim=1)], dim=1)
        logits = self.attend(states, attention_mask) + self.classify(self.drop(pooled))
        return {"logits": logits[:, None], "embedding": mean[:, None]}


class Trainer:
    def __init__(self, name: str, job: Job) -> None:
        start_torch(job)
        self._name, self._job, fit = name, job, job.splits.fit
        tokenizer = _fit_tokenizer(job.corpus.texts(fit), characters=reads_characters(name, job))
        tokenizer.enable_truncation(job.recipe.max_tokens)
        vectors = _initial_vectors(tokenizer, job.recipe.vectors, job.recipe.seed)
        network = Recurrent(tokenizer, vectors, job.corpus.spans[-1].stop, convolve=name.startswith("rcnn"))
        self._folds = FoldTrainer(network, job, int(np.clip(40_000 / len(fit), 4, 12)), 8e-3)

    def train(self, draft: Draft, kept: Path) -> Trained:
        return export_within_budget(self._folds.network, self._name, self._folds.run(kept), self._job, draft)


def _fit_tokenizer(texts: list[str], *, characters: bool) -> Tokenizer:
    tokenizer = Tokenizer(models.WordLevel(unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.Lowercase()
    unit = Regex(r"[\s\S]" if characters else r"\w+|[^\w\s]")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(unit, "removed", invert=True)
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    options = {"vocab_size": _MOST_WORDS, "min_frequency": 2, "show_progress": False}
    tokenizer.train_from_iterator(texts, trainers.WordLevelTrainer(special_tokens=specials, **options))
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer


def _initial_vectors(tokenizer: Tokenizer, path: Path | None, seed: int) -> Floats:
    vocabulary, draw = tokenizer.get_vocab(), np.random.default_rng(seed)
    rows = max(vocabulary.values()) + 1
    if not path:
        return draw.normal(0, 0.3, (rows, _VECTOR))
    try:
        with path.open(encoding="utf-8-sig") as file:
            _, size = map(int, file.readline().split())
            lines = (line.partition(" ") for line in file)
            found = {
                vocabulary[word]: np.array(rest.split(), float)
                for word, _, rest in lines
                if word in vocabulary
            }
        given = np.array([*found.values()]).reshape(len(found), size)
    except ValueError:
        raise FoldstreamError(
            f"{path} is not in word2vec's text format: a line with the count and the size, then a line for "
            "each word with its numbers."
        ) from None
    if not found:
        raise FoldstreamError(f"{path} has none of these texts' words.")
    log.info("%s has vectors for %d of %d tokens.", path, len(found), len(vocabulary))
    vectors = draw.normal(0, given.std(), (rows, size))
    vectors[list(found)] = given
    return vectors
