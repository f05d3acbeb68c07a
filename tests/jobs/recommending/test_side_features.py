"""Events with tables of items and users, events of different weight, and similar items."""

import csv
import runpy

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from journeys import lists_of

from tensorspan import bridge, jobs
from tensorspan.bridge._base.spark import dataframe_from_arrow
from tensorspan.jobs._artifacts.verify import verify_run
from tensorspan.jobs._cli import main

GENRES = ["cartoon", "western", "drama"]
AGES = [8, 70, 35]  # Users of each age keep to one genre.
EVENTS = {"user": "user", "item": "item", "time": "at", "length": 5}
CONFIG = {
    "features": {"genres": {"kind": "vocabulary", "delimiter": "|"}},
    "model": {"embedding_dim": 16},
    "optimizer": {"learning_rate": 0.01},
    "train": {"epochs": 5, "patience": 0},
}
WATCHED = 60  # The films from here on have no events.


def films(ids):
    return pa.table(
        {"item": ids, "genres": [f"{GENRES[id % 3]}|film" for id in ids], "minutes": [90 + id % 7 for id in ids]}
    )


def people(ids):
    return pa.table({"user": ids, "age": [AGES[id % 3] for id in ids]})


def viewings(users, start=0):
    rng = np.random.default_rng(start)
    rows = [
        (user, 3 * int(film) + user % 3, at) for user in users for at, film in enumerate(rng.permutation(20)[:7], start)
    ]
    return pa.table(list(zip(*rows, strict=True)), names=["user", "item", "at"])


def genres_of(items):
    return {GENRES[item % 3] for item in items}


@pytest.fixture(scope="module")
def shop(spark, tmp_path_factory):
    """Film 0 has events and no row, one film has its row twice, and users 300 to 305 have only a row."""
    folder = tmp_path_factory.mktemp("shop")
    pyarrow.csv.write_csv(films([1, *range(1, 66)]), folder / "films.csv")
    data = {
        "events": EVENTS,
        "items": folder / "films.csv",
        "users": dataframe_from_arrow(spark, people(list(range(306)))),
    }
    with pytest.warns(UserWarning, match=r"\d+ of 2,100 events have no row among the items"):
        jobs.train(dataframe_from_arrow(spark, viewings(range(300))), folder / "run", CONFIG | {"data": data})
    assert not [table for table in spark.catalog.listTables() if table.name.startswith("tensorspan")]
    return folder


def test_an_item_without_events_is_ranked_by_its_features(shop):
    run = jobs.load(shop / "run")
    stored = lists_of(run.recommend({"user": [0, 1, 2]}, {"item": range(WATCHED, 66)}, k=2))
    assert [genres_of(stored[user]) for user in range(3)] == [{genre} for genre in GENRES]
    given = lists_of(run.recommend({"user": [0, 1, 2]}, films([900, 901, 902]), k=1))
    assert given == {0: [900], 1: [901], 2: [902]}
    assert set(run.recommend({"user": [0]}, k=100)["item"].to_pylist()) >= set(range(WATCHED, 66))
    assert run.metrics["test"]["candidates"] == 66 and not verify_run(run._stored)


def test_a_user_without_events_is_ranked_by_their_features(shop, equipped):
    run = jobs.load(shop / "run")
    stored = lists_of(run.recommend({"user": [300, 301]}, k=5))
    given = run.recommend({"age": AGES[:2]}, k=5)
    assert genres_of(stored[300]) == {"cartoon"} and genres_of(stored[301]) == {"western"}
    assert list(lists_of(given, "age").values()) == list(stored.values())
    found = run.recommend(equipped.sql("VALUES (998, 8), (999, 70) AS people(user, age)"), k=5).orderBy("user", "rank")
    assert [row.item for row in found.collect()] == given["item"].to_pylist()


def test_predict_evaluate_and_onnx_agree_with_the_lists(shop, tmp_path):
    run = jobs.load(shop / "run")
    best = run.recommend({"history": [[3, 6]], "age": [8]}, films([9, 10, 900]), k=3)
    rows = [row | {"history": [3, 6], "age": 8} for row in films(best["item"].to_pylist()).to_pylist()]
    np.testing.assert_allclose(run.predict(rows), best["score"], rtol=1e-4, atol=1e-5)
    run.export(tmp_path / "served", format="onnx")
    served = runpy.run_path(str(tmp_path / "served" / "load.py"))["load"]()
    np.testing.assert_allclose(served(rows)["prediction"], best["score"], rtol=1e-4, atol=1e-5)
    first = run.recommend({"user": [300, 4]}, k=1)
    assert run.evaluate(first.select(["user", "item"]))["mrr@10"] == 1


