"""Events with equal times, times in several columns, and repeat purchases."""

import json

import numpy as np
import pyarrow as pa
import pytest
from journeys import EVENTS, lists_of, metrics_of

from tensorspan import bridge, jobs
from tensorspan.bridge._base.spark import dataframe_from_arrow
from tensorspan.jobs._assembly.targets.event_batches import earlier_items, sequence_entries

AISLES = 4  # of three items each
DAYS = 6


def basket(user, day):
    """Each day a user buys all of the next aisle. So they come back to their first ones."""
    return [(user + day) % AISLES * 3 + shelf for shelf in range(3)]


@pytest.fixture(scope="module")
def shop(spark, tmp_path_factory):
    """A run whose columns have the names of `recommend`'s own. On their last day, most users also buy item 99."""
    rows = [(user, item, day) for user in range(200) for day in range(DAYS) for item in basket(user, day)]
    rows += [(user, 99, DAYS - 1) for user in range(150)]
    log = dataframe_from_arrow(spark, pa.table(list(zip(*rows, strict=True)), names=["rank", "score", "day"]))
    config = {
        "data": {"events": {"user": "rank", "item": "score", "time": "day", "length": 11}},
        "model": {"embedding_dim": 16, "recall_at": [3]},
        "optimizer": {"learning_rate": 0.01},
        "train": {"epochs": 8, "patience": 0},
    }
    dated = log.selectExpr("rank", "score", "date_add(DATE'2024-01-01', int(day)) AS day")
    return jobs.train(dated, tmp_path_factory.mktemp("shop"), config)


def test_the_next_days_basket_is_learned_and_tested_as_a_whole(shop):
    found = shop.recommend({"history": [basket(0, 0) + basket(0, 1), basket(0, 1) + basket(0, 2)]}, k=4)
    first, second = np.reshape(found["score"], (2, 4))
    assert set(first) >= set(basket(0, 2)) and set(second) >= set(basket(0, 3))
    assert shop.metrics["valid"]["recall@3"] > 0.95
    assert shop.metrics["test"]["recall@3"] == pytest.approx((150 * 3 / 4 + 50) / 200, abs=0.03)  # 99 is a miss


def test_repeat_purchases_are_wanted_and_recommended(shop):
    assert shop.config["data"]["events"]["repeats"] is True
    users = list(range(150, 200))
    lists = lists_of(shop.recommend({"rank": users}, k=3).rename_columns(["user", "item", "score", "rank"]))
    wanted = {user: set(basket(user, DAYS)) for user in users}
    later = [{"rank": user, "score": item} for user, items in wanted.items() for item in items]
    expected = metrics_of(lists, wanted, 3, candidates=13)
    assert shop.evaluate(later) == pytest.approx(expected | {"candidates": 13, "users": 50})
    assert expected["recall@3"] > 0.6


def test_an_item_that_most_users_took_on_the_last_day_is_recommended(shop):
    before_the_last_day = [item for day in range(DAYS - 1) for item in basket(160, day)]
    assert 99 in shop.recommend({"history": [before_the_last_day]}, k=4)["score"].to_pylist()


def test_columns_called_score_and_rank_keep_their_names(shop, spark):
    local = shop.recommend({"rank": [7]}, k=2)
    assert local.column_names == ["rank", "score", "score_", "rank_"] and local["rank_"].to_pylist() == [1, 2]
    found = shop.recommend(spark.sql("SELECT 7L AS rank"), k=2).orderBy("rank_").collect()
    assert [row.asDict() for row in found] == local.to_pylist()


def test_users_in_another_spelling_than_whole_numbers_are_refused(shop):
    with pytest.raises(jobs.JobError, match=r"such as 'U100'\. Its own are whole numbers"):
        shop.recommend({"rank": ["U100"]})
    with pytest.raises(jobs.JobError, match="such as 'U100'"):
        shop.evaluate({"rank": ["U100"], "score": [1]})


def test_an_event_sees_no_other_of_its_own_time():
    items = np.array([[3, 4, 5, 6, 7, 8, 9, 10]])
    tied = np.array([[0, 1, 0, 1, 1, 1, 0, 0]])  # The second run begins inside a basket.
    stored = {"items": items, "run": np.array([4]), "tied": tied}
    assert sequence_entries(stored)["_basket_starts"].tolist() == [0, 0, 2, 2, 4, 4, 6, 7]
    seen = [row[row != 0].tolist() for row in earlier_items(stored)]
    assert seen == [[], [], [3, 4], [3, 4], [], [], [7, 8], [7, 8, 9]]


def test_later_time_columns_order_what_earlier_ones_leave_equal(spark, tmp_path):
    log = spark.sql("""
        SELECT 1 AS user, id AS item, make_timestamp_ntz(2024, 3, 10, 2, 0, id DIV 4 / 1e6) AS at,
            1700000000000000000 + id % 4 AS nanoseconds
        FROM range(12)
    """)
    doubled = log.union(log).repartition(3)
    jobs.prepare(doubled, tmp_path, {"data": {"events": EVENTS | {"time": ["at", "nanoseconds"]}}})
    values = bridge.features.load(tmp_path / "features").vocabulary("item")["value"].to_pylist()
    assert [int(values[id - 3]) for id in bridge.open(tmp_path / "histories")[:]["items"]] == list(range(12))
    assert "tied" not in bridge.open(tmp_path / "train").schema
    assert json.loads((tmp_path / "prepared.json").read_text())["repeats"] is False
