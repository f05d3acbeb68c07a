"""Translate and evaluate the few Spark expressions that are certain to mean the same in Arrow.

Comparisons of floats are declined. To Spark, NaN equals itself and is the largest value, and -0.0 equals 0.0. Yet where
its own scan skips rows by a file's statistics, it may lose NaN, so its result can't be predicted.
"""

from __future__ import annotations

import base64
import decimal
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from ..._arrow.lists import child, is_bytes
from ..._base.errors import Declined

SparkExpression = Mapping[str, Any]  # an expression, as java/PlanDescriber.java describes it

SPARK_PACKAGE = "org.apache.spark.sql.catalyst.expressions."
LOGIC = {"And": "and_kleene", "Or": "or_kleene", "Not": "invert", "IsNull": "is_null", "IsNotNull": "is_valid"}
EQUALITIES = {"EqualTo": "equal", "EqualNullSafe": "same"}
ORDERINGS = {
    "LessThan": "less",
    "LessThanOrEqual": "less_equal",
    "GreaterThan": "greater",
    "GreaterThanOrEqual": "greater_equal",
}
MATCHES = {"StartsWith": "starts_with", "EndsWith": "ends_with", "Contains": "match_substring"}
INTEGERS = {"byte": pa.int8(), "short": pa.int16(), "integer": pa.int32(), "long": pa.int64()}
# A string with a collation or a fixed length has another type name, so it is left out.
COMPARABLE = {*INTEGERS, "boolean", "date", "timestamp", "timestamp_ntz", "string", "binary"}


class Expression(NamedTuple):
    """A node of an expression tree.

    `operation` names an Arrow compute function, or a case in `evaluate`. `argument` is what it needs besides its
    operands, such as a column's index or a constant.
    """

    operation: str
    type: pa.DataType
    operands: tuple[Expression, ...] = ()
    argument: Any = None


# The expression of each attribute, by its id, or the reason to decline if the plan uses that attribute.
Attributes = Mapping[int, Expression | Declined]


def parse_or_postpone(expression: SparkExpression, attributes: Attributes) -> Expression | Declined:
    """Translate a projected column, or return why not. That matters only if a later step uses the column."""
    try:
        return parse(expression, attributes)
    except Declined as reason:
        return reason


def parse(expression: SparkExpression, attributes: Attributes) -> Expression:
    """Translate a Spark expression. Raises `Declined`."""
    kind = expression["class"].removeprefix(SPARK_PACKAGE)
    children = expression.get("children", [])
    if kind == "AttributeReference":
        attribute = attributes[expression["id"]]
        if isinstance(attribute, Declined):
            raise attribute
        return attribute
    if kind == "Alias":
        return parse(children[0], attributes)
    if kind == "GetStructField":
        struct = parse(children[0], attributes)
        return Expression("field", struct.type[expression["ordinal"]].type, (struct,), expression["ordinal"])
    if kind == "Cast" and _widens_an_integer(children[0]["type"], expression["type"]):
        return Expression("cast", INTEGERS[expression["type"]], (parse(children[0], attributes),))
    if kind in LOGIC:
        return Expression(LOGIC[kind], pa.bool_(), tuple(parse(operand, attributes) for operand in children))
    if kind in EQUALITIES or kind in ORDERINGS:
        return _comparison(kind, children, attributes)
    if kind in ("In", "InSet") and all(map(_is_literal, children[1:])):
        values = expression["values"] if kind == "InSet" else [literal["value"] for literal in children[1:]]
        return _membership(children, values, attributes)
    if kind in MATCHES and _is_literal(children[1]) and children[1]["value"] is not None:
        _check_comparable(children)
        _check_text(children[0], [children[1]["value"]])
        pattern = base64.b64decode(children[1]["value"])
        return Expression(MATCHES[kind], pa.bool_(), (parse(children[0], attributes),), pattern)
    _raise_postponed(expression, attributes)
    raise Declined(f"the plan computes {kind.rpartition('.')[2]}")


def _raise_postponed(expression: SparkExpression, attributes: Attributes) -> None:
    """Raise the reason of any unreadable attribute in the expression, which tells more than the expression's name."""
    reason = attributes.get(expression.get("id", -1))
    if isinstance(reason, Declined):
        raise reason
    for operand in expression.get("children", []):
        _raise_postponed(operand, attributes)


def columns_in(expression: Expression) -> Iterator[Expression]:
    if expression.operation == "column":
        yield expression
    for operand in expression.operands:
        yield from columns_in(operand)