def test_a_warm_start_keeps_the_tables_and_takes_new_rows(shop, spark, tmp_path):
    changed = films([70, 71, 63]).set_column(1, "genres", [["western", "drama", "western"]])
    config = {"data": {"items": dataframe_from_arrow(spark, changed)}, "train": {"epochs": 1}}
    with pytest.warns(UserWarning, match="have no row|no better than its parent"):
        run = jobs.train(dataframe_from_arrow(spark, viewings(range(60), 10)), tmp_path, config, init_from=shop / "run")
    assert len(bridge.open(tmp_path / "item_features")) == 67 and len(bridge.open(tmp_path / "user_features")) == 306
    assert set(lists_of(run.recommend({"user": [301]}, {"item": [60, 63, 65, 70, 71]}, k=2))[301]) == {63, 70}


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ("(1, 'a'), (1, 'b') AS t(item, genre)", "2 different rows for the item 1"),
        ("(1, 'a'), (NULL, 'b') AS t(item, genre)", "'item' is missing or not a whole number in 1 row"),
        ("(1.5, 'a'), (2, 'b') AS t(item, genre)", "'item' is missing or not a whole number in 1 row"),
        ("(1, 'a') AS t(film, genre)", "no column 'item'"),
        ("(1) AS t(item)", "no column to learn from"),
        ("(1, 'a'), (2, 'b') AS t(item, history)", "'history' of the items is a name in the events"),
        ("('x1', 'a'), ('x2', 'b') AS t(item, genre)", "no event's 'item' has a row"),
    ],
)
def test_a_wrong_table_is_refused(spark, tmp_path, items, message):
    log = spark.sql("SELECT 1 AS user, id AS item, id AS at FROM range(9)")
    with pytest.raises(jobs.JobError, match=message):
        jobs.prepare(log, tmp_path / "out", {"data": {"events": EVENTS, "items": f"sql:VALUES {items}"}})


def test_a_purchase_counts_for_more_than_a_view(spark, tmp_path):
    """After item 0, three of four users view item 1, and the fourth buys item 2."""
    log = spark.sql("""
        SELECT id AS user, item, at, IF(item = 2, 20, 1) AS worth
        FROM range(400) LATERAL VIEW posexplode(array(0, IF(id % 4 = 0, 2, 1), 3 + id % 3, 6, 7)) AS at, item
    """)
    config = {
        "data": {"events": EVENTS, "weight": "worth"},
        "model": {"embedding_dim": 16, "dropout": 0},
        "train": {"epochs": 5, "patience": 0},
    }
    run = jobs.train(log.union(log.selectExpr("user", "item", "at", "0")), tmp_path / "run", config)
    scores = run.predict({"history": [[0], [0]], "item": [2, 1]})
    assert scores[0] - scores[1] == pytest.approx(np.log(20 / 3), abs=0.7)
    with pytest.raises(jobs.JobError, match="'worth' is missing, negative or too large in 400 row"):
        jobs.prepare(log.replace(1, -1, "worth").where("at = 0"), tmp_path / "refused", config)


def test_similar_items_have_the_highest_cosines(shop, equipped):
    run = jobs.load(shop / "run")
    vectors = run.vectors(films(list(range(1, 66))), "item")
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    found = run.similar({"item": [4, 61, 4]}, k=3)
    for item, others in lists_of(found, "item", "similar").items():
        assert others == (np.argsort(-vectors @ vectors[item - 1])[1:4] + 1).tolist()
        assert genres_of(others) == {"western"}
    assert found.column_names == ["item", "similar", "score", "rank"] and len(found) == 6
    in_spark = run.similar(equipped.sql("SELECT explode(array(4L, 61L)) AS item"), k=3).orderBy("item", "rank")
    assert [row.asDict() for row in in_spark.collect()] == found.to_pylist()
    assert genres_of(run.similar(films([902]), k=5)["similar"].to_pylist()) == {"drama"}


def test_the_command_writes_similar_items_for_all_items(on_events, spark, tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("logging.disable", lambda: None)
    assert main(["similar", str(on_events / "run"), "--k=2", "--out", str(tmp_path / "alike.csv")]) == 0
    with open(tmp_path / "alike.csv") as file:
        rows = list(csv.DictReader(file))
    expected = jobs.load(on_events / "run").similar({"item": [*range(40), 999]}, k=2)
    assert [int(row["similar"]) for row in rows] == expected["similar"].to_pylist()


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("workers", [2, 4])
def test_workers_give_the_same_bits_with_side_features(shop, tmp_path, workers):
    from clicks import tensorspan

    hashes = []
    for count in (1, workers):
        done = tensorspan(
            "train",
            shop / "run" / "data",
            "--out",
            tmp_path / str(count),
            f"--workers={count}",
            f"--master=local[{count}]",
        )
        assert done.returncode == 0, done.stderr[-2000:]
        hashes.append(jobs.load(tmp_path / str(count)).metrics["weights_sha256"])
    assert hashes[0] == hashes[1]
