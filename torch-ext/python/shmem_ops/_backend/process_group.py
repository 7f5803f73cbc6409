"""torch's methods of a process group, each turned into a `Call`.

Most have a long form, which takes lists and an options object, and a short one without.
"""

# Each method stands for all of its overloads, and torch does not declare all of its options public.
# mypy: disable-error-code="override, attr-defined"

import functools
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from shmem_ops import _native
from shmem_ops._backend.calls import Call, Calls
from shmem_ops._torch_compat import process_group as compat

_SUM = dist.ReduceOp.SUM
Tensors = list[Tensor]


class ShmemProcessGroup(dist.ProcessGroup):
    """Runs collectives as plans, and hands all else to ``gloo``, a stock group of its ranks."""

    def __init__(self, given: Any, _options: Any) -> None:
        super().__init__(given.group_rank, given.group_size)  # type: ignore[call-arg]
        self.gloo = compat.gloo_beside(
            self, given, functools.partial(_native.set_timeout, given.group_id)
        )
        self._calls = Calls(given.group_id, self.gloo)

    def getBackendName(self) -> str:
        return "shmem"

    def get_group_store(self) -> Any:
        return self.gloo.get_group_store()

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        _native.set_timeout(self._calls.name, timeout)

    def shutdown(self) -> None:
        self._calls.close(waits=True)
        self.gloo.shutdown()

    def abort(self) -> None:
        self._calls.close(waits=False)
        self.gloo.abort()

    def allreduce(self, tensors: Any, opts: Any = _SUM, timeout: Any = None, op: Any = None) -> Any:
        if type(opts) is not c10d.AllreduceOptions:
            opts = _options(c10d.AllreduceOptions, timeout, reduceOp=opts if op is None else op)
            tensors = _listed(tensors)
        own = [*tensors]
        call = ("all_reduce", own, own, _reduce_op(opts), 0, None)
        if len(own) == 1:
            return self._calls.start(call, opts, "allreduce", own)
        return self._calls.start_with([], call, opts, "allreduce", own)

    def reduce(
        self, tensors: Any, opts: Any = None, op: Any = _SUM, timeout: Any = None, root: Any = None
    ) -> Any:
        if type(opts) is not c10d.ReduceOptions:
            opts = _options(c10d.ReduceOptions, timeout, rootRank=root or opts or 0, reduceOp=op)
        own = _listed(tensors)
        call = ("reduce", own, own, _reduce_op(opts), opts.rootRank, None)
        return self._one_each(own, call, opts, "reduce", own)

    def broadcast(self, tensors: Any, opts: Any = None, timeout: Any = None, root: Any = 0) -> Any:
        if type(opts) is not c10d.BroadcastOptions:
            opts = _options(c10d.BroadcastOptions, timeout, rootRank=root or opts or 0)
        own = _listed(tensors)
        call = ("broadcast", own, own, "", opts.rootRank, None)
        return self._one_each(own, call, opts, "broadcast", own)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None) -> Any:
        if type(opts) is not c10d.AllgatherOptions:
            opts = _options(c10d.AllgatherOptions, timeout or opts)
        outputs, inputs = _nested(outputs), _listed(inputs)
        call = ("all_gather", inputs, _joined(outputs), "", 0, None)
        return self._one_each(inputs, call, opts, "allgather", outputs, inputs)

    def gather(
        self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None, root: Any = 0
    ) -> Any:
        if type(opts) is not c10d.GatherOptions:
            opts = _options(c10d.GatherOptions, timeout, rootRank=root or opts or 0)
        outputs, inputs = _nested(outputs), _listed(inputs)
        call = ("gather", inputs, _joined(outputs), "", opts.rootRank, None)
        return self._one_each(inputs, call, opts, "gather", outputs, inputs)

    def scatter(
        self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None, root: Any = 0
    ) -> Any:
        if type(opts) is not c10d.ScatterOptions:
            opts = _options(c10d.ScatterOptions, timeout, rootRank=root or opts or 0)
        outputs, inputs = _listed(outputs), _nested(inputs)
        call = ("scatter", _joined(inputs), outputs, "", opts.rootRank, None)
        return self._one_each(outputs, call, opts, "scatter", outputs, inputs)

    def reduce_scatter(
        self, outputs: Any, inputs: Any, opts: Any = _SUM, timeout: Any = None, op: Any = None
    ) -> Any:
        if type(opts) is not c10d.ReduceScatterOptions:
            opts = _options(c10d.ReduceScatterOptions, timeout, reduceOp=opts if op is None else op)
        outputs, inputs = _listed(outputs), _nested(inputs)
        call = ("reduce_scatter", _joined(inputs), outputs, _reduce_op(opts), 0, None)
        return self._one_each(outputs, call, opts, "reduce_scatter", outputs, inputs)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Any:
        call = ("all_to_all", [*inputs], [*outputs], "", 0, None)
        return self._calls.start(call, opts or c10d.AllToAllOptions(), "alltoall", outputs, inputs)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        call = ("all_gather", [input], [output], "", 0, None)
        opts = opts or c10d.AllgatherOptions()
        return self._calls.start(call, opts, "all_gather_single", output, input)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        opts = opts or c10d.ReduceScatterOptions()
        call = ("reduce_scatter", [input], [output], _reduce_op(opts), 0, None)
        return self._calls.start(call, opts, "reduce_scatter_single", output, input)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        opts = opts or c10d.GatherOptions()
        call = ("gather", [input], [output], "", opts.rootRank, None)
        return self._calls.start(call, opts, "gather_single", output, input)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        opts: Any = None,
        timeout: Any = None,
    ) -> Any:
        if type(opts) is not c10d.AllToAllOptions:
            opts = _options(c10d.AllToAllOptions, timeout or opts)
        splits = None
        if len(input_split_sizes) or len(output_split_sizes):
            splits = [*map(int, input_split_sizes)], [*map(int, output_split_sizes)]
        call = ("all_to_all", [input], [output], "", 0, splits)
        return self._calls.start(
            call, opts, "all_to_all_single", output, input, output_split_sizes, input_split_sizes
        )

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Any:
        opts, own = opts or c10d.AllreduceCoalescedOptions(), [*tensors]
        call = ("all_reduce", own, own, _reduce_op(opts), 0, None)
        return self._coalesced(call, opts, "allreduce_coalesced", own)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Any:
        call = ("all_gather", [*inputs], _joined(outputs), "", 0, None)
        opts = opts or c10d.AllgatherOptions()
        return self._calls.start(call, opts, "allgather_coalesced", outputs, inputs)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Any:
        call = ("all_gather", [*inputs], [*outputs], "", 0, None)
        opts = opts or c10d.AllgatherOptions()
        return self._coalesced(call, opts, "all_gather_single_coalesced", outputs, inputs)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Any:
        opts = opts or c10d.ReduceScatterOptions()
        call = ("reduce_scatter", [*inputs], [*outputs], _reduce_op(opts), 0, None)
        return self._coalesced(call, opts, "reduce_scatter_single_coalesced", outputs, inputs)

    def barrier(self, opts: Any = None, timeout: Any = None) -> Any:
        if type(opts) is not c10d.BarrierOptions:
            opts = _options(c10d.BarrierOptions, timeout or opts)
        call: Call = ("barrier", [], [], "", 0, None)
        return self._calls.start_with([call], call, opts, "barrier")

    def monitored_barrier(self, *args: Any, **kwargs: Any) -> None:
        barrier: Any = self.gloo.monitored_barrier
        self._calls.in_turn_on_gloo("barrier", lambda: barrier(*args, **kwargs))

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Any:
        start = functools.partial(self.gloo.send, tensors, dstRank, tag)
        return self._calls.point_to_point("send", tensors, start)

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> Any:
        start = functools.partial(self.gloo.recv, tensors, srcRank, tag)
        return self._calls.point_to_point("recv", tensors, start)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Any:
        start = functools.partial(self.gloo.recv_anysource, tensors, tag)
        return self._calls.point_to_point("recv", tensors, start)

    def _one_each(self, own: Tensors, call: Call, opts: Any, method: str, *arguments: Any) -> Any:
        """Several tensors in ``own`` stand for several devices, which only Gloo supports."""
        if len(own) == 1:
            return self._calls.start(call, opts, method, *arguments)
        return self._calls.start_with([], call, opts, method, *arguments)

    def _coalesced(self, call: Call, opts: Any, method: str, *arguments: Any) -> Any:
        """Takes one plan for the tensors of each type."""
        name, inputs, outputs, reduce_op, *_ = call

        def of_type(dtype: Any) -> Call:
            own = ([x for x in side if x.dtype == dtype] for side in (inputs, outputs))
            return name, next(own), next(own), reduce_op, 0, None

        dtypes = dict.fromkeys(x.dtype for x in inputs + outputs)
        plans = [*map(of_type, dtypes)] if len(dtypes) > 1 else [call]
        return self._calls.start_with(plans, call, opts, method, *arguments)


for _name, _former in compat.FORMER_METHOD_NAMES.items():
    setattr(ShmemProcessGroup, _former, getattr(ShmemProcessGroup, _name))


def _reduce_op(opts: Any) -> str:
    op = opts.reduceOp
    # Comparing takes a third of the time of asking for the name.
    return "SUM" if op == _SUM else str(op.op.name)


def _options(kind: type, timeout: timedelta | None, **fields: Any) -> Any:
    opts = kind()
    for name, value in (fields | ({"timeout": timeout} if timeout else {})).items():
        setattr(opts, name, value)
    return opts


def _listed(tensors: Any) -> Tensors:
    return [tensors] if isinstance(tensors, Tensor) else [*tensors]


def _nested(tensors: Any) -> list[Tensors]:
    return [tensors] if len(tensors) and isinstance(tensors[0], Tensor) else tensors


def _joined(lists: list[Tensors]) -> Tensors:
    return [x for tensors in lists for x in tensors]
