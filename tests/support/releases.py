"""What does not work on the oldest torch. docs/drop-ins.md lists the same."""

import pytest
import torch

IS_OLD_TORCH = torch.__version__ < "2.11"


def fails_on_old_torch(reason):
    return pytest.mark.xfail(IS_OLD_TORCH, reason=f"torch 2.10: {reason}", strict=True)


HIGHER_DERIVATIVES = fails_on_old_torch("higher derivatives through DTensors are wrong")
UNEVEN_SEQUENCE = fails_on_old_torch("DTensor cannot multiply an uneven sequence")
