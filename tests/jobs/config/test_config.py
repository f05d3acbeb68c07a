import dataclasses

import numpy as np
import pytest

from tensorspan.jobs._config import identity
from tensorspan.jobs._config.config import read_config, without_nones
from tensorspan.jobs._tasks.checks import check_config
from tensorspan.jobs._tasks.defaults import with_static_defaults


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"train": {"epoch": 3}}, "Did you mean 'epochs'"),
        ({"trian": {}}, "Did you mean 'train'"),
        ({"label": "y"}, r"belongs under \[data\]"),
        ({"train": {"learning_rate": 0.1}}, r"belongs under \[optimizer\]"),
        ({"optimizer": {"epochs": 1}}, r"belongs under \[train\]"),
        ({"train": {"epochs": "3"}}, "a whole number"),
        ({"train": {"epochs": True}}, "a whole number"),
        ({"train": {"epochs": 2.0}}, "a whole number"),
        ({"train": {"epochs": 0}}, "at least 1, not 0"),
        ({"train": {"batch_size": 100}}, "multiple of lanes"),
        ({"train": {"precision": "bfloat"}}, "Did you mean 'bfloat16'"),
        ({"train": {"monitor": "acu"}}, "Choose from: auc, logloss"),
        ({"data": {"task": "regresion"}}, "Did you mean 'regression'"),
        ({"data": {"header": "yes"}}, "true or false"),
        ({"data": {"label": 3}}, "text in quotes"),
        ({"data": {"drop": "id"}}, "Give a list, each item text"),
        ({"model": {"name": "deepfn"}}, "Did you mean 'deepfm'"),
        ({"model": {"hidden": 64}}, "Give a list"),
        ({"model": {"hidden": [64, 0]}}, r"from 1 to 65,536, not \[64, 0\]"),
        ({"model": {"dropout": float("nan")}}, "from 0 to 0.99"),
        ({"optimizer": {"name": "adagard"}}, "Did you mean 'adagrad'"),
        ({"optimizer": {"b_1": 1}}, "Did you mean 'b1'"),
        ({"optimizer": {"l1": 1}}, "adam has no option 'l1'"),
        ({"optimizer": {"groups": {"a": "ftrl"}}}, "must be a table"),
        ({"optimizer": {"groups": {"a": {"name": "ftlr"}}}}, r"groups.\"a\"\] name.*Did you mean 'ftrl'"),
        ({"split": {"valid": 0.6, "test": 0.5}}, "leave rows for training"),
        ({"split": {"valid": "2024-01-01"}}, "name the column with time"),
        ({"features": {"a": {"kind": "vocab"}}}, "Did you mean 'vocabulary'"),
    ],
)
def test_a_wrong_config_is_refused(config, message):
    with pytest.raises(ValueError, match=message):
        check_config(read_config({"data": {"label": "y"}}, config))


def test_numpys_numbers_and_whole_ones_for_fractions_are_taken():
    config = read_config({"model": {"hidden": (np.int64(8),), "dropout": 0}})
    assert (config.model.hidden, config.model.dropout) == ((8,), 0.0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_config_file_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "config").write_text('[data]\r\nlabel = "Größe"\r\n', encoding)
    assert read_config(tmp_path / "config").data.label == "Größe"


EVENTS = {"events": {"user": "user", "item": "item", "time": "at"}}


@pytest.mark.parametrize("data", [{"label": "y"}, EVENTS], ids=["table", "events"])
def test_naming_a_default_changes_no_other_key(data):
    usual = with_static_defaults(read_config({"data": data})).tables
    for title, table in without_nones(usual).items():
        for key, value in table.items():
            assert with_static_defaults(read_config({"data": data}, {title: {key: value}})).tables == usual, key


@pytest.mark.parametrize("changes", [{"optimizer": {"b1": 0.8}}, {"train": {"plateau_factor": 0.1}}])
def test_setting_one_key_leaves_the_optimizer_its_other_defaults(changes):
    optimizer = with_static_defaults(read_config({"data": EVENTS}, changes)).optimizer
    assert (optimizer.learning_rate, optimizer.weight_decay, optimizer.average) == (0.006, 0.3, True)


def test_another_optimizer_has_its_own_rate_on_events():
    optimizer = with_static_defaults(read_config({"data": EVENTS, "optimizer": {"name": "ftrl"}})).optimizer
    assert (optimizer.learning_rate, optimizer.weight_decay, optimizer.anneal) == (0.5, 0, True)


def test_a_resumed_job_keeps_the_defaults_that_it_began_with_and_notices_a_key_that_is_gone():
    stored = with_static_defaults(read_config({"data": EVENTS, "train": {"seed": 4, "restarts": 9}})).tables
    stored["train"]["lanes"] = 2  # as if these had been the defaults then
    stored["data"]["events"]["length"] = 7
    now = read_config({"data": EVENTS})
    resumed = now.with_defaults(identity.resumed_tables(now, stored, {"data": EVENTS, "train": {"seed": 4}}))
    assert (resumed.train.lanes, resumed.data.events.length) == (2, 7)
    assert (resumed.train.seed, resumed.train.restarts) == (0, 3)


def test_every_runtime_key_is_a_key():
    config = read_config()
    for title, keys in identity.RUNTIME_KEYS.items():
        assert set(keys) <= dataclasses.asdict(getattr(config, title)).keys()
