import json
import os
import re
import shutil
import subprocess
import sys
import warnings
import zlib

import fsspec
import numpy as np
import pyarrow as pa
import pytest
from reference import assert_same

from tensorspan import bridge
from tensorspan.bridge import ConversionError, DatasetError
from tensorspan.bridge._datasets.checksum import combine_checksums


def numbers(count=100, start=0):
    return pa.table({"id": np.arange(start, start + count)})


def stored_files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@pytest.mark.slow
def test_the_executors_of_the_connect_server_really_lack_tensorspan(connect):
    def look(batches):
        from importlib.util import find_spec

        yield pa.RecordBatch.from_pydict(
            {"found": [[name for name in ("numpy", "tensorspan", "jax", "xxhash") if find_spec(name)]]}
        )

    assert connect.range(0, 1, 1, 1).mapInArrow(look, "found array<string>").first().found == ["numpy"]


def test_the_digest_follows_the_content_and_not_the_partitions(spark, tmp_path):
    def digest(name, partitions, length="id % 4"):
        frame = spark.range(0, 500, 1, partitions).selectExpr("id", f"repeat('ab', int({length})) AS s")
        return bridge.materialize(frame, tmp_path / name).digest

    assert digest("a", 1) == digest("b", 5) != digest("c", 5, "IF(id IN (1, 2), 3 - id, id % 4)")


def test_joined_checksums_are_those_of_the_joined_bytes():
    parts = [os.urandom(size) for size in (5, 0, 70_001, 1)]
    whole = b"".join(parts)
    assert combine_checksums(([(zlib.crc32(part), len(part))] for part in parts), [(0, 0)]) == [
        (zlib.crc32(whole), len(whole))
    ]


def test_an_executors_error_names_the_partition_and_the_row(session, tmp_path):
    frame = session.range(0, 10, 1, 2).selectExpr("IF(id = 7, NULL, id) AS `it's`", "sequence(0, id DIV 5) AS l")
    with pytest.raises(ConversionError, match=r"(?s)^column \"it's\" is null at row 2 of partition 1\..*fill="):
        bridge.materialize(frame, tmp_path, ["it's"])
    with pytest.raises(ConversionError, match="1 at row 0 of partition 0, 2 at row 0 of partition 1"):
        bridge.materialize(frame, tmp_path, ["l"])
    assert stored_files(tmp_path) == []


def test_a_retried_task_neither_doubles_nor_loses_rows(spark, tmp_path, monkeypatch):
    monkeypatch.setattr("tensorspan.bridge._datasets.write.FILE_BYTES", 1)
    written = str(tmp_path / "d")

    def flaky(batches):
        import glob
        import time

        from pyspark import TaskContext

        context = TaskContext.get()
        yield from batches
        if context.attemptNumber() < 2:  # fail only once this attempt's rows are in a file
            for _ in range(600):
                if len(glob.glob(f"{written}/*/{context.partitionId():05}-0000-*")) > context.attemptNumber():
                    raise OSError("the executor was lost")
                time.sleep(0.1)

    frame = spark.range(0, 40_000, 1, 2).selectExpr("id", "CAST(repeat('x', 1000) AS BINARY) AS b")
    dataset = bridge.materialize(frame.mapInArrow(flaky, frame.schema), written)
    np.testing.assert_array_equal(np.concatenate([batch["id"] for batch in dataset.batches(9999)]), np.arange(40_000))
    assert stored_files(tmp_path / "d") == sorted([*dataset.files, "manifest.json"])


KILLED_WRITER = """
import os, signal, sys
import numpy as np, pyarrow as pa
from tensorspan import bridge
from tensorspan.bridge._base import storage as _storage
from tensorspan.bridge._datasets import write as _write

_write.FILE_BYTES = 1
table = pa.Table.from_batches(pa.table({"id": np.arange(1000, 1030)}).to_batches(10))
bridge.to_numpy(table)

def write(path, lines):
    def count(frame, event, argument):
        nonlocal lines
        if frame.f_code.co_filename != _storage.__file__:
            return None
        lines -= 1
        if lines < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return count

    sys.settrace(count)
    bridge.materialize(table, path, overwrite=True)

for step, path in enumerate(sys.argv[1:]):
    if not (child := os.fork()):
        write(path, 4 * step)
        os._exit(0)
    if os.waitpid(child, 0)[1] == 0:
        sys.exit(print(step))
sys.exit("the writer never finished")
"""


