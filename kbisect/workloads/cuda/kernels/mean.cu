// The mean of each row, in two kernels: blocks add up slices of a row, and then a thread adds up the slices.
__device__ float warp_sum(float value) {
    for (int distance = 16; distance > 0; distance >>= 1) {
        value += __shfl_down_sync(0xffffffff, value, distance);
    }
    return value;
}

__global__ void __launch_bounds__(256) add_slices(const float* __restrict__ x, float* __restrict__ slices, int columns) {
    __shared__ float total;
    if (threadIdx.x == 0) total = 0.0f;
    __syncthreads();
    float sum = 0.0f;
    for (int i = blockIdx.y * blockDim.x + threadIdx.x; i < columns; i += gridDim.y * blockDim.x) {
        sum += x[(long long)blockIdx.x * columns + i];
    }
    sum = warp_sum(sum);
    if (threadIdx.x % 32 == 0) atomicAdd(&total, sum);
    __syncthreads();
    if (threadIdx.x == 0) slices[blockIdx.x * gridDim.y + blockIdx.y] = total;
}

__global__ void finish(const float* __restrict__ slices, float* __restrict__ y, int rows, int count, int columns) {
    const int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row < rows) {
        float sum = 0.0f;
        for (int i = 0; i < count; ++i) {
            sum += slices[row * count + i];
        }
        y[row] = sum / columns;
    }
}
