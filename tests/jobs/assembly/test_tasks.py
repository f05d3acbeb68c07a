"""Models, targets and embeddings, through whole jobs on synthetic data."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
from clicks import click_table
from sklearn import metrics

from tensorspan import jobs
from tensorspan.bridge._base.spark import dataframe_from_arrow
from tensorspan.jobs._assembly.inputs import Inputs

SMALL = {"embedding_dim": 8, "hidden": [16]}
FAST = {"optimizer": {"learning_rate": 0.02}, "train": {"epochs": 4}}
HISTORY = {
    "item": {"kind": "vocabulary"},
    "history": {"kind": "vocabulary", "shared": "item", "sequence": True, "length": 6},
}


def saved(table, path):
    (pyarrow.csv.write_csv if path.suffix == ".csv" else pyarrow.parquet.write_table)(table, path)
    return path


def sessions(rows=4000):
    """Whether 1 comes before 2 in the history, and whether the item is in it."""
    rng = np.random.default_rng(0)
    histories = [rng.permutation([1, 2, *rng.integers(3, 12, rng.integers(0, 5))]).tolist() for _ in range(rows)]
    items = rng.integers(3, 12, rows)
    ordered = [history.index(1) < history.index(2) for history in histories]
    seen = [item in history for item, history in zip(items, histories, strict=True)]
    return pa.table({"history": histories, "item": items, "ordered": ordered, "seen": seen})


@pytest.mark.filterwarnings("ignore:.*gives the label away")
@pytest.mark.slow
@pytest.mark.extended
def test_only_order_solves_this_task_so_a_gru_learns_it_and_a_mean_does_not(spark, tmp_path):
    def auc(combiner):
        features = HISTORY | {"history": HISTORY["history"] | {"combiner": combiner}}
        config = {"data": {"label": "ordered", "drop": ["seen"]}, "features": features, "model": SMALL} | FAST
        config["train"] = {"epochs": 4, "embedding_updates": "sparse"}
        return jobs.train(saved(sessions(), tmp_path / "in.parquet"), tmp_path / combiner, config).metrics["test"][
            "auc"
        ]

    assert auc("gru") > 0.99 and auc("mean") < 0.58


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*gives the label away")
def test_din_attends_to_the_item_that_shares_the_historys_table(spark, tmp_path):
    config = {"data": {"label": "seen", "drop": ["ordered"]}, "features": HISTORY, "model": SMALL | {"name": "din"}}
    run = jobs.train(saved(sessions(), tmp_path / "in.parquet"), tmp_path / "run", config | FAST)
    assert run.metrics["test"]["auc"] > 0.98 and run.model.fields.spec.bags[0].candidate == 0
    hit, miss, _ = run.predict({"item": [5, 6, 6], "history": [[1, 5, 2], [1, 5, 2], []]})
    assert hit > 0.5 > miss


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "lr",
        "finalmlp",
        *(pytest.param(name, marks=pytest.mark.extended) for name in ("fm", "wide_deep", "dcnv2", "xdeepfm")),
    ],
)
def test_each_model_learns_and_opens_again(trained, tmp_path, name):
    model = {"name": name} | ({"user": ["user_id"], "item": ["price", "tags"]} if name == "finalmlp" else {})
    warns = pytest.warns(match=f"{name} has no use for .*hidden, dropout")
    with warns if name in ("lr", "fm") else np.errstate():
        jobs.train(trained / "run" / "data", tmp_path, {"model": model})
    table = click_table()
    assert metrics.roc_auc_score(np.array(table["clicked"]) == "yes", jobs.load(tmp_path).predict(table)) > 0.75


def test_regression_with_weights_learns_the_weighted_mean_at_any_scale(spark, tmp_path):
    rng = np.random.default_rng(0)
    shop, high = rng.integers(5, size=3000), rng.random(3000) < 0.5
    table = pa.table({"shop_id": shop, "w": np.where(high, 3, 1), "sales": 2e9 + 1000.5 * shop + 400 * high})
    data = {"label": "sales", "task": "regression", "weight": "w", "test": saved(table[2000:], tmp_path / "test.csv")}
    config = {"data": data, "model": {"name": "lr"}, "optimizer": {"learning_rate": 0.05, "schedule": "linear"}}
    run = jobs.train(saved(table[:2000], tmp_path / "in.csv"), tmp_path / "run", config | {"train": {"epochs": 4}})
    assert run.transform.columns == ["shop_id"]
    assert run.predict({"shop_id": range(5)}) - 2e9 == pytest.approx(1000.5 * np.arange(5) + 300, abs=40)
    given = {"y_true": table["sales"][2000:], "y_pred": run.predict(table[2000:]), "sample_weight": table["w"][2000:]}
    given = {key: np.array(value) for key, value in given.items()}
    expected = {"rmse": metrics.root_mean_squared_error, "mae": metrics.mean_absolute_error, "r2": metrics.r2_score}
    assert run.metrics["test"] == pytest.approx({k: f(**given) for k, f in expected.items()} | {"rows": 1000}, rel=1e-4)


@pytest.mark.slow
@pytest.mark.extended
def test_auc_per_group_can_pick_the_best_epoch(spark, tmp_path):
    table = click_table().select(["user_id", "city", "price", "clicked"])
    valid = table[2000:]
    data = {"label": "clicked", "group": "user_id", "drop": ["user_id"], "valid": saved(valid, tmp_path / "valid.csv")}
    config = {"data": data, "model": {"name": "lr"}, "train": {"epochs": 2, "monitor": "group_auc"}}
    run = jobs.train(saved(table[:2000], tmp_path / "in.parquet"), tmp_path / "run", config)
    frame = valid.to_pandas().assign(p=run.predict(valid))
    groups = [group for _, group in frame.groupby("user_id") if group.clicked.nunique() == 2]
    expected = np.average([metrics.roc_auc_score(g.clicked, g.p) for g in groups], weights=list(map(len, groups)))
    assert run.metrics["valid"]["group_auc"] == pytest.approx(expected, abs=1e-4)
    assert run.metrics["valid"]["group_auc"] == max(epoch["valid"]["group_auc"] for epoch in run.metrics["history"])


@pytest.mark.slow
@pytest.mark.extended
def test_two_towers_retrieve_a_users_items_without_a_label(spark, tmp_path):
    rng = np.random.default_rng(0)
    user = rng.integers(40, size=5000)
    item = user % 10 * 5 + rng.integers(5, size=5000)
    table = pa.table({"user_id": user, "item_id": item, "shelf": [f"s{i % 3}" for i in item]})
    model = SMALL | {"name": "two_tower", "item": ["item_id", "shelf"], "recall_at": [5, 2]}
    config = {
        "data": {"test": saved(table[4000:], tmp_path / "test.csv")},
        "model": model,
        "optimizer": {"learning_rate": 0.005},
    }
    run = jobs.train(saved(table[:4000], tmp_path / "in.csv"), tmp_path / "run", config)
    catalogue = [{"item_id": i, "shelf": f"s{i % 3}"} for i in range(50)]
    users, items = run.vectors({"user_id": user[4000:]}, "user"), run.vectors(catalogue, "item")
    recall = {f"recall@{k}": metrics.top_k_accuracy_score(item[4000:], users @ items.T, k=k) for k in (5, 2)}
    assert run.metrics["test"] == pytest.approx(recall | {"candidates": 50, "rows": 1000}) and recall["recall@5"] > 0.95
    np.testing.assert_allclose(run.predict(table[4000:]), (users * items[item[4000:]]).sum(1), rtol=1e-4)
    in_spark = run.evaluate(dataframe_from_arrow(spark, table[4000:]).repartition(2))
    assert in_spark == pytest.approx(run.metrics["test"])
    scored = run.vectors(spark.createDataFrame(catalogue), "item", keep=["item_id"])
    np.testing.assert_allclose([row.vector for row in scored.collect()], items, atol=1e-5)

    found = run.embeddings("item_id", spark)
    assert found.dtypes == [("value", "bigint"), ("embedding", "array<float>")]
    assert sorted(row.value for row in found.collect()) == list(range(50))


def test_embeddings_are_the_vectors_that_the_model_reads_for_those_values(trained):
    run = jobs.load(trained / "run")
    inputs, fields = Inputs(run.transform), run.model.fields
    record = click_table().to_pylist()[0] | {"city": "007", "user_id": 7, "best tag": "b"}
    batch = inputs.batch(inputs.pack(run.transform.apply(record)))
    for name in ("city", "best tag"):
        found = dict(zip(*run.embeddings(name).to_pydict().values(), strict=True))
        assert found[record[name]] == fields.vectors(batch)[0, inputs.fields.index(name)].tolist()
    assert run.embeddings("tags") == run.embeddings("best tag")
    own = fields.tables["user_id"].embedding(batch[f"bag{list(inputs.bags).index('user_id')}"])[0]
    assert run.embeddings("user_id", values=[7]).to_pydict() == {"value": [7], "embedding": own.tolist()}
    for name, message in (("user_id", "values="), ("cty", "city"), ("city_hour", "of one column")):
        with pytest.raises(jobs.JobError, match=message):
            run.embeddings(name)


@pytest.mark.parametrize(
    ("cells", "config", "message"),
    [
        ("1.5,1", {}, "--task regression"),
        (",1", {"data": {"task": "regression"}}, r"label 'y'.* 1 row\(s\), such as a missing one"),
        ("Infinity,1", {"data": {"task": "regression"}}, "such as inf"),
        ("many,1", {"data": {"task": "regression"}}, "many"),
        ("1,-2", {"data": {"weight": "w"}}, r"weight 'w'.*at least 0.*such as -2"),
        ("1,1", {"data": {"weight": ""}}, "empty name"),
        ("1,1", {"data": {"weight": "y"}}, "can't be the weight"),
        ("1,1", {"data": {"task": "regression", "group": "x"}}, "group can't apply to regression"),
        ("1,1", {"train": {"monitor": "rmse"}}, "not a binary metric"),
        ("1,1", {"train": {"monitor": "group_auc"}}, "--group"),
        ("1,1", {"model": {"name": "two_tower"}}, r"item = \["),
        ("1,1", {"features": {"x": {"kind": "vocabulary", "candidate": "z"}}}, "candidate 'z'"),
    ],
)
def test_a_wrong_target_is_named(spark, tmp_path, cells, config, message):
    (tmp_path / "in.csv").write_text("x,y,w\n" + "a,0,1\nb,1,2\na,1,1\n" * 40 + f"a,{cells}\n")
    with pytest.raises(ValueError, match=message):
        jobs.train(tmp_path / "in.csv", tmp_path / "run", config | {"data": {"label": "y"} | config.get("data", {})})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"name": "din"}, "needs a history"),
        ({"name": "two_tower", "item": ["cty"]}, "not a feature.*city"),
        ({"name": "finalmlp", "heads": 3}, "must divide"),
    ],
)
def test_a_model_that_does_not_suit_is_refused_before_features_are_fitted(trained, tmp_path, capsys, model, message):
    for source in (trained / "run" / "data", trained / "clicks.csv"):
        with pytest.raises(jobs.JobError, match=message):
            jobs.train(source, tmp_path, {"data": {"label": "clicked"}, "model": model}, progress=True)
    assert "columns:" not in capsys.readouterr().out
