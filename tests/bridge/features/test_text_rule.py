"""The rule by which a job's transform reads every cell."""

import datetime
import decimal

import pyarrow as pa
import pytest

from tensorspan.bridge.features._text_rule import TextRule

RULE = TextRule(("Ünknown", "n.a. (?)", "-999.0", "1900-01-01"))
TEXTS = {
    " DE\t": "DE",
    "\u00a0New\u00a0York": "New York",
    "Zu\u0308rich": "Zürich",
    "\u1112\u1161\u11ab": "\ud55c",
    "O\u2019Brien": "O'Brien",
    "NA": "NA",
    "nxa. (?)": "nxa. (?)",
    "": None,
    "  ": None,
    "üNKNOWN ": None,
    "N.A. (?)": None,
    None: None,
}


STRING_VIEW = [pa.string_view()] if hasattr(pa, "string_view") else []


@pytest.mark.parametrize("type", [pa.string(), pa.large_string(), pa.large_binary(), *STRING_VIEW], ids=str)
def test_text_is_read_as_it_was_typed(type):
    given = pa.array(["cut off", *TEXTS], type)[1:]
    assert RULE.apply(given).equals(pa.array(TEXTS.values(), type))


def test_bytes_that_are_no_text_stay():
    given = pa.array([b"\xff ", b"\xffe\xcc\x81"]).view(pa.string())
    assert RULE.apply(given).view(pa.binary()).to_pylist() == [b"\xff", b"\xff\xc3\xa9"]


@pytest.mark.parametrize(
    "values",
    [
        pa.array([-999, 7], pa.int16()),
        pa.array([-999, 7.5], pa.float32()),
        pa.array([decimal.Decimal("-999.00"), decimal.Decimal("7.50")]),
        pa.array([datetime.date(1900, 1, 1), datetime.date(2024, 1, 1)]),
    ],
    ids=lambda values: str(values.type),
)
def test_a_missing_word_names_a_number_or_a_date_too(values):
    assert RULE.apply(values).to_pylist() == [None, values[1].as_py()]


@pytest.mark.parametrize(
    "values", [["é", None, "NA"], [1, 2], [True], [None], pa.array([], pa.string()), pa.array([1], pa.uint8())], ids=str
)
def test_values_that_do_not_change_are_not_copied(values):
    values = pa.array(values)
    assert RULE.apply(values) is values
