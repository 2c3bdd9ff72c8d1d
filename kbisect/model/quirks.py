"""What kbisect knows of other libraries by name. All else is found by looking at what the code does."""

import os
from typing import Any

# vLLM and SGLang: a module has a plain method beside its kernels, and keeps the one that it has picked.
NATIVE_FORWARD, PICKED_FORWARD = "forward_native", "_forward_method"
# transformers: a patch function may edit a module's settings, and loading leaves a mark on each module.
SETTINGS_ATTRIBUTE, LOADING_MARKS = "config", {"_is_hf_initialized"}
# transformers and tiktoken: beside `decode`, a tokenizer's class has one of these.
VOCABULARY_SIZES = ("vocab_size", "n_vocab")
# torch's compiler, DDP and FSDP: these packages' modules only wrap a whole model.
WRAPPER_PACKAGES = ("torch._dynamo", "torch.nn.parallel", "torch.distributed")
# torch: code of these packages moves tensors between ranks, and the last does so round each module that it has sharded.
DISTRIBUTED_PACKAGE, FSDP_PACKAGE = "torch.distributed", "torch.distributed.fsdp"
# GradScaler: it sets these on a fused optimizer, which then skips the step, or unscales its gradients, by itself.
SCALER_MARK, SCALE_MARK = "found_inf", "grad_scale"
# torchrun and gloo: what a launcher says of its ranks, and what a rank says when another has died.
ECHOES = (
    r"ChildFailedError|SignalException|Connection (?:closed|reset) by peer|remote process exited|pair\.cc.*Broken pipe"
)
# Triton: the classes that launch a kernel live here, and this module has its autotuner.
TRITON_RUNTIME, TRITON_AUTOTUNER = "triton.runtime.", "triton.runtime.autotuner"
TRITON_KERNELS = (("triton.runtime.jit", "JITFunction"), ("triton.runtime.interpreter", "InterpretedFunction"))
TRITON_WRAPPERS = ((TRITON_AUTOTUNER, "Autotuner"), (TRITON_AUTOTUNER, "Heuristics"))
# Compilers: an exception of these modules, or one that passes through these files, is a compile error.
COMPILER_MODULES = ("torch._dynamo", "torch._inductor", "triton.compiler", "triton.runtime.errors")
COMPILER_FILES = ("/torch/_dynamo/convert_frame.py", "/torch/utils/cpp_extension.py", "/triton/compiler/")
# Allocators and GPU drivers say what has happened only in words.
MEMORY_WORDS = ("out of memory", "can't allocate memory", "not enough memory", "std::bad_alloc", "_ALLOC_FAILED")
DEVICE_WORDS = ("CUDA error", "HIP error", "Triton Error [CUDA]", "CUDA_ERROR_", "CUBLAS_STATUS_", "CUDNN_STATUS_")
# Inductor and tokenizers start pools of threads unless told not to. jemalloc's thread survives a fork.
NO_THREAD_POOLS = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
FORK_AWARE_THREADS = {"jemalloc_bg_thd"}
# transformers: each of these classes has a method that picks a layer's fast path by name, and is given its plain one.
ATTENTION_PICKER = ("transformers.modeling_utils", "AttentionInterface")
EXPERTS_PICKER = ("transformers.integrations.moe", "ExpertsInterface")
PICKING_METHOD, STOCK_PATHS = "get_interface", ("sdpa", "auto", "grouped_mm", "batched_mm")  # those are plain torch
# transformers: a function that prefers an installed package's kernel has that, and its own code, in these cells.
MODELS_PACKAGE, PACKAGES_KERNEL, PLAIN_FUNCTION = "transformers.models.", "implementation", "torch_function"
# pytest names the running test in this variable.
TEST_VARIABLE = "PYTEST_CURRENT_TEST"


def running_test() -> str:
    """Returns the id of the test that pytest is running in this process, or ""."""
    return os.environ.get(TEST_VARIABLE, "").rpartition(" ")[0]


def is_triton_kernel(value: Any) -> bool:
    """Tells whether this is a Triton kernel, or an autotuner round one."""
    is_tritons = any(str(each.__module__).startswith("triton.") for each in type(value).__mro__)
    return is_tritons and "fn" in getattr(value, "__dict__", {})


def is_sharded(tensor: Any) -> bool:
    """Tells whether this is a DTensor, of which each rank holds a part."""
    return hasattr(tensor, "full_tensor")
