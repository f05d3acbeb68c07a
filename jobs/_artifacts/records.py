"""The JSON files that describe prepared data, runs and saved weights. These classes are their formats.

`migrate` brings the files of earlier releases into these forms.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeVar

import msgspec

from tensorspan.bridge._base.storage import Folder

from .._config.config import ConfigTables, read_config
from .._config.identity import Identity, config_identity
from . import migrate

ReadType = Literal["number", "time", "category", "text", "any"]  # what a column of a text file is read as
Environment = dict[str, str]  # what equal bits depend on, besides the data and the config

ETL_METHOD = 2  # Raise this when a change to the ETL makes other prepared data of the same input.


@dataclass(frozen=True)
class Classes:
    """The canonical texts of a binary label's two values."""

    negative: str
    positive: str


AnyClasses = Classes | list[str] | None  # a multiclass label's are its values' canonical texts, in rising order


@dataclass(frozen=True)
class CsvOptions:
    """How the training data's text files were written. It settles what a later file leaves ambiguous."""

    decimal_marks: dict[str, str] = field(default_factory=dict)  # by column
    numbered_categories: list[str] = field(default_factory=list)  # columns of categories that were read as numbers
    encoding: str | None = None  # unless it was one of Unicode's
    delimiter: str | None = None
    missing_words_in_text: bool = False  # whether words such as "NA" are missing values in a column of text too
    date_format_in_utc: bool = False  # whether times that `date_format` reads are in UTC, and not without a zone


@dataclass(frozen=True)
class Recipe:
    """What the ETL decided about the training data. Later files are read by it too."""

    classes: AnyClasses  # of the one label
    columns: dict[str, ReadType]
    types: dict[str, str | None]  # what a column's values are cast back to from their canonical text
    features: dict[str, dict[str, Any]]  # definitions, by name
    left_out: dict[str, str]  # the reason, by column
    habits: CsvOptions = field(default_factory=CsvOptions, kw_only=True)
    labels: dict[str, AnyClasses] | None = field(default=None, kw_only=True)  # the classes of several labels
    splits_by_weight: bool = field(default=False, kw_only=True)  # whether a row's weight is hashed to choose its set
    trained_ids: int | None = field(default=None, kw_only=True)  # item ids from this one on are only in held-out events

    def classes_of(self, label: str | None) -> AnyClasses:
        return self.classes if self.labels is None or label is None else self.labels[label]


@dataclass(frozen=True)
class FeatureCoverage:
    """A feature's share of rows without a value, and its shares of values that it doesn't know, or has just learned."""

    missing: float
    unseen: float
    added: float = 0.0


@dataclass(frozen=True)
class SetRecord:
    rows: int
    positives: int | None
    digest: str


@dataclass(frozen=True)
class DataRecord(Recipe):
    sets: dict[str, SetRecord]
    gaps: dict[str, FeatureCoverage] = field(default_factory=dict, kw_only=True)  # in the training rows, by feature
    input_rows: int | None = field(default=None, kw_only=True)  # all that were read, if that is known
    method: int = field(default=ETL_METHOD, kw_only=True)
    repeats: bool | None = field(default=None, kw_only=True)  # what the ETL took for the key of [data] events
    parent_histories: str | None = field(default=None, kw_only=True)  # the digest of the histories that these continue
    retests_parent: bool = field(default=False, kw_only=True)  # whether the parent held out some of the same events


@dataclass(frozen=True)
class Link:
    """A prediction comes from `output * scale + shift`, which for a probability is a logit."""

    scale: float = 1.0
    shift: float = 0.0
    sigmoid: bool = False


@dataclass(frozen=True)
class PreparedRecord(DataRecord):
    FILE: ClassVar[str] = "prepared.json"
    FORMAT: ClassVar[str] = "tensorspan.prepared"
    VERSION: ClassVar[int] = 2

    config: ConfigTables  # every key of [data] and [split]
    given: ConfigTables  # what the user wrote

    @property
    def data(self) -> DataRecord:
        return DataRecord(**{field.name: getattr(self, field.name) for field in dataclasses.fields(DataRecord)})


@dataclass(frozen=True)
class StartedRecord:
    """Written first, so that `--resume` can tell whether it is asked for the same job."""

    FILE: ClassVar[str] = "started.json"
    FORMAT: ClassVar[str] = "tensorspan.started"
    VERSION: ClassVar[int] = 2

    config: ConfigTables  # every key
    given: ConfigTables  # what the user wrote
    parent: str | None  # the hash of the weights that a warm start begins with
    files: str | None  # a fingerprint of the local files that the job reads
    environment: Environment | None = None  # once the workers have been surveyed

    @property
    def identity(self) -> Identity:
        config = read_config(self.given, defaults=self.config)
        return config_identity(config) | {"--init-from, by its weights,": self.parent}


@dataclass(frozen=True)
class RunRecord:
    """Written last: a folder that has it is a finished run."""

    FILE: ClassVar[str] = "run.json"
    FORMAT: ClassVar[str] = "tensorspan.run"
    VERSION: ClassVar[int] = 2

    config: ConfigTables  # every key
    given: ConfigTables  # what the user wrote
    data: DataRecord
    link: Link | list[Link]  # of the one label, or of each of several
    identity: dict[str, str]  # of the prepared data
    best_steps: int
    weights_file_sha256: str
    environment: Environment
    files_sha256: dict[str, str] | None = None  # of the metrics and the report, by name
    refit_steps: int | None = None  # the checkpoint of the refit, if the weights are from one


@dataclass(frozen=True)
class FittedRecord:
    """Beside the weights of a model of one's own."""

    FILE: ClassVar[str] = "fitted.json"
    FORMAT: ClassVar[str] = "tensorspan.fitted"
    VERSION: ClassVar[int] = 1

    weights_file_sha256: str
    history: list[dict[str, Any]]


R = TypeVar("R", PreparedRecord, StartedRecord, RunRecord, FittedRecord)


def read_record(folder: Folder, kind: type[R], data: Folder | None = None) -> R:
    """Read a record of any release, in today's form. For a `StartedRecord`, `data` is the job's prepared data."""
    body = _read_json(folder, kind)
    try:
        if kind is PreparedRecord:
            body = migrate.prepared(body)
        elif kind is RunRecord:
            body = migrate.run(body)
        elif kind is StartedRecord:
            of_data = _read_json(data, PreparedRecord) if data and data.exists(PreparedRecord.FILE) else None
            body = migrate.started(body, of_data)
        return msgspec.convert(body, kind)
    except (msgspec.ValidationError, KeyError) as error:
        raise folder.damaged(kind.FILE, error) from None


def _read_json(folder: Folder, kind: type[R]) -> dict[str, Any]:
    return dict(folder.read_json(kind.FILE, kind.FORMAT, kind.VERSION))


def write_record(folder: Folder, record: R) -> None:
    folder.write_json(record.FILE, {"format": record.FORMAT, "version": record.VERSION} | dataclasses.asdict(record))
