/* Part of vector.h: integer operations. None may trap, since padded lanes hold garbage. */

INLINE V F(max)(V a, V b) { return F(blend)(b > a, b, a); }
INLINE V F(min)(V a, V b) { return F(blend)(b < a, b, a); }
INLINE V F(abs)(V x) { return F(blend)(x < 0, -x, x); }

INLINE V F(quot)(V a, V b) {
    const I overflows = (b < 0) & (b == (T)-1);
    return F(blend)(overflows, -a, a / F(blend)(overflows | (b == 0), F(splat)(1), b));
}

INLINE V F(rem)(V a, V b) { return a - F(quot)(a, b) * b; }

/* As in torch, a count that is negative or too large shifts every bit out. */
INLINE V F(shl)(V a, V b) {
    return F(blend)((U)b < BITS, (V)((U)a << ((U)b & (BITS - 1))), F(splat)(0));
}

INLINE V F(shr)(V a, V b) {
    return F(blend)((U)b < BITS, a >> (b & (BITS - 1)), a >> (BITS - 1) >> 1);
}

#if BITS == 64
/* SplitMix64, as in the reference interpreter. */
INLINE V F(hash)(V key, V counter) {
    U z = (U)key + (U)(counter + 1) * 0x9E3779B97F4A7C15;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return (V)(z ^ z >> 31);
}
#elif BITS == 32
/* Truth values from and to a tensor's bytes. GCC vectorises a conversion only one width at a time. */
INLINE M F(from_bytes)(LANES_OF(u8) x) { return TRUTH(CONVERT(CONVERT(x, LANES_OF(i16)), M) != 0); }
INLINE LANES_OF(u8) F(to_bytes)(M x) { return CONVERT(CONVERT(x & 1, LANES_OF(i16)), LANES_OF(u8)); }
#endif
