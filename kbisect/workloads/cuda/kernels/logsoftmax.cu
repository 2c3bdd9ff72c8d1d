#include <math.h>

// A block for each row.
template <int BLOCK>
__global__ void __launch_bounds__(BLOCK) logsoftmax(const float* __restrict__ x, float* __restrict__ y, int columns) {
    __shared__ float partial[BLOCK];
    const int lane = threadIdx.x;
    const long long start = (long long)blockIdx.x * columns;

    float peak = -INFINITY;
    for (int i = lane; i < columns; i += BLOCK) {
        peak = fmaxf(peak, x[start + i]);
    }
    partial[lane] = peak;
    __syncthreads();
    for (int half = BLOCK / 2; half > 0; half >>= 1) {
        if (lane < half) {
            partial[lane] = fmaxf(partial[lane], partial[lane + half]);
        }
        __syncthreads();
    }
    peak = partial[0];
    __syncthreads();

    float sum = 0.0f;
    for (int i = lane; i < columns; i += BLOCK) {
        sum += expf(x[start + i] - peak);
    }
    partial[lane] = sum;
    __syncthreads();
    for (int half = BLOCK / 2; half > 0; half >>= 1) {
        if (lane < half) {
            partial[lane] += partial[lane + half];
        }
        __syncthreads();
    }

    const float offset = logf(partial[0]);
    for (int i = lane; i < columns; i += BLOCK) {
        y[start + i] = (x[start + i] - peak) - offset;
    }
}
