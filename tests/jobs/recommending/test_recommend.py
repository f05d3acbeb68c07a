"""Each user's best items, here and on executors."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from journeys import ITEMS, journeys, lists_of, log_of
from support import run_python

from tensorspan import bridge, jobs
from tensorspan.bridge._base.spark import dataframe_from_arrow
from tensorspan.jobs._cli import main

JOURNEYS = journeys()
LOG = log_of(JOURNEYS)
USERS = pa.table({"user": [*list(JOURNEYS)[1:30], "new", None], "note": range(31)})
FIRST_ITEMS = pa.table({"user": ["u1"] * 20, "item": range(20)})


def sorted_lists(run, k, items=(*range(ITEMS), 999), excluded=()):
    users = USERS["user"].to_pylist()
    histories = [JOURNEYS.get(user, []) for user in users]
    scores = run.vectors({"history": histories}, "user") @ run.vectors({"item": list(items)}, "item").T
    orders = np.array(items)[np.argsort(-scores)].tolist()
    seen = [[*own, *excluded] if user == "u1" else own for user, own in zip(users, histories, strict=True)]
    return {
        user: [item for item in order if item not in own][:k]
        for user, order, own in zip(users, orders, seen, strict=True)
    }


def test_the_lists_are_those_of_a_plain_sort_also_for_unknown_users(on_events):
    run = jobs.load(on_events / "run")
    found = run.recommend(USERS, k=5)
    assert found.column_names == ["user", "note", "item", "score", "rank"]
    assert found["rank"].to_pylist() == [1, 2, 3, 4, 5] * 31 and lists_of(found) == sorted_lists(run, 5)
    assert found["score"][0].as_py() == pytest.approx(
        run.predict({"history": JOURNEYS["u1"], "item": found["item"][0].as_py()})[0], rel=1e-4
    )
    assert lists_of(run.recommend(USERS.to_pandas(), k=1000, exclude=LOG.to_pandas())) == sorted_lists(run, 1000)
    assert lists_of(run.recommend(USERS.to_pylist(), exclude=FIRST_ITEMS)) == sorted_lists(run, 10, excluded=range(20))
    assert run.recommend(USERS[:0], exclude=LOG[:0]).schema == found.schema


def test_executors_give_the_same_bits_whatever_the_partitions(on_events, equipped):
    run = jobs.load(on_events / "run")
    expected = run.recommend(USERS, k=5, exclude=FIRST_ITEMS).to_pylist()
    for partitions, exclude in ((1, FIRST_ITEMS), (3, dataframe_from_arrow(equipped, FIRST_ITEMS))):
        found = run.recommend(dataframe_from_arrow(equipped, USERS).repartition(partitions), k=5, exclude=exclude)
        assert [row.asDict() for row in found.orderBy("note", "rank").collect()] == expected


def test_given_items_count_once_and_unknown_ones_are_left_out_with_a_count(on_events, spark):
    run = jobs.load(on_events / "run")
    items = pa.table({"item": [7, 777, 3, 7, None, 12]})
    expected = {user: own for user, own in sorted_lists(run, 10, [3, 7, 12]).items() if own}
    for source in (items, dataframe_from_arrow(spark, items)):
        with pytest.warns(match="2 of 5 items are left out"):
            assert lists_of(run.recommend(USERS, source, exclude=LOG)) == expected


@pytest.mark.slow
def test_it_needs_no_jvm(on_events):
    code = f"""
        import sys
        sys.modules["pyspark"] = None
        from tensorspan import jobs
        print(len(jobs.load({str(on_events / "run")!r}).recommend({{"user": ["u1", "u2"]}})))
    """
    assert run_python(code).stdout.split() == ["20"]


def test_the_command_reads_and_writes_files(on_events, spark, tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("logging.disable", lambda: None)
    users = USERS["user"].to_pylist()[:30]
    (tmp_path / "users.csv").write_text("user\n" + "".join(f"{user}\n" for user in users))
    log = str(on_events / "log.csv")
    flags = ["--k=3", "--exclude", log, "--items", log, "--out", str(tmp_path / "best.csv")]
    assert main(["recommend", str(on_events / "run"), str(tmp_path / "users.csv"), *flags]) == 0
    expected = jobs.load(on_events / "run").recommend({"user": users}, k=3, exclude=LOG)
    assert pyarrow.csv.read_csv(tmp_path / "best.csv").to_pylist() == expected.to_pylist()


def test_two_towers_with_features_recommend_cold_items_and_break_ties_by_the_id(spark, tmp_path):
    columns = "id % 12 AS user_id", "id % 2 AS phone", "id % 3 + id DIV 12 % 5 * 3 AS item_id", "hex(id % 3) AS genre"
    log = spark.range(1200).selectExpr(*columns)
    model = {"name": "two_tower", "item": ["item_id", "genre"], "hidden": [8], "recall_at": [5]}
    train = {"epochs": 4, "sampled_negatives": 8}
    run = jobs.train(log, tmp_path / "run", {"model": model, "optimizer": {"learning_rate": 0.02}, "train": train})
    users = {"user_id": [1.0], "phone": [1]}
    assert sorted(run.recommend(users, k=5)["item_id"].to_pylist()) == [1, 4, 7, 10, 13]
    seen = log.where("item_id = 4")
    for source in (users, dataframe_from_arrow(spark, pa.table(users))):
        found = run.recommend(source, k=4, exclude=seen)
        assert sorted(bridge.to_numpy(found, ["item_id"])["item_id"]) == [1, 7, 10, 13]

    cold = {"item_id": [72, 70, 71, 73], "genre": ["1", "1", "1", "?"]}
    with pytest.warns(match="1 of 4 items"):
        assert run.recommend(users, cold)["item_id"].to_pylist() == [70, 71, 72]
    with pytest.raises(jobs.JobError, match="unlike rows for the item_id 1"):
        run.recommend(users, {"item_id": [1, 1], "genre": ["1", "2"]})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": 0}, "from 1 to 1,000"),
        ({"users": {"usr": ["u1"]}}, "no column 'user'.*'usr'"),
        ({"users": {"user": ["u1"], "Rank": [1]}}, "column 'rank' already"),
        ({"items": {"item": [777]}}, "knows none of the 1 items"),
        ({"exclude": {"user": ["u1"]}}, "exclude has no column 'item'"),
        ({"exclude": True}, "exclude must be a table .* not True. On events, `repeats`"),
        ({"exclude": [3, 4]}, "exclude must be a table .* not a list of int"),
        ({"exclude": {"user": ["u1"], "item": [[3, 4]]}}, "'item' of exclude must hold one id"),
        ({"exclude": {"user": ["u1"], "item": [3, 4]}}, "exclude can't be read: the columns differ in length"),
        ({"items": np.arange(3)}, "items must be a table .* ndarray"),
        ({"items": "items.csv"}, "Read a file with Spark or pandas first"),
        ({"items": {"item": [[3, 4]]}}, "'item' of items must hold one id"),
        ({"users": None}, "users must be a table .* not None"),
        ({"users": USERS["user"].to_pandas()}, "users must be a table .* Series"),
        ({"users": {"user": [["u1"]]}}, "'user' of users must hold one id"),
        ({"users": {"user": ["u1", 2]}}, "users can't be read"),
        ({"users": {"history": "3,4"}}, "'history' of users must hold a list of items in each row, and is string"),
        ({"users": {"history": [3, 4]}}, "'history' of users must hold a list of items in each row, and is int64"),
        ({"users": {"history": [["I3"]]}}, "knows no 'item' of these rows, such as 'I3'. Its own are whole numbers"),
        ({"users": {"user": [f"U{n}" for n in range(10)]}}, "knows no 'user' of these rows, such as 'U0'"),
    ],
)
def test_a_wrong_request_is_named(on_events, arguments, message):
    with pytest.raises(jobs.JobError, match=message):
        jobs.load(on_events / "run").recommend(**{"users": USERS} | arguments)


def test_a_wrong_dataframe_of_users_is_named_before_it_is_ranked(on_events, spark):
    run = jobs.load(on_events / "run")
    with pytest.raises(jobs.JobError, match="must hold a list of items"):
        run.recommend(spark.sql("SELECT '3,4' AS history"))
    with pytest.raises(jobs.JobError, match="knows no 'user'"):
        run.recommend(spark.sql("SELECT id AS user FROM range(0, 1100, 1, 1)"))
    last_is_known = spark.sql("SELECT IF(id = 1099, 'u1', string(id)) AS user FROM range(0, 1100, 1, 1)")
    assert run.recommend(last_is_known).columns == ["user", "item", "score", "rank"]


def test_a_single_new_user_gets_the_list_for_an_empty_history_and_a_warning(on_events):
    run = jobs.load(on_events / "run")
    with pytest.warns(match="knows no 'user' of these rows, such as 'new'"):
        found = run.recommend({"user": "new"})
    for history in ([], None):
        assert found["item"] == run.recommend({"history": [history]})["item"]


def test_a_run_that_retrieves_nothing_says_so(trained):
    with pytest.raises(jobs.JobError, match="sasrec or two_tower, and this one is of deepfm"):
        jobs.load(trained / "run").recommend(USERS)
