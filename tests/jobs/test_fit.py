"""A model of one's own: metrics, workers, scoring and saving."""

import pickle
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
from own_models import in_main, shop_table
from sklearn.metrics import roc_auc_score

from tensorspan import bridge, jobs, models
from tensorspan.bridge._base.spark import dataframe_from_arrow
from tensorspan.jobs import Fitted, JobError
from tensorspan.jobs._inference.custom_model import jitted

Net, loss = in_main()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Two days to train on, as one, and rows to validate on."""
    folder = tmp_path_factory.mktemp("shops")
    for seed, name in enumerate(["days/1", "days/2", "valid"]):
        bridge.materialize(shop_table(500, seed), folder / name)
    return bridge.open(folder / "days/*"), bridge.open(folder / "valid")


def fit(data, **options):
    usual = {"valid": data[1], "epochs": 4, "patience": 0, "batch_size": 64, "metrics": {"auc": models.auc}}
    return jobs.fit(Net(), options.pop("loss", loss), data[0], models.optimizer("adam", 0.02), **usual | options)


@pytest.fixture(scope="module")
def fitted(data):
    return fit(data)


def test_a_metric_sees_all_validation_rows(data, fitted):
    model, _, history = fitted
    rows = data[1][:]
    best = min(history, key=lambda epoch: epoch["valid"]["loss"])
    assert best["valid"]["auc"] == pytest.approx(roc_auc_score(rows["label"], model(rows)), abs=1e-4)
    assert best["valid"]["auc"] > 0.75


@pytest.mark.parametrize(("mode", "best"), [("max", 2), ("min", 3)])
def test_a_metric_can_pick_the_best_epoch(data, mode, best):
    values = iter([0.5, 0.9, 0.1, 0.3])

    def metric(labels, outputs):
        assert labels.tolist() == data[1][:]["shop"].tolist() and outputs["both"].shape == (500, 2)
        return next(values)

    options = {"metrics": {"mine": metric}, "label": "shop", "forward": lambda _, batch: {"both": batch["x"][:, :2]}}
    assert fit(data, monitor="mine", mode=mode, **options).state.step == 16 * best


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monitor": "auc"}, "Pass 'max' if more is better"),
        ({"mode": "max"}, "monitors 'loss' with mode='max'"),
        ({"monitor": "au", "mode": "max"}, "Did you mean 'auc'"),
        ({"valid": None}, "Pass them as `valid`"),
        ({"label": "y"}, "Name one with label="),
        ({"metrics": [models.auc]}, "functions by name"),
        ({"metrics": {"loss": models.auc}}, "measures itself"),
        ({"metrics": {"rows": lambda labels, outputs: outputs}}, "the metric 'rows' gave array"),
        ({"metrics": {"none": lambda labels, outputs: float("nan")}}, "the metric 'none' gave nan"),
        ({"workers": 3}, "can't share 8 lanes"),
        ({"callbacks": print}, "must be a list of functions"),
    ],
)
def test_a_wrong_call_names_its_fix(data, options, message):
    with pytest.raises(JobError, match=message):
        fit(data, **options)


def test_it_scores_a_dataframe(spark, fitted):
    table = shop_table(300, 9)
    frame = dataframe_from_arrow(spark, table).selectExpr("*", "date'2024-01-01' AS day").coalesce(1)
    expected = np.asarray(fitted.model(bridge.to_numpy(table)))
    scored = fitted.predict(frame, ["shop", "x"])
    assert scored.columns == [*frame.columns, "prediction"]
    assert [row.prediction for row in scored.collect()] == pytest.approx(expected, abs=1e-5)

    def forward(model, batch):
        return {"positive": model(batch) > 0, "vector": model.shops(batch["shop"])}

    first = fitted.predict(
        frame, ["shop", "x"], returns="positive boolean, vector array<float>", forward=forward
    ).first()
    assert first.positive == (expected[0] > 0) and first.vector == fitted.model.shops.weight[first.shop].tolist()


def test_scoring_refuses_a_column_that_is_no_number_and_an_id_outside_its_table(fitted):
    score = jitted(fitted.model, None)
    batch = bridge.to_numpy(shop_table(300, 9))
    with pytest.raises(bridge.ConversionError, match="'day' is not a number"):
        score(batch | {"day": np.zeros(300, "datetime64[D]")})
    with pytest.raises(IndexError, match=r"holds 20 at .*, and the table has rows 0 to 19"):
        score(batch | {"shop": batch["shop"] + 1})


def test_its_weights_load_again_beside_its_class(fitted, tmp_path):
    fitted.save(tmp_path / "net")
    loaded = Fitted.load(tmp_path / "net", Net(seed=1))
    assert models.weights_sha256(loaded.model) == models.weights_sha256(fitted.model)
    assert loaded.history == fitted.history
    with pytest.raises(JobError, match="nothing is overwritten"):
        fitted.save(tmp_path / "net")
    with pytest.raises(JobError, match=r"'mlp.layers.0.bias' is float32 \(8,\) in .*, and float32 \(9,\) in the model"):
        Fitted.load(tmp_path / "net", Net(width=9))
    with pytest.raises(JobError, match="not its class"):
        Fitted.load(tmp_path / "net", Net)
    with open(tmp_path / "net" / "weights.safetensors", "ab") as file:
        file.write(b"!")
    with pytest.raises(bridge.DatasetError, match="is damaged"):
        Fitted.load(tmp_path / "net", Net())


def test_a_result_can_be_pickled(data):
    def squared_error(model, batch, key):
        return (jax.vmap(model)(batch["x"]) - batch["label"]) ** 2

    line = eqx.nn.Linear(3, "scalar", key=jax.random.key(0))
    fitted = jobs.fit(line, squared_error, data[1], models.optimizer("sgd", 0.1), epochs=1)
    copy = pickle.loads(pickle.dumps(fitted))
    assert copy.state.equals(fitted.state) and eqx.tree_equal(copy.model, fitted.model)


def test_stored_weights_still_load():
    loaded = Fitted.load(Path(__file__).parents[1] / "fixtures" / "fitted-1", {"w": np.zeros(2, "float32"), "n": 3})
    assert loaded.model["w"].tolist() == [1.5, -2] and loaded.model["n"] == 3
    assert loaded.history == [{"epoch": 1, "train_loss": 0.25, "valid": {"loss": 0.5}}]


@pytest.mark.slow
@pytest.mark.extended
def test_two_workers_reach_the_bits_of_one_on_views_and_obey_the_drivers_callbacks(spark, data, tmp_path):
    data = noisy_mix(data[0]), data[1]
    seen = {1: [], 2: []}
    fits = {}
    for workers, epochs in seen.items():
        callbacks = [epochs.append, lambda epoch: epoch["epoch"] == 3]
        options = {"monitor": "auc", "mode": "max", "embedding_updates": "sparse", "callbacks": callbacks}
        fits[workers] = fit(data, workers=workers, out=tmp_path / str(workers), **options)
    assert fits[2].state.equals(fits[1].state) and fits[2].history == fits[1].history
    assert seen[2] == seen[1] and [epoch["epoch"] for epoch in seen[2]] == [1, 2, 3]
    assert not (tmp_path / "2" / "workers").exists()


def noisy_mix(dataset):
    def add_noise(batch, rng):
        return batch | {"x": batch["x"] + rng.normal(0, 0.1, batch["x"].shape).astype(np.float32)}

    by_label = [dataset.filter(lambda batch, label=label: batch["label"] == label) for label in (0, 1)]
    return bridge.mix(by_label, [1, 1], rows=500).map(add_noise)


def test_views_train_and_resume_to_the_same_bits(data, tmp_path):
    views = noisy_mix(data[0]), data[1].select(range(300))
    unbroken = fit(views)
    assert unbroken.history[-1]["valid"]["auc"] > 0.7

    def interrupt(epoch):
        if epoch["epoch"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(views, out=tmp_path, callbacks=[interrupt])
    with pytest.raises(JobError, match="the dataset's digest"):
        fit((noisy_mix(data[1]), views[1]), out=tmp_path, resume=True)
    assert fit((noisy_mix(data[0]), views[1]), out=tmp_path, resume=True).state.equals(unbroken.state)


def test_it_scores_arrays_and_datasets_in_this_process(data, fitted):
    rows = data[1][:]
    scores = fitted.predict(data[1], batch_size=64)
    np.testing.assert_allclose(scores, fitted.model(rows), atol=1e-5)
    assert (fitted.predict(rows | {"name": ["text"] * 500}, ["shop", "x"], batch_size=64) == scores).all()
    both = fitted.predict(data[1].select([]), forward=lambda model, batch: {"y": model(batch), "x": batch["x"]})
    assert both["y"].shape == (0,) and both["x"].shape == (0, 3)
    with pytest.raises(JobError, match="same number of rows"):
        fitted.predict(rows | {"shop": rows["shop"][:3]})
    with pytest.raises(IndexError):
        fitted.predict(rows | {"shop": rows["shop"] + 20})


@pytest.mark.slow
@pytest.mark.extended
def test_a_mistake_in_the_loss_is_shown_and_not_tried_again(spark, data, recwarn):
    with pytest.raises(JobError, match="KeyError: 'lable'"):
        fit(data, workers=2, loss=lambda model, batch, key: batch["lable"])
    assert not [warning for warning in recwarn if "Restarting" in str(warning.message)]


@pytest.mark.slow
@pytest.mark.extended
def test_a_model_above_the_limit_of_a_connect_message_trains_on_workers_and_scores(remote, data):
    """Its 129 MiB of random numbers, which no compression shrinks, are a table that is looked up and not trained."""
    table = np.random.default_rng(0).integers(1 << 31, size=(129 << 20) // 4, dtype=np.int32)
    offset = table[-1].item() % 7
    model = {"slope": jax.numpy.zeros(()), "table": table}

    def forward(model, batch):
        return model["slope"] * batch["x"][:, 0] + model["table"][-1] % 7

    def squared_error(model, batch, key):
        return (forward(model, batch) - offset - 3 * batch["x"][:, 0]) ** 2

    master = remote.conf.get("spark.master")
    fitted = jobs.fit(model, squared_error, data[1], models.optimizer("sgd", 0.3), epochs=1, workers=2, master=master)
    scored = fitted.predict(remote.sql("SELECT array(2F, 0F, 0F) AS x"), forward=forward)
    assert scored.first().prediction == pytest.approx(6 + offset, abs=0.01)
