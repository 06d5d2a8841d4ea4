"""More loops of the benchmark programs' kinds, in plain Python and in many people's styles."""

import torch
import torch.nn.functional as F

# By name: the function, what makes its arguments, a small size and a large one.
VARIANTS = {}


def variant(arguments, small, large):
    def register(fn):
        VARIANTS[fn.__name__] = fn, arguments, {"tiny": small, "gpu": large}
        return fn

    return register


def normal(*shape, scale=1.0):
    return (torch.randn(shape) * scale).requires_grad_()


def weight(*shape):
    return normal(*shape, scale=shape[-1] ** -0.5)


def uniform(*shape):
    return (0.1 + 0.8 * torch.rand(shape)).requires_grad_()


@variant(
    lambda t, b, h: (normal(b, t, h), *(weight(3 * h, h) for _ in "xh"), normal(2, 3 * h)),
    (4, 3, 16),
    (1024, 64, 64),
)
def gru(xs, wx, wh, biases):
    """Batch first, with the reset gate after the matmul."""
    h, hs = xs.new_zeros(xs.shape[0], wh.shape[1]), []
    for t in range(xs.shape[1]):
        xr, xz, xn = F.linear(xs[:, t], wx, biases[0]).chunk(3, 1)
        hr, hz, hn = F.linear(h, wh, biases[1]).chunk(3, 1)
        h = torch.lerp(torch.tanh(xn + torch.sigmoid(xr + hr) * hn), h, torch.sigmoid(xz + hz))
        hs.append(h)
    return torch.stack(hs, 1)


@variant(
    lambda t, b, h: (normal(t, b, h), *(weight(h, 2 * h) for _ in "zrn")), (4, 3, 16), (512, 64, 64)
)
def joined_gru(xs, wz, wr, wn):
    """The textbook's: two matmuls in a row, each of a concatenation."""
    h = torch.zeros_like(xs[0])
    for x in xs:
        both = torch.cat([x, h], -1)
        z, r = torch.sigmoid(both @ wz.T), torch.sigmoid(both @ wr.T)
        h = (1 - z) * h + z * torch.tanh(torch.cat([x, r * h], -1) @ wn.T)
    return h


@variant(lambda t, b, h: (normal(t, b, h), weight(h, h), weight(h, h)), (4, 3, 16), (2048, 64, 512))
def min_gru(xs, wz, wh):
    h, hs = torch.zeros_like(xs[0]), []
    for x in xs:
        z = torch.sigmoid(x @ wz)
        h = (1 - z) * h + z * (x @ wh)
        hs.append(h)
    return torch.stack(hs)


@variant(
    lambda t, b, n, h: (normal(t, b, n, 4 * h), weight(n, 4 * h, h)),
    (4, 3, 2, 16),
    (1024, 16, 24, 32),
)
def headed_lstm(xs, r):
    """Exponential gates, and a recurrent matrix for each head."""
    h = c = m = xs.new_zeros(*xs.shape[1:3], r.shape[2])
    n, hs = torch.ones_like(h), []
    for x in xs:
        i, f, z, o = (x + torch.einsum("bnh,ngh->bng", h, r)).chunk(4, -1)
        previous, m = m, torch.maximum(F.logsigmoid(f) + m, i)
        i, f = (i - m).exp(), (F.logsigmoid(f) + previous - m).exp()
        c, n = f * c + i * z.tanh(), f * n + i
        h = o.sigmoid() * c / n
        hs.append(h)
    return torch.stack(hs)


@variant(
    lambda t, b, n, h: (normal(t, b, n, h), weight(2 * h, h), normal(2 * h), normal(n, h)),
    (4, 2, 3, 16),
    (256, 32, 20, 32),
)
def agents(xs, w, bias, start):
    """Two batch axes, which torch merges for each matmul."""
    h, hs = start.expand_as(xs[0]), []
    for x in xs:
        gate, new = F.linear(h, w, bias).chunk(2, -1)
        h = F.normalize(torch.lerp(h, (new + x).tanh() * start, gate.sigmoid()), dim=-1)
        hs.append(h)
    return torch.stack(hs)


