"""The `tensorspan` command."""

from __future__ import annotations

import argparse
import functools
import io
import logging
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any, get_args

from tensorspan import bridge
from tensorspan.bridge._base.storage import folder_at

from ._artifacts.run import open_run
from ._assembly.architectures import ARCHITECTURES
from ._assembly.targets.target import PREDICTION
from ._assembly.targets.tasks import TASKS
from ._base.console import Console, formatted
from ._base.errors import JobError
from ._config.config import ConfigTables, merged_layers, read_config
from ._config.settings import DeviceKind
from ._evaluation.evaluate import evaluate
from ._export.export import Format
from ._inference.contributions import Contributions
from ._inference.executors import scorer_of
from ._inference.predict import Wanted
from ._inference.predict_files import predict_files
from ._inspect import inspect
from ._io.session import start_quickly_for
from ._prepare import prepare
from ._recommending.recommend_files import Sources, recommend_files, similar_files
from ._report.report import score_rows
from ._run import load
from ._train import Job

EXAMPLES = """examples:
  tensorspan train clicks.csv --label clicked --drop request_id --out runs/first
  tensorspan prepare 'logs/*.parquet' --label clicked --out prepared
  tensorspan train prepared --out runs/second --epochs 5
  tensorspan predict runs/first today.csv --out scores.csv --keep request_id
  tensorspan evaluate runs/first yesterday.csv --by country
  tensorspan train log.csv --events user_id item_id at --out runs/next
  tensorspan recommend runs/next users.csv --out best.csv
  tensorspan similar runs/next --out alike.csv
  tensorspan export runs/first --out served --format onnx
  tensorspan inspect runs/first
  spark-submit $(which tensorspan-submit.py) train table:clicks --label clicked --out s3://bucket/run --workers 8

DATA is a file, a folder, a glob, table:NAME or sql:QUERY."""

