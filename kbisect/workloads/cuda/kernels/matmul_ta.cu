// c (m by n) = the transpose of a (k by m) times b (k by n). Both tiles are read along their rows.
template <int TILE>
__global__ void matmul_ta(const float* __restrict__ a, const float* __restrict__ b, float* __restrict__ c,
                          int m, int n, int k) {
    __shared__ float of_a[TILE][TILE + 1];
    __shared__ float of_b[TILE][TILE + 1];
    const int top = blockIdx.y * TILE, side = blockIdx.x * TILE;
    const int across = threadIdx.x, down = threadIdx.y;

    float total = 0.0f;
    for (int tile = 0; tile * TILE < k; ++tile) {
        const long long depth = tile * TILE + down;
        of_a[down][across] = 0.0f;
        of_b[down][across] = 0.0f;
        if (depth < k) {
            if (top + across < m) of_a[down][across] = a[depth * m + top + across];
            if (side + across < n) of_b[down][across] = b[depth * n + side + across];
        }
        __syncthreads();
        float part = 0.0f;
        for (int i = 0; i < TILE; ++i) {
            part += of_a[i][down] * of_b[i][across];
        }
        total += part;
        __syncthreads();
    }
    if (top + down < m && side + across < n) {
        c[(long long)(top + down) * n + side + across] = total;
    }
}
