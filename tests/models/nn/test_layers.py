import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from zoo import check_gradient, randomized

from tensorspan import models
from tensorspan.models._nn.layers import Dense

KEY, RNG = jax.random.key(0), np.random.default_rng
VECTORS = np.array([[0, 0], [3, 4], [0.3, 0.4], [-6, 8]], np.float32)


def test_a_table_starts_from_given_vectors_and_caps_their_norm():
    table = models.Embedding(4, 2, vectors=VECTORS, max_norm=1)
    found = check_gradient(lambda table: table(np.array([[0, 1], [2, 3]])), table)
    np.testing.assert_allclose(found, [[[0, 0], [0.6, 0.8]], [[0.3, 0.4], [-0.6, 0.8]]], rtol=1e-6)
    np.testing.assert_array_equal(table.weight, VECTORS)


def test_max_norm_has_the_right_gradient_also_at_zero():
    table = models.Embedding(4, 2, vectors=VECTORS, max_norm=1)
    gradient = np.asarray(jax.jit(jax.grad(lambda table: table(jnp.arange(4)).sum()))(table).weight)
    # A short vector passes unchanged. Of a long one, (I - u u') / |v| is left.
    np.testing.assert_allclose(gradient[:3], [[1, 1], [(1 - 0.6 * 1.4) / 5, (1 - 0.8 * 1.4) / 5], [1, 1]], rtol=1e-5)


def test_the_dense_layers_own_gradient_is_that_of_its_formula():
    layer, x = randomized(Dense, 5, 3, key=KEY), RNG(0).normal(size=(7, 5))
    outputs = check_gradient(lambda layer, x: layer(x), layer, x)
    np.testing.assert_allclose(outputs, x @ np.asarray(layer.weight) + np.asarray(layer.bias))


@pytest.mark.parametrize("bad", [4, -1, 2**32])
def test_an_id_outside_the_table_is_an_error_on_the_host(bad):
    with pytest.raises(IndexError, match=rf"holds {bad} at \[1\]"):
        models.Embedding(4, 2, vectors=VECTORS)(np.array([0, bad]))


def test_under_jit_it_is_nan_through_max_norm_and_pooling():
    table = models.Embedding(4, 2, key=KEY, max_norm=1, padding_id=0)
    pooled = jax.jit(lambda ids: models.pool(table(ids), mask=ids != 0))(jnp.array([[1, 0], [1, 4], [-1, 0]]))
    assert np.isnan(pooled).all(axis=1).tolist() == [False, True, True]


@pytest.mark.parametrize(("combiner", "divisor"), [("sum", 1), ("mean", 2.5), ("sqrtn", 4.25**0.5)])
def test_bags_follow_their_formula_and_an_empty_one_is_zero(combiner, divisor):
    vectors = np.array([[[1, 2], [np.nan, np.inf], [4, 8]]] * 2, np.float32)
    weights, mask = np.array([[2, np.nan, 0.5]] * 2, np.float32), np.array([[1, 0, 1], [0, 0, 0]], bool)

    def pooled(vectors, weights):
        return models.pool(vectors, combiner, weights=weights, mask=mask)

    found = check_gradient(pooled, vectors, weights)  # which fails if a masked NaN reaches the gradient
    np.testing.assert_allclose(found, [[4 / divisor, 8 / divisor], [0, 0]], rtol=1e-6)
    np.testing.assert_array_equal(models.pool(np.zeros((2, 0, 3)), combiner), np.zeros((2, 3)))


@pytest.mark.parametrize("softmax", [False, True])
def test_attention_weighs_each_item_by_an_mlp_of_it_and_the_candidate(softmax):
    layer, lengths = randomized(models.AttentionPool, 3, (5,), key=KEY, softmax=softmax), np.array([4, 2, 0])
    history, candidates, mask = (
        RNG(0).normal(size=(3, 4, 3)),
        RNG(1).normal(size=(3, 3)),
        np.arange(4) < lengths[:, None],
    )
    (first,), head, expected = *jax.device_get((layer.scorer.layers, layer.scorer.head)), np.zeros((3, 3))
    for row in range(2):
        items, c = history[row, : lengths[row]], candidates[row]
        hidden = [np.maximum(np.hstack([e, c, e - c, e * c]) @ first.weight + first.bias, 0) for e in items]
        weights = (np.array(hidden) @ head.weight + head.bias)[:, 0]
        expected[row] = (np.exp(weights) / np.exp(weights).sum() if softmax else weights) @ items
    history = np.where(mask[..., None], history, np.nan)
    found = check_gradient(lambda layer, *given: layer(*given, mask=mask), layer, history, candidates)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


X, LENGTHS = RNG(0).standard_normal((4, 5, 3), np.float32), np.array([5, 2, 1, 3])


@pytest.mark.parametrize("cell", ["rnn", "lstm", "gru"])
def test_padding_changes_no_output_and_no_gradient(cell):
    layer = randomized(models.Recurrent, 3, 2, cell, key=KEY, bidirectional=True)
    lengths = np.array([5, 2, 0, 3])
    padded = np.where(np.arange(5)[:, None] < lengths[:, None, None], X, np.nan)
    outputs, last = check_gradient(lambda layer, x: layer(x, lengths), layer, padded)
    assert not outputs[1, 2:].any() and not last[2].any()
    unpadded_outputs, unpadded_last = jax.device_get(jax.jit(lambda layer: layer(X[1:2, :2]))(layer))
    np.testing.assert_allclose(outputs[1, :2], unpadded_outputs[0], atol=1e-6)
    np.testing.assert_allclose(last[1], unpadded_last[0], atol=1e-6)


