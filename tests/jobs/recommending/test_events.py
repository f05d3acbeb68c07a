"""Jobs on a log of events: their split, their histories and their metrics."""

import collections
import json
import runpy
import shutil

import numpy as np
import pytest
from journeys import EVENTS, ITEMS, NEXT, journeys, lists_of, log_of, metrics_of

from tensorspan import bridge, jobs
from tensorspan.bridge._base.spark import dataframe_from_arrow
from tensorspan.jobs._assembly.targets.event_batches import earlier_items
from tensorspan.jobs._assembly.targets.negatives import NegativeSampler
from tensorspan.jobs._assembly.targets.target import StepContext

JOURNEYS = journeys()
TRAINING = {user: items[:-4] if len(items) > 4 else items for user, items in JOURNEYS.items()}


@pytest.fixture(scope="module")
def not_refitted(on_events, tmp_path_factory):
    """The same job without a refit, so that its weights are those that the metrics are of."""
    return jobs.train(on_events / "run" / "data", tmp_path_factory.mktemp("not_refitted"), {"train": {"refit": False}})


def held_out(sets_from_end):
    """By user, the earlier items, and the held-out ones that are new."""
    long = {user: items for user, items in JOURNEYS.items() if len(items) > 4}
    earlier = {user: items[: -2 * sets_from_end] for user, items in long.items()}
    wanted = {user: set(items[-2 * sets_from_end :][:2]) - set(earlier[user]) for user, items in long.items()}
    return earlier, {user: items for user, items in wanted.items() if items}


def values_by_id(folder):
    vocabulary = bridge.features.load(folder / "features").vocabulary("item")
    return dict(zip(vocabulary["id"].to_pylist(), map(int, vocabulary["value"].to_pylist()), strict=True))


@pytest.mark.parametrize(("name", "events"), [("train", TRAINING), ("refit", JOURNEYS)])
def test_the_training_rows_hold_every_event_once_and_in_order(on_events, name, events):
    value_of = values_by_id(on_events / "run")
    rows = bridge.open(on_events / "run" / "data" / name)[:]
    found = []
    for items, run in zip(rows["items"], rows["run"], strict=True):
        found += [tuple(map(value_of.get, own)) for own in items[items != 0].reshape(-1, run)]
    expected = [tuple(own[max(stop - 7, 0) : stop]) for own in events.values() for stop in range(len(own), 0, -7)]
    assert sorted(found) == sorted(expected) and (rows["items"] != 0).mean() > 0.8


def test_a_two_towers_row_has_only_the_earlier_items_of_its_own_run():
    histories = earlier_items({"items": np.array([[3, 4, 5, 6, 0]]), "run": np.array([2])})
    assert histories[:4].tolist() == [[0, 0, 0, 0], [3, 0, 0, 0], [0, 0, 0, 0], [5, 0, 0, 0]]


@pytest.mark.parametrize(("name", "sets_from_end"), [("valid", 2), ("test", 1)])
def test_the_metrics_are_those_of_a_plain_sort_without_each_users_earlier_items(not_refitted, name, sets_from_end):
    run = not_refitted
    earlier, wanted = held_out(sets_from_end)
    scores = run.vectors({"history": list(earlier.values())}, "user") @ run.vectors({"item": range(ITEMS)}, "item").T
    ranked = zip(earlier.items(), np.argsort(-scores).tolist(), strict=True)
    lists = {user: [item for item in order if item not in seen] for (user, seen), order in ranked}
    expected = metrics_of(lists, wanted, 3) | metrics_of(lists, wanted, 10)
    assert run.metrics[name] == pytest.approx(expected | {"candidates": ITEMS, "users": len(wanted)})
    assert expected["recall@3"] > 0.6


def test_a_refit_changes_the_weights_and_the_catalogue_but_no_metric(on_events, not_refitted):
    refitted = jobs.load(on_events / "run")
    assert all(refitted.metrics[key] == not_refitted.metrics[key] for key in ("valid", "test", "popular", "history"))
    assert refitted.metrics["weights_sha256"] != not_refitted.metrics["weights_sha256"]
    lists = [run.recommend({"user": "u1"}, k=99)["item"].to_pylist() for run in (refitted, not_refitted)]
    assert set(lists[0]) - set(lists[1]) == {999}


def test_an_unknown_item_in_a_history_counts_for_nothing(not_refitted):
    assert JOURNEYS["u0"] == [1, 2, 3, 4, 5, 6, 999]
    stored = not_refitted.recommend({"user": ["u0"]}).select(["item", "score"])
    for history in (JOURNEYS["u0"], [1, 2, 777, 3, None, 4, 5, 6]):
        assert not_refitted.recommend({"history": [history]}).select(["item", "score"]) == stored
    plain, with_unknown = not_refitted.vectors({"history": [[1, 2, 3, 4, 5, 6], [1, 2, 3, 777, 4, 5, 6]]}, "user")
    np.testing.assert_allclose(with_unknown, plain, rtol=1e-5)


