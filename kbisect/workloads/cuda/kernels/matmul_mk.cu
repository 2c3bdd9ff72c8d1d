// c (m by n) = a (m by k) times b (k by n), in square tiles.
template <int TILE>
__global__ void matmul_mk(const float* __restrict__ a, const float* __restrict__ b, float* __restrict__ c,
                          int m, int n, int k) {
    __shared__ float left[TILE][TILE];
    __shared__ float right[TILE][TILE];
    const int x = threadIdx.x, y = threadIdx.y;
    const long long row = blockIdx.y * TILE + y;
    const long long column = blockIdx.x * TILE + x;

    float sum = 0.0f;
    for (long long first = 0; first < k; first += TILE) {
        left[y][x] = (row < m && first + x < k) ? a[row * k + first + x] : 0.0f;
        right[y][x] = (first + y < k && column < n) ? b[(first + y) * n + column] : 0.0f;
        __syncthreads();
        for (int i = 0; i < TILE; ++i) {
            sum += left[y][i] * right[i][x];
        }
        __syncthreads();
    }
    if (row < m && column < n) {
        c[row * n + column] = sum;
    }
}