@variant(
    lambda t, b, h: (normal(t, b, h), weight(h, h), torch.randint(t, (b,))),
    (4, 3, 16),
    (512, 256, 100),
)
def padded_rnn(xs, w, lengths):
    h = torch.zeros_like(xs[0])
    for t, x in enumerate(xs):
        h = torch.where((t < lengths)[:, None], torch.relu(x + h @ w), h)
    return h


@variant(
    lambda t, b, c: (normal(b, t, c), normal(b, t, c), normal(c), normal(c)),
    (4, 3, 10),
    (1024, 16, 1024),
)
def rwkv(ks, vs, w, u):
    a = b = torch.zeros_like(ks[:, 0])
    p, out = torch.full_like(a, -1e30), torch.empty_like(vs)
    for t in range(ks.shape[1]):
        k, v = ks[:, t], vs[:, t]
        q = torch.maximum(p, u + k)
        old, new = torch.exp(p - q), torch.exp(u + k - q)
        out[:, t] = (old * a + new * v) / (old * b + new)
        q = torch.maximum(p - w.exp(), k)
        old, new = torch.exp(p - w.exp() - q), torch.exp(k - q)
        a, b, p = old * a + new * v, old * b + new, q
    return out


@variant(
    lambda t, b, n, d: (*(weight(t, b, n, d) for _ in "qkv"), uniform(t, b, n)),
    (4, 2, 2, 4),
    (1024, 8, 16, 64),
)
def delta_rule(qs, ks, vs, betas):
    """Linear attention: the state is a matrix for each head."""
    s, ys = qs.new_zeros(*qs.shape[1:], vs.shape[-1]), []
    for q, k, v, beta in zip(qs, ks, vs, betas, strict=True):
        error = v - torch.einsum("bnkv,bnk->bnv", s, k)
        s = s + (beta[..., None] * k)[..., None] @ error[..., None, :]
        ys.append((q[..., None, :] @ s).squeeze(-2))
    return torch.stack(ys)


@variant(
    lambda t, b, n: (normal(t, b), weight(n, n), normal(n), uniform(n)), (4, 3, 3), (512, 1024, 4)
)
def kalman(ys, a, c, noise):
    """The likelihood of scalar observations."""
    mean = ys.new_zeros(ys.shape[1], len(a))
    covariance = torch.eye(len(a), dtype=a.dtype, device=a.device).expand(ys.shape[1], -1, -1)
    total = 0
    for y in ys:
        mean, covariance = mean @ a.T, a @ covariance @ a.T + torch.diag(noise)
        cross = covariance @ c
        variance, surprise = cross @ c + 1, y - mean @ c
        gain = cross / variance[:, None]
        mean = mean + gain * surprise[:, None]
        covariance = covariance - gain[:, :, None] * cross[:, None, :]
        total = total - 0.5 * (surprise**2 / variance + variance.log())
    return total


@variant(lambda t, b, k: (uniform(t, b, k), normal(k, k)), (4, 3, 5), (512, 128, 48))
def hmm(likelihoods, logits):
    belief, total = torch.ones_like(likelihoods[0]), 0
    for likelihood in likelihoods:
        belief = belief @ logits.softmax(1) * likelihood
        evidence = belief.sum(1, keepdim=True)
        belief, total = belief / evidence, total + evidence.log().sum()
    return total


@variant(lambda t, b, k: (normal(t, b, k), normal(k, k)), (4, 3, 5), (512, 128, 32))
def viterbi(emissions, transitions):
    """The best path's score, plus its states."""
    score, pointers = emissions[0], []
    for emission in emissions[1:]:
        score, best = (score[:, :, None] + transitions).max(1)
        score = score + emission
        pointers.append(best)
    score, state = score.max(1)
    path = []
    for best in torch.stack(pointers).flip(0):
        state = best.gather(1, state[:, None])[:, 0]
        path.append(state)
    return score + torch.stack(path)


@variant(lambda t, b, s: (normal(t, b, s),), (4, 3, 7), (512, 64, 101))
def alignment(scores):
    """As in CTC: a state stays, or moves on by one or two."""
    alpha = scores[0]
    for score in scores[1:]:
        one, two = (F.pad(alpha[:, :-n], (n, 0), value=-1e4) for n in (1, 2))
        alpha = torch.stack([alpha, one, two]).logsumexp(0) + score
    return alpha[:, -1]


