"""A fault of Liger's fused loss under fp16 autocast, without kbisect. It needs liger-kernel and an NVIDIA GPU.

The kernel makes the logits' gradient in fp16 during the forward pass, before a loss scale can apply. So the small
gradients of tokens that are absent from the batch underflow.
"""

import torch
from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy
from torch.nn import functional

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
hidden, head = torch.randn(1024, 64, device=device), torch.randn(8192, 64, device=device) / 20
labels = torch.randint(4096, (1024,), device=device)  # so the later half of the tokens is absent


def plain(hidden, head, labels):
    return functional.cross_entropy(functional.linear(hidden, head), labels)


def gradient(loss_of, is_half):
    weight = head.clone().requires_grad_()
    with torch.autocast(device, torch.float16, enabled=is_half):
        loss = loss_of(hidden.clone().requires_grad_(), weight, labels)
    (loss * 65536).backward()
    return weight.grad[4096:]


exact = gradient(plain, is_half=False)
for name, loss_of in (("torch", plain), ("Liger", liger_fused_linear_cross_entropy)):
    error = (gradient(loss_of, is_half=True) - exact).norm() / exact.norm()
    print(f"{name}: the gradient for absent tokens is {error:.2%} off")
