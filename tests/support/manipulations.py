"""Things that programs do to a tensor-parallel model, and ways in which they then run it.

Each takes a `Subject`, and draws only from its `random`, so two subjects can be kept in step.
"""

import copy
import io
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

WIDTH, VOCABULARY = 8, 6
# Ways for a block to treat its input, besides passing it to each of its layers.
HABITS = ["plain", "reuses", "overwrites", "skips", "repeats", "checkpoints", "detaches", "scales"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, 12), nn.Linear(WIDTH, 12, bias=False)
        self.down, self.habit = nn.Linear(12, WIDTH), "plain"

    def forward(self, x):
        if self.habit == "overwrites" and not torch.is_grad_enabled():
            x.mul_(2)
        if self.habit == "checkpoints":
            return self.down(checkpoint(self.hidden, x, use_reentrant=False))
        return self.down(self.hidden(x))

    def hidden(self, x):
        hidden = self.gate(x).tanh()
        if self.habit == "repeats":
            hidden = hidden + self.gate(x)
        if self.habit == "reuses":
            hidden = hidden * self.up(x.sin())
        if self.habit == "detaches":
            with torch.no_grad():
                up = self.up(x)
            return hidden * up
        if self.habit == "scales":
            with torch.no_grad():
                next(self.up.parameters()).mul_(0.9)
        return hidden if self.habit == "skips" else hidden * self.up(x).view(hidden.shape)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(VOCABULARY, WIDTH), nn.RMSNorm(WIDTH)
        self.block, self.head = Block(), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, x):
        x = x + self.table(tokens)
        return self.head(x + self.block(self.norm(x)))


class Quantised(torch.Tensor):
    """Like a quantisation library's weight, it knows only torch's own operators."""

    def __new__(cls, levels):
        made = torch.Tensor._make_wrapper_subclass(cls, levels.shape, dtype=torch.float32)
        made.levels = levels
        return made

    @classmethod
    def __torch_dispatch__(cls, func, _types, args=(), kwargs=None):
        if func.namespace not in ("aten", "_c10d_functional"):
            raise NotImplementedError(func)
        if func.__name__.partition(".")[0] in ("detach", "view", "t", "clone"):
            return cls(func(args[0].levels, *args[1:]))
        return func(*tree_map_only(cls, lambda x: x.levels / 64, args), **kwargs or {})


def describe(value):
    """What a program can tell of a value, in a form that `assert_close` compares."""
    if isinstance(value, tuple | list):
        return [describe(x) for x in value]
    if isinstance(value, DTensor):
        return {f"DTensor {value.placements} {value.requires_grad}": whole(value)}
    return value if value is None else {f"Tensor {value.requires_grad}": whole(value)}


def whole(x):
    if x is None:
        return None
    return (x.detach().full_tensor() if isinstance(x, DTensor) else x.detach()) + 0


class Subject:
    """A model with one library's styles, and all that has been seen of it."""

    def __init__(self, styles, mesh, seed, form=None):
        self.random, self.mesh, self.seen, self.handles = random.Random(seed), mesh, [], []
        torch.manual_seed(seed)
        self.form = form or self.random.choice(["replicated", "sequence", "shared", "shared"])
        between = Replicate() if self.form == "replicated" else Shard(1)
        columns = {"input_layouts": between} if self.form == "sequence" else {}
        plan = {
            "table": styles.RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
            "block.gate": styles.ColwiseParallel(**columns),
            "block.up": styles.ColwiseParallel(**columns),
            "block.down": styles.RowwiseParallel(output_layouts=between),
            "head": styles.ColwiseParallel(input_layouts=between, output_layouts=Replicate()),
        }
        if between.is_shard():
            plan["norm"] = styles.SequenceParallel()
        if self.form == "shared":
            layouts = {"input_layouts": between, "desired_input_layouts": Replicate()}
            plan["block"] = styles.PrepareModuleInput(**layouts)
        self.model = parallelize_module(Model(), mesh, plan)
        # With 64 rows on a rank, a shared gather multiplies by all weights at once.
        self.batch = self.random.choice([2, 32])

    def layer(self):
        layers = [module for module in self.model.modules() if isinstance(module, nn.Linear)]
        return self.random.choice(layers)

    def module(self):
        others = [self.model.block, self.model.table]
        return self.random.choice([self.layer(), self.layer(), *others])

    def inputs(self, width=WIDTH):
        tokens, x = torch.randint(VOCABULARY, (self.batch, 4)), torch.randn(self.batch, 4, width)
        if self.form != "replicated":
            x = x.chunk(self.mesh.size(), 1)[self.mesh.get_local_rank()].clone()
        return tokens, x.requires_grad_()

    def see(self, *values):
        self.seen.append(describe(values))

    def see_gradients(self, x):
        self.seen.append([whole(p.grad) for p in (x, *self.model.parameters())])
        self.model.zero_grad()


def watch_inputs(subject):
    first = subject.random.random() < 0.3
    hook = subject.module().register_forward_pre_hook(lambda _, x: subject.see(x), prepend=first)
    subject.handles.append(hook)


def watch_outputs(subject):
    first = subject.random.random() < 0.3
    hook = subject.module().register_forward_hook(lambda _, *x: subject.see(x), prepend=first)
    subject.handles.append(hook)