@variant(lambda t, b: (normal(b, 3), uniform(3), uniform(t)), (3, 5), (1000, 65536))
def lorenz(state, parameters, dts):
    def f(s):
        (x, y, z), (sigma, rho, beta) = s.unbind(-1), parameters
        return torch.stack([sigma * (y - x), x * (rho - z) - y, x * y - beta * z], -1)

    for dt in dts / 10:
        k1 = f(state)
        k2 = f(state + dt / 2 * k1)
        k3 = f(state + dt / 2 * k2)
        k4 = f(state + dt * k3)
        state = state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    return state


@variant(
    lambda t, b, d, h: (normal(b, d), weight(h, d), normal(h), weight(d, h), uniform(t)),
    (3, 3, 4, 16),
    (200, 1024, 16, 64),
)
def neural_ode(y, w1, b1, w2, dts):
    def f(y):
        return F.linear(F.linear(y, w1, b1).tanh(), w2)

    for dt in dts:
        y = y + dt * f(y + dt / 2 * f(y))
    return y


@variant(lambda t, b, n: (normal(b, n, 3), normal(b, n, 3), uniform(t)), (3, 2, 5), (500, 256, 32))
def n_body(x, v, dts):
    for dt in dts:
        apart = x[:, None] - x[:, :, None]
        v = v + dt * (apart * (apart.square().sum(-1, keepdim=True) + 0.1) ** -1.5).sum(2)
        x = x + dt * v
    return x


@variant(lambda t, b: (normal(b, t), uniform(5)), (5, 3), (16000, 64))
def biquad(signal, k):
    s1 = s2 = signal.new_zeros(signal.shape[0])
    ys = []
    for x in signal.unbind(1):
        y = k[0] * x + s1
        s1, s2 = k[1] * x - k[3] * y + s2, k[2] * x - k[4] * y
        ys.append(y)
    return torch.stack(ys, 1)


@variant(
    lambda t, b: (normal(t, b), normal(t + 1, b), torch.rand(t, b) < 0.2), (5, 3), (2048, 4096)
)
def advantages(rewards, values, dones):
    out, last = torch.zeros_like(rewards), 0
    for t in reversed(range(len(rewards))):
        alive = ~dones[t]
        delta = rewards[t] + 0.99 * values[t + 1] * alive - values[t]
        out[t] = last = delta + 0.95 * alive * last
    return out


@variant(lambda t, n: (normal(n, n), uniform(n - 2, n - 2), uniform(t)), (3, 6), (500, 512))
def heat(u, conductivity, dts):
    """A stencil by slices, written in place."""
    u = u.clone()
    for dt in dts:
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        u[1:-1, 1:-1] += 0.2 * dt * conductivity * (around - 4 * u[1:-1, 1:-1])
    return u


@variant(lambda t, b, n: (normal(b, n), uniform(t)), (3, 2, 9), (1000, 128, 256))
def burgers(u, dts):
    """A stencil along one axis, for many rows."""
    for dt in dts / 10:
        left, right = u.roll(1, 1), u.roll(-1, 1)
        u = u + dt * (left - 2 * u + right - u * (right - left) / 2)
    return u


@variant(lambda b, h: (normal(b, h), normal(h, h, scale=0.3 / h**0.5)), (3, 16), (64, 64))
def equilibrium(x, w):
    z, change = torch.zeros_like(x), x.new_ones(())
    while change > 1e-2:
        previous, z = z, torch.tanh(z @ w + x)
        change = (z - previous).abs().max()
    return z


@variant(lambda n: (normal(n, n), normal(n)), (5,), (128,))
def conjugate_gradient(m, b):
    a = m @ m.T / len(b) + torch.eye(len(b), dtype=b.dtype, device=b.device)
    x, r, p = torch.zeros_like(b), b, b
    while r @ r > 1e-3:
        ap = a @ p
        step = (r @ r) / (p @ ap)
        x, following = x + step * p, r - step * ap
        p, r = following + (following @ following) / (r @ r) * p, following
    return x


@variant(lambda n: (uniform(n), uniform(n)), (5,), (2**20,))
def kepler(mean, eccentricity):
    """Newton's method on more values than one program holds."""
    angle = mean
    while (angle - eccentricity * angle.sin() - mean).abs().max() > 1e-3:
        angle = angle - (angle - eccentricity * angle.sin() - mean) / (
            1 - eccentricity * angle.cos()
        )
    return angle
