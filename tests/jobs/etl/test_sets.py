"""A row's set and its place in it are those of the first release, wherever the steps run."""

import hashlib
import json

import numpy as np
import pytest

from tensorspan import bridge, jobs

COLUMNS = [
    "id AS row",
    "n",
    "IF(n % 11 = 0, NULL, repeat(hex(n % 300), int(n % 300 % 23))) AS text",
    "IF(n % 13 = 0, double('nan'), n % 50 / 4) AS fraction",
    "CAST(n % 30 / 2 AS DECIMAL(12, 2)) AS price",
    "n % 3 = 0 AS flag",
    "date_add(DATE'2024-01-01', int(n % 90)) AS day",
    "timestamp_seconds(1700000000 + n * 977) AS at",
    "IF(n % 17 = 0, NULL, slice(array(n % 5, NULL, n % 7), 1, int(n % 4))) AS seen",
    "concat(n % 4, '|', n % 6) AS tags",
    "named_struct('a', n % 40) AS nested",
    "1 + n % 3 / 2 AS w",
    "IF(xxhash64(id) % 3 = 0, 'Yes', ' no') AS y",
    "id % 1500 = 0 AS rare",
]
FEATURES = {"n": {"kind": "numeric", "scale": "raw"}, "tags": {"kind": "vocabulary", "delimiter": "|", "max_size": 4}}
# The hashes come from release 0.2, which put rows where the first release did.
CASES = {
    "by rank": ({"label": "y", "weight": "w", "group": "text"}, {"negatives": 0.5}, "982f0b1a9c0a103c"),
    "by group": ({"label": "y"}, {"by": "nested", "valid": 0.2}, "f34f6a5c8e11ee77"),
    "by time": (
        {"label": "y"},
        {"time": "at", "valid": "2023-12-01T00:00", "test": "2023-12-10T12:00+02:00"},
        "f33e13f0c67c13c3",
    ),
    "a number": ({"label": "price", "task": "regression"}, {"time": "n", "valid": 2500}, "6cf7e3c33a8c34f9"),
    "few positives": ({"label": "rare"}, {}, "518bd59cce015c7f"),
}


def prepared(session, folder, case, partitions):
    """Half of the rows are copies of 20, and `row` alone tells those apart."""
    data, split, _ = CASES[case]
    numbers = session.range(0, 6000, 1, partitions).selectExpr("id", "IF(id % 2 = 0, id DIV 2, id % 40) AS n")
    jobs.prepare(numbers.selectExpr(*COLUMNS), folder, {"data": data, "split": split, "features": FEATURES})
    return json.loads((folder / "prepared.json").read_text())


def hash_of_rows(folder, record):
    """Of whole numbers only, which are the same on any processor, and not of the ids of fractions and text."""
    kinds = {name: feature["kind"] for name, feature in record["features"].items()}
    widths = {"numeric": 1, "piecewise": 1, "labelmean": 2}
    numbers = [name for name in kinds for _ in range(widths.get(kinds[name], 0))]
    fields = [name for name in kinds if name not in (*numbers, "seen", "tags")]
    pinned = [index for index, name in enumerate(fields) if not name.endswith((".bucket", ".value", "text"))]
    digest = hashlib.sha256()
    for name in record["sets"]:
        rows = bridge.open(folder / name)[:]
        rows["numbers"] = rows["numbers"][:, numbers.index("n")]
        rows["ids"] = rows["ids"][:, pinned]
        rows |= {key: rows[key].astype(np.float32) for key in rows.keys() & {"weight"}}
        for key in sorted(rows):
            digest.update(np.ascontiguousarray(rows[key]).tobytes())
    return digest.hexdigest()[:16]


@pytest.fixture
def first_rules(monkeypatch):
    """Weights are hashed, as in a warm start from a run of that release, and equal rows are taken for chance."""
    from tensorspan.jobs._etl import splitting

    rank = splitting.rank
    monkeypatch.setattr(splitting, "rank", lambda table, columns, spark, _: rank(table, columns, spark, True))
    monkeypatch.setattr(splitting, "duplicate_block_size", lambda *_: 1)


