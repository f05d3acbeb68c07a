"""A run as HTML: a small table for a notebook, and a page that needs no other file and no script."""

from __future__ import annotations

import html
import json

from tensorspan.bridge._base.html import escaped, table
from tensorspan.bridge.features import Transform

from .._assembly.architectures import reads
from .._assembly.targets.registry import target_of
from .._base.console import formatted
from .._config.config import Config
from .._config.identity import config_identity
from .._store.records import RunRecord
from .._store.run import Metrics
from .charts import chart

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
circle { fill: var(--line) }
.ideal { stroke: #888; stroke-width: 1; stroke-dasharray: 4 4 }
circle.best { fill: none; stroke: #d9730d; stroke-width: 2 }
"""


def metrics_rows(metrics: Metrics) -> list[list[str]]:
    """A header, and a row for each set."""
    sets = [name for name in ("valid", "test") if metrics[name]]
    return [["", *metrics["valid"]], *([name, *map(formatted, metrics[name].values())] for name in sets)]


def metrics_table(caption: str, metrics: Metrics) -> str:
    header, *rows = metrics_rows(metrics)
    return table(caption, header, rows)


def report(name: str, config: Config, transform: Transform, record: RunRecord, metrics: Metrics) -> str:
    data = record.data
    history = metrics["history"]
    target = f"predicts {config.data.label!r}" if target_of(config).needs_label else "retrieves items"
    summary = (
        f"{config.model.name} {target}, from {data.sets['train'].rows:,} training rows. These are the weights "
        f"of epoch {metrics['best_epoch']} of {len(history)}. Training took {metrics['steps']:,} steps, at "
        f"{metrics['examples_per_second']:,.0f} examples a second."
    )
    features = transform._summary() + [["", column, f"left out: {why}"] for column, why in data.left_out.items()]
    versions = [
        *record.environment.items(),
        ("weights_sha256", metrics["weights_sha256"]),
        *record.identity.items(),
    ]
    sections = {
        "Metrics": metrics_table("", metrics),
        "Curves": f'<div class="charts">{"".join(_charts(config, metrics))}</div>',
        "Features": table("", ["feature", "columns", "as"], features, None),
        "Config": table("", ["section", "keys, with defaults"], _config_rows(config), None),
        "Versions": table("", ["of", "version"], versions, None),
    }
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{html.escape(name)}</title><style>{STYLE}</style></head>\n"
        f"<body><h1>{escaped(name)}</h1><p>{escaped(summary)}</p>\n"
        + "".join(f"<h2>{title}</h2><section>{body}</section>\n" for title, body in sections.items())
        + "</body></html>\n"
    )


def _charts(config: Config, metrics: Metrics) -> list[str]:
    history = metrics["history"]
    curves = metrics["curves"]
    where = "test" if metrics["test"] else "validation"
    monitored = target_of(config).monitor(config).metric
    losses = [(epoch["epoch"], epoch["train_loss"]) for epoch in history]
    scores = [(epoch["epoch"], epoch["valid"][monitored]) for epoch in history]
    kept = {"line": scores, "best": [scores[metrics["best_epoch"] - 1]]}
    charts = [
        chart("Training loss", "epoch", {"line": losses}, whole_x=True),
        chart(f"Validation {monitored}; the ring is the kept epoch", "epoch", kept, whole_x=True),
    ]
    if "roc" in curves:
        lines = {"ideal": [(0, 0), (1, 1)], "line": curves["roc"]}
        charts.append(chart(f"ROC: true positive rate, on {where} rows", "false positive rate", lines))
    if bins := curves.get("calibration"):
        ends = [min(map(min, bins)), max(map(max, bins))]
        lines = {"ideal": [(x, x) for x in ends], "line": bins}
        charts.append(chart(f"Calibration: mean label, by tenth of {where} rows", "mean prediction", lines))
    return charts


def _config_rows(config: Config) -> list[list[str]]:
    sections: dict[str, list[str]] = {"[data]": [], "[split]": [], "[model]": [], "[optimizer]": [], "[train]": []}
    settings = config_identity(config)
    if config.split.time is None and config.data.valid is None:
        settings["[split] valid"], settings["[split] test"] = config.split.shares
    for name, value in settings.items():
        section, _, key = name.partition(" ")
        read = section != "[model]" or key == "name" or reads(config.model, key)
        if section in sections and read and value not in (None, [], {}):
            sections[section].append(f"{key}\xa0=\xa0{json.dumps(value, ensure_ascii=False)}")
    return [[section, ", ".join(keys)] for section, keys in sections.items()]
