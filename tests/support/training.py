"""The example's Llama under data parallelism, with or without tensor parallelism."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import train_llama
import train_transformer as base


def llama_step(backend, scheme, arguments):
    """A function that trains one step on groups of that back end, and returns the loss.

    `scheme` is "ddp", "fsdp" or "fsdp+tp". The last splits each layer over two ranks.
    """
    options, world = base.parse(arguments.split()), dist.get_world_size()
    shape = (world // 2, 2) if scheme == "fsdp+tp" else (world,)
    # DTensor's caches would take two meshes with the same names for one.
    names = (f"{backend}_data", f"{backend}_tensor")[: len(shape)]
    backends = dict.fromkeys(names, backend)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names, backend_override=backends)
    data, steps = mesh[names[0]], iter(range(1 << 30))
    torch.manual_seed(0)
    model = train_llama.Llama(options.hidden, options.layers).to(base.DTYPES[options.dtype])
    if scheme == "fsdp+tp":
        train_llama.parallelize(model, mesh[names[1]], options.styles)
    if scheme == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, process_group=data.get_group())
    else:
        for module in (*model.layers, model):
            fully_shard(module, mesh=data)
    optimizer = torch.optim.AdamW(model.parameters(), options.rate, fused=True)

    def step():
        index = next(steps) * data.size() + data.get_local_rank()
        tokens = base.batch(index, options.batch, options.length, torch.device("cpu"))
        with torch.distributed.tensor.parallel.loss_parallel():
            logits = model(tokens[:, :-1]).flatten(0, 1).float()
            loss = torch.nn.functional.cross_entropy(logits, tokens[:, 1:].flatten())
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step