@pytest.mark.parametrize("old", [None, list(range(100))])
def test_a_writer_killed_at_any_point_leaves_the_old_dataset_or_the_new(tmp_path, old):
    paths, new = [tmp_path / str(step) for step in range(250)], list(range(1000, 1030))
    if old:
        bridge.materialize(numbers(), paths[0])
        for path in paths[1:]:
            shutil.copytree(paths[0], path)
    last = int(subprocess.check_output([sys.executable, "-W", "ignore", "-c", KILLED_WRITER, *map(str, paths)]))
    found = []
    for path in paths[: last + 1]:
        found.append(bridge.open(path)[:]["id"].tolist() if (path / "manifest.json").exists() else None)
        again = bridge.materialize(numbers(3), path, overwrite=found[-1] is not None)
        assert stored_files(path) == sorted([*again.files, "manifest.json"])
    count = found.count(old)
    assert 20 < count < len(found) and found == [old] * count + [new] * (len(found) - count)


def test_overwrite_keeps_the_old_dataset_if_the_new_one_fails(tmp_path):
    bridge.materialize(numbers(), tmp_path)
    with pytest.raises(DatasetError, match="overwrite=True"):
        bridge.materialize(numbers(5), tmp_path)
    with pytest.raises(ConversionError):
        bridge.materialize(pa.table({"id": [1, None]}), tmp_path, overwrite=True)
    assert bridge.open(tmp_path)[:]["id"].tolist() == list(range(100))


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json"])
def test_what_is_not_a_dataset_is_never_deleted(tmp_path, name):
    (tmp_path / name).write_text("{}")
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(DatasetError, match=r"is not a dataset|is a file"):
            bridge.materialize(numbers(), path, overwrite=True)
    assert stored_files(tmp_path) == [name]


@pytest.mark.parametrize("content", ["", "{", "\0" * 50])
def test_overwrite_replaces_a_dataset_whose_manifest_is_destroyed(tmp_path, content):
    bridge.materialize(numbers(), tmp_path)
    (tmp_path / "manifest.json").write_text(content)
    assert len(bridge.materialize(numbers(3), tmp_path, overwrite=True)) == 3


def test_a_path_as_hadoop_writes_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bridge.materialize(numbers(), f"file:{tmp_path}/rows")
    assert len(bridge.open(tmp_path / "rows")) == len(bridge.open(f"file:{tmp_path}/rows")) == 100
    for path, message in (("dbfs:/rows", "/dbfs"), ("nowhere:/rows", "can't use nowhere:")):
        with pytest.raises(DatasetError, match=message):
            bridge.materialize(numbers(), path)
    assert [path.name for path in tmp_path.iterdir()] == ["rows"]


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("store", ["local", pytest.param("s3", marks=pytest.mark.slow)])
def test_of_two_writers_at_once_one_wins_whole_and_the_other_is_told(request, tmp_path, monkeypatch, store, old):
    monkeypatch.setenv("TENSORSPAN_CACHE", str(tmp_path / "cache"))
    path = tmp_path / "rows" if store == "local" else request.getfixturevalue("s3_server").uri(f"rivals-{old}")
    if old:
        bridge.materialize(numbers(), path)
    outcomes = {}

    def write(rows, source):
        try:
            outcomes[rows] = len(bridge.materialize(source, path, overwrite=old))
        except DatasetError as error:
            assert "another writer" in str(error)
            outcomes[rows] = None

    def with_a_rival_in_the_middle():
        yield from numbers(5).to_batches()
        write(7, numbers(7))

    write(5, pa.RecordBatchReader.from_batches(numbers().schema, with_a_rival_in_the_middle()))
    (winner,) = filter(None, outcomes.values())
    assert len(outcomes) == 2 and bridge.open(path)[:]["id"].tolist() == list(range(winner))


