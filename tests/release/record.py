"""Stores the surface of the package that Python finds, which should be a release's.

PYTHONPATH=RELEASE:tests python tests/release/record.py
"""

import copy
import json
from pathlib import Path

import torch

from support import ranks, surface

HERE = Path(__file__).parent


def save_layers(rank):
    torch.manual_seed(0)
    model = surface.layers()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    x = torch.arange(8.0).view(2, 4).add(rank).sin()
    surface.train_step(model, optimizer, x)
    checkpoint = copy.deepcopy({"model": model, "optimizer": optimizer})
    state = {name: part.state_dict() for name, part in checkpoint.items()}
    outputs = [surface.train_step(model, optimizer, x) for _ in range(2)]
    torch.save(state | {"x": x, "outputs": outputs}, HERE / f"state_dict_{rank}.pt")
    torch.save(checkpoint, HERE / f"checkpoint_{rank}.pt")


def main():
    torch.set_num_threads(1)
    ranks.run(2, save_layers)
    schemas = surface.schemas()
    found = {
        "schemas": schemas,
        "signatures": surface.signatures(),
        "flags": surface.flags(),
        "explain_keys": surface.explain_keys(schemas),
        "bench_keys": surface.bench_keys(schemas),
    }
    # One entry to a line.
    sections = []
    for name, section in found.items():
        if isinstance(section, dict):
            lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in section.items())
            sections.append(f'"{name}": {{\n  ' + ",\n  ".join(lines) + "\n}")
        else:
            sections.append(f'"{name}": {json.dumps(section, indent=2)}')
    (HERE / "surface.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")


if __name__ == "__main__":
    main()