def watch_gradients(subject):
    hook = subject.layer().register_full_backward_hook(lambda _, *grads: subject.see(grads))
    subject.handles.append(hook)


def change_an_input(subject):
    subject.handles.append(subject.layer().register_forward_pre_hook(lambda _, x: x[0] * 0.5))


def change_an_output(subject):
    subject.handles.append(subject.layer().register_forward_hook(lambda _, __, out: out.sin()))


def remove_hooks(subject):
    while subject.handles:
        subject.handles.pop().remove()


def subclass(subject):
    layer = subject.layer()

    class Adapted(type(layer)):
        def forward(self, x):
            return super().forward(x) + 0.5 * F.linear(x.sin(), self.weight)

    if not parametrize.is_parametrized(layer):
        layer.__class__ = Adapted


def wrap_forward(subject):
    layer = subject.layer()
    inner = layer.forward
    layer.forward = lambda x: inner(x * 2)


def wrap_in_a_checkpoint(subject):
    owner, name = subject.random.choice([(subject.model, "block"), (subject.model.block, "up")])
    owner = getattr(owner, "_checkpoint_wrapped_module", owner)
    setattr(owner, name, checkpoint_wrapper(getattr(owner, name)))


def parametrise(subject):
    parametrize.register_parametrization(subject.layer(), "weight", nn.Tanh())


def deep_copy(subject):
    subject.model = copy.deepcopy(subject.model)


def save_and_load(subject):
    torch.save(subject.model.state_dict(), file := io.BytesIO())
    file.seek(0)
    state = {name: x * 0.9 for name, x in torch.load(file, weights_only=False).items()}
    subject.model.load_state_dict(state, assign=subject.random.random() < 0.5)


def pickle_whole(subject):
    torch.save(subject.model, io.BytesIO())


def replace_a_weight(subject):
    layer, keeps_layout = subject.layer(), subject.random.random() < 0.6
    placements = layer.weight.placements if keeps_layout else [Replicate()]
    if not parametrize.is_parametrized(layer):
        weight = distribute_tensor(torch.randn(layer.weight.shape) / 4, subject.mesh, placements)
        layer.weight = nn.Parameter(weight.to(layer.weight.dtype))


def quantise(subject):
    layer = subject.layer()
    if not parametrize.is_parametrized(layer):
        levels = Quantised((layer.weight.detach().to_local() * 64).to(torch.int8))
        weight = DTensor.from_local(levels, subject.mesh, layer.weight.placements)
        layer.weight = nn.Parameter(weight, requires_grad=False)


def drop_a_bias(subject):
    subject.layer().bias = None


def freeze(subject):
    for parameter in subject.model.parameters():
        parameter.requires_grad_(subject.random.random() < 0.5)


def change_a_habit(subject):
    block = next(module for module in subject.model.modules() if isinstance(module, Block))
    block.habit = subject.random.choice(HABITS)


def train(subject):
    tokens, x = subject.inputs()
    subject.see(out := subject.model(tokens, x))
    out.square().mean().backward()
    subject.see_gradients(x)


def accumulate_and_update(subject):
    for _ in range(2):
        loss = subject.model(*subject.inputs()).square().mean()
        loss.backward(retain_graph=True)
        loss.backward()
    with torch.no_grad():
        for parameter in subject.model.parameters():
            if parameter.grad is not None:
                parameter -= 0.01 * parameter.grad
    subject.model.zero_grad()
    infer(subject)


def infer(subject):
    with torch.no_grad():
        subject.see(subject.model(*subject.inputs()))


def penalty(model, tokens, x, order):
    loss = model(tokens, x).square().mean(0).sum()
    for _ in range(order - 1):
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        loss = slope.square().sum()
    return loss


def penalise_gradients(subject):
    tokens, x = subject.inputs()
    penalty(subject.model, tokens, x, 2).backward()
    subject.see_gradients(x)


def recompute(subject):
    tokens, x = subject.inputs()
    out = checkpoint(subject.model, tokens, x, use_reentrant=subject.random.random() < 0.5)
    out.square().mean().backward()
    subject.see_gradients(x)


def intercept(subject):
    class Halving(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(args[0] / 2, *args[1:]) if func is F.linear else func(*args, **kwargs or {})

    with Halving():
        infer(subject)


def update_too_early(subject):
    loss = subject.model(*subject.inputs()).sum()
    with torch.no_grad():
        next(subject.model.head.parameters()).mul_(0.5)
    loss.backward()


def differentiate_twice(subject):
    loss = subject.model(*subject.inputs()).sum()
    loss.backward()
    loss.backward()


def pass_a_wrong_width(subject):
    subject.model.head(subject.inputs(WIDTH + 2)[1])


CHANGES = [
    *[watch_inputs, watch_outputs, watch_gradients, change_an_input, change_an_output],
    *[remove_hooks, subclass, wrap_forward, wrap_in_a_checkpoint, parametrise, deep_copy],
    *[save_and_load, pickle_whole, replace_a_weight, quantise, drop_a_bias, freeze],
    *[change_a_habit] * 6,
]
USES = [
    *[train, train, train, accumulate_and_update, infer, penalise_gradients, penalise_gradients],
    *[recompute, intercept, update_too_early, differentiate_twice, pass_a_wrong_width],
]