def flip(data):
    return data[:500] + bytes([data[500] ^ 1]) + data[501:]


@pytest.mark.parametrize(
    ("damage", "message"),
    [(lambda data: data[:-9], "should have"), (lambda data: b"", "should have"), (flip, "checksum"), (None, "missing")],
)
def test_a_damaged_file_is_named(tmp_path, damage, message):
    (name,) = bridge.materialize(numbers(), tmp_path).files
    file = tmp_path / name
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    for read in (lambda d: d[0], lambda d: list(d.batches(10)), bridge.Dataset.verify):
        with pytest.raises(DatasetError, match=f"{re.escape(str(file))}.*{message}"):
            read(bridge.open(tmp_path))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda body: body.update(version=3), "format version 3.*Upgrade"),
        (lambda body: body["files"][0].update(path="../other/secret.arrow"), "secret.arrow.*outside"),
        (lambda body: body["files"][0].update(path="/etc/passwd"), "passwd.*outside"),
        (lambda body: body["files"].clear(), "checksum"),
        (lambda body: body.pop("files"), "damaged"),
    ],
)
def test_a_wrong_manifest_is_named(tmp_path, edit, message):
    bridge.materialize(numbers(), tmp_path)
    body = json.loads((tmp_path / "manifest.json").read_text())
    edit(body)
    (tmp_path / "manifest.json").write_text(json.dumps(body))
    with pytest.raises(DatasetError, match=rf"manifest\.json.*{message}"):
        bridge.open(tmp_path)


def test_a_full_disk_names_the_file_and_keeps_the_old_dataset(tmp_path):
    code = """if True:
        import sys, numpy as np, pyarrow as pa
        from tensorspan import bridge
        bridge.materialize(pa.table({"id": [7]}), sys.argv[1])
        try:
            bridge.materialize(pa.table({"id": np.arange(10**6)}), sys.argv[1], overwrite=True)
        except bridge.DatasetError as error:
            print(error, bridge.open(sys.argv[1])[:]["id"])
    """
    small_disk = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m none "$0" && exec "$@"', str(tmp_path)]
    if not shutil.which("unshare") or subprocess.run([*small_disk, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a mount namespace, for a small disk")
    output = subprocess.check_output([*small_disk, sys.executable, "-c", code, str(tmp_path)], text=True)
    assert re.search(r"can't write .*\.arrow: .*No space left.*Free some space.*\[7\]", output)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.slow
def test_a_path_that_executors_do_not_share_is_explained(connect, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # to the server's processes, /proc/self/cwd is another folder
    with pytest.raises(DatasetError, match=r"(?s)executor on .* doesn't see the folder.*all machines share"):
        bridge.materialize(connect.range(5), "/proc/self/cwd/dataset")


def test_fsspec_file_systems(tmp_path):
    filesystem = fsspec.filesystem("dir", path=str(tmp_path), target_protocol="file")
    bridge.materialize(numbers(), "d", filesystem=filesystem)
    bridge.materialize(numbers(3), "d", filesystem=filesystem, overwrite=True)
    assert_same(bridge.open("d", filesystem=filesystem, cache=tmp_path / "cache")[:], {"id": np.arange(3)})
    assert_same(bridge.open(tmp_path / "d")[:], {"id": np.arange(3)})


def test_one_long_list_is_warned_of_with_its_row(tmp_path):
    table = pa.table({"x": [[1]] * 900 + [[3] * 10**5] + [[2]] * 99})
    with pytest.warns(match=r"'x' has a length of 100,000 at row 900.*ragged=True"):
        bridge.materialize(table, tmp_path / "padded", pad=0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        bridge.materialize(table, tmp_path / "ragged", {"x": bridge.Tensor(ragged=True)})
