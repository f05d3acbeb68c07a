"""Save a file, and read it as a job does."""

from tensorspan.jobs._base.console import Console
from tensorspan.jobs._config.config import read_config
from tensorspan.jobs._io.read import read_table
from tensorspan.jobs._io.table import ReadRequest


def save(folder, content, name="data.csv"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def read_file(spark, scratch, source, label="y", wants=None, request=None, **options):
    """`request` has other fields of the `ReadRequest`."""
    data = read_config({"data": options}).data
    wants = {label: "text"} | (wants or {})
    return read_table(
        spark, source, ReadRequest(data, str(scratch), Console(False), (label,), wants, **(request or {}))
    )


def rows_of(table, names):
    frame = table.frame.orderBy("place") if "place" in table.frame.columns else table.frame
    return [tuple(row) for row in frame.select(*(table.column(name, "") for name in names)).collect()]
