"""What each operator must return, in plain torch.

`calls` holds every rank's arguments, by name. The results are `rank`'s, and can be differentiated.
A dense operator's `matmul` gives the product of one call's `a` and another's `b`.
"""

import itertools

import torch

DENSE = ["allgather_matmul", "matmul_reduce_scatter", "matmul_allreduce"]
PLAIN = ["all_gather", "reduce_scatter", "all_reduce"]


def _biased(x, bias):
    return x if bias is None else x + bias


def product(left, right):
    return left["a"] @ right["b"]


def _reduced(terms, call):
    """Sums are taken in rank order."""
    reduce_op = call.get("reduce_op", "sum")
    if reduce_op in ("max", "min"):
        return getattr(torch.stack(terms), f"a{reduce_op}")(0)
    return sum(terms) / len(terms) if reduce_op == "avg" else sum(terms)


def _scattered(terms, call, rank):
    return _reduced(terms, call).tensor_split(len(terms), call.get("scatter_dim", 0))[rank]


def all_gather(calls, rank):
    return [torch.cat([call["x"] for call in calls], calls[rank].get("gather_dim", 0))]


def reduce_scatter(calls, rank):
    return [_scattered([call["x"] for call in calls], calls[rank], rank)]


def all_reduce(calls, rank):
    return [_reduced([call["x"] for call in calls], calls[rank])]


def allgather_matmul(calls, rank, matmul=product):
    mine = calls[rank]
    if mine.get("gather_index"):
        name, dim, products = "b", -1, [matmul(mine, call) for call in calls]
    else:
        name, dim, products = "a", mine.get("gather_dim", 0), [matmul(call, mine) for call in calls]
    gathered = torch.cat([call[name] for call in calls], dim)
    kept = gathered if mine.get("gather_output", True) else gathered.new_empty(0)
    return [_biased(torch.cat(products, dim), mine.get("bias")), kept]


def matmul_reduce_scatter(calls, rank, matmul=product):
    total = _scattered([matmul(call, call) for call in calls], calls[rank], rank)
    return [_biased(total, calls[rank].get("bias"))]


def matmul_allreduce(calls, rank, matmul=product):
    total = _reduced([matmul(call, call) for call in calls], calls[rank])
    return [_biased(total, calls[rank].get("bias"))]


def rms_norm(hidden, gamma, eps):
    return hidden * (hidden.square().mean(-1, keepdim=True) + eps).rsqrt() * gamma


def matmul_allreduce_rms_norm(calls, rank):
    mine = calls[rank]
    hidden = matmul_allreduce(calls, rank)[0] + mine["residual"]
    return [rms_norm(hidden, mine["gamma"], mine.get("eps", 1e-6)), hidden]


def all_to_all(calls, rank):
    return [torch.cat([call["x"].tensor_split(len(calls))[rank] for call in calls])]


def alltoall_matmul(calls, rank):
    joined = torch.cat([call["a"].tensor_split(len(calls))[rank] for call in calls], -1)
    return [_biased(joined @ calls[rank]["b"], calls[rank]["bias"]), joined]


def matmul_alltoall(calls, rank):
    products = (_biased(call["a"] @ call["b"], call["bias"]) for call in calls)
    return [torch.cat([product.tensor_split(len(calls), -1)[rank] for product in products])]


def alltoallv_grouped_matmul(calls, rank):
    weights = calls[rank]["b"]
    runs = [call["a"].split(call["send_counts"]) for call in calls]
    order = itertools.product(range(len(weights)), range(len(calls)))
    arrivals = [(runs[source][rank * len(weights) + e], weights[e]) for e, source in order]
    return [torch.cat([x @ w for x, w in arrivals]), torch.cat([x for x, _ in arrivals])]


def grouped_matmul_alltoallv(calls, rank):
    products = []
    for call in calls:
        experts = len(call["b"])
        order = list(itertools.product(range(experts), range(len(calls))))
        runs = call["a"].split([call["send_counts"][r * experts + e] for e, r in order])
        products += [x @ call["b"][e] for x, (e, r) in zip(runs, order, strict=True) if r == rank]
    return [torch.cat(products)]
