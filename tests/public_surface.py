"""python -m tests.public_surface: prints what programs may rely on, to be stored as released_surface.json at a release."""

import argparse
import importlib
import inspect
import json
from unittest.mock import patch

MODULES = ["ort_ops", *(f"ort_ops.{name}" for name in ("losses", "ops", "optim", "testing", "torch"))]


def parameters(function):
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def _members(path, kind):
    for name in dir(kind):
        owner = next(each for each in kind.__mro__ if name in vars(each))
        is_operator = name.startswith("__") and name not in ("__init__", "__post_init__", "__init_subclass__")
        member = getattr(kind, name)
        if owner.__module__.startswith("ort_ops") and (name[0] != "_" or (is_operator and inspect.isfunction(member))):
            yield f"{path}.{name}", parameters(member) if inspect.isroutine(member) and not is_operator else None


def names(module):
    """The parameters of each public function, class and method, and None for other names."""
    found = {}
    for name in (imported := importlib.import_module(module)).__all__:
        each, path = getattr(imported, name), f"{module}.{name}"
        is_class = inspect.isclass(each) and each.__module__.startswith("ort_ops")
        has_parameters = inspect.isfunction(each) or (is_class and not issubclass(each, Exception))
        found[path] = parameters(each) if has_parameters else None
        found.update(_members(path, each) if is_class else ())
    return found


def flags():
    """For each command's arguments: how many values each takes, its choices, and whether it is required."""
    from ort_ops import cli

    with patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=LookupError) as parse:
        try:
            cli.main([])
        except LookupError:
            parser = parse.call_args.args[0]
    commands = next(each for each in parser._actions if isinstance(each, argparse._SubParsersAction)).choices
    return {
        f"{command} {flag}": [action.nargs, list(action.choices or ()), action.required]
        for command, own in {"ort-ops": parser, **commands}.items()
        for action in own._actions
        for flag in action.option_strings or [action.dest]
    }


if __name__ == "__main__":
    surface = {name: each for module in MODULES for name, each in names(module).items()} | flags()
    print("{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(each)}" for name, each in surface.items()) + "\n}")
