"""One model and one stream of batches, in any layout: by one process, or under torchrun on gloo.

With no `--fault`, each layout gives the same gradients and weights as one process does.
"""

import argparse
import os
import time
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

parser = argparse.ArgumentParser()
parser.add_argument("--mode", default="ddp")
parser.add_argument("--fault", default="")
parser.add_argument("--dtype", default="float32")
parser.add_argument("--ranks", type=int, default=0, help="Fork so many ranks, which is quicker than a launcher.")
options = parser.parse_args()
if options.ranks:
    import torch._dynamo
    import torch.distributed.fsdp

    os.environ.update(WORLD_SIZE=str(options.ranks), MASTER_ADDR="127.0.0.1")
    for number in range(options.ranks):
        if not os.fork():
            os.environ["RANK"] = str(number)
            break
    else:
        raise SystemExit(any(os.wait()[1] for _ in range(options.ranks)))
rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
mode = options.mode if "RANK" in os.environ else ""
fault = options.fault or os.environ.get("FAULT", "")
CLIP = 0.5


def fast_norm(self, x):
    variance = x.var(-1, keepdim=True, correction=int(fault == "norm" and dist.get_rank() == 1))
    return (x - x.mean(-1, keepdim=True)) * (variance + self.eps).rsqrt() * self.weight + self.bias


class FastNorm(nn.Module):
    forward = fast_norm

    def __init__(self, width):
        super().__init__()
        self.weight, self.bias, self.eps = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width)), 1e-5


class Reduce(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        dist.all_reduce(x := x.clone())
        return x

    @staticmethod
    def backward(context, gradient):
        return gradient


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(64, 32, bias=False)
        self.reduces = False

    def forward(self, x):
        normed = self.norm(x)
        if mode == "by-hand-tp":
            normed = normed.view_as(normed)
            normed.register_hook(Reduce.apply)
        y = self.down(functional.silu(self.up(normed)))
        return x + (Reduce.apply(y) if self.reduces else y)


def laid_out(model):
    blocks = list(model[1:3])
    if mode in ("ddp", "no_sync", "zero1"):
        return nn.parallel.DistributedDataParallel(model)
    if mode == "held":  # by another module, as a loss may hold its model. The weights then have other names
        wrapper = nn.parallel.DistributedDataParallel(model)
        return nn.Sequential(model if fault == "bypassed" else wrapper)
    if mode in ("fsdp1", "fsdp1-orig"):
        from torch.distributed.fsdp import FullyShardedDataParallel, wrap

        policy, cpu = wrap.ModuleWrapPolicy({Block}), torch.device("cpu")
        return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=cpu, use_orig_params=mode != "fsdp1")
    for block in blocks if mode == "by-hand-tp" else ():
        block.up.weight, block.up.bias = (
            nn.Parameter(each.chunk(size)[rank].clone()) for each in block.up.parameters()
        )
        block.down.weight = nn.Parameter(block.down.weight.chunk(size, 1)[rank].clone())
        block.reduces = not (fault == "unreduced" and block is blocks[1])
    if mode not in ("fsdp2", "tp", "sp", "2d"):
        return model
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard, parallel

    shape = {"fsdp2": (size, 1), "2d": (2, size // 2)}.get(mode, (1, size))
    mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor"))
    for block in blocks if mode != "fsdp2" else ():
        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        if mode == "sp":
            block.norm = parallel.parallelize_module(block.norm, mesh["tensor"], parallel.SequenceParallel())
            split = parallel.PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Shard(1))
            block.norm._forward_pre_hooks.clear()
            parallel.parallelize_module(block.norm, mesh["tensor"], split)
        parallel.parallelize_module(block, mesh["tensor"], plan)
    for part in (*blocks, model) if mode in ("fsdp2", "2d") else ():
        fully_shard(part, mesh=mesh["data"])
    return model


def own_rows(batch):
    if mode == "2d":
        return batch.chunk(2)[rank // (size // 2)]
    return batch if mode in ("", "tp", "sp", "by-hand-tp") else batch.chunk(size)[rank]


def clip(weights):
    if mode.startswith("fsdp1") and fault != "local-norm":
        model.clip_grad_norm_(CLIP)
        return
    norms = [each.grad.norm() for each in weights if each.grad is not None]
    norms = torch.stack([each.full_tensor() if hasattr(each, "full_tensor") else each for each in norms])
    for each in weights:
        if each.grad is not None:
            each.grad.mul_((CLIP / (norms.norm().item() + 1e-6)) if norms.norm() > CLIP else 1)


if mode:
    dist.init_process_group("gloo")
if os.environ.get("KERNEL") == "class":
    nn.LayerNorm = FastNorm
elif "KERNEL" in os.environ:
    nn.LayerNorm.forward = fast_norm
torch.manual_seed(0)
dtype = getattr(torch, options.dtype)
model = laid_out(nn.Sequential(nn.Linear(16, 32), Block(), Block(), nn.Linear(32, 4)).to(dtype))
weights = list(model.parameters())
if mode == "zero1":
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer = ZeroRedundancyOptimizer(weights, torch.optim.AdamW, lr=1e-2)
elif mode == "flat":
    flat = nn.Parameter(nn.utils.parameters_to_vector(weights).detach().chunk(size)[rank].clone())
    optimizer = torch.optim.AdamW([flat], 1e-2)
    collected = {}
    for weight in weights:
        weight.register_post_accumulate_grad_hook(lambda w: collected.update({w: w.grad}) or setattr(w, "grad", None))
else:
    optimizer = torch.optim.AdamW(weights, 1e-2, foreach=False)

for step in range(6):
    batch = own_rows(torch.randn(8, 4, 16, generator=torch.Generator().manual_seed(step)).to(dtype))
    parts = batch.chunk(2 if mode == "no_sync" else 1)
    for part in parts:
        is_unsynced = part is not parts[-1] or (fault == "unsynced" and mode == "no_sync")
        with model.no_sync() if is_unsynced else nullcontext():
            (functional.mse_loss(model(part), 3 * part[..., :4].sin()) / len(parts)).backward()
    if (step, rank) == (1, 1) and fault == "hang":
        time.sleep(1000)
    assert (step, rank, fault) != (1, 1, "raise"), "planted"
    for weight in weights[: -1 if fault == "unreduced" else None] if mode == "by-hand" else ():
        dist.all_reduce(weight.grad)
        weight.grad /= 1 if fault == "sum" else size
    if mode == "flat":
        dist.all_reduce(whole := torch.cat([collected[each].flatten() for each in weights]))
        flat.grad = whole.chunk(size)[rank] / size
    elif "CLIP" in os.environ:
        clip(weights)
    optimizer.step()
    optimizer.zero_grad()
    if mode == "flat":
        dist.all_gather_into_tensor(whole, flat.detach())
        for weight, values in zip(weights, whole.split([each.numel() for each in weights]), strict=True):
            weight.data.copy_(values.view_as(weight))
    print(f"step {step} of rank {rank}")
if mode:
    dist.destroy_process_group()
