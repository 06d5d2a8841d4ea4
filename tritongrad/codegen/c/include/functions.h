/* Part of vector.h: the elementary functions, to within a few units in the last place.

   Each reduces its argument to a short interval, and evaluates a polynomial there. The coefficients
   are Chebyshev fits (mpmath.chebyfit) of the function named above them, highest power first. */

/* In pairs of terms, which halves the wait for the result. */
INLINE V F(horner)(V x, const T *coefficients, int count) {
    V total = K(coefficients[0]);
    if (count % 2 == 0) total = F(fma)(total, x, K(coefficients[1]));
    UNROLLED for (int i = 2 - count % 2; i < count; i += 2)
        total = F(fma)(total, x * x, F(fma)(K(coefficients[i]), x, K(coefficients[i + 1])));
    return total;
}

#define LIST(...) __VA_ARGS__
#define TERMS(list) ((const T[]){LIST list})
#define HORNER(x, list) F(horner)(x, TERMS(list), sizeof TERMS(list) / sizeof(T))
#define POLYNOMIAL(x, single, double) HORNER(x, BY_WIDTH(single, double))
#define LN2 0.6931471805599453
#define LN2_REST BY_WIDTH(-1.9046542e-09, 2.3190468138462996e-17)
#define LOG2_E 1.4426950408889634
#define HALF_PI 1.5707963267948966
#define HALF_PI_REST BY_WIDTH(-4.371139e-08, 6.123233995736766e-17)

/* (e^r - 1 - r) / r^2, for |r| <= ln(2) / 2 */
INLINE V F(exp_tail)(V r) {
    return POLYNOMIAL(r, (0.001392625, 0.008363233, 0.041666552, 0.16666576, 0.5),
        (2.09147553258932e-09, 2.5105312729622103e-08, 2.755727347871858e-07, 2.755725517000089e-06,
         2.480158732567746e-05, 0.0001984126987500228, 0.0013888888888883711, 0.008333333333326084,
         0.04166666666666667, 0.1666666666666667, 0.5));
}

/* x = n ln(2) + r. Returns r, and n + `bias`. */
INLINE V F(split_exp)(V x, T bias, V *biased) {
    const V n = (*biased = F(fma)(x, K(LOG2_E), K(bias))) - bias;
    return F(fma)(n, K(-LN2_REST), F(fma)(n, K(-LN2), x));
}

INLINE V F(small_expm1)(V r) { return F(fma)(F(exp_tail)(r), r * r, r); }
INLINE V F(small_exp)(V r) { return F(small_expm1)(r) + 1; }
INLINE V F(between)(V x, T low, T high) { return F(at_least)(F(at_most)(x, high), low); }

INLINE V F(exp)(V x) {
    V n, r;
#if !HAS_AVX512(scalef) /* Almost always the result is a normal number, which takes a third less. */
    if (__builtin_expect(!F(any)(AS(I, F(abs)(x)) > AS(I, K(BY_WIDTH(86, 707)))), 1)) {
        r = F(split_exp)(x, BIASED, &n);
        return F(fma)(F(small_expm1)(r), F(power_of_two)(n), F(power_of_two)(n));
    }
#endif
    r = F(split_exp)(F(between)(x, BY_WIDTH(-105, -746), BY_WIDTH(89, 710)), BIASED, &n);
    return F(scale)(F(small_exp)(r), n);
}

INLINE V F(exp2)(V x) {
    x = F(between)(x, BY_WIDTH(-151, -1076), BY_WIDTH(129, 1025));
    const V n = x + BIASED;
    return F(scale)(F(small_exp)((x - (n - BIASED)) * (T)LN2), n);
}

/* For |x| <= 40. */
INLINE V F(moderate_expm1)(V x) {
    V n, r = F(split_exp)(x, BIASED, &n), power = F(power_of_two)(n);
    return F(fma)(F(small_expm1)(r), power, power - 1);
}

static inline V F(expm1)(V x) {
    const V y = F(moderate_expm1)(F(between)(x, -40, 40));
    return F(blend)(x > 40, F(exp)(x), F(copysign)(y, x));
}