def test_the_baseline_ranks_by_the_counts_in_training_and_the_best_epoch_goes_by_ndcg(on_events):
    metrics = jobs.load(on_events / "run").metrics
    counts = collections.Counter(item for items in TRAINING.values() for item in items)
    order = sorted(counts, key=lambda item: (-counts[item], str(item)))
    earlier, wanted = held_out(1)
    lists = {user: [item for item in order if item not in seen] for user, seen in earlier.items()}
    expected = metrics_of(lists, wanted, 10)
    assert {key: metrics["popular"][key] for key in expected} == pytest.approx(expected)
    assert metrics["best_epoch"] == 1 + np.argmax([epoch["valid"]["ndcg@3"] for epoch in metrics["history"]])
    assert "the most popular items" in (on_events / "run" / "report.html").read_text()


@pytest.mark.parametrize("model", ["two_tower", "sasrec"])
def test_both_models_learn_from_sampled_negatives(on_events, tmp_path, model):
    config = {"model": {"name": model}, "train": {"sampled_negatives": 12, "refit": False}}
    metrics = jobs.train(on_events / "run" / "data", tmp_path, config).metrics
    assert metrics["test"]["ndcg@10"] > 2 * metrics["popular"]["ndcg@10"]


def test_a_sample_of_negatives_estimates_the_catalogues_sum_and_is_the_same_on_any_worker():
    negatives = NegativeSampler(np.array([900, 90, 9, 1, 0]), 3, seed=0)
    sample = negatives.sample(StepContext(7, range(20_000)))
    values = np.array([1.0, 2, 3, 4, 5])
    assert (values[sample.indices] / sample.expected).sum(axis=1).mean() == pytest.approx(15, rel=0.02)
    assert np.array_equal(negatives.sample(StepContext(7, range(4, 8))).indices, sample.indices[4:8])
    assert not np.array_equal(negatives.sample(StepContext(8, range(4, 8))).indices, sample.indices[4:8])


def test_the_same_events_in_any_order_partitions_and_types_give_the_same_data(on_events, equipped, tmp_path):
    frame = (
        dataframe_from_arrow(equipped, log_of(JOURNEYS))
        .repartition(5)
        .selectExpr("user", "double(item) AS item", "timestamp_seconds(at) AS at")
    )
    jobs.prepare(frame, tmp_path, NEXT)
    found, expected = (json.loads((f / "prepared.json").read_text()) for f in (tmp_path, on_events / "run" / "data"))
    assert found["sets"] == expected["sets"]


def test_a_share_holds_out_that_part_of_each_users_events_and_other_columns_are_named(spark, tmp_path):
    frame = spark.sql("SELECT IF(id < 14, 1, 2) AS user, id AS item, id AS at, 5 AS stars FROM range(18)")
    with pytest.warns(match="leave out 'stars'"):
        jobs.prepare(frame, tmp_path, {"data": {"events": EVENTS}, "split": {"last": 0.2}})
    assert sorted(list(values_by_id(tmp_path).values())[:14]) == [*range(10), *range(14, 18)]
    assert [len(bridge.open(tmp_path / name)[:]["wanted"]) for name in ("valid", "test")] == [2, 2]


def test_a_run_resumes_to_the_same_bits_and_needs_no_prepared_data_afterwards(on_events, tmp_path, monkeypatch):
    from tensorspan.jobs._training.checkpoints import Checkpoints
    from tensorspan.jobs._training.event_evaluator import EventEvaluator

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(EventEvaluator, "validate", lambda *_: 1 / 0)
        jobs.train(on_events / "run" / "data", tmp_path, {"train": {"checkpoint_steps": 3}})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        save = Checkpoints.save

        def save_and_crash_in_the_refit(self, trainer, state, progress):
            save(self, trainer, state, progress)
            if self.folder.root.rpartition("/")[2].startswith("refit") and progress.epochs and progress.batch:
                raise ZeroDivisionError

        patch.setattr(Checkpoints, "save", save_and_crash_in_the_refit)
        jobs.train(on_events / "run" / "data", tmp_path, {"train": {"checkpoint_steps": 3}}, resume=True)
    resumed = jobs.train(on_events / "run" / "data", tmp_path, resume=True)
    unbroken = jobs.load(on_events / "run")
    assert all(resumed.metrics[key] == unbroken.metrics[key] for key in ("weights_sha256", "test"))
    assert resumed.recommend({"user": "u5"}) == unbroken.recommend({"user": "u5"})


