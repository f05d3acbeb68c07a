"""The names of a run's results, and its predictions on a stream."""

import os
import uuid

import pyarrow as pa
import pyarrow.csv
import pytest
from clicks import CONFIG, click_table
from outcomes import outcome_table

from tensorspan import jobs
from tensorspan.bridge._base.spark import dataframe_from_arrow
from tensorspan.jobs._inference.executors import score_on_executors


def test_two_scores_stand_side_by_side(trained, spark):
    run = jobs.load(trained / "run")
    table = click_table()[:20]
    once = run.predict(dataframe_from_arrow(spark, table))
    with pytest.raises(jobs.JobError, match=r"has a column 'prediction' already.*column"):
        run.predict(once)
    twice = run.predict(once, column="a `second`.score")
    assert twice.columns == [*table.column_names, "prediction", "a `second`.score"]
    assert [row[-1] for row in twice.collect()] == pytest.approx(run.predict(table), rel=1e-5)
    with pytest.raises(jobs.JobError, match="column must be a name"):
        run.predict(once, column="")


def test_all_results_of_several_labels_take_the_name(several, spark):
    run = jobs.load(several / "run")
    table = outcome_table(5)
    usual = run.predict(table)
    names = [name.replace("prediction", "new").replace("probability", "new_probability") for name in usual]
    renamed = run.predict(table, column="new")
    assert list(renamed) == names == run.predict(dataframe_from_arrow(spark, table), keep=[], column="new").columns
    assert [values.tolist() for values in renamed.values()] == [values.tolist() for values in usual.values()]


def test_a_python_worker_loads_the_model_once_for_all_calls(trained, spark):
    def identify(scorer, columns, start, coverage):
        return [pa.array([os.getpid()]), pa.array([vars(scorer).setdefault("token", uuid.uuid4().hex)])]

    stored = jobs.load(trained / "run")._stored
    arguments = stored, spark.range(0, 4, 1, 4), [], {"id": "id"}, identify, [pa.int64(), pa.string()], None
    first, second = (set(score_on_executors(*arguments).collect()) for _ in range(2))
    assert first & second and len(first | second) == len({process for process, _ in first | second})


def test_a_stream_is_scored_and_not_trained_on(trained, spark, tmp_path):
    run = jobs.load(trained / "run")
    table = click_table()[:50]
    frame = dataframe_from_arrow(spark, table)
    frame.write.parquet(str(tmp_path / "rows"))
    stream = spark.readStream.schema(frame.schema).parquet(str(tmp_path / "rows"))
    writer = run.predict(stream, keep=["row"]).writeStream.option("checkpointLocation", str(tmp_path / "checkpoint"))
    writer.trigger(availableNow=True).start(str(tmp_path / "out")).awaitTermination()
    rows = sorted(spark.read.parquet(str(tmp_path / "out")).collect())
    assert [row.prediction for row in rows] == pytest.approx(run.predict(table), rel=1e-5)
    with pytest.raises(jobs.JobError, match="is a stream, which has no end"):
        jobs.train(stream, tmp_path / "run", CONFIG)
