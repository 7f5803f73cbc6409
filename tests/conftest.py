import pytest
import torch

pytest.register_assert_rewrite("ranks", "reference")

# Ranks are forks of this process, and a fork of a started thread pool hangs.
torch.set_num_threads(1)