def compared_columns(expression: Expression, comparing: bool = False) -> set[int]:
    """Return the indices of the columns whose values a filter compares. A test for null doesn't count."""
    if expression.operation == "column":
        return {expression.argument} if comparing else set()
    comparing = comparing or expression.operation not in (*LOGIC.values(), "field")
    return {column for operand in expression.operands for column in compared_columns(operand, comparing)}


def scalar_of(value: Any, type: pa.DataType) -> pa.Scalar:
    """Convert a value from the JSON form that java/PlanDescriber.java writes to an Arrow scalar."""
    if value is None:
        return pa.scalar(None, type)
    if isinstance(value, dict):
        raise Declined(f"the plan has a value of the type {type}")
    if is_bytes(type):
        return pa.array([base64.b64decode(value)], pa.binary()).view(type)[0]
    if pa.types.is_decimal(type):
        return pa.scalar(decimal.Decimal(value), type)
    if pa.types.is_floating(type):
        return pa.scalar(float.fromhex(value), type)
    return pa.scalar(value, type)


def evaluate(expression: Expression, columns: Mapping[int, pa.Array]) -> pa.Array | pa.Scalar:
    """Compute an expression with Arrow's kernels, on `columns` by their index in the table."""
    if expression.operation == "column":
        return columns[expression.argument]
    if expression.operation == "constant":
        return scalar_of(expression.argument, expression.type)
    operands = [evaluate(operand, columns) for operand in expression.operands]
    if expression.operation == "field":
        return child(operands[0], expression.argument)
    if expression.operation == "cast":
        return operands[0].cast(expression.type)
    if expression.operation == "same":
        both_null = pc.and_(pc.is_null(operands[0]), pc.is_null(operands[1]))
        return pc.coalesce(pc.equal(*operands), both_null)
    if expression.operation == "in":
        return _is_in(operands[0], expression.argument)
    if expression.operation in MATCHES.values():
        return getattr(pc, expression.operation)(operands[0].view(pa.binary()), expression.argument)
    return pc.call_function(expression.operation, operands)


def _is_in(array: pa.Array, values: pa.Array) -> pa.Array:
    """Evaluate SQL's IN, which is null for a null, and for a value that isn't found in a list that has a null."""
    unknown = pa.scalar(None, pa.bool_())
    found = pc.if_else(array.is_valid(), pc.is_in(array, values), unknown)
    return pc.or_kleene(found, unknown) if values.null_count else found


def _comparison(kind: str, sides: Sequence[SparkExpression], attributes: Attributes) -> Expression:
    _check_comparable(sides)
    if kind in ORDERINGS and sides[0]["type"] == "boolean":
        raise Declined("a filter orders booleans")
    _check_text(sides[0], [side["value"] for side in sides if _is_literal(side)])
    column = parse(sides[1] if _is_literal(sides[0]) else sides[0], attributes)
    operands = tuple(
        Expression("constant", column.type, (), side["value"]) if _is_literal(side) else parse(side, attributes)
        for side in sides
    )
    return Expression((EQUALITIES | ORDERINGS)[kind], pa.bool_(), operands)


def _membership(children: Sequence[SparkExpression], values: Sequence[Any], attributes: Attributes) -> Expression:
    _check_comparable(children)
    # The result for a null would depend on Spark's version and settings.
    if not values:
        raise Declined("a filter has an empty IN list")
    _check_text(children[0], values)
    column = parse(children[0], attributes)
    listed = pa.array([scalar_of(value, column.type) for value in values], column.type)
    return Expression("in", pa.bool_(), (column,), listed)


def _check_comparable(operands: Sequence[SparkExpression]) -> None:
    types = sorted({operand["type"] for operand in operands})
    if len(types) > 1 or not (types[0] in COMPARABLE or types[0].startswith("decimal(")):
        raise Declined(f"a filter compares values of the type {' and '.join(types)}")


def _check_text(operand: SparkExpression, constants: Sequence[Any]) -> None:
    """Decline a string constant that isn't UTF-8, since Spark decodes it before comparing it with statistics."""
    if operand["type"] != "string":
        return
    try:
        for constant in filter(None, constants):
            base64.b64decode(constant).decode()
    except UnicodeDecodeError:
        raise Declined("a filter has a string that is not UTF-8") from None


def _is_literal(expression: SparkExpression) -> bool:
    return bool(expression["class"] == SPARK_PACKAGE + "Literal")


def _widens_an_integer(source: str, target: str) -> bool:
    return source in INTEGERS and target in INTEGERS and INTEGERS[source].bit_width <= INTEGERS[target].bit_width
