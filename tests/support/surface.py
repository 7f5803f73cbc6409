"""Describes the installed package's public surface, as data that can be stored and compared."""

import argparse
import contextlib
import importlib
import inspect
import io
import json
import sys
from unittest import mock

import torch
from torch import nn

import shmem_ops
from shmem_ops._cli import main
from support import commands

MODULES = [
    "",
    ".inductor",
    ".megatron",
    ".nn",
    ".npu_compat",
    ".parallel",
    ".symm",
    ".transformers",
]
REQUIRED = "(required)"


def schemas():
    return {name: str(getattr(torch.ops.shmem, name).default._schema) for name in shmem_ops.stats()}


def parameters_of_schema(text):
    """In the form of `parameters_of`. Types, and what is written, count as part of a name."""
    schema, found = torch._C.parse_schema(text), {"positional": [], "defaults": {}}
    for argument in schema.arguments:
        name = f"{argument.real_type}{'!' * argument.is_write} {argument.name}"
        found["positional"] += [] if argument.kwarg_only else [name]
        has_default = argument.has_default_value()
        found["defaults"][name] = repr(argument.default_value) if has_default else REQUIRED
    return found, [str(result.type) for result in schema.returns]


def parameters_of(function):
    found = {"positional": [], "defaults": {}}
    for name, parameter in inspect.signature(function).parameters.items():
        found["positional"] += [name] if parameter.kind < parameter.VAR_POSITIONAL else []
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            found["defaults"][str(parameter.kind)] = "None"
        else:
            default = parameter.default
            found["defaults"][name] = REQUIRED if default is parameter.empty else repr(default)
    return found


def signatures():
    """Of each public function and class, and of the public methods that we wrote."""
    found = {}
    for module in (importlib.import_module(f"shmem_ops{name}") for name in MODULES):
        for name in module.__all__:
            if callable(item := getattr(module, name)):
                found[f"{module.__name__}.{name}"] = parameters_of(item)
            for key, method in inspect.getmembers(item, callable) if inspect.isclass(item) else []:
                if not key.startswith("_") and method.__module__.startswith("shmem_ops"):
                    found[f"{module.__name__}.{name}.{key}"] = parameters_of(method)
    return found


def flags():
    """For each command's flag: how many values it takes, its default, and its choices."""

    def describe(parser, prefix):
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                for name, command in action.choices.items():
                    describe(command, f"{prefix} {name}")
                continue
            for flag in action.option_strings or [action.dest]:
                found[f"{prefix} {flag}"] = {
                    "values": action.nargs,
                    "default": action.default,
                    "choices": list(action.choices or []),
                }

    def stop(parser):
        describe(parser, "shmem-ops")
        raise SystemExit

    found = {}
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", stop),
        contextlib.redirect_stderr(io.StringIO()),
        contextlib.suppress(SystemExit),
    ):
        main()
    return found


def json_keys(value, path=""):
    """Each leaf's path and kind."""
    if isinstance(value, dict):
        return {key for name, x in value.items() for key in json_keys(x, f"{path}.{name}")}
    if isinstance(value, list):
        return {key for x in value for key in json_keys(x, f"{path}[]")}
    kinds = {bool: "boolean", int: "number", float: "number", str: "text"}
    return set() if value is None else {f"{path}: {kinds[type(value)]}"}


def explain_keys(operators):
    found = set()
    for operator in operators:
        for target in ("--target=cpu", "--hosts=2", "--target=a2"):
            words = ["shmem-ops", "explain", operator, "--m=96", "--k=48", "--n=48", target]
            with (
                mock.patch.object(sys, "argv", [*words, "--json"]),
                contextlib.redirect_stdout(io.StringIO()) as output,
            ):
                main()
            found |= json_keys(json.loads(output.getvalue()))
    return sorted(found)


def bench_keys(operators):
    sizes = ["--shape=4,8,8", "--bytes=100", "--dtype", "bf16", "int8", "--rounds=1"]
    done = commands.shmem_ops("bench", "--json", *sizes, "--op", *operators, "--rivals")
    assert done.returncode == 0, done.stderr
    return sorted(json_keys(json.loads(done.stdout)))


def layers():
    """The model whose state dict and checkpoint are stored."""
    return nn.Sequential(
        shmem_ops.nn.ColumnParallelLinear(4, 6, sequence_parallel=True),
        nn.Tanh(),
        shmem_ops.nn.RowParallelLinear(6, 4),
        shmem_ops.nn.ColumnParallelLinear(4, 6, gather_output=True),
        shmem_ops.nn.RowParallelLinear(6, 2, input_is_parallel=False, sequence_parallel=True),
    )


def train_step(model, optimizer, x):
    """Returns the output before the step."""
    out = model(x)
    out.square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return out.detach()
