"""Address the parts of a pytree: arrays by path name, such as `deep.layers.0.weight`, and modules by a predicate."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

import equinox as eqx
import jax

from .lazy_array import LazyArray
from .types import PyTree, Tree


def named_arrays(tree: PyTree) -> dict[str, jax.Array]:
    """Return a tree's arrays by path name. Lazy and abstract arrays count too."""
    named = [(_name(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree) if _is_array(leaf)]
    if len(dict(named)) < len(named):
        raise ValueError("two arrays have one path name, through a dot in a dict's key. Rename that key.")
    return dict(named)


def map_named(function: Callable[[str, jax.Array], object], tree: Tree) -> Tree:
    return jax.tree.map_with_path(lambda path, x: function(_name(path), x) if _is_array(x) else x, tree)


def first_matches(tree: PyTree, patterns: Sequence[str]) -> list[int]:
    """For each leaf, return the index of the first pattern that matches its name, or `len(patterns)` if none does.

    Raises `ValueError` for a pattern that is no leaf's first match.
    """

    def first_match(name: str) -> int:
        for index, pattern in enumerate(patterns):
            if fnmatchcase(name, pattern) or fnmatchcase(name, pattern + ".*"):
                return index
        return len(patterns)

    names = [_name(path) for path, _ in jax.tree.leaves_with_path(tree)]
    first = [first_match(name) for name in names]
    for index, pattern in enumerate(patterns):
        if index not in first:
            raise ValueError(
                f"the pattern {pattern!r} matches no parameter that isn't frozen or taken by an earlier pattern. "
                f"The parameters are: {', '.join(names[:50])}{', ...' if len(names) > 50 else '.'}"
            )
    return first


def mask_leaves(tree: PyTree, keep: Sequence[bool]) -> PyTree:
    """Replace the leaves whose entry in `keep` is false by None."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [leaf if kept else None for leaf, kept in zip(leaves, keep, strict=True)])


def nodes_of(tree: PyTree, predicate: Callable[[object], bool]) -> list[PyTree]:
    return [node for node in jax.tree.leaves(tree, is_leaf=predicate) if predicate(node)]


def replace_nodes(tree: PyTree, predicate: Callable[[object], bool], replacements: Sequence[PyTree]) -> PyTree:
    """Replace the nodes that `nodes_of(tree, predicate)` lists, in that order."""
    remaining = iter(replacements)
    return jax.tree.map(lambda node: next(remaining) if predicate(node) else node, tree, is_leaf=predicate)


def _is_array(leaf: object) -> bool:
    return eqx.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct | LazyArray)


def _name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
