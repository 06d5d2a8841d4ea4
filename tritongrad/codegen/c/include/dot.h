/* Part of vector.h: products of tiles. Every size is a constant where these are inlined. */

/* Lays a matrix out as panels of `vectors` by `depth`, which a product then reads in order. */
INLINE void F(pack)(T *out, const T *b, i64 b_step, i64 b_column, int depth, int columns,
                    int vectors) {
    for (int j = 0; j < columns; j += vectors * N)
        for (int k = 0; k < depth; k++)
            for (int v = 0; v < vectors; v++, out += N) {
                const T *first = b + k * b_step + (j + v * N) * b_column;
                F(store)(out, b_column == 1 ? F(load)(first) : F(load_strided)(first, b_column));
            }
}

/* The product of `height` rows and one panel, summed in registers. */
INLINE void F(dot_block)(V *sums, const T *a, i64 a_row, i64 a_step, const T *panel, i64 depth,
                         int height, int vectors) {
    V row[8];
    UNROLLED for (int i = 0; i < height * vectors; i++) sums[i] = K(0);
    for (i64 k = 0; k < depth; k++, a += a_step, panel += vectors * N) {
        UNROLLED for (int v = 0; v < vectors; v++) row[v] = F(load)(panel + v * N);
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