/* Half of e^-x is finite for as long as it matters, so it needs only one power of two. */
INLINE V F(sigmoid)(V x) {
    V n, r = F(split_exp)(F(between)(-x, -40, BY_WIDTH(89, 710)), BIASED - 1, &n);
    return 1 / F(fma)(F(fma)(F(small_expm1)(r), K(2), K(2)), F(power_of_two)(n), K(1));
}

INLINE V F(rsqrt)(V x) { return 1 / F(sqrt)(x); }

INLINE V F(tanh)(V x) {
    const V a = F(at_most)(F(abs)(x), 20), t = F(moderate_expm1)(a + a);
    return F(copysign)(t / (t + 2), x);
}

/* e^a / 2, which is finite for longer than e^a. */
INLINE V F(half_exp)(V a) {
    V n, r = F(split_exp)(F(at_most)(a, BY_WIDTH(90, 711)), BIASED - 1, &n);
    return F(scale)(F(small_exp)(r), n);
}

static inline V F(sinh)(V x) {
    const V a = F(abs)(x), t = F(moderate_expm1)(F(at_most)(a, 40));
    return F(copysign)(F(blend)(a > 40, F(half_exp)(a), (t + t / (t + 1)) / 2), x);
}

static inline V F(cosh)(V x) {
    const V half = F(half_exp)(F(abs)(x));
    return half + (T)0.25 / half;
}

/* x = 2^n (1 + f), with 1 + f within a factor of sqrt(2) of 1. Returns f. */
INLINE V F(split_log)(V x, V *n) {
    const I is_tiny = x < (T)0x1p-100;
    const I bits = AS(I, F(blend)(is_tiny, x * (T)0x1p64, x));
    const I exponent = (bits - AS(I, K(0.7071067811865476))) >> FRACTION_BITS;
    *n = AS(V, exponent + AS(I, K(ROUNDER))) - F(blend)(is_tiny, K(ROUNDER + 64), K(ROUNDER));
    return AS(V, (U)bits - ((U)exponent << FRACTION_BITS)) - 1;
}

/* ln(1 + f) = 2 atanh(s), by (2 atanh(s) - 2s) / s^3 in s^2 */
INLINE V F(small_log1p)(V f) {
    const V s = f / (f + 2), u = s * s;
    const V tail = POLYNOMIAL(u, (0.29580986, 0.3998876, 0.66666687),
        (0.14617807153417325, 0.15331611722055008, 0.1818289243253687, 0.22222211089379496,
         0.28571428626253836, 0.3999999999989889, 0.666666666666667));
    return F(fma)(s, F(fma)(u, tail, -f), f);
}

/* `y` where x is positive and finite, and else any logarithm of x. */
INLINE V F(log_limits)(V x, V y) {
    const V limit = F(blend)(x == 0, K(-INFINITY), F(blend)(x < 0, K(NAN), x));
    return F(blend)((x > 0) & (x < (T)INFINITY), y, limit);
}

INLINE V F(log)(V x) {
    V n, y = F(small_log1p)(F(split_log)(x, &n));
    return F(log_limits)(x, F(fma)(n, K(LN2), F(fma)(n, K(LN2_REST), y)));
}

static inline V F(log2)(V x) {
    V n, y = F(small_log1p)(F(split_log)(x, &n));
    return F(log_limits)(x, F(fma)(y, K(LOG2_E), n));
}

static inline V F(log10)(V x) {
    V n, y = F(small_log1p)(F(split_log)(x, &n));
    y = F(fma)(n, K(BY_WIDTH(-1.4320989e-08, -2.8037281277851704e-18)), y * (T)0.4342944819032518);
    return F(log_limits)(x, F(fma)(n, K(0.3010299956639812), y));
}

INLINE V F(log1p)(V x) {
    const V sum = 1 + x, lost = x - (sum - 1);
    const V y = F(log)(sum) + F(blend)((sum > 0) & (sum < (T)INFINITY), lost / sum, K(0));
    return F(blend)(sum == 1, x, y);
}

