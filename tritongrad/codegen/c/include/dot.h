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
    for (i64 k = 0; b_column == 1 && k < depth; k++) /* in the order of memory */
        for (i64 j = 0; j < columns; j += width)
            for (i64 v = 0; v < width; v += N)
                F(store)(out + j * depth + k * width + v, F(load)(b + k * b_step + j + v));
    for (i64 j = 0; b_column != 1 && j < columns; j += N) {
        T *to = out + j / width * width * depth + j % width;
        const T *from = b + j * b_column;
        i64 k = 0;
        for (; k + N <= depth; k += N) F(transpose)(to + k * width, width, from + k, b_column);
        for (; k < depth; k++) EACH_LANE to[k * width + lane] = from[k + lane * b_column];
    }
}

/* The product of `height` rows and one panel, summed in registers. */
INLINE void F(dot_block)(T *out, i64 out_row, const T *a, i64 a_row, i64 a_step, const T *b,
                         i64 b_step, i64 depth, int height, int vectors) {
    V sums[32], row[8];
    UNROLLED for (int i = 0; i < height * vectors; i++) sums[i] = K(0);
    for (i64 k = 0; k < depth; k++, a += a_step, b += b_step) {
        UNROLLED for (int v = 0; v < vectors; v++) {
            row[v] = F(load)(b + v * N);
#if N * BITS >= 128 && N * BITS <= X86_BITS
            __asm__("" : "+v"(row[v])); /* or else GCC loads it again for each row */
#endif
        }
        UNROLLED for (int i = 0; i < height * vectors; i++)
            sums[i] = F(fma)(K(a[i / vectors * a_row]), row[i % vectors], sums[i]);
    }
    UNROLLED for (int i = 0; i < height * vectors; i++)
        F(store)(out + i / vectors * out_row + i % vectors * N, sums[i]);
}

/* out[rows][columns] = a b, in blocks of `height` by `vectors`. The last may have fewer rows. */
INLINE void F(dot)(T *out, const T *a, i64 a_row, i64 a_step, const T *b, i64 b_step, i64 b_panel,
                   int rows, int height, int depth, int columns, int vectors) {
    const int whole = rows / height * height;
    for (i64 j = 0; j < columns; j += vectors * N, b += b_panel) {
        for (i64 top = 0; top < whole; top += height)
            F(dot_block)(out + top * columns + j, columns, a + top * a_row, a_row, a_step, b, b_step,
                         depth, height, vectors);
        if (whole < rows)
            F(dot_block)(out + whole * columns + j, columns, a + whole * a_row, a_row, a_step, b,
                         b_step, depth, rows - whole, vectors);
    }
}
