"""The public tables that benchmarks/tables.py reads. docs/benchmarks.md says where each file comes from."""

from __future__ import annotations

import io
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

LABEL = "label"


@dataclass(frozen=True)
class Table:
    """A file and its label. Columns without a header are numbered from 0, and -1 is the last one."""

    file: str
    task: str
    label: str | int = -1
    drop: tuple[str | int, ...] = ()
    all_categories: bool = False  # The file writes its categories as integers.
    untouched: bool = False  # No default was chosen with this table.
    csv_options: dict[str, Any] = field(default_factory=dict)

    def read(self, folder: Path) -> pd.DataFrame:
        """Read the rows, in a fixed random order. The label's column is `LABEL`, and classes are numbered from 0."""
        frame = self._read_file(folder / self.file)
        labels = frame.pop(frame.columns[-1] if self.label == -1 else self.label)
        frame = frame.drop(columns=list(self.drop))
        frame.columns = [f"x{index}" for index in range(frame.shape[1])]
        if self.all_categories:
            frame = "c" + frame.astype(str)
        frame[LABEL] = labels.astype(float) if self.task == "regression" else pd.factorize(labels, sort=True)[0]
        return frame.iloc[np.random.default_rng(2026).permutation(len(frame))].reset_index(drop=True)

    def _read_file(self, path: Path) -> pd.DataFrame:
        options = {"skipinitialspace": True, "keep_default_na": False, "na_values": ["", "?", "NA"], **self.csv_options}
        if path.suffix != ".arff":
            return pd.read_csv(path, **options)
        _, rows = re.split("^@data", path.read_text("latin-1"), flags=re.IGNORECASE | re.MULTILINE)
        return pd.read_csv(io.StringIO(rows), header=None, comment="%", **options)


NO_HEADER = {"header": None}

# In each task, the tables are in order of size. Of those that no earlier default had met, the second and the fifth
# were set aside before any model ran.
TABLES = {
    "credit": Table("credit.csv", "binary", "default"),
    "sick": Table("sick.arff", "binary", untouched=True),
    "spam": Table("spambase.arff", "binary"),
    "phoneme": Table("phoneme.csv", "binary", csv_options=NO_HEADER),
    "churn": Table("Telco-Customer-Churn.csv", "binary", drop=("customerID",), untouched=True),
    "mammography": Table("mammography.csv", "binary", csv_options=NO_HEADER),
    "wine": Table("winequality-red.csv", "multiclass", csv_options=NO_HEADER),
    "segment": Table("segment.arff", "multiclass", untouched=True),
    "splice": Table("splice.arff", "multiclass", drop=(0,)),
    "page-blocks": Table("page.blocks.arff", "multiclass"),
    "optdigits": Table("optdigits.arff", "multiclass", untouched=True),
    "pendigits": Table("pendigits.arff", "multiclass"),
    "concrete": Table("concrete.csv", "regression"),
    "insurance": Table("insurance.csv", "regression", untouched=True),
    "abalone": Table("abalone.csv", "regression", csv_options=NO_HEADER),
    "cpu": Table("cpu.act.arff", "regression"),
    "houses": Table("house8L.arff", "regression", untouched=True),
    "diamonds": Table("diamonds.csv", "regression", "price"),
    # Earlier defaults had met these.
    "adult": Table("adult.data", "binary"),
    "amazon": Table("amazon.csv", "binary", "ACTION", all_categories=True),
    "bank": Table("bank-additional-full.csv.gz", "binary", drop=("duration",), csv_options={"sep": ";"}),
    "census": Table("census-income.test.gz", "binary", drop=(24,), csv_options=NO_HEADER),
    "letter": Table("letter-recognition.data", "multiclass", "Letter"),
    "california": Table("housing.csv", "regression", "median_house_value"),
}
