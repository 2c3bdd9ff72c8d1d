// Four neighbouring elements for each thread. Only a negative number is ever exponentiated, so nothing overflows.
__global__ void sigmoid(const float* __restrict__ x, float* __restrict__ y, long long count) {
    const long long first = ((long long)blockIdx.x * blockDim.x + threadIdx.x) * 4;
    for (int step = 0; step < 4; ++step) {
        const long long i = first + step;
        if (i < count) {
            const float small = expf(-fabsf(x[i]));
            y[i] = (x[i] >= 0.0f ? 1.0f : small) / (1.0f + small);
        }
    }
}
