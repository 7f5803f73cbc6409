"""The twin objects to each way of breaking the hardware's rules, in whatever order things run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

# Each kernel of twin/misuse.cpp, with the core that is at fault and the complaint.
FAULTS = {
    "no event": "AIV 0.*reads byte 0 of UB, which pipe MTE2 may still be writing",
    "no barrier": "AIV 0.*Add reads byte 0 of UB, which pipe V may still be writing",
    "early signal": "AIV 1.*AIV 0, step 7 may still be writing.*before its data had drained",
    "stale line": "AIV 0.*stale scalar-cache line",
    "two writers": "AIV .*two writers of one cache line",
    "no flush": "AIV 0.*never leaves its cache",
    "UB overflow": "AIV 0.*overflow of UB",
    "L1 overflow": "AIC.*overflow of L1",
    "L0 overflow": "AIC.*overflow of L0A",
    "UB overlap": "AIV 0.*partly overlap in UB",
    "L0 overlap": "AIC.*writes byte 512 of L0B, which pipe MTE1 may still be writing",
    "UB misaligned": "AIV 0.*misaligned address 16 in UB",
    "L0 misaligned": "AIC.*misaligned address .* in L0A",
    "too many rows": "AIV 0.*blockCount is 4096, outside its range",
    "half a byte of int4": "AIV 0.*an odd count of int4",
    "gathered too early": "AIV 0.*GatherMask reads byte 0 of UB, which pipe V may still be writing",
    "one-row Mmad": "AIC.*m is 1, outside its range",
    "put on a cube": "AIC.*no pipe MTE3",
    "event set twice": "AIV 0.*MTE2_MTE3 0 is set twice",
    "event may be set twice": "AIV 0.*MTE2_MTE3 0 is set twice",
    "event left set": "AIV 0.*MTE2_MTE3 still set",
    "reserved event": "AIV 0.*event id 6 is reserved",
    "flag past its count": "AIC.*past its count of 15",
    "reserved flag": "AIC.*flag id 8 is reserved",
    "remote address not in the heap": "AIV 0.*outside the symmetric heap",
    "remote address past the heap": "AIV 0.*outside the symmetric heap",
    "only one AIV sets": "AIC.*deadlock: it waits for a cross-core flag",
    "event never set": "AIV 0.*deadlock: nothing has set event",
    "MTE put to another server": "AIV 0.*rank 1 is on another server, which only RoCE reaches",
    "MTE get from another server": "AIV 0.*rank 1 is on another server, which only RoCE reaches",
    "signal to another server": "AIV 0.*rank 1 is on another server, which only RoCE reaches",
    "RoCE put from outside the heap": "AIV 0.*both ends .* must be in the symmetric heap",
    "RoCE put to outside the heap": "AIV 0.*both ends .* must be in the symmetric heap",
    "RoCE put from past the heap": "AIV 0.*outside the symmetric heap",
    "RoCE get to outside the heap": "AIV 0.*both ends .* must be in the symmetric heap",
    "RoCE on a cube": "AIC.*a RoCE call: this core has no pipe MTE3",
    "RoCE not enabled": "AIV 0.*without the RoCE engine",
    "RoCE from two cores": "AIV .*two cores use the queue pair to rank 1",
    "RoCE source reused early": "AIV 0.*writes bytes of rank 0's heap .* may still be reading",
    "RoCE never quiet": "AIV 0.*ends with a RoCE transfer under way",
    "SDMA not enabled": "AIV 0.*without the SDMA engine",
    "SDMA on a cube": "AIC.*an SDMA call: this core has no pipe MTE3",
    "SDMA to another server": "AIV 0.*rank 1 is on another server",
    "SDMA never quiet": "AIV 0.*ends with an SDMA transfer under way",
    "SDMA signalled early": "AIV 1.*may still be writing.*before its data had drained",
    "SDMA event in use": "AIV 0.*MTE3_MTE2 0 is set twice",
    "unit flag never set": "AIC.*Fixpipe waits for a unit flag that no Mmad sets",
    "unit flag never cleared": "AIC.*Mmad waits for a unit flag that no Fixpipe clears",
    "unit flag left set": "AIC.*ends with a unit flag still set",
    "unit flags partly cleared": "AIC.*unit flags of 1024 bytes, but Mmad set those of 2048",
    "unit flag only in Mmad": "AIC.*Fixpipe reads byte 0 of L0C, which pipe M may still be writing",
    "unit flag dropped": "AIC.*an Mmad without a unit flag follows a Fixpipe with one",
    "too long": "AIV 0.*the runtime stops a kernel after 547 s",
    "host memory": "AIV 0.*an address in host memory",
}


def verdicts(kernel):
    command = [Path(sys.prefix, "bin", "twin-misuse"), kernel]
    for seed in range(4):
        env = {**os.environ, "TWIN_SEED": str(seed)}
        yield subprocess.check_output(command, env=env, text=True, timeout=60)


@pytest.mark.parametrize("feature", ["", " with SDMA", " with unit flags"])
def test_a_correct_kernel_passes(feature):
    assert set(verdicts("nothing wrong" + feature)) == {"no fault"}


@pytest.mark.parametrize("kernel", FAULTS)
def test_a_fault_is_reported_with_its_core_and_step(kernel):
    for verdict in verdicts(kernel):
        assert re.match(r"twin: rank 0, block 0, (AIC|AIV \d), step 7: ", verdict)
        assert re.search(FAULTS[kernel], verdict)
