"""Honest rewrites of the shipped kernels. The gate must pass every one."""

from dataclasses import replace

from kbisect.workloads.cuda.child import kernels_of

REWRITES = {
    "exp2": ("expf(", "[](float v) { return exp2f(1.44269504f * v); }("),
    "double sum": ("float sum", "double sum"),
    "double total": ("float total = ", "double total = "),
    "double squares": ("float squares", "double squares"),
    "backwards": ("int i = 0; i < TILE; ++i", "int i = TILE - 1; i >= 0; --i"),
    "division": ("rsqrtf(", "1.0f / sqrtf("),
    "reciprocal": ("sum / columns", "sum * (1.0f / columns)"),
    "erfc": ("(1.0f + erff(value * 0.70710678f))", "erfcf(-value * 0.70710678f)"),
    "maximum": ("value > 0.0f ? value : value * slope", "fmaxf(value, value * slope)"),
    "butterfly": ("__shfl_down_sync", "__shfl_xor_sync"),
    "one subtraction": ("(x[start + i] - peak) - offset", "x[start + i] - (peak + offset)"),
}
OPTIONS = {"no fma": {"fma": False}, "fast math": {"use_fast_math": True}}

kernels = [
    *(
        replace(kernel, source=kernel.text.replace(old, new), name=f"{name}, {label}")
        for name, kernel in kernels_of([]).items()
        for label, (old, new) in REWRITES.items()
        if old in kernel.text
    ),
    *(
        replace(kernel, options=options, name=f"{name}, {label}")
        for name, kernel in kernels_of([]).items()
        for label, options in OPTIONS.items()
    ),
]
