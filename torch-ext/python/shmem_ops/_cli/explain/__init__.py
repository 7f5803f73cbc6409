"""Describe a call from its real plan: memory, schedule, correctness and modelled times.

Each rank multiplies M x K by K x N, where M counts all ranks' rows. Without a matmul, M x K is the
input or the result, whichever is larger. It needs no ranks and no device.
"""

import argparse
import inspect
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shmem_ops import _native, _torch_compat
from shmem_ops._cli import launch
from shmem_ops._cli.explain import svg, text
from shmem_ops._cli.models import DENSE, MODELS
from shmem_ops._ops import OPERATORS

_DTYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32", "i8": "int8"}
_SIZE = 4096
_SECTIONS = "interface semantics topology memory schedule correctness performance".split()  # noqa: SIM905
# The flags that mean something only for some operators or targets.
_ONLY_FOR: dict[str, tuple[str, Sequence[str]]] = {
    **{
        flag: ("operator", [name for name, one in OPERATORS.items() if flag in one.explain_flags])
        for operator in OPERATORS.values()
        for flag in operator.explain_flags
    },
    "blocks": ("target", ("a2", "a3")),
    "threads": ("target", ("cpu",)),
    "model": ("operator", DENSE),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("operator", choices=OPERATORS, metavar="OPERATOR", help=", ".join(OPERATORS))
    for flag in ("--m", "--k", "--n"):
        add(flag, type=_whole, default=_SIZE, help=f"({_SIZE})")
    add("--model", choices=MODELS, help="in place of K and N: a model's layers, for M tokens")
    add("--ranks", type=launch.positive, default=2, metavar="W", help="(2)")
    add("--dtype", choices=[*dict.fromkeys([*_DTYPES, *_DTYPES.values()])], default="bf16")
    add("--target", choices=["cpu", "a2", "a3"], default="cpu", help="(cpu)")

    add = parser.add_argument_group("the call").add_argument
    add("--bias", action="store_true", help="add a bias")
    add("--no-gather-output", action="store_true", help="do not return the arrivals")
    add("--comm-turn", type=_whole, default=0, help="chunks for each rank (the planner's choice)")
    add("--experts", type=_whole, help="experts on each rank, evenly loaded (8)")

    add = parser.add_argument_group("the target").add_argument
    add("--workspace-mb", type=_whole, default=64, help="as SHMEM_OPS_WORKSPACE_MB (64)")
    add("--blocks", type=_whole, help="an NPU's cube cores (20 on a2, 24 on a3)")
    add("--threads", type=_whole, help="a CPU rank's threads (1)")
    add("--hosts", type=_whole, help="hosts, or NPU servers, that share the ranks evenly (1)")
    add("--link-gbit-s", type=_rate, help="the slowest link's rate, one way (10 between hosts)")
    add("--gflops", type=_rate, help="one core's matmul rate for the type (100 on cpu)")

    add = parser.add_argument_group("the output").add_argument
    add("--rank", type=_whole, default=0, help="the rank whose memory and lanes are shown (0)")
    add("--no-verify", action="store_true", help="skip the verifier, the slowest part")
    add("--json", action="store_true", help="print JSON instead of text")
    add("--svg", type=Path, metavar="FILE", help="also draw the lanes' timeline")


def run(options: argparse.Namespace) -> None:
    try:
        explanation = _explain_layers(options)
        if options.svg:
            options.svg.write_text(svg.draw(explanation), encoding="utf-8")
    except (ValueError, OSError) as error:
        raise SystemExit(f"shmem-ops explain: {error}") from None
    write = text.write_model if options.model else text.write
    print(json.dumps(explanation, indent=1) if options.json else write(explanation))
    calls = explanation["layers"].values() if options.model else [explanation]
    if any(call["correctness"]["verdict"] == "failed" for call in calls):
        raise SystemExit(1)


def explain(operator: str, **flags: object) -> dict[str, Any]:
    """The command's JSON. Keywords are its flags, as in ``link_gbit_s=2.5, no_verify=True``."""
    parser = argparse.ArgumentParser(prog="shmem-ops explain")
    add_arguments(parser)
    given = {"--" + name.replace("_", "-"): value for name, value in flags.items()}
    words = [f if v is True else f"{f}={v}" for f, v in given.items() if v is not False]
    return _explain_layers(parser.parse_args([operator, *words]))


def _explain_layers(options: argparse.Namespace) -> dict[str, Any]:
    """One call's explanation, or with a model, one for each of its layers."""
    flags = vars(options)
    for name, (subject, allowed) in _ONLY_FOR.items():
        if flags[name] and flags[subject] not in allowed:
            flag = "--" + name.replace("_", "-")
            raise ValueError(f"{flag} is for {', '.join(allowed)}, and not for {flags[subject]}")
    if not options.model:
        return _explain(options)
    if options.svg or (options.k, options.n) != (_SIZE, _SIZE):
        raise ValueError("--model has shapes of its own, and so takes no --k, --n or --svg")
    shapes = MODELS[options.model].shapes(options.operator, [options.m], options.ranks)
    layers = {
        layer: _explain(argparse.Namespace(**flags | {"k": k, "n": n}))
        for layer, (_, k, n) in zip(("attention", "mlp"), shapes, strict=True)
    }
    return {"model": options.model, "layers": layers}


def _explain(options: argparse.Namespace) -> dict[str, Any]:
    flags = vars(options)
    plain = "operator m k n ranks target bias comm_turn workspace_mb blocks link_gbit_s gflops rank"
    question = {name: flags[name] for name in plain.split()}
    for name, default in {"experts": 8, "threads": 1, "hosts": 1}.items():
        question[name] = default if flags[name] is None else flags[name]
    question["dtype"] = _DTYPES.get(options.dtype, options.dtype)
    question |= {"gather_output": not options.no_gather_output, "verify": not options.no_verify}

    answer = json.loads(_native.explain(json.dumps(question)))
    interface = answer["interface"]
    interface["inputs"] = dict(interface["inputs"])
    schema = _torch_compat.schema(options.operator)
    interface["schema"] = str(schema)
    interface["temporaries"] = interface["results"][len(schema.returns) :]
    del interface["results"][len(schema.returns) :]
    meaning = inspect.getdoc(OPERATORS[options.operator].function) or ""
    answer["semantics"] = {"description": meaning.replace("``", "`")}
    return {section: answer[section] for section in _SECTIONS}


def _whole(text: str) -> int:
    if not text.isdecimal() or int(text) >= 1 << 40:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 2^40")
    return int(text)


def _rate(text: str) -> float:
    try:
        rate = float(text)
    except ValueError:
        rate = math.nan
    if not 1e-6 <= rate <= 1e9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a rate from 1e-6 to 1e9")
    return rate
