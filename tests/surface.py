"""What the installed tensorspan offers to programs, in the form of `released_api.json`."""

import argparse
import importlib
import inspect

PACKAGES = (
    "tensorspan.bridge",
    "tensorspan.bridge.features",
    "tensorspan.models",
    "tensorspan.jobs",
    "tensorspan.jobs.callbacks",
    "tensorspan.jobs.ml",
)
PROTOCOLS = ("__call__", "__getitem__", "__len__", "__iter__")


def parameters(function):
    """Each as it is written, without its annotation, and with `*` before those that need a keyword."""
    signature = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    written = [str(parameter) for parameter in bare]
    for position, parameter in enumerate(bare):
        if parameter.kind == parameter.KEYWORD_ONLY:
            return [*written[:position], "*", *written[position:]]
    return written


def members(kind):
    """The public ones that tensorspan defines: a method's parameters, and None for an attribute."""
    found = {}
    for owner in reversed(kind.__mro__):
        if owner.__module__.startswith("tensorspan"):
            for name in [*vars(owner).get("__annotations__", ()), *vars(owner)]:
                if not name.startswith("_") or name in PROTOCOLS:
                    value = getattr(kind, name, None)
                    found[name] = parameters(value) if callable(value) else None
    return found


def public_things():
    for package in PACKAGES:
        module = importlib.import_module(package)
        for name in module.__all__:
            yield f"{package}.{name}", getattr(module, name)


def is_error(thing):
    return inspect.isclass(thing) and issubclass(thing, Exception)


def errors():
    return {name: [base.__name__ for base in thing.__mro__[1:]] for name, thing in public_things() if is_error(thing)}


def names():
    found = {}
    for name, thing in public_things():
        found[name] = parameters(thing) if callable(thing) and not is_error(thing) else None
        if inspect.isclass(thing):
            found |= {f"{name}.{member}": value for member, value in members(thing).items()}
    return found


def flags(parser):
    """The flags and the positional arguments of each command."""
    (commands,) = [action for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    found = {}
    for command, own in [("tensorspan", parser), *commands.choices.items()]:
        positional = [action for action in own._actions if not action.option_strings]
        for position, action in enumerate(positional):
            found[f"{command} argument {position}"] = {"nargs": action.nargs, "choices": None}
        for action in own._actions:
            for flag in action.option_strings:
                found[f"{command} {flag}"] = {
                    "action": type(action).__name__,
                    "required": action.required,
                    "type": action.type and action.type.__name__,
                    "choices": action.choices and list(action.choices),
                }
    return found
