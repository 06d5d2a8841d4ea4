"""Loops whose state is much larger than their inputs, as users write them.

`SHAPES` has each one's arguments, in the letters T (steps), B (rows), D and N (the state's sides).
"""

import torch
import torch.nn.functional as F


def mamba(us, dts, a, bs, cs, skip, zs):
    h, ys = us.new_zeros(us.shape[1], *a.shape), []
    for t in range(us.shape[0]):
        step = F.softplus(dts[t])[..., None]
        h = torch.exp(-step * a.exp()) * h + step * us[t, :, :, None] * bs[t, :, None]
        ys.append((torch.einsum("bdn,bn->bd", h, cs[t]) + skip * us[t]) * F.silu(zs[t]))
    return torch.stack(ys)


def channel_decay(qs, ks, vs, gates, state):
    ys = []
    for q, k, v, gate in zip(qs, ks, vs, gates, strict=True):
        state = gate.sigmoid()[:, :, None] * state + k[:, :, None] * v[:, None]
        ys.append(torch.bmm(q[:, None], state)[:, 0])
    return torch.stack(ys), state


def rwkv(rs, ks, vs, ws, bonus):
    state, ys = ks.new_zeros(*ks.shape[1:], vs.shape[2]), []
    for r, k, v, w in zip(rs, ks, vs, ws, strict=True):
        kv = k[:, :, None] * v[:, None]
        ys.append((r[:, :, None] * (state + bonus[:, None] * kv)).sum(1))
        state = torch.exp(-w.exp())[:, :, None] * state + kv
    return torch.stack(ys)


def delta_rule(qs, ks, vs, rates):
    """Its recurrence holds a sum."""
    state, ys = ks.new_zeros(*ks.shape[1:], vs.shape[2]), []
    for q, k, v, rate in zip(qs, F.normalize(ks, dim=-1), vs, rates, strict=True):
        error = rate.sigmoid()[:, None] * (v - torch.einsum("bk,bkv->bv", k, state))
        state = state + k[:, :, None] * error[:, None]
        ys.append(torch.einsum("bk,bkv->bv", q, state))
    return torch.stack(ys)


def normalized_attention(qs, ks, vs, decays):
    """It has a small state beside the large one."""
    state, total, ys = ks.new_zeros(*ks.shape[1:], vs.shape[2]), torch.zeros_like(ks[0]), []
    for q, k, v, decay in zip(qs.sigmoid(), ks.sigmoid(), vs, decays.sigmoid(), strict=True):
        state = decay[:, None, None] * state + k[:, :, None] * v[:, None]
        total = decay[:, None] * total + k
        ys.append((q[:, :, None] * state).sum(1) / (q * total).sum(1, keepdim=True))
    return torch.stack(ys)


def projected(xs, into, a, out_of):
    """Matmuls and slices of its inputs and outputs are inside the loop."""
    h, ys = xs.new_zeros(xs.shape[1], *a.shape), []
    for x in xs:
        b, c = (x @ torch.cat([into, into.cos()], 1) / 8).chunk(2, 1)
        h = a.sigmoid() * h + x[:, :, None] * b[:, None]
        ys.append((h * c[:, None]).sum(2) @ out_of)
    return torch.stack(ys)


def oscillators(us, angles, bs):
    """Two states that read each other, a counter, a flag, a maximum and a running loss."""
    re = im = us.new_zeros(us.shape[1], *angles.shape)
    loss, has_fired = us.new_zeros(()), torch.zeros_like(us[0], dtype=torch.bool)
    for t, (u, b) in enumerate(zip(us, bs, strict=True)):
        push = torch.where(has_fired, u / (t + 1), u)[:, :, None] * b[:, None]
        re, im = (angles.cos() * re - angles.sin() * im + push).tanh(), 0.5 * (im + re)
        has_fired = has_fired ^ (u > 0.5)
        loss = loss + re.amax(2).square().mean()
    return loss, im, has_fired


SHAPES = {
    mamba: "TBD TBD DN TBN TBN D TBD",
    channel_decay: "TBD TBD TBN TBD BDN",
    rwkv: "TBD TBD TBN TBD D",
    delta_rule: "TBD TBD TBN TB",
    normalized_attention: "TBD TBD TBN TB",
    projected: "TBD DN DN DD",
    oscillators: "TBD DN TBN",
}


def arguments(fn, sizes, dtype=torch.float32, requires_grad=True):
    """`sizes` are T, B, D and N."""
    size = dict(zip("TBDN", sizes, strict=True))
    shapes = ([size[axis] for axis in shape] for shape in SHAPES[fn].split())
    return [(0.5 * torch.randn(x)).to(dtype).requires_grad_(requires_grad) for x in shapes]
