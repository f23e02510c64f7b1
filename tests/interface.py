"""Describes what programs can call, so that a release can be compared with an earlier one."""

import argparse
import dataclasses
import inspect
import json

from fairseq import criterions, models, tasks

import osct_plugin
import osct_plugin.register
from osct_plugin.cli.main import build_parser


def describe():
    found = {**_commands(build_parser(), "osct"), **_fairseq_flags(), **_exports()}
    return json.loads(json.dumps(found, default=str))


def _commands(parser, name):
    found = {}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, subparser in action.choices.items():
                found |= _commands(subparser, f"{name} {word}")
        elif action.dest != "help":
            flag = (action.option_strings or [action.dest])[-1]
            found[f"{name} {flag}"] = [
                action.default,
                action.nargs,
                action.required,
                [*(action.choices or [])],
            ]
    return found


def _fairseq_flags():
    found = {}
    for kind, classes, configs in (
        ("task", tasks.TASK_REGISTRY, tasks.TASK_DATACLASS_REGISTRY),
        ("criterion", criterions.CRITERION_REGISTRY, criterions.CRITERION_DATACLASS_REGISTRY),
        ("arch", models.MODEL_REGISTRY, models.MODEL_DATACLASS_REGISTRY),
    ):
        for name, config in configs.items():
            if any(base.__module__.startswith("osct_plugin") for base in classes[name].__mro__):
                own = config.__module__ != "fairseq.tasks.language_modeling"
                fields = [field for field in dataclasses.fields(config) if own and field.name != "_name"]
                found[f"--{kind} {name}"] = []
                found |= {f"--{kind} {name} {field.name}": [field.default] for field in fields}
    return found


def _exports():
    found = {f"osct_plugin.{name}": [] for name in osct_plugin.__all__}
    for name in ("__init__", "caption", "nbest"):
        parameters = inspect.signature(getattr(osct_plugin.CaptionModel, name)).parameters.values()
        for place, one in enumerate(parameters):
            position = place if one.kind == one.POSITIONAL_OR_KEYWORD else None
            found[f"CaptionModel.{name} {one.name}"] = [one.default, position]
    return found | {f"CaptionModel.{name}": [] for name in dir(osct_plugin.CaptionModel) if name[0] != "_"}
