"""All that was released is still there, and means the same. `record.py` stored it.

Additions are welcome. The calibration's CSV format is held by the test in `calibrate.rs`.
"""

import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import shmem_ops
from support import ranks, surface

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "surface.json").read_text())


def breaks(old, new):
    """The parameters for which a call that `old` took would now fail, or do something else."""
    before, after = old["defaults"], new["defaults"]
    moved = [x for i, x in enumerate(old["positional"]) if new["positional"][i : i + 1] != [x]]
    gone = [x for x in before if x not in after]
    changed = [x for x in before if before[x] not in (surface.REQUIRED, after.get(x))]
    needed = [x for x in after if x not in before and after[x] == surface.REQUIRED]
    return sorted({*moved, *gone, *changed, *needed})


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        (lambda a, b=1, d=0, *, out=None, c=2: None, []),
        (lambda a, b=1: None, ["c"]),
        (lambda a, d=0, b=1, *, c=2: None, ["b"]),
        (lambda a, b=1, *, c=3: None, ["c"]),
        (lambda a, b, *, c=2, out: None, ["b", "out"]),
    ],
)
def test_only_additions_pass(new, broken):
    old = surface.parameters_of(lambda a, b=1, *, c=2: None)
    assert breaks(old, surface.parameters_of(new)) == broken


def test_schemas():
    now = surface.schemas()
    for name, text in RELEASED["schemas"].items():
        (old, old_results), (new, results) = map(surface.parameters_of_schema, (text, now[name]))
        assert (breaks(old, new), results) == ([], old_results), name
        assert set(shmem_ops.stats()[name]) == {"fused", "serial"}


def test_signatures():
    now = surface.signatures()
    for name, old in RELEASED["signatures"].items():
        assert breaks(old, now[name]) == [], name


def test_flags():
    now = surface.flags()
    for flag, old in RELEASED["flags"].items():
        new = now[flag]
        assert (new["values"], new["default"]) == (old["values"], old["default"]), flag
        assert not new["choices"] or set(old["choices"] or [None]) <= set(new["choices"]), flag


@pytest.mark.parametrize("keys", ["explain_keys", "bench_keys"])
def test_json_keys(keys):
    assert not set(RELEASED[keys]) - set(getattr(surface, keys)(RELEASED["schemas"]))


@pytest.mark.parametrize("form", ["state_dict", "checkpoint"])
def test_training_resumes_from_what_the_release_stored(form):
    def body(rank):
        stored = torch.load(HERE / f"state_dict_{rank}.pt")
        if form == "checkpoint":
            pickled = torch.load(HERE / f"checkpoint_{rank}.pt", weights_only=False)
            model, optimizer = pickled["model"], pickled["optimizer"]
        else:
            model = surface.layers()
            optimizer = torch.optim.SGD(model.parameters())
            model.load_state_dict(stored["model"])
            optimizer.load_state_dict(stored["optimizer"])
        assert_close(model.state_dict(), stored["model"], rtol=0, atol=0)
        for expected in stored["outputs"]:
            assert_close(surface.train_step(model, optimizer, stored["x"]), expected)
        ranks.assert_all_fused()

    ranks.run(2, body)
