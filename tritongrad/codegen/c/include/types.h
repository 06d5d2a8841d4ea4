/* Element types, and vectors of them. No system header is included: parsing them would take longer
   than compiling a kernel.

   A truth value is an i32 of all ones or all zeros, and a byte in a tensor. A half type is its
   bits, as a u16. */

#define INLINE static inline __attribute__((always_inline))
#define ALIGNED __attribute__((aligned(64)))
#define UNROLLED _Pragma("GCC unroll 32")
#define INFINITY __builtin_inf()
#define NAN __builtin_nan("")

#define PASTE(a, b) a##b
#define JOIN(a, b) PASTE(a, b)

#ifdef __has_builtin
#define HAS(builtin) __has_builtin(builtin) /* Clang expands no macro in its argument */
#else
#define HAS(builtin) 0
#endif

/* The bits in an x86 vector register. */
#if defined __AVX512DQ__
#define X86_BITS 512
#elif defined __AVX__
#define X86_BITS 256
#elif defined __SSE2__
#define X86_BITS 128
#else
#define X86_BITS 0
#endif

#define VECTOR(type, lanes) \
    typedef type type##x##lanes __attribute__((vector_size(sizeof(type) * lanes), aligned(1)))
#define ELEMENT(type, definition) \
    typedef definition type;      \
    VECTOR(type, 2);              \
    VECTOR(type, 4);              \
    VECTOR(type, 8);              \
    VECTOR(type, 16)

ELEMENT(f64, double);
ELEMENT(f32, float);
ELEMENT(i64, long long);
ELEMENT(i32, int);
ELEMENT(i16, short);
ELEMENT(i8, signed char);
ELEMENT(u64, unsigned long long);
ELEMENT(u32, unsigned);
ELEMENT(u16, unsigned short);
ELEMENT(u8, unsigned char);

/* b - a, or if that is large, a large i32 of its sign. */
INLINE i32 gap(i64 a, i64 b) {
    const u64 distance = a < b ? (u64)b - a : (u64)a - b;
    return (a < b ? 1 : -1) * (i32)(distance < 1 << 30 ? distance : 1 << 30);
}

/* For the preprocessor: each element's width, negated for a float. */
#define BITS_f64 -64
#define BITS_f32 -32
#define BITS_i64 64
#define BITS_i32 32
#define BITS_i16 16
#define BITS_u16 16
#define BITS_i8 8
#define BITS_u8 8
