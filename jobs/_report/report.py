"""Render a run as HTML: a small table for a notebook, and a page that needs no other file and no script."""

from __future__ import annotations

import html
import json
from collections.abc import Iterator, Mapping
from typing import Any

from tensorspan.bridge._base.html import escaped, table

from .._artifacts.records import RunRecord
from .._artifacts.run import Metrics, scores_by_label
from .._assembly.architectures import uses_setting
from .._assembly.targets.target import Curves, Scores, Target
from .._base.console import formatted
from .._config.config import Config
from .._config.identity import config_identity
from .charts import bars, chart

MAX_CLASSES = 20
MAX_BARS = 20

# The keys of `metrics.json` that hold a set's metrics, and the title of each in a table.
SET_TITLES = {
    "valid": "valid",
    "test": "test",
    "parent": "its parent, on those rows",
    "popular": "the most popular items, on those rows",
}

STYLE = """
:root { color-scheme: light dark; --line: light-dark(#1f63b5, #7db4f5); --rule: #8884 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 50rem; margin: 2rem auto; padding: 0 1rem }
h1, p, td { overflow-wrap: anywhere }
h2 { font-size: 1.15rem; margin: 2rem 0 .5rem }
section { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { border-bottom: 1px solid var(--rule); padding: .25rem 1rem .25rem 0; vertical-align: top; min-width: 6em }
.charts { display: grid; gap: 1.5rem; grid-template-columns: repeat(auto-fill, minmax(18rem, 1fr)) }
figure { margin: 0 }
svg text { font-size: 12px; fill: currentColor; opacity: .75 }
.grid { stroke: var(--rule) }
polyline { fill: none; stroke: var(--line); stroke-width: 2 }
circle, rect { fill: var(--line) }
.ideal { stroke: #888; stroke-width: 1; stroke-dasharray: 4 4 }
circle.best { fill: none; stroke: #d9730d; stroke-width: 2 }
"""


def metrics_rows(metrics: Metrics) -> list[list[str]]:
    return score_rows({title: metrics[key] for key, title in SET_TITLES.items() if metrics.get(key)})


def score_rows(sets: Mapping[str, Scores]) -> list[list[str]]:
    """Lay metrics out as rows of text: a header, and then a row for each set and label."""
    by_title = {}
    for set_title, set_scores in sets.items():
        for label, scores in scores_by_label(set_scores).items():
            by_title[": ".join(filter(None, (set_title, label)))] = scores
    names = list(dict.fromkeys(name for scores in by_title.values() for name in scores))
    names.sort(key=lambda name: name == "rows")  # The count of rows goes last.
    rows = [["", *names]]
    for title, scores in by_title.items():
        rows.append([title, *(formatted(scores[name]) if name in scores else "" for name in names)])
    return rows


def metrics_table(caption: str, metrics: Metrics) -> str:
    header, *rows = metrics_rows(metrics)
    return table(caption, header, rows, None)


def report(name: str, config: Config, target: Target, record: RunRecord, metrics: Metrics) -> str:
    """Render the run's report page."""
    left_out = [["", column, f"left out: {why}"] for column, why in record.data.left_out.items()]
    features = target.inputs.transform._summary() + left_out
    versions = [
        *record.environment.items(),
        ("weights_sha256", metrics["weights_sha256"]),
        *record.identity.items(),
    ]
    sections = {
        "Metrics": metrics_table("", metrics),
        "Curves": f'<div class="charts">{"".join(_charts(target, metrics))}</div>',
        "Confusion": "".join(_confusions(target, metrics)),
        "Importance": _importance(target, metrics),
        "Features": table("", ["feature", "columns", "as"], features, None),
        "Config": table("", ["section", "keys, with defaults"], _config_rows(config), None),
        "Versions": table("", ["of", "version"], versions, None),
    }
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{html.escape(name)}</title><style>{STYLE}</style></head>\n"
        f"<body><h1>{escaped(name)}</h1><p>{escaped(_summary(config, target, record, metrics))}</p>\n"
        + "".join(f"<h2>{title}</h2><section>{body}</section>\n" for title, body in sections.items() if body)
        + "</body></html>\n"
    )


