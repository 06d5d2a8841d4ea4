/* Part of vector.h: products of tiles. Every size is a constant where these are inlined. */

/* A block of `rows` by `vectors` of the product, summed in registers. */
INLINE void F(dot_block)(T *out, int columns, const T *a, int a_row, int a_step, const T *b,
                         int b_step, int b_column, int depth, int rows, int vectors) {
    V sums[32], row[32];
    UNROLLED for (int i = 0; i < rows * vectors; i++) sums[i] = K(0);
    for (int k = 0; k < depth; k++, a += a_step, b += b_step) {
        UNROLLED for (int j = 0; j < vectors; j++)
            row[j] = b_column == 1 ? F(load)(b + j * N)
                                   : F(load_strided)(b + j * N * b_column, b_column);
        UNROLLED for (int i = 0; i < rows * vectors; i++)
            sums[i] = F(fma)(K(a[i / vectors * a_row]), row[i % vectors], sums[i]);
    }
    UNROLLED for (int i = 0; i < rows * vectors; i++)
        F(store)(out + i / vectors * columns + i % vectors * N, sums[i]);
}

/* out[rows][columns] = a b, in blocks of `block_rows` by `block_vectors`, which divide it. */
INLINE void F(dot)(T *out, const T *a, int a_row, int a_step, const T *b, int b_step, int b_column,
                   int rows, int depth, int columns, int block_rows, int block_vectors) {
    for (int j = 0; j < columns; j += block_vectors * N)
        for (int i = 0; i < rows; i += block_rows)
            F(dot_block)(out + i * columns + j, columns, a + i * a_row, a_row, a_step,
                         b + j * b_column, b_step, b_column, depth, block_rows, block_vectors);
}
