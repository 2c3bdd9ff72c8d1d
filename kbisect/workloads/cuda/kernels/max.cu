#include <math.h>

// Unlike fmaxf, and like torch, it keeps a NaN.
__device__ float larger(float a, float b) {
    return (a > b || a != a) ? a : b;
}

// The maximum of each row, by a warp for each.
__global__ void row_max(const float* __restrict__ x, float* __restrict__ y, int rows, int columns) {
    const int row = blockIdx.x * blockDim.y + threadIdx.y;
    if (row >= rows) return;
    float peak = -INFINITY;
    for (int i = threadIdx.x; i < columns; i += 32) {
        peak = larger(peak, x[(long long)row * columns + i]);
    }
    for (int distance = 16; distance > 0; distance >>= 1) {
        peak = larger(peak, __shfl_down_sync(0xffffffff, peak, distance));
    }
    if (threadIdx.x == 0) y[row] = peak;
}
