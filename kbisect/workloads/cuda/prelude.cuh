// NVRTC has no host headers. This stands for those that kernels commonly include.
// Types and limits are spelt as libcu++ spells them under NVRTC, so that its headers and CUB may define them again.
#pragma once

typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t, intptr_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t, uint;
typedef unsigned long long uint64_t, uintptr_t;
namespace std {
using ::int8_t, ::int16_t, ::int32_t, ::int64_t, ::intptr_t, ::size_t, ::ptrdiff_t;
using ::uint8_t, ::uint16_t, ::uint32_t, ::uint64_t, ::uintptr_t;
}

#include <cuda/std/cfloat>
#include <cuda/std/climits>
#include <cuda/std/cstdint>

// The libcu++ of CUDA 13.0 and earlier leaves these out.
#ifndef FLT_EPSILON
#define FLT_EPSILON 0x1p-23f
#define FLT_MIN 0x1p-126f
#define FLT_MAX 0x1.fffffep127f
#define DBL_EPSILON 0x1p-52
#define DBL_MIN 0x1p-1022
#define DBL_MAX 0x1.fffffffffffffp1023
#endif

#define KBISECT_INFINITY __builtin_bit_cast(float, 0x7f800000)
#define KBISECT_NAN __builtin_bit_cast(float, 0x7fc00000)
#define INFINITY KBISECT_INFINITY
#define HUGE_VALF INFINITY
#define HUGE_VAL ((double)INFINITY)
#define NAN KBISECT_NAN
#define M_E 2.7182818284590452354
#define M_LOG2E 1.4426950408889634074
#define M_LOG10E 0.43429448190325182765
#define M_LN2 0.69314718055994530942
#define M_LN10 2.30258509299404568402
#define M_PI 3.14159265358979323846
#define M_PI_2 1.57079632679489661923
#define M_PI_4 0.78539816339744830962
#define M_1_PI 0.31830988618379067154
#define M_2_PI 0.63661977236758134308
#define M_2_SQRTPI 1.12837916709551257390
#define M_SQRT2 1.41421356237309504880
#define M_SQRT1_2 0.70710678118654752440

// Its mangled name spells out a kernel's parameters, even for one that is extern "C".
template <class Kernel> __global__ void kbisect_signature() {}

// For mutants that lose precision.
__device__ inline float kbisect_round(float x, int lost) {
    return __int_as_float((__float_as_int(x) + (x == x ? 1 << (lost - 1) : 0)) >> lost << lost);
}
#define as_tf32(x) kbisect_round(x, 13)
#define as_bf16(x) kbisect_round(x, 16)
