/* Part of vector.h: products of tiles. Every size is a constant where these are inlined. */

/* Writes the transpose of an N by N block, whose rows are `stride` apart. */
INLINE void F(transpose)(T *out, i64 out_stride, const T *block, i64 stride) {
    V rows[N], next[N];
    UNROLLED EACH_LANE rows[lane] = F(load)(block + lane * stride);
    UNROLLED for (int width = N; width > 1; width /= 2) {
        UNROLLED EACH_LANE
            next[lane] = F(alternate)(rows[2 * lane % N], rows[(2 * lane + 1) % N], 2 * lane / N);
        UNROLLED EACH_LANE rows[lane] = next[lane];
    }
    UNROLLED EACH_LANE F(store)(out + lane * out_stride, rows[lane]);
}

/* Lays a matrix out as panels of `depth` by `vectors`, which a product then reads in order.
   One of its strides is 1. */
static __attribute__((noinline, unused)) void F(pack)(T *out, const T *b, i64 b_step, i64 b_column,
                                                      i64 depth, i64 columns, i64 vectors) {
    const i64 width = vectors * N;
    for (i64 j = 0; j < columns; j += N) {
        T *to = out + j / width * width * depth + j % width;
        const T *from = b + j * b_column;
        i64 k = 0;
        for (; b_column == 1 && k < depth; k++) F(store)(to + k * width, F(load)(from + k * b_step));
        for (; k + N <= depth; k += N) F(transpose)(to + k * width, width, from + k, b_column);
        for (; k < depth; k++) EACH_LANE to[k * width + lane] = from[k + lane * b_column];
    }
}

/* The product of `height` rows and one panel, summed in registers. */
INLINE void F(dot_block)(V *sums, const T *a, i64 a_row, i64 a_step, const T *panel, i64 depth,
                         int height, int vectors) {
    V row[8];
    UNROLLED for (int i = 0; i < height * vectors; i++) sums[i] = K(0);
    for (i64 k = 0; k < depth; k++, a += a_step, panel += vectors * N) {
        UNROLLED for (int v = 0; v < vectors; v++) {
            row[v] = F(load)(panel + v * N);
#if N * BITS >= 128 && defined __x86_64__
            __asm__("" : "+v"(row[v])); /* or else GCC loads it again for each row */
#endif
        }
        UNROLLED for (int i = 0; i < height * vectors; i++)
            sums[i] = F(fma)(K(a[i / vectors * a_row]), row[i % vectors], sums[i]);
    }
}

/* out[rows][columns] = a b, in blocks of `height` by `vectors`, which divide it. */
INLINE void F(dot)(T *out, const T *a, int a_row, int a_step, const T *panels, int rows, int height,
                   int depth, int columns, int vectors) {
    V sums[32];
    for (int j = 0; j < columns; j += vectors * N)
        for (int top = 0; top < rows; top += height) {
            F(dot_block)(sums, a + top * a_row, a_row, a_step, panels + j * depth, depth, height, vectors);
            UNROLLED for (int i = 0; i < height * vectors; i++)
                F(store)(out + (top + i / vectors) * columns + j + i % vectors * N, sums[i]);
        }
}
