"""A URI means the place that it means to Spark."""

import pyarrow as pa
import pyarrow.fs
import pytest
from support import free_port, run_python

from tensorspan import bridge
from tensorspan.bridge._base.cache import cache_at
from tensorspan.bridge._base.storage import folder_at
from tensorspan.bridge._base.stores.hadoop import Settings
from tensorspan.bridge._base.stores.s3 import BucketSettings
from tensorspan.jobs._io.files import local_path

slow = pytest.mark.slow


def web_address(hadoop):
    return hadoop.settings["dfs.namenode.http-address"]


def site_file(folder, settings):
    properties = "".join(f"<property><name>{name}</name><value>{x}</value></property>" for name, x in settings.items())
    (folder / "core-site.xml").write_text(f"<configuration>{properties}</configuration>")
    return str(folder)


def test_a_buckets_own_settings_go_before_the_common_ones():
    values = {
        "fs.s3a.endpoint": "https://common.example",
        "fs.s3a.bucket.logs.endpoint": "minio.example:9000",
        "fs.s3a.path.style.access": "true",
        "fs.s3a.connection.ssl.enabled": "false",
        "fs.s3a.access.key": "${the.key}",
        "fs.s3a.secret.key": "secret",
        "the.key": "key",
    }
    keys = {"access_key": "key", "secret_key": "secret"}
    own = BucketSettings(Settings(values), "logs").options()
    assert own == {"endpoint_override": "minio.example:9000", "scheme": "http"} | keys
    common = BucketSettings(Settings(values), "other").options()
    assert common == {"endpoint_override": "common.example", "scheme": "https"} | keys


@pytest.mark.skipif(not hasattr(pyarrow.fs, "AzureFileSystem"), reason="this pyarrow has no Azure")
def test_an_azure_uri_keeps_its_container():
    uri = "abfss://lake@account.dfs.core.windows.net/runs/first"
    folder = folder_at(uri, pyarrow.fs.AzureFileSystem("account", account_key="a2V5"))
    assert (folder.root, folder.shown) == ("lake/runs/first", uri)
    assert folder_at(uri).root == "lake/runs/first"


@pytest.mark.parametrize("name", ["day=[12]", "day=?", "day=0?/rows", "my run", "run#1", "Zürich", "at=09%3A00"])
def test_a_path_in_a_uri_may_hold_any_character(name):
    folder = folder_at(f"s3://key:secret@bucket/{name}?endpoint_override=127.0.0.1:{free_port()}&region=us-east-1")
    assert (folder.root, folder.shown) == (f"bucket/{name}", f"s3://bucket/{name}")
    assert folder_at(f"file:///data/{name}").root == f"/data/{name}"
    assert str(local_path(f"file:/data/{name}")) == f"/data/{name}"
    assert folder_at(f"hdfs://node/data/{name}", pyarrow.fs.LocalFileSystem()).root == f"/data/{name}"


def test_a_percent_sign_in_a_uri_names_the_folder_that_spark_writes(spark, tmp_path):
    uri = f"file://{tmp_path}/at=09%3A00"
    spark.range(1).write.json(uri)
    assert folder_at(uri).exists("_SUCCESS")


def test_in_a_container_the_cache_lies_in_a_local_folder_of_the_cluster(monkeypatch):
    monkeypatch.delenv("TENSORSPAN_CACHE", raising=False)
    cache = cache_at(None, None)
    monkeypatch.setenv("SPARK_LOCAL_DIRS", "/spark/a,/spark/b")
    assert str(cache.folder) == "/spark/a/tensorspan-cache"
    monkeypatch.setenv("LOCAL_DIRS", "/yarn/a,/yarn/b")
    assert str(cache.folder) == "/yarn/a/tensorspan-cache"


def test_hdfs_without_a_host_or_settings_says_what_to_set():
    with pytest.raises(bridge.DatasetError, match="HADOOP_CONF_DIR"):
        bridge.open("hdfs:///data/x")


def test_an_outage_of_hdfs_is_not_a_missing_file(monkeypatch):
    monkeypatch.setattr("tensorspan.bridge._base.storage.RETRY_PAUSES", (0,))
    folder = folder_at(f"webhdfs://127.0.0.1:{free_port()}/run/checkpoints")
    for question in (folder.list, folder.exists):
        with pytest.raises(bridge.DatasetError, match="no answer from WebHDFS"):
            question()


@slow
def test_executors_write_and_overwrite_on_hdfs(spark, hadoop, tmp_path):
    uri = f"webhdfs://{web_address(hadoop)}/data/a b%2B"
    bridge.materialize(spark.range(0, 50, 1, 3), uri)
    assert bridge.open(uri, cache=tmp_path)[:]["id"].tolist() == list(range(50))
    new = bridge.materialize(spark.range(7), uri, overwrite=True)
    assert bridge.open(uri, cache=tmp_path)[:]["id"].tolist() == list(range(7))
    as_hadoop_sees_it = spark.read.option("recursiveFileLookup", True).format("binaryFile")
    assert as_hadoop_sees_it.load(f"{hadoop.settings['fs.defaultFS']}/data/a b%2B").count() == len(new.files) + 1
    with pytest.raises(bridge.DatasetError, match="no dataset"):
        bridge.open(f"{uri}-missing")


@slow
def test_hdfs_is_found_by_hadoops_files_with_no_jvm_and_past_a_name_node_that_is_down(hadoop, tmp_path):
    bridge.materialize(pa.table({"id": [3, 4]}), f"webhdfs://{web_address(hadoop)}/data/small")
    service = {
        "fs.defaultFS": "hdfs://service",
        "dfs.ha.namenodes.service": "down, up",
        "dfs.namenode.http-address.service.down": f"127.0.0.1:{free_port()}",
        "dfs.namenode.http-address.service.up": web_address(hadoop),
    }
    code = """
        import sys
        from tensorspan import bridge
        assert bridge.open("hdfs:///data/small")[:]["id"].tolist() == [3, 4] and "pyspark" not in sys.modules
    """
    for conf in (str(hadoop.conf), site_file(tmp_path, service)):
        run_python(code, HADOOP_CONF_DIR=conf, TENSORSPAN_CACHE=str(tmp_path / "cache"))
