// A block for each row. Warps add up their own squares, and meet in shared memory.
template <int WARPS>
__global__ void __launch_bounds__(WARPS * 32) rmsnorm(const float* __restrict__ x, const float* __restrict__ weight,
                                                      float* __restrict__ y, int columns, float eps) {
    __shared__ float of_warp[WARPS];
    const long long start = (long long)blockIdx.x * columns;

    float squares = 0.0f;
    for (int i = threadIdx.x; i < columns; i += blockDim.x) {
        squares += x[start + i] * x[start + i];
    }
    for (int mask = 1; mask < 32; mask <<= 1) {
        squares += __shfl_xor_sync(0xffffffff, squares, mask);
    }
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = squares;
    __syncthreads();

    float total = 0.0f;
    for (int warp = 0; warp < WARPS; ++warp) {
        total += of_warp[warp];
    }
    const float scale = rsqrtf(total / columns + eps);
    for (int i = threadIdx.x; i < columns; i += blockDim.x) {
        y[start + i] = x[start + i] * scale * weight[i];
    }
}
