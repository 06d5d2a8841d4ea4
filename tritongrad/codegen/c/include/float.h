/* Part of vector.h: the floating-point operations whose results are exact, or correctly rounded. */

#undef BY_WIDTH
#undef LIBM
#undef NARROW_X86
#if BITS == 32
#define BY_WIDTH(single, double) single
#define LIBM(name) __builtin_##name##f
#else
#define BY_WIDTH(single, double) double
#define LIBM(name) __builtin_##name
#endif
#define FRACTION_BITS BY_WIDTH(23, 52)
#define EXPONENT_BIAS BY_WIDTH(127, 1023)
#define ALL_INTEGERS ((T)(1ll << FRACTION_BITS)) /* no larger number has a fraction */
#define X86(name, rest) JOIN(JOIN(__builtin_ia32_##name, BY_WIDTH(ps, pd)), rest)
#define AVX512(name, ...) X86(name, 512_mask)(__VA_ARGS__, 4) /* 4: round as usual */
#define HAS_AVX512(name) (N * BITS == 512 && X86_BITS == 512 && HAS(X86(name, 512_mask)))
#if N * BITS == 256 && X86_BITS >= 256
#define NARROW_X86(name) X86(name, 256)
#elif N * BITS == 128 && X86_BITS >= 128
#define NARROW_X86(name) X86(name, )
#endif
#define K(number) F(splat)(number)

INLINE V F(abs)(V x) { return AS(V, AS(U, x) & ~AS(U, K(-0.0))); }
INLINE V F(copysign)(V x, V sign) { return AS(V, AS(U, F(abs)(x)) | (AS(U, sign) & AS(U, K(-0.0)))); }

/* `x`, but no more, or no less, than `limit`. NaN stays NaN. */
#if HAS_AVX512(max)
INLINE V F(at_most)(V x, T limit) { return AVX512(min, K(limit), x, x, -1); }
INLINE V F(at_least)(V x, T limit) { return AVX512(max, K(limit), x, x, -1); }
INLINE V F(max)(V a, V b) { return AVX512(max, b, a, b, AVX512(cmp, b, b, 7, -1)); } /* 7: no NaN */
INLINE V F(min)(V a, V b) { return AVX512(min, b, a, b, AVX512(cmp, b, b, 7, -1)); }
#elif defined NARROW_X86
INLINE V F(at_most)(V x, T limit) { return NARROW_X86(min)(K(limit), x); }
INLINE V F(at_least)(V x, T limit) { return NARROW_X86(max)(K(limit), x); }
INLINE V F(max)(V a, V b) { return (V)((I)NARROW_X86(max)(b, a) | (b != b)); } /* all ones are NaN */
INLINE V F(min)(V a, V b) { return (V)((I)NARROW_X86(min)(b, a) | (b != b)); }
#else
INLINE V F(at_most)(V x, T limit) { return F(blend)(x > limit, K(limit), x); }
INLINE V F(at_least)(V x, T limit) { return F(blend)(x < limit, K(limit), x); }
INLINE V F(max)(V a, V b) { return F(blend)((b > a) | (b != b), b, a); }
INLINE V F(min)(V a, V b) { return F(blend)((b < a) | (b != b), b, a); }
#endif

INLINE V F(fma)(V a, V b, V c) {
#if HAS_AVX512(vfmadd)
    return AVX512(vfmadd, a, b, c, -1);
#elif defined NARROW_X86 && defined __FMA__ && HAS(X86(vfmadd, ))
    return NARROW_X86(vfmadd)(a, b, c);
#elif N * BITS == 128 && defined __aarch64__
    __asm__("fmla %0." BY_WIDTH("4s, %1.4s, %2.4s", "2d, %1.2d, %2.2d") : "+w"(c) : "w"(a), "w"(b));
    return c;
#else
    UNROLLED EACH_LANE LANE(c, lane) = LIBM(fma)(LANE(a, lane), LANE(b, lane), LANE(c, lane));
    return c;
#endif
}

