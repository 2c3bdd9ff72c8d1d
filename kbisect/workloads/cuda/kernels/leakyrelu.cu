extern "C" __global__ void leakyrelu(const float* __restrict__ x, float* __restrict__ y, long long count, float slope) {
    const long long stride = (long long)gridDim.x * blockDim.x;
    for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += stride) {
        const float value = x[i];
        y[i] = value > 0.0f ? value : value * slope;
    }
}
