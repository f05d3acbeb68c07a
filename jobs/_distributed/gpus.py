"""Refuse workers that would share a GPU. Each would take most of its memory, and NCCL allows one rank per GPU."""

from __future__ import annotations

from collections.abc import Sequence

from .._base.errors import JobError
from .reports import WorkerReport


def check_gpus_not_shared(reports: Sequence[WorkerReport]) -> None:
    rank_by_gpu: dict[tuple[str, str], int] = {}
    for report in reports:
        if report["platform"] != "gpu":
            continue
        # Containers on one host may each call their own GPU 0, so Spark's addresses hold only within an executor.
        scope = report["executor"] if report["gpus"] else report["host"]
        for gpu in report["gpus"] or report["visible"] or map(str, range(report["devices"])):
            first = rank_by_gpu.setdefault((scope, gpu), report["rank"])
            if first != report["rank"]:
                raise JobError(
                    f"workers {first} and {report['rank']} on {report['host']} would share GPU {gpu}. Give each its "
                    "own, with --conf spark.task.resource.gpu.amount=1 and spark.executor.resource.gpu.amount, or "
                    "run one worker on each machine: it uses all of its GPUs."
                )
