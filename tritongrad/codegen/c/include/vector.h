/* A template: the operations on N lanes of T, named like `max_f32x16`, or `max_f32` for one lane.

   Every width gives the same bits, since backward may recompute in one what forward compared in
   another. The x86 builtins are only faster spellings of the portable code beside them. */

#if N == 1
#define LANES_OF(type) type
#define LANE(x, lane) (x)
#define CONVERT(x, type) ((type)(x))
#define TRUTH(comparison) (-(comparison))
#define AS(type, x) ({ __auto_type from = x; type to; __builtin_memcpy(&to, &from, sizeof to); to; })
#else
#define LANES_OF(type) JOIN(type, JOIN(x, N))
#define LANE(x, lane) (x)[lane]
#define CONVERT(x, type) __builtin_convertvector(x, type)
#define TRUTH(comparison) CONVERT(comparison, M)
#define AS(type, x) ((type)(x)) /* the same bits */
#endif

#define IS_FLOAT (JOIN(BITS_, T) < 0)
#if JOIN(BITS_, T) == 64 || JOIN(BITS_, T) == -64
#define BITS 64
#elif JOIN(BITS_, T) == 32 || JOIN(BITS_, T) == -32
#define BITS 32
#else
#define BITS JOIN(BITS_, T)
#endif

#define V LANES_OF(T)
#define I LANES_OF(JOIN(i, BITS)) /* what comparing two V gives */
#define U LANES_OF(JOIN(u, BITS))
#define M LANES_OF(i32) /* truth values, as kernels hold them */
#define F(name) JOIN(name##_, V)
#define EACH_LANE for (int lane = 0; lane < N; lane++)

INLINE V F(splat)(T x) { return x - (V){0}; }
INLINE V F(load)(const T *p) { return *(const V *)p; }
INLINE void F(store)(T *p, V x) { *(V *)p = x; }
INLINE V F(add)(V a, V b) { return a + b; }
INLINE V F(mul)(V a, V b) { return a * b; }
INLINE M F(eq)(V a, V b) { return TRUTH(a == b); }
INLINE M F(ne)(V a, V b) { return TRUTH(a != b); }
INLINE M F(lt)(V a, V b) { return TRUTH(a < b); }
INLINE M F(le)(V a, V b) { return TRUTH(a <= b); }

INLINE V F(blend)(I where, V a, V b) {
#if N == 1
    return where ? a : b;
#else
    return (V)((where & (I)a) | (~where & (I)b));
#endif
}

INLINE V F(select)(M where, V a, V b) { return F(blend)(CONVERT(where, I), a, b); }

INLINE int F(any)(I where) {
#if N * BITS == 512 && defined __AVX512DQ__
    return __builtin_ia32_cvtd2mask512((i32x16)where) != 0;
#elif N * BITS == 256 && defined __AVX__
    return __builtin_ia32_movmskps256((f32x8)where) != 0;
#elif N * BITS == 128 && BITS >= 32 && defined __SSE__
    return __builtin_ia32_movmskps((f32x4)where) != 0;
#else
    i64 found = 0;
    UNROLLED EACH_LANE found |= LANE(where, lane);
    return found != 0;
#endif
}

INLINE V F(iota)(T first) {
    V x = {0};
    UNROLLED EACH_LANE LANE(x, lane) = lane;
    return x + first;
}

/* The even lanes of `a` and then of `b`, or the odd ones. */
INLINE V F(alternate)(V a, V b, int odd) {
#if N > 1 && HAS(__builtin_shuffle)
    I lanes;
    UNROLLED EACH_LANE lanes[lane] = 2 * lane + odd;
    return __builtin_shuffle(a, b, lanes);
#else
    V x;
    UNROLLED EACH_LANE LANE(x, lane) = LANE(lane < N / 2 ? a : b, 2 * lane % N + odd);
    return x;
#endif
}