static inline V F(asinh)(V x) {
    const V a = F(abs)(x), near = a + a * (a / (1 + F(sqrt)(1 + a * a)));
    const I is_far = a > (T)0x1p30;
    return F(copysign)(F(log1p)(F(blend)(is_far, a, near)) + F(blend)(is_far, K(LN2), K(0))
                       - F(blend)(is_far, 1 / a, K(0)), x);
}

static inline V F(acosh)(V x) {
    const I is_far = x > (T)0x1p30;
    const V t = x - 1, y = F(log1p)(F(blend)(is_far, t, t + F(sqrt)(t * (t + 2))));
    return F(blend)(x < 1, K(NAN), y + F(blend)(is_far, K(LN2), K(0)));
}

static inline V F(atanh)(V x) {
    const V a = F(abs)(x);
    return F(copysign)(F(log1p)((a + a) / (1 - a)) / 2, x);
}

/* sin(x + turns pi / 2), for |x| <= TRIGONOMETRIC_LIMIT */
#define TRIGONOMETRIC_LIMIT ((T)BY_WIDTH(1e5, 1e9))
INLINE V F(shifted_sin)(V x, int turns) {
    const V rounded = F(fma)(x, K(1 / HALF_PI), K(ROUNDER)), n = rounded - ROUNDER;
    V r = F(fma)(n, K(-HALF_PI_REST), F(fma)(n, K(-HALF_PI), x));
    r = F(fma)(n, K(BY_WIDTH(1.7151245e-15, 1.4973849048591698e-33)), r);
    const V u = r * r;
    /* (sin r - r) / r^3 and (cos r - 1) / r^2, in r^2 */
    const V sine = F(fma)(r * u, POLYNOMIAL(u, (-0.00019577722, 0.0083327005, -0.16666664),
        (1.5912461499839467e-10, -2.505105158684691e-08, 2.7557315709635293e-06,
         -0.00019841269835985584, 0.008333333333330428, -0.16666666666666663)), r);
    const V cosine = F(fma)(u, POLYNOMIAL(u, (2.4450232e-05, -0.0013887483, 0.04166665, -0.5),
        (-1.136386615384583e-11, 2.0875815217557377e-09, -2.755731510594113e-07,
         2.4801587292340917e-05, -0.0013888888888879001, 0.04166666666666663, -0.5)), K(1));
    const U quadrant = AS(U, rounded) + turns;
    const V y = F(blend)((quadrant & 1) != 0, cosine, F(blend)(x == 0, x, sine));
    return AS(V, AS(U, y) ^ (quadrant & 2) << (BITS - 2));
}

/* The rare lanes `where` the vector code is not enough go to the C library. */
#define EXCEPT(y, where, call)                                 \
    ({                                                         \
        V result = y;                                          \
        const I rare = where;                                  \
        if (__builtin_expect(F(any)(rare), 0))                 \
            EACH_LANE if (LANE(rare, lane)) LANE(result, lane) = call; \
        result;                                                \
    })
#define TRIGONOMETRIC(name, y) \
    EXCEPT(y, F(abs)(x) > TRIGONOMETRIC_LIMIT, LIBM(name)(LANE(x, lane)))

static inline V F(sin)(V x) { return TRIGONOMETRIC(sin, F(shifted_sin)(x, 0)); }
static inline V F(cos)(V x) { return TRIGONOMETRIC(cos, F(shifted_sin)(x, 1)); }
static inline V F(tan)(V x) { return TRIGONOMETRIC(tan, F(shifted_sin)(x, 0) / F(shifted_sin)(x, 1)); }

/* The angle of the point (x, y) in the first quadrant, by (atan r - r) / r^3 in r^2 */
INLINE V F(angle)(V y, V x) {
    const I is_steep = y > x;
    const V r = F(blend)(is_steep, x, y) / F(blend)(is_steep, y, x), u = r * r;
    const V angle = F(fma)(r * u, POLYNOMIAL(u,
        (-0.0023869972, 0.013507771, -0.03587154, 0.06250169, -0.0865688, 0.110337645, -0.14278568,
         0.1999974, -0.3333333),
        (1.806195461861215e-05, -0.00019996189377901382, 0.0010496035084968515,
         -0.0034958859739163094, 0.008368931178450162, -0.015535152475414177, 0.023696731580048622,
         -0.031277189066996385, 0.03749486812535247, -0.04260356632601652, 0.04737749579527779,
         -0.052579733342841106, 0.05881506877793656, -0.06666564699289104, 0.07692298971033217,
         -0.09090908590891934, 0.11111111093490827, -0.14285714285384132, 0.1999999999999753,
         -0.3333333333333333)), r);
    return F(blend)(is_steep, (T)HALF_PI + ((T)HALF_PI_REST - angle), angle);
}