@pytest.mark.parametrize("case", CASES)
def test_rows_lie_where_the_first_release_put_them(spark, tmp_path, case, first_rules):
    assert hash_of_rows(tmp_path, prepared(spark, tmp_path, case, partitions=3)) == CASES[case][2]


@pytest.fixture
def in_tasks(monkeypatch):
    from tensorspan.bridge._datasets import ranked
    from tensorspan.jobs._etl import pieces

    monkeypatch.setattr(pieces, "LOCAL_BYTES", 0)
    monkeypatch.setattr(ranked, "FILE_BYTES", 100_000)


@pytest.mark.parametrize("case", ["by rank", "few positives"])
def test_tasks_store_the_bytes_that_the_driver_does(spark, tmp_path, request, case):
    expected = prepared(spark, tmp_path / "driver", case, partitions=1)
    request.getfixturevalue("in_tasks")
    assert prepared(spark, tmp_path / "tasks", case, partitions=5) == expected
    assert len(list(tmp_path.glob("tasks/train/*/*.arrow"))) > 2
    left = {path.name for path in (tmp_path / "tasks").iterdir()}
    of_label_means = set() if "weight" in CASES[case][0] else {"counted-rows.bin"}
    assert left == {"features", "prepared.json", "train", "valid", "test"} | of_label_means


@pytest.mark.slow
def test_so_do_executors_without_tensorspan_through_connect(connect, tmp_path, in_tasks, first_rules):
    assert hash_of_rows(tmp_path, prepared(connect, tmp_path, "by rank", partitions=4)) == CASES["by rank"][2]


@pytest.mark.filterwarnings("ignore:column .n. all but gives")
def test_a_frame_that_gives_other_rows_each_time_is_computed_once(spark, tmp_path, in_tasks):
    import pyarrow as pa

    computed = spark.sparkContext.accumulator(0)

    def drawing(batches):
        for batch in batches:
            computed.add(batch.num_rows)
            numbers = np.random.default_rng().integers(0, 1000, batch.num_rows)
            yield pa.RecordBatch.from_pydict({"n": numbers, "y": numbers % 2, "w": numbers + 1})

    frame = spark.range(3000).mapInArrow(drawing, "n long, y long, w long")
    jobs.prepare(frame, tmp_path, {"data": {"label": "y", "weight": "w"}, "features": {"n": FEATURES["n"]}})
    sets = [bridge.open(tmp_path / name)[:] for name in ("train", "valid", "test")]
    assert computed.value == sum(len(rows["label"]) for rows in sets) == 3000
    assert all((rows["numbers"][:, 0] % 2 == rows["label"]).all() for rows in sets)


def test_parquet_files_are_read_by_the_route_scan(spark, tmp_path):
    from support import routes

    spark.sql("SELECT id % 9 AS x, id % 4 = 0 AS y FROM range(300)").write.parquet(str(tmp_path / "in"))
    with routes(spark, "scan"):
        jobs.prepare(tmp_path / "in", tmp_path / "out", {"data": {"label": "y"}})
    assert len(bridge.open(tmp_path / "out" / "train")) > 200


@pytest.mark.parametrize(
    ("label", "data", "message"),
    [
        ("id", {}, "must have two values, and has over 1,000.*--task regression"),
        ("id % 9", {}, r"has 9: '0' in 223 row\(s\), '1' in 223"),
        ("IF(id < 3, -1e300, 1)", {"task": "regression"}, r"isn't in 3 row\(s\), such as -1e\+300"),
        ("float(IF(id % 2 = 0, 0.1, 2e7))", {}, "has '0.1' in 1,000 row.*'2.0e7' in 1,000"),
        ("date_add(DATE'2024-01-01', int(id % 2))", {}, "has '2024-01-01' in 1,000"),
    ],
)
def test_labels_are_counted_over_all_partitions(spark, tmp_path, label, data, message):
    frame = spark.range(0, 2000, 1, 3).selectExpr("id % 7 AS x", f"{label} AS y")
    with pytest.raises(jobs.JobError, match=message):
        jobs.prepare(frame, tmp_path / "out", {"data": {"label": "y"} | data})
    assert not list(tmp_path.glob("out/*"))
