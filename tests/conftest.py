import contextlib
import os
import sys
import tempfile
from pathlib import Path

import pytest
from support import QUICK_START

os.environ.update(
    PJRT_NPROC="8",
    PYSPARK_PYTHON=sys.executable,
    SPARK_SUBMIT_OPTS=QUICK_START,
    SPARK_LOCAL_IP="127.0.0.1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ACCESS_KEY_ID="test",
    AWS_SECRET_ACCESS_KEY="test",
    MLFLOW_DISABLE_TELEMETRY="true",
    ORT_DISABLE_TELEMETRY="1",
)

# Many tests compile the same programs. The cache lasts for one run, and xdist's workers inherit it.
if "PYTEST_XDIST_WORKER" not in os.environ:
    COMPILED = tempfile.TemporaryDirectory(prefix="tensorspan-compiled-")
    os.environ.update(JAX_COMPILATION_CACHE_DIR=COMPILED.name, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")

with contextlib.suppress(ImportError):
    import tensorspan.models  # noqa: F401 (so that no test starts JAX before our settings apply)

with contextlib.suppress(ImportError):  # a GPU host needs only pytest
    from hypothesis import HealthCheck, Phase, settings

    # No shrinking: where an example costs Spark jobs, that would take many minutes.
    settings.register_profile(
        "seeded",
        derandomize=True,
        phases=[Phase.explicit, Phase.generate],
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI, fail a test that skips for want of a tool. Its reason begins with "needs", or is pytest's own."""
    report = yield
    if report.skipped and os.environ.get("TENSORSPAN_TEST_REQUIRE_TOOLS"):
        _, _, reason = report.longrepr
        if reason.startswith(("Skipped: needs", "Skipped: could not import")):
            report.outcome = "failed"
            report.longrepr = f"CI must have every tool, but this test found one missing. {reason}"
    return report


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    """One session for the whole suite. A task gets three attempts, as on a cluster."""
    from support import start_spark

    from tensorspan.jobs._io.java import ADVICE, java_home

    os.environ["JAVA_HOME"] = str(java_home() or pytest.fail(ADVICE))
    changes = {
        "spark.driver.memory": "2g",
        "spark.driver.maxResultSize": "64m",
        "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
    }
    session = start_spark("local[2,3]", changes)
    yield session
    session.stop()


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("TENSORSPAN_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set TENSORSPAN_TEST_DATA to the folder with the real data sets")
    return Path(folder)


@pytest.fixture(scope="session")
def connect(spark, tmp_path_factory):
    """A session on a real Spark Connect server. Its executors' Python has Spark's dependencies and no tensorspan."""
    from servers import connect_session

    if spark.version < "4":
        pytest.skip("pyspark 3.5 comes without the Connect server")

    with connect_session(tmp_path_factory.mktemp("connect")) as session:
        yield session


@pytest.fixture(params=["spark", pytest.param("connect", marks=pytest.mark.slow)])
def session(request):
    """Classic Spark, and then Spark Connect."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["bulk", "arrow", pytest.param("connect", marks=pytest.mark.slow)])
def routed(request):
    """A session that is held to one of the routes that serve any plan."""
    from support import routes

    if request.param == "connect":
        yield request.getfixturevalue("connect")
        return
    spark = request.getfixturevalue("spark")
    with routes(spark, request.param):
        yield spark


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    from servers import seaweedfs

    with seaweedfs(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def relay(s3_server):
    from servers import relayed

    with relayed(s3_server.port) as server:
        yield server


@pytest.fixture(scope="session")
def hadoop(spark, tmp_path_factory):
    from servers import mini_cluster

    with mini_cluster(tmp_path_factory.mktemp("hadoop")) as cluster:
        yield cluster
