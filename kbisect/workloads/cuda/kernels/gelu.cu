// The exact form, by the error function.
template <typename T>
__global__ void __launch_bounds__(256) gelu(const T* __restrict__ x, T* __restrict__ y, long long count) {
    const long long stride = (long long)gridDim.x * blockDim.x;
    for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += stride) {
        const float value = x[i];
        y[i] = 0.5f * value * (1.0f + erff(value * 0.70710678f));
    }
}
