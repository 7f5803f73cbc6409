"""What each operator must return, in plain torch.

`calls` holds every rank's arguments, by name. The results are `rank`'s, and can be differentiated.
"""

import itertools

import torch

DENSE = ["allgather_matmul", "matmul_reduce_scatter", "matmul_allreduce"]
PLAIN = ["all_gather", "reduce_scatter", "all_reduce"]


def _biased(x, bias):
    return x if bias is None else x + bias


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
