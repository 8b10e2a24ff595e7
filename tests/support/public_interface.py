"""Prints the public interface of whichever mindrl is on the path, as JSON. It also runs under the first release."""

import argparse
import inspect
import json


def _parameters(function):
    """(name, kind, whether it is required) of each, or None for what is not a Python callable."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [[one.name, one.kind.name, one.default is one.empty] for one in parameters]


def _flags(parser, command):
    for action in parser._actions:
        yield from (f"{command} {flag}" for flag in action.option_strings)
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from _flags(inner, f"{command} {name}")


def interface():
    import checkpoint_convert
    import mindrl
    import patches
    from mindrl.cli import _parser
    from mindrl.config.keys import schema_keys

    names = {}
    for package in (mindrl, patches, checkpoint_convert):
        for name in package.__all__:
            names[f"{package.__name__}.{name}"] = _parameters(value := getattr(package, name))
            for member in dir(value) if inspect.isclass(value) else ():
                if not member.startswith("_"):
                    names[f"{package.__name__}.{name}.{member}"] = _parameters(getattr(value, member))
    return {"names": names, "keys": list(schema_keys()), "flags": list(_flags(_parser(), "mindrl"))}


if __name__ == "__main__":
    print(json.dumps(interface()))
