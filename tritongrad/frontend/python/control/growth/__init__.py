"""The lists and tensors that a staged loop or branch makes longer.

ys.append(y), ys.insert(0, y)       the list itself grows, at its end or at its front
ys = ys + [y], ys += (y,)           a name is given a longer list or tuple
out = torch.cat([out, y[None]])     a name is given a longer tensor

of_lists.py     how a loop carries one list, and stacks what each iteration adds
of_tensors.py   the same for a tensor, which is taken for the list of its rows
in_loops.py     finds all that grows in one loop
in_branches.py  finds a name to which a branch gives a longer value
"""
