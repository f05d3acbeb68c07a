"""The routes on a standalone cluster of two hosts, whose executors lack tensorspan. Each test has its own driver."""

import sys
import textwrap

import pytest
from servers import python_without_tensorspan, standalone
from support import run_python

pytestmark = pytest.mark.slow

FRAME = """
    import numpy as np
    from scanning import check
    from support import routes, start_spark
    from tensorspan import bridge

    def kilobytes(rows, partitions):
        return spark.range(0, rows, 1, partitions).selectExpr("id", "CAST(repeat(char(id % 100), 1000) AS BINARY) AS b")

    def check_kilobytes(arrays, rows):
        np.testing.assert_array_equal(arrays["id"], np.arange(rows))
        assert (arrays["b"] == (np.arange(rows) % 100).astype(np.uint8)[:, None]).all()

    def host(batches):
        import os, pyarrow

        for batch in batches:
            yield batch.append_column("host", pyarrow.repeat(int(os.environ["HOST_NUMBER"]), batch.num_rows))
"""


@pytest.fixture(scope="module")
def cluster(spark, tmp_path_factory):
    """A function from settings and code to a driver's program, and the environment for that."""
    folder = tmp_path_factory.mktemp("cluster")
    python = python_without_tensorspan(folder / "python")
    hosts = [{"SPARK_LOCAL_IP": f"127.0.0.{number}", "HOST_NUMBER": str(number)} for number in (1, 2)]
    with standalone(folder, hosts) as url:

        def program(settings, code):
            both_hosts = {"spark.cores.max": "4", "spark.scheduler.minRegisteredResourcesRatio": "1"}
            start = f"spark = start_spark({url!r}, {settings | both_hosts!r})\n"
            return textwrap.dedent(FRAME) + start + textwrap.dedent(code)

        yield program, {"PYSPARK_PYTHON": str(python), "PYSPARK_DRIVER_PYTHON": sys.executable}


def test_each_route_gives_the_rows_of_collect_from_both_hosts_within_max_result_size(cluster, tmp_path):
    program, environment = cluster
    code = f"""
        import os, pytest
        os.chdir({str(tmp_path)!r})
        nested = spark.range(0, 999, 1, 5).selectExpr(
            "id", "IF(id % 7 = 0, NULL, array(named_struct('t', string(id), 'm', map(id, id / 2)))) AS l"
        )
        nested.write.parquet(os.path.abspath("nested"))
        stored = spark.read.parquet(os.path.abspath("nested"))
        joined = nested.join(spark.range(500), "id").orderBy("id")
        for route, frame in (("scan", stored), ("bulk", joined)):
            rows = check(frame, route)
            with routes(spark, route):
                dataset = bridge.materialize(frame, route, fill=0, pad=0)
            assert dataset[:]["id"].tolist() == [row.id for row in rows]

        with routes(spark, "bulk"):
            arrays = bridge.to_numpy(kilobytes(40_000, 16).mapInArrow(host, "id long, b binary, host long"))
        check_kilobytes(arrays, 40_000)
        assert set(arrays["host"]) == {{1, 2}}

        with pytest.raises(bridge.ConversionError, match=r"(?s)maxResultSize.*repartition"):
            bridge.to_numpy(kilobytes(80_000, 8))
    """
    run_python(program({"spark.driver.maxResultSize": "8m"}, code), **environment)


@pytest.mark.extended
def test_of_a_straggler_and_its_speculated_copy_only_the_winner_is_read(cluster, tmp_path):
    program, environment = cluster
    settings = {
        "spark.speculation": "true",
        "spark.executor.cores": "2",
        "spark.speculation.task.duration.threshold": "3s",
        "spark.speculation.efficiency.enabled": "false",
    }
    code = f"""
        def straggling(batches):
            import time, pyarrow, pyspark

            attempt = pyspark.TaskContext.get().attemptNumber()
            for batch in host(batches):
                yield batch.append_column("attempt", pyarrow.repeat(attempt, batch.num_rows))
            if attempt == 0:
                time.sleep(600)

        frame = kilobytes(24_000, 2).mapInArrow(straggling, "id long, b binary, host long, attempt long")
        with routes(spark, "bulk"):
            for arrays in (bridge.to_numpy(frame), bridge.materialize(frame, {str(tmp_path / "d")!r})[:]):
                check_kilobytes(arrays, 24_000)
                assert set(arrays["attempt"]) == {{1}}
    """
    run_python(program(settings, code), **environment)