/* The lanes that are masked off touch no memory, and load as zeros. */
#if defined __SANITIZE_ADDRESS__ || BITS < 32 /* the sanitizer cannot see into a builtin */
#elif N * BITS == 512 && defined __AVX512DQ__
#define MASK(where) __builtin_ia32_cvtd2mask512((i32x16)where)
#define LOAD_WHERE(p, where) __builtin_ia32_loadups512_mask((void *)p, (f32x16){0}, MASK(where))
#define STORE_WHERE(p, x, where) __builtin_ia32_storeups512_mask((void *)p, (f32x16)x, MASK(where))
#elif N * BITS == 256 && defined __AVX__
#define LOAD_WHERE(p, where) __builtin_ia32_maskloadps256((void *)p, (i32x8)where)
#define STORE_WHERE(p, x, where) __builtin_ia32_maskstoreps256((void *)p, (i32x8)where, (f32x8)x)
#elif N * BITS == 128 && defined __AVX__
#define LOAD_WHERE(p, where) __builtin_ia32_maskloadps((void *)p, (i32x4)where)
#define STORE_WHERE(p, x, where) __builtin_ia32_maskstoreps((void *)p, (i32x4)where, (f32x4)x)
#endif

INLINE V F(load_where)(const T *p, M where) {
#ifdef LOAD_WHERE
    return (V)LOAD_WHERE(p, CONVERT(where, I));
#else
    if (!F(any)(CONVERT(~where, I))) return F(load)(p);
    T x[N];
    EACH_LANE x[lane] = LANE(where, lane) ? p[lane] : 0;
    return F(load)(x);
#endif
}

INLINE void F(store_where)(T *p, V x, M where) {
#if N * BITS < 512 || !defined STORE_WHERE /* AVX's masked store is slow on AMD's cores */
    if (!F(any)(CONVERT(~where, I))) return F(store)(p, x);
#endif
#ifdef STORE_WHERE
    STORE_WHERE(p, x, CONVERT(where, I));
#else
    EACH_LANE if (LANE(where, lane)) p[lane] = LANE(x, lane);
#endif
}

#if IS_FLOAT
#include "float.h"
#include "functions.h"
#include "dot.h"
#else
#include "integer.h"
#endif

#if N > 1
/* The totals of up to N vectors, one in each lane. Pairing the vectors as their lanes are paired
   makes each total cost about three instructions. */
INLINE V F(totals)(V (*combine)(V, V), V *xs, int count) {
    UNROLLED for (int width = N; width > 1; width /= 2) {
        UNROLLED for (int i = 0; i < width / 2; i++) {
            if (2 * i >= count) continue;
            const V a = xs[2 * i], b = xs[2 * i + (2 * i + 1 < count)];
            xs[i] = combine(F(alternate)(a, b, 0), F(alternate)(a, b, 1));
        }
        count = (count + 1) / 2;
    }
    return xs[0];
}

INLINE T F(total)(V (*combine)(V, V), const T *vector) {
    V x = F(load)(vector);
    return F(totals)(combine, &x, 1)[0];
}

/* Writes the total of each of `count` vectors, and garbage up to a multiple of N. */
INLINE void F(fold)(V (*combine)(V, V), T *out, const T *vectors, int count) {
    V xs[N];
    for (; count >= N; count -= N, out += N, vectors += N * N) {
        UNROLLED EACH_LANE xs[lane] = F(load)(vectors + lane * N);
        F(store)(out, F(totals)(combine, xs, N));
    }
    UNROLLED EACH_LANE xs[lane] = lane < count ? F(load)(vectors + lane * N) : (V){0};
    if (count) F(store)(out, F(totals)(combine, xs, count));
}
#endif

#undef LANES_OF
#undef LANE
#undef CONVERT
#undef TRUTH
#undef AS
#undef BITS
#undef MASK
#undef LOAD_WHERE
#undef STORE_WHERE
#undef T
#undef N
