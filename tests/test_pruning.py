import pytest
import torch

from foldstream_export.graphs.pruning import prune, refit
from foldstream_export.graphs.sensitivity import Half, measure
from foldstream_export.network import Network
from tests.encoders import save_encoder


def half_for(wanted, metric=None):
    trust = torch.full((len(wanted),), 1 / len(wanted))
    return Half(wanted, trust, torch.eye(wanted.shape[1]) if metric is None else metric)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("unit", [1, 8])
@pytest.mark.parametrize(("price", "rows", "left"), [(0, 4000, 64), (1, 4000, 48), (1, 100, 64)])
def test_only_columns_that_others_can_stand_in_for_are_dropped(seed, unit, price, rows, left):
    torch.manual_seed(seed)
    inputs, weights = torch.randn(rows + 1000, 64) + torch.randn(64), torch.randn(24, 64)
    inputs[:, 48:] = 2 * inputs[:, :16] + 1
    residual = torch.randn(len(inputs), 24)
    wanted = residual + inputs @ weights.T + 3
    kept, dense = refit(inputs[:rows], residual[:rows], half_for(wanted[:rows]), weights, unit, 1, price)
    assert len(kept) == left
    assert (kept.view(-1, unit)[:, 0] % unit == 0).all()
    assert (residual + dense(inputs[:, kept]) - wanted)[rows:].abs().mean() < 0.05


def test_columns_go_if_they_write_only_where_the_answer_does_not_look():
    torch.manual_seed(0)
    inputs, weights = torch.randn(2000, 16), torch.block_diag(torch.randn(4, 8), 10 * torch.randn(4, 8))
    half = half_for(inputs @ weights.T, torch.diag(torch.tensor([1.0] * 4 + [1e-3] * 4)))
    assert refit(inputs, torch.zeros(2000, 8), half, weights, 1, 1, 0.01)[0].tolist() == list(range(8))


def test_a_layer_makes_good_an_error_that_reaches_it():
    torch.manual_seed(0)
    inputs, weights, error = torch.randn(2000, 16), torch.randn(8, 16), torch.randn(8, 16)
    residual, wanted = inputs @ error.T, inputs @ weights.T
    _, dense = refit(inputs, residual, half_for(wanted), weights, 1, 1, 0)
    assert (residual + dense(inputs) - wanted).std() < 0.01 * residual.std()


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta"])
def test_an_unpruned_layer_is_fitted_to_its_own_weights(tmp_path, posts, family):
    """It would not be, were a row of the sample out of step with the row that it should give."""
    network = Network.pretrained(str(save_encoder(tmp_path, family)), 3, 64, exits=True, aspects=False).eval()
    layers = network.family.layers_of(network.classifier)[:2]
    sample = measure(network, layers, network.tokens([post["text"] for post in posts[:200]]), [slice(0, 3)])
    for before, after in zip(layers, prune(layers, network.head_size, sample, [0, 0]), strict=True):
        assert (after.mix.weight - before.mix.weight).norm() < 0.1 * before.mix.weight.norm()
