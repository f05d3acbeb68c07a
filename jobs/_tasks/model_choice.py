"""Choose the model for a table whose config names none, and the settings of `tabm`, by plain rules on its size."""

from __future__ import annotations

from tensorspan.bridge.features import Piecewise

from .._artifacts.prepared import Prepared
from .._assembly.inputs import Inputs
from .._config.config import Config, ConfigTables
from .._config.settings import is_small_table

# With under `RARE_ID_ROWS` rows for each id, embeddings only memorize rows, and label means must do instead. Those take
# many epochs, in which all embeddings with under `COMMON_ID_ROWS` would overfit.
RARE_ID_ROWS = 25
COMMON_ID_ROWS = 200
DIM = 8
HIDDEN = (192, 192)
TABM_BATCH_ROWS = 512  # at most
TABM_EPOCH_STEPS = 32  # at least
ADAM = {"learning_rate": 0.01, "weight_decay": 0.15, "b2": 0.99}

# A training may cost this many multiplications in its forward passes, which two cores do in under a minute.
BUDGET = 2.4e11
MEMBERS = (8, 4)  # The second is for a table on which the first would get under `ENOUGH_EPOCHS`.
ENOUGH_EPOCHS = 50
MIN_EPOCHS = 8
MAX_EPOCHS = 100
PATIENCE_ROWS = 200_000  # Training stops after about this many rows without gain.
MIN_PATIENCE = 4
MAX_PATIENCE = 16


def chosen_settings(config: Config, prepared: Prepared) -> ConfigTables:
    """Return the defaults of a job that trains `tabm`, by its config's name or by choice. Others get none."""
    inputs = Inputs(prepared.transform)
    rows = len(prepared.sets["train"])
    if config.model.name != "tabm" and not (leaves_model_open(config) and _suits_tabm(inputs, rows)):
        return {}
    ignored = _ignored_features(config, inputs, rows)
    member_cost = rows * _multiplications(inputs, ignored)
    members = config.given.get("model", {}).get("members")
    if members is None:
        members = MEMBERS[0] if MEMBERS[0] * member_cost * ENOUGH_EPOCHS <= BUDGET else MEMBERS[1]
    has_classes = config.data.task != "regression" and all(x.task != "regression" for x in config.data.labels.values())
    return {
        "model": {
            "name": "tabm",
            "members": members,
            "hidden": list(HIDDEN),
            "embedding_dim": DIM,
            "embedding_scale": 0.02,
            "dropout": 0.1 if has_classes else 0.0,  # Dropout's noise shrinks a predicted number.
            "ignore": ignored,
        },
        "optimizer": {"anneal": False, "average": True, **(ADAM if config.optimizer.name == "adam" else {})},
        "train": {
            "epochs": min(max(int(BUDGET / (members * member_cost)), MIN_EPOCHS), MAX_EPOCHS),
            "patience": min(max(PATIENCE_ROWS // rows, MIN_PATIENCE), MAX_PATIENCE),
            "logit_l2": 2e-3,
        },
    }


def described_choice(config: Config, prepared: Prepared) -> str:
    model = config.model
    train = config.train
    size = f"{len(prepared.sets['train']):,} rows of {len(prepared.transform.columns):,} columns"
    members = f" with {model.members} members" if model.name == "tabm" else ""
    return f"chosen for {size}: {model.name}{members}, up to {train.epochs} epochs, patience {train.patience}"


def leaves_model_open(config: Config) -> bool:
    """Return whether the config says nothing of the model. `groups` and `frozen` name DeepFM's weights."""
    return not (config.data.events or config.given.get("model") or config.optimizer.groups or config.optimizer.frozen)


def _suits_tabm(inputs: Inputs, rows: int) -> bool:
    return is_small_table(rows, len(inputs.transform.columns)) and not inputs.histories


def _ignored_features(config: Config, inputs: Inputs, rows: int) -> list[str]:
    """Return the inferred categorical features that a piecewise feature or a label mean stands in for."""
    features = inputs.features
    piecewise_columns = {f.column or name for name, f in features.items() if isinstance(f, Piecewise)}
    inferred = [name for name in inputs.fields if name not in config.features]
    ignored = {name for name in inferred if (features[name].column or name) in piecewise_columns}

    with_means = set()
    for name, feature in inputs.transform._label_means.items():
        # A label mean is empty if all training rows have one time. In a split by groups, no embedding would do better.
        if len(feature.columns) == 1 and (inputs.transform._fitted[name].totals.any() or config.split.by):
            with_means.add(feature.columns[0])
    rows_per_id = {name: rows / inputs.transform.sizes[name] for name in with_means.intersection(inferred) - ignored}
    if min(rows_per_id.values(), default=RARE_ID_ROWS) < RARE_ID_ROWS:
        ignored |= {name for name, count in rows_per_id.items() if count < COMMON_ID_ROWS}
    return sorted(ignored)


def _multiplications(inputs: Inputs, ignored: list[str]) -> int:
    """Count the multiplications that one member's hidden layers make for one row."""
    fields, numbers = inputs.places([name for name in inputs.features if name not in ignored])
    return (DIM * len(fields) + len(numbers)) * HIDDEN[0] + HIDDEN[0] * HIDDEN[1]