def _summary(config: Config, target: Target, record: RunRecord, metrics: Metrics) -> str:
    """Say in a few sentences what was trained, and which weights the run holds."""
    labels = ", ".join(map(repr, config.data.every_label))
    purpose = f"predicts {labels}" if target.needs_label else "retrieves items"
    best_epoch = f"epoch {metrics['best_epoch']} of {len(metrics['history'])}"
    weights = f"These are the weights of {best_epoch}."
    if metrics.get("refit"):
        weights = (
            f"The metrics are of {best_epoch}. The weights then learned the held-out rows too, "
            f"in a refit of {metrics['refit']['steps']:,} steps."
        )
    return (
        f"{config.model.name} {purpose}, from {record.data.sets['train'].rows:,} training rows. {weights} "
        f"Training took {metrics['steps']:,} steps, at {metrics['examples_per_second']:,.0f} examples a second."
    )


def _charts(target: Target, metrics: Metrics) -> list[str]:
    history = metrics["history"]
    losses = [(epoch["epoch"], epoch["train_loss"]) for epoch in history]
    scores = [(epoch["epoch"], target.monitor.value(epoch["valid"])) for epoch in history]
    kept = {"line": scores, "best": [scores[metrics["best_epoch"] - 1]]}
    charts = [
        chart("Training loss", "epoch", {"line": losses}, integer_x=True),
        chart(f"Validation {target.monitor.metric}; the ring is the kept epoch", "epoch", kept, integer_x=True),
    ]
    for part, rows, curves in _by_label(target, metrics, metrics["curves"]):
        charts += _curves(curves, rows, "share that is right" if part.outputs else "mean label")
    return charts


def _by_label(target: Target, metrics: Metrics, entry: dict[str, Any]) -> Iterator[tuple[Target, str, dict[str, Any]]]:
    """Yield each label's target, a caption for the evaluated rows, and that label's part of a metrics `entry`."""
    rows = "test rows" if metrics["test"] else "validation rows"
    for label, part in target.by_label.items():
        if label:
            yield part, f"{rows} of {label!r}", entry[label]
        else:  # A job's only label has no name.
            yield part, rows, entry


def _curves(curves: Curves, rows: str, observed: str) -> Iterator[str]:
    if "roc" in curves:
        lines = {"ideal": [(0, 0), (1, 1)], "line": curves["roc"]}
        yield chart(f"ROC: true positive rate, on {rows}", "false positive rate", lines)
    if bins := curves.get("calibration"):
        ends = [min(map(min, bins)), max(map(max, bins))]
        lines = {"ideal": [(x, x) for x in ends], "line": bins}
        yield chart(f"Calibration: {observed}, by tenth of {rows}", "mean prediction", lines)


def _confusions(target: Target, metrics: Metrics) -> Iterator[str]:
    for part, rows, scores in _by_label(target, metrics, metrics["test"] or metrics["valid"]):
        if not isinstance(part.classes, list):
            continue
        matrix = scores["confusion"]
        by_frequency = sorted(range(len(matrix)), key=lambda index: -sum(matrix[index]))
        shown = sorted(by_frequency[:MAX_CLASSES])
        caption = f"The {rows}, by their class and, across, the predicted one"
        if len(shown) < len(matrix):
            caption += f", for the {MAX_CLASSES} commonest"
        lines = [[part.classes[true], *(f"{matrix[true][other]:,.10g}" for other in shown)] for true in shown]
        yield table(caption, ["", *(part.classes[index] for index in shown)], lines, None)


def _importance(target: Target, metrics: Metrics) -> str:
    if not metrics["importance"]:
        return ""
    greatest = dict(list(metrics["importance"].items())[:MAX_BARS])
    return bars(f"How much worse the validation {target.main_metric.metric} gets when a column is shuffled", greatest)


def _config_rows(config: Config) -> list[list[str]]:
    sections: dict[str, list[str]] = {"[data]": [], "[split]": [], "[model]": [], "[optimizer]": [], "[train]": []}
    settings = config_identity(config)
    if config.data.valid or config.split.last is not None:  # Then the shares aren't used.
        del settings["[split] valid"], settings["[split] test"]
    for name, value in settings.items():
        section, _, key = name.partition(" ")
        is_used = section != "[model]" or key == "name" or uses_setting(config.model, key)
        if section in sections and is_used and value not in (None, [], {}):
            sections[section].append(f"{key}\xa0=\xa0{json.dumps(value, ensure_ascii=False)}")
    return [[section, ", ".join(keys)] for section, keys in sections.items()]
