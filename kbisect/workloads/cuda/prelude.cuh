// NVRTC has no host headers. This stands for those that kernels commonly include.
#pragma once

typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long uint64_t;
typedef unsigned long uintptr_t;

#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)
#define FLT_MAX 3.402823466e+38f
#define FLT_MIN 1.175494351e-38f
#define FLT_EPSILON 1.192092896e-07f
#define DBL_MAX 1.7976931348623157e+308
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define M_PI 3.14159265358979323846
#define M_SQRT2 1.41421356237309504880
#define M_SQRT1_2 0.70710678118654752440
#define M_2_SQRTPI 1.12837916709551257390

// Its mangled name spells out a kernel's parameters, even for one that is extern "C".
template <class Kernel> __global__ void kbisect_signature() {}

// For mutants that lose precision.
__device__ inline float kbisect_round(float x, int lost) {
    return __int_as_float((__float_as_int(x) + (x == x ? 1 << (lost - 1) : 0)) >> lost << lost);
}
#define as_tf32(x) kbisect_round(x, 13)
#define as_bf16(x) kbisect_round(x, 16)