INLINE V F(sqrt)(V x) {
#if HAS_AVX512(sqrt)
    return AVX512(sqrt, x, x, -1);
#elif defined NARROW_X86 && HAS(X86(sqrt, ))
    return NARROW_X86(sqrt)(x);
#else
    UNROLLED EACH_LANE LANE(x, lane) = LIBM(sqrt)(LANE(x, lane));
    return x;
#endif
}

/* Adding this rounds a small number to an integer, and leaves that in the low bits. */
#define ROUNDER ((T)1.5 * ALL_INTEGERS)
#define BIASED (ROUNDER + EXPONENT_BIAS) /* likewise, as an exponent's bits */

/* 2^n, given n + BIASED. It must be a normal number, or just too large. */
INLINE V F(power_of_two)(V biased) { return AS(V, AS(U, biased) << FRACTION_BITS); }

/* x * 2^n, given n + BIASED. Two factors reach both the subnormals and infinity. */
INLINE V F(scale)(V x, V biased) {
#if HAS_AVX512(scalef)
    return AVX512(scalef, x, biased - BIASED, x, -1);
#else
    const U both = AS(U, biased) + EXPONENT_BIAS, first = both >> 1;
    return x * AS(V, first << FRACTION_BITS) * AS(V, both - first << FRACTION_BITS);
#endif
}

INLINE V F(round)(V x) {
    const V a = F(abs)(x);
    return F(blend)(a < ALL_INTEGERS, F(copysign)(a + ALL_INTEGERS - ALL_INTEGERS, x), x);
}

INLINE V F(floor)(V x) { return F(blend)(F(round)(x) > x, F(round)(x) - 1, F(round)(x)); }
INLINE V F(ceil)(V x) { return -F(floor)(-x); }
INLINE V F(trunc)(V x) { return F(copysign)(F(floor)(F(abs)(x)), x); }

static inline V F(rem)(V a, V b) {
    EACH_LANE LANE(a, lane) = LIBM(fmod)(LANE(a, lane), LANE(b, lane));
    return a;
}

#if BITS == 32
#define HALF LANES_OF(u16)

INLINE V F(from_bf16)(HALF x) { return AS(V, CONVERT(x, U) << 16); }

INLINE HALF F(to_bf16)(V x) {
    const U bits = AS(U, F(blend)(x != x, K(NAN), x));
    return CONVERT((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, HALF);
}

/* Neither conversion computes with a subnormal float, which the CPU may be set to take for zero. */
#define HALF_BIAS (112u << 23) /* the difference between the two exponents' biases */

INLINE V F(from_f16)(HALF x) {
    const U bits = CONVERT(x, U), shifted = (bits & 0x7FFF) << 13;
    const V normal = AS(V, shifted + HALF_BIAS);
    /* A subnormal has been given a leading one of 2^-15, and half its fraction. */
    const V a = F(blend)(normal < 0x1p-14f, normal + normal - 0x1p-14f, normal);
    return F(copysign)(F(blend)(a >= 0x1p16f, AS(V, shifted | 0x7F800000), a), AS(V, bits << 16));
}

INLINE HALF F(to_f16)(V x) {
    /* Adding a number whose last place is the half's makes the hardware do the rounding. */
    const V a = F(at_most)(F(abs)(x), 0x1p16f);
    const V rounder = AS(V, AS(U, F(at_least)(a, 0x1p-14f)) & 0x7F800000) * 0x1p13f;
    const V rounded = F(blend)(x != x, K(0x1.8p16f), a + rounder - rounder);
    const V normal = F(blend)(rounded < 0x1p-14f, (rounded + 0x1p-14f) * 0.5f, rounded);
    return CONVERT((AS(U, normal) - HALF_BIAS) >> 13 | (AS(U, x) >> 16 & 0x8000), HALF);
}
#endif