static inline V F(atan)(V x) { return F(copysign)(F(angle)(F(abs)(x), K(1)), x); }
static inline V F(acos)(V x) { return 2 * F(angle)(F(sqrt)(1 - x), F(sqrt)(1 + x)); }

static inline V F(asin)(V x) {
    return F(copysign)(F(angle)(F(abs)(x), F(sqrt)(F(fma)(-x, x, K(1)))), x);
}

static inline V F(atan2)(V y, V x) {
    const V a = F(angle)(F(abs)(y), F(abs)(x));
    const V angle = F(copysign)(F(blend)(AS(I, x) < 0, 2 * (T)HALF_PI - a, a), y);
    return EXCEPT(angle, a != a, LIBM(atan2)(LANE(y, lane), LANE(x, lane)));
}

/* erfc(a) for a >= 0, by erfc(a) e^(a^2) (a + 2) in (a - 2) / (a + 2) */
INLINE V F(positive_erfc)(V a) {
    a = F(at_most)(a, BY_WIDTH(10.1, 27.3));
    const V inverse = 1 / (a + 2), square = a * a;
    const V y = inverse * POLYNOMIAL((a - 2) * inverse,
        (6.372179e-05, 3.8545204e-05, -0.0005879974, -0.0008226514, 0.0030616885, 0.006472252,
         -0.021505715, -0.03644125, 0.27947178, -0.68716073, 1.0215827),
        (6.593916795101461e-10, -5.226388196195927e-10, -1.1294856606286081e-08,
         -1.3286998484477871e-08, 4.1263701128202426e-08, 1.1037641448323303e-07,
         1.6483405235401884e-08, -3.202936858813846e-07, -5.860268648551429e-07,
         -2.9987020707351683e-09, 2.009252434362291e-06, 3.6469404007437256e-06,
         -1.1280883078920484e-06, -1.6122101080950555e-05, -2.1695582459272703e-05,
         3.414917619698355e-05, 0.0001444706294411073, 3.437139455528928e-05,
         -0.0006630734898548903, -0.000837296058692126, 0.003090612057955747, 0.006479185067543396,
         -0.02151066188943496, -0.03644223150687425, 0.27947209255605393, -0.6871606844138106,
         1.021582705242023));
    return F(exp)(-square) * F(fma)(y, F(fma)(-a, a, square), y); /* with what `square` lost */
}

static inline V F(erfc)(V x) {
    const V y = F(positive_erfc)(F(abs)(x));
    return F(blend)(x < 0, 2 - y, F(blend)(x == 0, K(1), y));
}

/* Near zero, by erf(x) / x - 1 in x^2 */
static inline V F(erf)(V x) {
    const V near = F(fma)(x, POLYNOMIAL(x * x,
        (7.875875e-05, -0.00080168643, 0.0051890872, -0.026854211, 0.11283594, -0.37612626,
         0.12837917),
        (-7.795898827002142e-10, 1.3720064546777686e-08, -1.6208483801871705e-07,
         1.6447424703317362e-06, -1.492473690741966e-05, 0.00012055294904839707,
         -0.0008548325975389692, 0.0052239776071164225, -0.02686617064323777, 0.11283791670945006,
         -0.37612638903183543, 0.12837916709551256)), x);
    return F(blend)(F(abs)(x) < 1, near, F(copysign)(1 - F(positive_erfc)(F(abs)(x)), x));
}

