"""The JSON files that describe prepared data, runs and saved weights. These dataclasses define their formats.

Their fields' names are stored, so they never change. `migrate` converts the files of earlier releases.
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
Environment = dict[str, str]  # what bit-identical weights depend on, besides the data and the config

ETL_METHOD = 3  # Increase this when a change makes the ETL produce different data from the same input.


@dataclass(frozen=True)
class Classes:
    """The canonical texts of a binary label's two values."""

    negative: str
    positive: str


# A multiclass label's classes are the canonical texts of its values, sorted by value.
AnyClasses = Classes | list[str] | None


@dataclass(frozen=True)
class CsvOptions:
    """How the training data's text files were written. These options decide what a later file leaves ambiguous."""

    decimal_marks: dict[str, str] = field(default_factory=dict)  # by column
    numbered_categories: list[str] = field(default_factory=list)  # columns of categories that were read as numbers
    encoding: str | None = None  # None for UTF-8, UTF-16 and UTF-32
    delimiter: str | None = None
    missing_words_in_text: bool = False  # whether words such as "NA" are missing values in a column of text too
    date_format_in_utc: bool = False  # whether `date_format` gives times in UTC rather than without a time zone


@dataclass(frozen=True)
class Recipe:
    """The ETL's decisions about the training data. Later files are read according to them."""

    classes: AnyClasses  # if there is a single label
    columns: dict[str, ReadType]
    types: dict[str, str | None]  # the Arrow type that a column's canonical texts are cast back to
    features: dict[str, dict[str, Any]]  # definitions, by name
    left_out: dict[str, str]  # the reason, by column
    habits: CsvOptions = field(default_factory=CsvOptions, kw_only=True)
    # each label's classes, if there are several
    labels: dict[str, AnyClasses] | None = field(default=None, kw_only=True)
    splits_by_weight: bool = field(default=False, kw_only=True)  # whether a row's weight is hashed to choose its set
    trained_ids: int | None = field(default=None, kw_only=True)  # item ids from this one on are only in held-out events
    item_columns: list[str] = field(default_factory=list, kw_only=True)  # those of an event log's side tables
    user_columns: list[str] = field(default_factory=list, kw_only=True)

    def classes_of(self, label: str | None) -> AnyClasses:
        return self.classes if self.labels is None or label is None else self.labels[label]


@dataclass(frozen=True)
class FeatureCoverage:
    """The share of rows in which a feature is missing, and the shares of its values that are unseen or new.

    `unseen` values are unknown to the fitted feature. `added` values are those that a warm start has just added to it.
    """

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
    input_rows: int | None = field(default=None, kw_only=True)  # the number of rows read, if it is known
    method: int = field(default=ETL_METHOD, kw_only=True)
    # the value of `repeats` in [data] events that the ETL used
    repeats: bool | None = field(default=None, kw_only=True)
    parent_histories: str | None = field(default=None, kw_only=True)  # the digest of the histories that these continue
    retests_parent: bool = field(default=False, kw_only=True)  # whether the parent held out some of the same events
    replay_share: float | None = field(default=None, kw_only=True)  # of the parent's users, unless all are trained on
    counted_rows_sha256: str | None = field(default=None, kw_only=True)  # if there are label means


@dataclass(frozen=True)
class Link:
    """Maps a model's output to a prediction: `output * scale + shift`, which for a probability is the logit."""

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
    """A run's first file, from which `--resume` can tell whether it is asked for the same job."""

    FILE: ClassVar[str] = "started.json"
    FORMAT: ClassVar[str] = "tensorspan.started"
    VERSION: ClassVar[int] = 2

    config: ConfigTables  # every key
    given: ConfigTables  # what the user wrote
    parent: str | None  # the hash of the weights that a warm start begins with
    files: str | None  # a fingerprint of the local files that the job reads
    environment: Environment | None = None  # None until the workers have reported their environment
    may_choose: bool = False  # whether the job has yet to choose its model and that model's defaults

    @property
    def identity(self) -> Identity:
        config = read_config(self.given, defaults=self.config)
        return config_identity(config) | {"--init-from, by its weights,": self.parent}


@dataclass(frozen=True)
class RunRecord:
    """A run's last file. A folder that has it is a finished run."""

    FILE: ClassVar[str] = "run.json"
    FORMAT: ClassVar[str] = "tensorspan.run"
    VERSION: ClassVar[int] = 2

    config: ConfigTables  # every key
    given: ConfigTables  # what the user wrote
    data: DataRecord
    link: Link | list[Link]  # a list if there are several labels
    identity: dict[str, str]  # of the prepared data
    best_steps: int
    weights_file_sha256: str
    environment: Environment
    files_sha256: dict[str, str] = field(default_factory=dict)  # of the metrics and the report, by name
    refit_steps: int | None = None  # the checkpoint of the refit, if the weights are from one


@dataclass(frozen=True)
class FittedRecord:
    """Describes the saved weights of a user's own model, which `fit` trained."""

    FILE: ClassVar[str] = "fitted.json"
    FORMAT: ClassVar[str] = "tensorspan.fitted"
    VERSION: ClassVar[int] = 1

    weights_file_sha256: str
    history: list[dict[str, Any]]


R = TypeVar("R", PreparedRecord, StartedRecord, RunRecord, FittedRecord)


def read_record(folder: Folder, kind: type[R], data: Folder | None = None) -> R:
    """Read a record of any release in the current format. For a `StartedRecord`, `data` is the job's prepared data."""
    body = _read_json(folder, kind)
    try:
        if kind is PreparedRecord:
            body = migrate.prepared(body)
        elif kind is RunRecord:
            body = migrate.run(body)
        elif kind is StartedRecord:
            prepared_body = None
            if data and data.exists(PreparedRecord.FILE):
                prepared_body = _read_json(data, PreparedRecord)
            body = migrate.started(body, prepared_body)
        return msgspec.convert(body, kind)
    except (msgspec.ValidationError, KeyError) as error:
        raise folder.damaged(kind.FILE, error) from None


def _read_json(folder: Folder, kind: type[R]) -> dict[str, Any]:
    return dict(folder.read_json(kind.FILE, kind.FORMAT, kind.VERSION))


def write_record(folder: Folder, record: R) -> None:
    folder.write_json(record.FILE, {"format": record.FORMAT, "version": record.VERSION} | dataclasses.asdict(record))
