"""A run behind a request: no compilation after a warm-up, and calls from several threads."""

import concurrent.futures
import contextlib
import runpy

import jax
import numpy as np
from clicks import click_table

from tensorspan import jobs

SIZES = (1, 2, 9, 33, 100, 600, 3000)


@contextlib.contextmanager
def counted_traces():
    """JAX traces a function before it compiles it or finds it in its cache on disk."""
    traces = []

    def listen(event, *_, **__):
        if event.endswith("jaxpr_trace_duration"):
            traces.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield traces
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_nothing_compiles_after_a_warm_up(trained, tmp_path):
    run, rows = jobs.load(trained / "run"), click_table()
    run.export(tmp_path / "served")
    exported = runpy.run_path(str(tmp_path / "served" / "load.py"))["load"]()
    long = rows.to_pylist()[0] | {"tags": "a|" * 12, "shares": "1|" * 12}
    with counted_traces() as traces:
        run.warm_up(longest_list=12)
        exported.warm_up(longest_list=12)
        assert traces
        traces.clear()
        for source in [*(rows[:size] for size in SIZES), [long], [long] * 5000]:
            np.testing.assert_allclose(exported(run.transform.apply(source)), run.predict(source), rtol=1e-4)
    assert not traces


def test_recommending_compiles_nothing_after_a_warm_up(on_events):
    run = jobs.load(on_events / "run")
    run.warm_up()
    with counted_traces() as traces:
        lists = [run.recommend({"user": [f"u{user}" for user in range(count)]}) for count in (1, 7, 300)]
    assert not traces and lists[0] == lists[1][:10] and lists[1] == lists[2][:70]


def test_threads_share_one_run(trained, on_events):
    records = click_table()[:200].to_pylist()
    catalogues = [{"item": list(range(start, start + 20))} for start in (1, 11)]

    def requests(scoring, recommending):
        for index, record in enumerate(records):
            yield lambda record=record: scoring.predict(record).tolist()
            if index % 25 == 0:
                yield lambda index=index: recommending.recommend({"user": [f"u{index}"]}, catalogues[index % 2], k=3)

    runs = [(jobs.load(trained / "run"), jobs.load(on_events / "run")) for _ in range(2)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:  # The first calls load the model at the same time, too.
        found = list(pool.map(lambda request: request(), requests(*runs[0])))
    assert found == [request() for request in requests(*runs[1])]