/* By erfinv(x) / x in w = -ln(1 - x^2) up to w = 6, and from there on in sqrt(w) */
static inline V F(erfinv)(V x) {
    const V w = -F(log)((1 - x) * (1 + x));
    const V middle = POLYNOMIAL(w - 3,
        (7.07942e-10, -5.4366587e-09, -2.0165098e-08, 4.476903e-07, -1.7616682e-06, -1.2704025e-05,
         0.0001950831, -0.0008362043, -0.005738145, 0.24163042, 1.623542),
        (4.3365108728076584e-21, -1.0208579184069643e-20, -3.916147418354864e-19,
         2.0411289874716924e-18, 1.2874404438465058e-17, -1.62547328079684e-16,
         2.7405937576493665e-16, 6.339002394406591e-15, -5.292972044721015e-14,
         6.190781479406349e-15, 2.6989652309090837e-12, -1.7328538731928835e-11,
         -3.1425551279949383e-11, 1.1107974232037305e-09, -5.4671789842189004e-09,
         -2.368872626492295e-08, 4.4998542545718333e-07, -1.7480020967030342e-06,
         -1.2716422638720585e-05, 0.00019506132441372799, -0.0008361817769093166,
         -0.005738135221005968, 0.24163040416615827, 1.6235420064648298));
    const V tail = POLYNOMIAL(F(sqrt)(w) - BY_WIDTH(3, 4),
        (-5.4922333e-05, -0.0001406107, 0.001342257, -0.003518141, 0.0057116495, -0.007652829,
         0.009443859, 1.0016757, 2.8329768),
        (1.3748468696870518e-15, -1.1414318546714135e-14, 1.0334885553652003e-14,
         1.8705601405720222e-13, -7.418868694397166e-13, 5.048671577821948e-13,
         3.5252491380600474e-12, -1.555118439536318e-11, 4.7243189939020817e-11,
         -8.626570427280144e-11, -1.364977871348726e-10, 1.4978326444591391e-09,
         -4.695236709633436e-09, 5.52853071934939e-09, 1.497592144421159e-08, -9.36552488581378e-08,
         2.390994793312287e-07, -2.747935095594206e-07, -4.158085788604923e-07,
         3.0148235938298626e-06, -8.8796076319664e-06, 1.8672097316674037e-05,
         -3.2549187239381446e-05, 5.5674948093127914e-05, -0.0001178647903427595,
         0.00032095504431876973, -0.0008689918051789805, 0.001259847267082889, 1.0094932532454242,
         3.839783797411554));
    return x * F(blend)(w < 6, middle, F(blend)(w == (T)INFINITY, w, tail));
}

/* a + b, with the rounding error added to `error`. It needs |a| >= |b|, or a = 0. */
INLINE V F(exact_sum)(V a, V b, V *error) {
    const V sum = a + b;
    *error += b - (sum - a);
    return sum;
}

/* e^(y ln x). The exponential magnifies errors in ln x, so that is held as two numbers. Those are
   enough for |y ln x| <= 16. */
static inline V F(pow)(V x, V y) {
    V n, f = F(split_log)(x, &n), rest = K(0);
    const V denominator = F(exact_sum)(K(2), f, &rest), s = f / denominator, u = s * s;
    const V s_rest = (F(fma)(-s, denominator, f) - s * rest) / denominator;
    const V tail = s * u * POLYNOMIAL(u, (2 / 9., 2 / 7., 2 / 5., 2 / 3.),
        (2 / 21., 2 / 19., 2 / 17., 2 / 15., 2 / 13., 2 / 11., 2 / 9., 2 / 7., 2 / 5., 2 / 3.));
    const V whole = n * (T)LN2;
    rest = F(fma)(n, K(LN2), -whole) + n * (T)LN2_REST + 2 * s_rest * (1 + u);
    const V log = F(exact_sum)(F(exact_sum)(whole, s + s, &rest), tail, &rest), power = y * log;
    const V e = F(exp)(power), correction = F(fma)(y, rest, F(fma)(y, log, -power));
    const I is_usual = (x > 0) & (x < (T)INFINITY) & (F(abs)(power) <= 16);
    return EXCEPT(F(fma)(e, correction, e), is_usual == 0, LIBM(pow)(LANE(x, lane), LANE(y, lane)));
}