# These keys of the config each have a flag of the same name.
FILE_KEYS = ("format", "delimiter", "encoding", "header", "skip_rows", "decimal", "date_format", "missing")
EVENT_KEYS = ("USER", "ITEM", "TIME")
FLAGS = {
    "data": ("label", "positive", "task", "weight", "group", "valid", "test", "items", "users", *FILE_KEYS),
    "train": ("epochs", "seed", "device"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status: 0, 2 for a reported error, or 128 plus a signal's number."""
    arguments = _parser().parse_args(argv)

    def interrupt(number: int, frame: object) -> None:
        raise KeyboardInterrupt(number)

    signal.signal(signal.SIGTERM, interrupt)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A column's name may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.filterwarnings("ignore", module="pyspark")
    logging.disable()  # pyspark would log each error, with its JVM stack, before raising it.
    start_quickly_for(getattr(arguments, "data", None))
    try:
        arguments.command(arguments)
    except (JobError, bridge.ConversionError, bridge.features.FeatureError, OSError) as error:
        print(f"tensorspan: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as stop:
        print("tensorspan: interrupted", file=sys.stderr)
        return 128 + (stop.args[0] if stop.args else signal.SIGINT)
    return 0


def _parser() -> argparse.ArgumentParser:
    style: dict[str, Any] = {"epilog": EXAMPLES, "formatter_class": argparse.RawDescriptionHelpFormatter}
    parser = argparse.ArgumentParser(
        "tensorspan", description="From Spark to tensors, and on to trained models.", **style
    )
    parser.add_argument("--version", action="version", version=f"tensorspan {metadata.version('tensorspan')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, function: Callable[[argparse.Namespace], None], help: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=help, description=help, **style)
        added.set_defaults(command=function)
        return added

    train = add_command("train", _train, "train a model on DATA, or on prepared data")
    prepare = add_command("prepare", _prepare, "do only the Spark half of train")
    _add_etl_arguments(train)
    _add_etl_arguments(prepare)
    train.add_argument("--resume", action="store_true", help="go on from --out's last checkpoint, if it has one")
    train.add_argument("--workers", type=int, default=1, metavar="N", help="train on N of Spark's tasks at once")
    train.add_argument("--device", choices=get_args(DeviceKind), help="default: the best that JAX finds")
    train.add_argument("--optimizer", metavar="NAME", help="default: adam")
    train.add_argument("--epochs", type=int, metavar="N", help="at most this many (default: 20)")
    train.add_argument(
        "--seed", type=int, metavar="N", help="for the weights and the order, not the split (default: 0)"
    )

    predict = add_command("predict", _predict, "write DATA's columns and a prediction for each row, in order")
    predict.add_argument("run", metavar="RUN")
    predict.add_argument("data", metavar="DATA")
    predict.add_argument("--out", required=True, metavar="DATA", help="a new file, a folder for Parquet, or table:NAME")
    predict.add_argument("--keep", action="append", metavar="COLUMN", help="write only these input columns; repeatable")
    predict.add_argument("--column", default=PREDICTION, metavar="NAME", help="the result's (default: prediction)")
    predict.add_argument("--contributions", action="store_true", help="also write each column's Shapley value")

    evaluate = add_command("evaluate", _evaluate, "print a run's metrics on labelled DATA")
    evaluate.add_argument("run", metavar="RUN")
    evaluate.add_argument("data", metavar="DATA")
    evaluate.add_argument("--by", metavar="COLUMN", help="for each value of this column")

    recommend = add_command("recommend", _recommend, "write the best items for each row of DATA, a table of users")
    recommend.add_argument("run", metavar="RUN")
    recommend.add_argument("data", metavar="DATA")
    recommend.add_argument("--out", required=True, metavar="DATA", help="as for predict")
    recommend.add_argument("--k", type=int, default=10, metavar="N", help="items for each user (default: 10)")
    recommend.add_argument("--items", metavar="DATA", help="the catalogue (default: the items of training)")
    recommend.add_argument("--exclude", metavar="DATA", help="rows of a user and an item, such as the training log")

    similar = add_command("similar", _similar, "write the items that are most like each item of DATA")
    similar.add_argument("run", metavar="RUN")
    similar.add_argument("data", nargs="?", metavar="DATA", help="a table of items (default: all that the run knows)")
    similar.add_argument("--out", required=True, metavar="DATA", help="as for predict")
    similar.add_argument("--k", type=int, default=10, metavar="N", help="items for each one (default: 10)")

    for scoring_command in (predict, evaluate, recommend, similar):
        scoring_command.add_argument(
            "--device", choices=get_args(DeviceKind), help="default: the run's, or else the best"
        )

    for reading_command in (train, prepare, predict, evaluate, recommend, similar):
        _add_reading_arguments(reading_command)

    export = add_command("export", _export, "write a run's model for JAX, ONNX Runtime or MLflow")
    export.add_argument("run", metavar="RUN")
    export.add_argument("--out", required=True, metavar="FOLDER", help="a new or empty folder")
    export.add_argument("--format", choices=get_args(Format), default="jax", help="default: jax")

    inspect = add_command("inspect", _inspect, "describe a dataset, prepared data or a run")
    inspect.add_argument("path", metavar="PATH")
    inspect.add_argument("--verify", action="store_true", help="read every file and check its checksum")
    return parser


def _add_etl_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("data", nargs="?", metavar="DATA")
    command.add_argument("--out", required=True, metavar="FOLDER", help="a new or empty folder")
    command.add_argument("--label", metavar="COLUMN", help="the column to predict")
    command.add_argument("--events", nargs=3, metavar=EVENT_KEYS, help="a log's columns, to learn what comes next")
    command.add_argument("--then-by", action="append", metavar="COLUMN", help="orders events of one time; repeatable")
    command.add_argument("--items", metavar="DATA", help="for events: a row of features for each item")
    command.add_argument("--users", metavar="DATA", help="for events: a row of features for each user")
    command.add_argument("--task", choices=list(TASKS), help="default: binary, a label with two values")
    command.add_argument("--positive", metavar="VALUE", help="the positive one, unless it is 1, true or yes")
    command.add_argument("--weight", metavar="COLUMN", help="how much each row counts, in the loss and the metrics")
    command.add_argument("--group", metavar="COLUMN", help="also report the AUC within this column's groups")
    command.add_argument(
        "--model", metavar="NAME", help=f"{', '.join(ARCHITECTURES)} (default: tabm for a small table, else deepfm)"
    )
    command.add_argument("--drop", action="append", default=[], metavar="COLUMN", help="leave a column out; repeatable")
    command.add_argument("--config", metavar="FILE", help="a TOML file; flags override it")
    command.add_argument("--valid", metavar="DATA", help="validation rows, instead of a share of DATA")
    command.add_argument("--test", metavar="DATA", help="test rows, instead of a share of DATA")
    command.add_argument("--init-from", metavar="RUN", help="go on from that run's features and state, with new data")


def _add_reading_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("--master", metavar="URL", help="Spark's master, or sc://... (default: local[*])")
    files = command.add_argument_group("files, where they are ambiguous")
    files.add_argument("--format", choices=["csv", "json", "parquet", "orc"])
    files.add_argument("--delimiter", metavar="CHARACTER", help="or 'tab'")
    files.add_argument("--encoding", metavar="NAME")
    files.add_argument("--header", action=argparse.BooleanOptionalAction)
    files.add_argument("--skip-rows", type=int, metavar="N", help="lines above the header")
    files.add_argument("--decimal", choices=[".", ","], metavar="MARK", help=". or ,")
    files.add_argument("--date-format", metavar="PATTERN", help="such as dd/MM/yyyy")
    files.add_argument("--missing", action="append", metavar="TEXT", help="one more spelling of missing; repeatable")


def _given_flags(arguments: argparse.Namespace, keys: Sequence[str]) -> dict[str, object]:
    """Return those of the flags `keys` that the user passed, with their values."""
    return {key: value for key in keys if (value := getattr(arguments, key, None)) is not None}


def _config(arguments: argparse.Namespace) -> ConfigTables:
    """Merge the flags over the `--config` file. `--drop` adds to the file's list instead of replacing it."""
    from_file = merged_layers(arguments.config)
    flags = {section: _given_flags(arguments, keys) for section, keys in FLAGS.items()}
    for section, name in _given_flags(arguments, ("model", "optimizer")).items():
        flags[section] = {"name": name}
    if arguments.events:
        user, item, time = arguments.events
        order = [time, *arguments.then_by] if arguments.then_by else time
        flags["data"]["events"] = {"user": user, "item": item, "time": order}
    elif arguments.then_by:
        raise JobError("--then-by goes with --events. In a config, give a list of columns as the events' time.")
    if arguments.drop:
        dropped = read_config({"data": {"drop": from_file.get("data", {}).get("drop", [])}}).data.drop
        flags["data"]["drop"] = list(dict.fromkeys([*dropped, *arguments.drop]))
    return merged_layers(from_file, flags)


def _train(arguments: argparse.Namespace) -> None:
    job = Job(folder_at(arguments.out), arguments.master, arguments.workers, Console(True), own_process=True)
    job.run(arguments.data, _config(arguments), arguments.resume, arguments.init_from)


def _prepare(arguments: argparse.Namespace) -> None:
    prepare(
        arguments.data,
        arguments.out,
        _config(arguments),
        init_from=arguments.init_from,
        master=arguments.master,
        progress=True,
    )
    print(f"wrote {arguments.out}")


def _predict(arguments: argparse.Namespace) -> None:
    options = _given_flags(arguments, FILE_KEYS)
    run = open_run(folder_at(arguments.run))
    predict_files(
        run,
        arguments.data,
        arguments.out,
        arguments.keep,
        options,
        arguments.master,
        Console(True),
        arguments.device,
        Wanted(arguments.column, contributions=Contributions.of(run) if arguments.contributions else None),
    )


def _evaluate(arguments: argparse.Namespace) -> None:
    run = open_run(folder_at(arguments.run))
    console = Console(True)
    options = _given_flags(arguments, FILE_KEYS)
    scorer = functools.partial(scorer_of, run, arguments.device)
    result = evaluate(run, scorer, arguments.data, arguments.by, arguments.device, console, options, arguments.master)
    if isinstance(result, dict):
        console.table(score_rows({"": result}))
    else:
        rows = zip(*(column.to_pylist() for column in result.columns), strict=True)
        console.table([result.column_names, *([str(value), *map(formatted, scores)] for value, *scores in rows)])


def _recommend(arguments: argparse.Namespace) -> None:
    run = open_run(folder_at(arguments.run))
    sources = Sources(arguments.data, arguments.items, arguments.exclude)
    options = _given_flags(arguments, FILE_KEYS)
    recommend_files(
        run, sources, arguments.k, arguments.out, options, arguments.master, Console(True), arguments.device
    )


def _similar(arguments: argparse.Namespace) -> None:
    run = open_run(folder_at(arguments.run))
    options = _given_flags(arguments, FILE_KEYS)
    similar_files(
        run, arguments.data, arguments.k, arguments.out, options, arguments.master, Console(True), arguments.device
    )


def _export(arguments: argparse.Namespace) -> None:
    load(arguments.run).export(arguments.out, arguments.format)
    print(f"wrote {arguments.out}")


def _inspect(arguments: argparse.Namespace) -> None:
    inspect(arguments.path, arguments.verify, Console(True))
