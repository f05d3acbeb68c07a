"""Arguments that can't work are refused with their cause."""

import jax
import numpy as np
import pytest

from tensorspan import models


def test_bags_that_give_one_table_two_sizes_are_refused():
    bags = [models.Bag("a", table=("t", 10, 4)), models.Bag("b", table=("t", 20, 4))]
    with pytest.raises(ValueError, match="same rows and dim"):
        models.FieldSpec(5, 1, bags=bags)


@pytest.mark.parametrize(("option", "value"), [("heads", 0), ("dropout", 1.0)])
def test_sasrec_names_a_wrong_option(option, value):
    with pytest.raises(ValueError, match=option):
        models.SASRec(models.FieldSpec(5, 1, bags=[models.Bag("history")]), key=jax.random.key(0), **{option: value})


def test_recall_is_undefined_where_no_user_has_weight():
    assert np.isnan(models.recall_at([1], [[1.0]], [[1.0]], [0], weights=[0])).all()