def test_a_length_outside_the_sequence_is_an_error_or_nan():
    layer, lengths = models.Recurrent(3, 2, key=KEY), np.array([5, 6, 1, -1])
    with pytest.raises(ValueError, match="row 1 has the length 6"):
        layer(X, lengths)
    assert np.isnan(jax.jit(lambda n: layer(X, n))(lengths)[1]).all(axis=1).tolist() == [False, True, False, True]


@pytest.mark.slow
@pytest.mark.parametrize(("cell", "bidirectional"), [("rnn", False), ("lstm", True), ("gru", True)])
@pytest.mark.extended
def test_recurrent_layers_give_pytorchs_numbers(cell, bidirectional):
    torch = pytest.importorskip("torch", reason="needs PyTorch: run `make test-extended`")
    rnn = torch.nn.utils.rnn
    layer = randomized(models.Recurrent, 3, 2, cell, key=KEY, bidirectional=bidirectional)
    peer = getattr(torch.nn, cell.upper())(3, 2, batch_first=True, bidirectional=bidirectional)
    sides = [("forward", "l0"), ("backward", "l0_reverse")][: 1 + bidirectional]
    for side, suffix in sides:
        ours = getattr(layer, side)
        second_bias = np.concatenate([np.zeros(4), ours.bias_n]) if cell == "gru" else np.zeros(len(ours.bias))
        values = {
            "weight_ih": ours.weight_ih,
            "weight_hh": ours.weight_hh,
            "bias_ih": ours.bias,
            "bias_hh": second_bias,
        }
        for name, value in values.items():
            getattr(peer, f"{name}_{suffix}").data = torch.tensor(np.array(value, np.float32))
    x = torch.tensor(X, requires_grad=True)
    packed, state = peer(rnn.pack_padded_sequence(x, LENGTHS, batch_first=True, enforce_sorted=False))
    expected = (
        rnn.pad_packed_sequence(packed, batch_first=True)[0],
        torch.cat([*(state[0] if cell == "lstm" else state)], 1),
    )
    sum(part.sin().sum() for part in expected).backward()

    def total(layer, x):
        results = layer(x, LENGTHS)
        return sum(jnp.sin(part).sum() for part in results), results

    (of_layer, of_x), results = jax.jit(jax.grad(total, (0, 1), has_aux=True))(layer, X)
    for found, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(found, wanted.detach(), atol=1e-6)
    np.testing.assert_allclose(of_x, x.grad, atol=1e-5)
    for side, suffix in sides:
        for ours, theirs in (("weight_ih", "weight_ih"), ("weight_hh", "weight_hh"), ("bias", "bias_ih")):
            wanted = getattr(peer, f"{theirs}_{suffix}").grad
            np.testing.assert_allclose(getattr(getattr(of_layer, side), ours), wanted, atol=1e-5)


def test_dropout_drops_its_share_at_random_and_keeps_the_mean():
    layer = models.with_parameters(
        models.MLP(1, [301], None, key=KEY, dropout=0.3), {"layers.0.weight": np.ones((1, 301))}
    )
    one, other = (np.asarray(layer(np.ones((999, 1)), key=jax.random.key(seed))) for seed in (0, 1))
    assert (one == 0).mean() == pytest.approx(0.3, abs=0.004) and one.mean() == pytest.approx(1, abs=0.005)
    for a, b in ((one, other), (one[1:], one[:-1]), (one[:, 1:], one[:, :-1]), (one[:, :150], one[:, 151:])):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.01
    assert (layer(np.ones((2, 1))) == 1).all()


def test_batch_norm_goes_by_each_lanes_valid_rows_and_keeps_averages_for_later():
    model = models.MLP(2, [3], key=KEY, batch_norm=True)
    x, valid = RNG(0).normal(3, 2, (16, 2)).astype(np.float32), np.arange(16) < 13
    trainer = models.Trainer(model, lambda m, batch, key: m(batch["x"], key=key)[:, 0], optax.sgd(0.0), lanes=2)
    state, loss = trainer.step(trainer.init(model), trainer.prepare({"x": x, "_valid": valid}))
    lanes = np.split(x[valid] @ np.asarray(model.layers[0].weight), [8])

    def output(h, mean, variance):
        return np.maximum((h - mean) / np.sqrt(variance + 1e-5), 0) @ np.asarray(model.head.weight)

    assert float(loss) == pytest.approx(np.vstack([output(h, h.mean(0), h.var(0)) for h in lanes]).mean(), rel=1e-4)
    mean, variance = np.vstack(lanes).mean(0), sum(len(h) * h.var(0) for h in lanes) / (13 - 2)
    np.testing.assert_allclose(trainer.model(state)(x[:8]), output(lanes[0], mean, variance), rtol=1e-4, atol=1e-5)
