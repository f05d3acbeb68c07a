import html.parser
import re

import numpy as np
import pyarrow as pa
import pytest
from support import child_environment

from tensorspan import bridge, jobs
from tensorspan.jobs._report.charts import _ticks

NASTY = '<script>alert("$1 & $2")</script><img src=x>'


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, text):
        self.text += text


def test_users_text_stays_text_in_notebooks_and_the_report(spark, tmp_path):
    frame = spark.sql("SELECT id % 3, id % 5 < 2, 1 FROM range(200)").toDF(NASTY, f"y{NASTY}", f"same{NASTY}")
    config = {"data": {"label": f"y{NASTY}"}, "model": {"name": "lr"}, "train": {"epochs": 1}}
    run = jobs.train(frame, tmp_path / "<img src=x>", config)
    dataset = bridge.materialize(pa.table({NASTY: [[1, 2]]}), tmp_path / "<img src=y>")
    report = Page((tmp_path / "<img src=x>" / "report.html").read_text())
    shown = [Page(thing._repr_html_()) for thing in (dataset, run.transform, run)]
    for page, text in zip([report, *shown], [NASTY, NASTY, NASTY, "<img src=x>"], strict=True):
        assert text in page.text and "table" in page.tags
        assert not {"script", "img", "link"} & set(page.tags) and not {"src", "href"} & page.attributes
    assert "int64(1, 2)" in shown[0].text and f"{run.metrics['test']['auc']:.4f}" in shown[2].text
    assert report.tags.count("svg") == 5 and f"same{NASTY}left out: it is constant" in report.text
    assert all(
        part in report.text for part in (run.metrics["weights_sha256"], "jaxlib", "lanes\xa0=\xa08", "Calibration")
    )


def test_a_wide_dataset_shows_a_small_table(tmp_path):
    page = Page(bridge.materialize(pa.table({f"c{i}": [1] for i in range(100)}), tmp_path)._repr_html_())
    assert page.tags.count("tr") == 42 and "and 60 more" in page.text


@pytest.mark.parametrize(
    "ends", [(0, 1), (0.9432, 0.9853), (0, 0), (5, 5), (-3e9, 2e9), (2e9, 2e9 + 1e-6), (1e-9, 3e-9)]
)
def test_a_charts_axis_covers_its_points(ends):
    ticks = _ticks(*ends, False)
    assert 2 <= len(ticks) <= 7 and (np.diff(ticks) > 0).all()
    assert np.clip(ends, ticks[0], ticks[-1]) == pytest.approx(ends)


@pytest.mark.slow
def test_in_a_notebook_a_long_call_shows_progress_and_clears_it():
    from jupyter_client.manager import start_new_kernel

    code = """
import time, pyarrow as pa
from tensorspan import bridge
def slowly():
    batch = pa.record_batch({"x": range(100_000)})
    return pa.RecordBatchReader.from_batches(batch.schema, (time.sleep(0.6) or batch for _ in range(4)))
bridge.to_numpy(slowly(), progress=False)
print("asked")
bridge.to_numpy(slowly())
bridge.materialize(slowly(), __import__("tempfile").mkdtemp());
"""
    kernel, client = start_new_kernel(env=child_environment())
    seen = []
    try:
        assert client.execute_interactive(code, output_hook=seen.append, timeout=120)["content"]["status"] == "ok"
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    texts = [
        m["content"].get("text") or m["content"]["data"]["text/plain"]
        for m in seen
        if m["content"].keys() & {"text", "data"}
    ]
    cleared = r"\r +\r"
    expected = rf"asked\n(\rconverted: \d00000 rows [^\r]+)+{cleared}(\rwriting: 00:\d\d *)+{cleared}"
    assert re.fullmatch(expected, "".join(texts))
