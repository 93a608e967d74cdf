"""Where the BERT-shaped architectures keep their weights."""

from typing import Any, NamedTuple

from torch import nn


class Layer(NamedTuple):
    query: Any
    key: Any
    value: Any
    mix: Any
    attention_norm: Any
    expand: Any
    contract: Any
    output_norm: Any


class SiluLayer(Layer):
    """It has SiLU where the checkpoint has GELU."""


class Family(NamedTuple):
    layers: str
    parts: Layer
    pool: str
    """The classifier is `pool`, then `activation`, then `classify`, on the first token."""
    activation: str
    classify: str
    positions_follow_padding: bool = False

    def layers_of(self, classifier: nn.Module) -> list[Layer]:
        layers = classifier.get_submodule(self.layers).children()
        return [Layer(*map(layer.get_submodule, self.parts)) for layer in layers]


_BERT_LAYER = Layer(
    *("attention.self.query", "attention.self.key", "attention.self.value"),
    *("attention.output.dense", "attention.output.LayerNorm"),
    *("intermediate.dense", "output.dense", "output.LayerNorm"),
)
_DISTILBERT_LAYER = Layer(
    *("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin", "sa_layer_norm"),
    *("ffn.lin1", "ffn.lin2", "output_layer_norm"),
)
_ROBERTA = Family(
    "roberta.encoder.layer", _BERT_LAYER, "classifier.dense", "Tanh", "classifier.out_proj", True
)
_FAMILIES = {
    "bert": Family("bert.encoder.layer", _BERT_LAYER, "bert.pooler.dense", "Tanh", "classifier"),
    "distilbert": Family(
        "distilbert.transformer.layer", _DISTILBERT_LAYER, "pre_classifier", "Relu", "classifier"
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
}


def family_of(config: Any) -> Family | None:
    """None for other architectures. Those work too, but run as one graph, without early exits."""
    activation = getattr(config, "hidden_act", None) or getattr(config, "activation", None)
    plain = activation == "gelu" and getattr(config, "position_embedding_type", "absolute") == "absolute"
    return _FAMILIES.get(config.model_type) if plain else None