def test_evaluate_ranks_a_later_log_after_the_stored_histories(on_events, equipped):
    run = jobs.load(on_events / "run")
    users = [*list(JOURNEYS)[1:60], "new"]
    later = {user: [(JOURNEYS.get(user, [0])[-1] + step) % ITEMS for step in (1, 2, 2)] for user in users}
    later["u1"] += [777]
    wanted = {user: new for user, items in later.items() if (new := set(items) - set(JOURNEYS.get(user, [])))}
    lists = lists_of(run.recommend({"user": users}))
    expected = metrics_of(lists, wanted, 3, ITEMS + 1) | metrics_of(lists, wanted, 10, ITEMS + 1)
    expected |= {"candidates": ITEMS + 1, "users": len(wanted)}
    log = log_of(later)
    frame = dataframe_from_arrow(equipped, log).repartition(2)
    for source in (log, frame):
        assert run.evaluate(source) == pytest.approx(expected)
    local, in_spark = (run.evaluate(source, by="at").to_pandas() for source in (log, frame))
    assert list(local) == list(in_spark) and local["users"].tolist()[-1] == 1
    np.testing.assert_allclose(in_spark, local)


def test_an_export_scores_a_history_and_an_item_as_predict_does(on_events, tmp_path):
    run = jobs.load(on_events / "run")
    rows = {"history": [[], [3, 4], list(range(20))], "item": [1, 5, 20]}
    run.export(tmp_path)
    served = runpy.run_path(str(tmp_path / "load.py"))["load"]()
    np.testing.assert_allclose(served(run.transform.apply(rows)), run.predict(rows), rtol=1e-4, atol=1e-5)


def test_damaged_histories_are_found(on_events, tmp_path):
    from tensorspan.jobs._base.console import Console
    from tensorspan.jobs._inspect import inspect

    shutil.copytree(on_events / "run", tmp_path / "run")
    inspect(str(tmp_path / "run"), True, Console(False))
    file = next(tmp_path.glob("run/histories/*/*.arrow"))
    file.write_bytes(file.read_bytes()[::-1])
    with pytest.raises(bridge.DatasetError, match="histories"):
        inspect(str(tmp_path / "run"), True, Console(False))


@pytest.mark.parametrize(
    ("columns", "config", "message"),
    [
        ("IF(id = 3, NULL, 1), id, id", {}, "user 'user' is missing in 1 row"),
        ("1, id, IF(id < 2, double('nan'), id)", {}, "time 'at' is missing in 2 row"),
        ("1, id / 2, id", {}, "item 'item' .* holds 0.5, which is not an exact whole number"),
        ("1e17, id, id", {}, "user 'user' .* holds 1e.17"),
        ("1, array(id), id", {}, "item 'item' .* a whole number or text, and is array"),
        ("1, id, string(id)", {}, "time 'at' .* a number, a date or a timestamp"),
        ("id, id, id", {}, "0 users have a new item"),
        ("1, id, 5", {}, r'equal times have no order.* time = \["day", "position"\]'),
        ("1, 5, id", {"data": {"events": EVENTS | {"repeats": False}}}, "Set repeats = true"),
        ("1, id, id", {"split": {"last": 0.5}}, "a share below 0.5"),
        ("1, id, id", {"split": {"test": 0.2}}, r"\[split\] test can't apply to events"),
        ("1, id, id", {"model": {"name": "deepfm"}}, "sasrec or two_tower"),
        ("1, id, id", {"model": {"heads": 5}}, "must divide embedding_dim"),
        ("1, id, id", {"data": {"events": {"user": "user"}}}, "needs three columns"),
        ("1, id, id", {"data": {"events": EVENTS | {"time": "ta"}}}, "no column 'ta' for the events' time"),
        ("1, id, id", {"data": {}, "model": {"name": "sasrec"}}, "sasrec needs a log"),
        ("1, id, id", {"data": {"label": "at"}, "split": {"last": 1}}, "last needs a log"),
        ("1, id, id", {"data": {"label": "at"}, "train": {"sampled_negatives": 9}}, "is for two_tower and sasrec"),
    ],
)
def test_a_wrong_log_or_config_is_named(spark, tmp_path, columns, config, message):
    frame = spark.sql(f"SELECT {columns} FROM range(0, 9, 1, 1)").toDF("user", "item", "at")
    with pytest.raises(jobs.JobError, match=message):
        jobs.prepare(frame, tmp_path / "out", {"data": {"events": EVENTS}} | config)
