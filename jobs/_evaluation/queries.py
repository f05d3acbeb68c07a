"""The targets' metrics in SQL, for rows that stay on the executors.

Each query reads `{rows}`, with the columns `slice`, `label`, `output`, `weight` and those that it names, and gives a
row for each slice. No user's text is part of any.
"""

from __future__ import annotations

from collections.abc import Sequence

# Sorting all rows in one task would not scale. So scores are cut into bands, each band is sorted alone, and the totals
# of the bands above it are added.
BANDS_A_UNIT = 64

_RANKED = """
    steps AS (
        SELECT slice, unit, output, {band} AS band, sum(weight * label) AS hits, sum(weight * (1 - label)) AS misses
        FROM (SELECT *, {unit} AS unit FROM {{rows}}) GROUP BY slice, unit, output
    ),
    bands AS (
        SELECT slice, unit, band, sum(hits) OVER higher AS hits, sum(misses) OVER higher AS misses
        FROM (SELECT slice, unit, band, sum(hits) AS hits, sum(misses) AS misses FROM steps GROUP BY slice, unit, band)
        WINDOW higher AS (PARTITION BY slice, unit ORDER BY band DESC ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
    ),
    ranked AS (
        SELECT s.slice, s.unit, s.hits, s.misses,
            coalesce(b.hits, 0) + sum(s.hits) OVER so_far AS all_hits,
            coalesce(b.misses, 0) + sum(s.misses) OVER so_far AS all_misses
        FROM steps s JOIN bands b ON s.slice <=> b.slice AND s.unit = b.unit AND s.band = b.band
        WINDOW so_far AS (PARTITION BY s.slice, s.unit, s.band ORDER BY s.output DESC ROWS UNBOUNDED PRECEDING)
    ),
    units AS (
        SELECT slice, sum(hits) + sum(misses) AS size,
            try_divide(sum(misses * (all_hits - hits / 2)), sum(hits) * sum(misses)) AS auc,
            try_divide(sum(hits * try_divide(all_hits, all_hits + all_misses)), sum(hits)) AS pr_auc
        FROM ranked GROUP BY slice, unit
    )
"""
_BAND = f"floor(output * {BANDS_A_UNIT})"


def _mean(term: str) -> str:
    return f"try_divide(sum(weight * ({term})), sum(weight))"


def binary(has_groups: bool) -> list[str]:
    """Return the queries of a binary label. `output` is a logit, and with groups the rows need `group_key`."""
    loss = "greatest((1 - 2 * label) * output, 0) + log1p(exp(-abs(output)))"
    queries = [
        f"WITH {_RANKED.format(band=_BAND, unit='0')} SELECT slice, auc, pr_auc FROM units",
        f"""SELECT slice, {_mean(loss)} AS logloss, count(*) AS rows,
            try_divide(sum(weight / (1 + exp(-output))), sum(weight * label)) AS predicted_over_observed
        FROM {{rows}} GROUP BY slice""",
    ]
    in_groups = f"""WITH {_RANKED.format(band="0", unit="group_key")}
        SELECT slice, sum(auc * size) / sum(size) AS group_auc FROM units WHERE auc IS NOT NULL GROUP BY slice"""
    return [*queries, in_groups] if has_groups else queries


def regression() -> list[str]:
    """Return the query of a regression. `output` is the prediction."""
    return [
        f"""WITH means AS (SELECT slice, {_mean("label")} AS mean FROM {{rows}} GROUP BY slice)
        SELECT r.slice, sqrt({_mean("pow(output - label, 2)")}) AS rmse, {_mean("abs(output - label)")} AS mae,
            IF(
                min(IF(weight > 0, label, NULL)) = max(IF(weight > 0, label, NULL)), 0,
                1 - try_divide(sum(weight * pow(output - label, 2)), sum(weight * pow(label - mean, 2)))
            ) AS r2,
            count(*) AS rows
        FROM {{rows}} r JOIN means m ON r.slice <=> m.slice GROUP BY r.slice"""
    ]


def multiclass() -> list[str]:
    """Return the queries of a multiclass label. `output` is the likeliest class, and the rows need `loss`."""
    return [
        f"""SELECT slice, {_mean("loss")} AS logloss, {_mean("int(label = output)")} AS accuracy, count(*) AS rows
        FROM {{rows}} GROUP BY slice""",
        """WITH sides AS (
            SELECT slice, weight, int(label = output) AS hit, explode(array(label, output)) AS class FROM {rows}
        )
        SELECT slice, avg(f1) AS macro_f1
        FROM (SELECT slice, try_divide(sum(weight * hit), sum(weight)) AS f1 FROM sides GROUP BY slice, class)
        GROUP BY slice""",
    ]


CONFUSION = "SELECT label, output, sum(weight) AS weight, count(*) AS rows FROM {rows} GROUP BY label, output"


def retrieval(ks: Sequence[int], candidates: int) -> list[str]:
    """Return the query of a retrieval run. `output` is the rank of a row's item, or 0 if it isn't ranked."""
    recalls = [f"{_mean(f'int(output <= {k:d})')} AS `recall@{k:d}`" for k in dict.fromkeys(ks)]
    ranked = "SELECT slice, output, IF(output = 0, 0, weight) AS weight FROM {rows}"
    return [
        f"""SELECT slice, {", ".join(recalls)}, {candidates:d}L AS candidates, count_if(output != 0) AS rows
        FROM ({ranked}) GROUP BY slice"""
    ]
