import signal

import pytest
import torch

pytest.register_assert_rewrite("support")

# A run that was started in the background ignores Ctrl-C, and its ranks would too.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Ranks are forks of this process, and a fork of a started thread pool hangs.
torch.set_num_threads(1)
# The first comparison imports DTensor and SymPy, which would take each rank a second or two.
torch.testing.assert_close(torch.zeros(1), torch.zeros(1))


@pytest.fixture(scope="session")
def compiler_cache(tmp_path_factory):
    """Keeps `torch.compile` from loading what an earlier version of our rules made."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        # Building a precompiled header takes longer than these tests' few kernels do.
        patch.setattr("torch._inductor.config.cpp_cache_precompile_headers", False)
        # So does trying out each instruction set.
        patch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)
        patch.setattr("torch._inductor.config.compile_threads", 1)
        yield
