"""Build the model that a config and its features describe, with the outputs that the target needs."""

from __future__ import annotations

import jax

from tensorspan import models
from tensorspan.models.internal import Body, Loss, body_class

from .architectures import NOT_FOR_THE_CLASS, architecture_of
from .inputs import Inputs, check_suited, ignored_features, resolve_features
from .targets.target import Target


def build_model(target: Target) -> Body:
    config = target.config
    inputs = target.inputs
    settings = config.model
    architecture = architecture_of(settings)
    check_suited(settings, inputs.features)
    options = {key: getattr(settings, key) for key in architecture.keys if key not in NOT_FOR_THE_CLASS}
    for key in options.keys() & {"user", "item"}:
        options[key] = models.Side(*inputs.places(resolve_features(inputs.features, options[key], key)))
    if ignored := ignored_features(settings, inputs.features):
        options["inputs"] = models.Side(*inputs.places([name for name in inputs.features if name not in ignored]))
    options |= target.model_options()
    if architecture.takes_tasks:
        options["tasks"] = [part.outputs or 1 for part in target.parts]
    spec = models.FieldSpec(
        inputs.rows,
        len(inputs.fields),
        inputs.width,
        bags=_bags(inputs, architecture.needs_history),
        dim=settings.embedding_dim,
        scale=settings.embedding_scale,
        max_norm=settings.max_norm,
        outputs=target.outputs,
        projected=[(inputs.spans[name].start, inputs.spans[name].stop) for name in inputs.vectors],
        piecewise=[(inputs.spans[name].start, pieces) for name, pieces in inputs.pieces.items()],
    )
    body = body_class(settings.name, architecture.class_name)
    return body(spec, key=jax.random.key(config.train.seed), **options)


def build_loss(target: Target) -> Loss:
    """Return the target's loss or, for an ensemble, the mean of that loss over its members."""
    if architecture_of(target.config.model).has_members:
        return models.mean_over_members(target.loss())
    return target.loss()


def _bags(inputs: Inputs, attends: bool) -> list[models.Bag]:
    """Describe each bag for the model. With `attends`, histories are pooled by attention unless some bag already is."""
    combiners = {name: feature.combiner for name, feature in inputs.bags.items()}
    if attends and "attention" not in combiners.values():
        combiners |= dict.fromkeys(inputs.histories, "attention")
    bags = []
    for index, (name, combiner) in enumerate(combiners.items()):
        weights = f"weights{index}" if inputs.bags[name].weights else None
        candidate = None
        if combiner == "attention":
            (candidate,), _ = inputs.places([inputs.candidate_of(name)])
        bags.append(
            models.Bag(f"bag{index}", combiner, weights=weights, table=inputs.table_of(name), candidate=candidate)
        )
    return bags
