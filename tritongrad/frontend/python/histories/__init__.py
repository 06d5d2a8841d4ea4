"""Lists that a staged loop reads while it fills them.

    subscripts.py       what `items[...]` does, if the index or the list is known only at run time
    windows.py          the same for a slice of a list that is still growing
    list_functions.py   `torch.stack`, `zip`, `pop` and others, given a list with segments
    growing_tensors.py  tensors that `cat` makes longer, as lists of their rows
    past.py             what an iteration can read of the items that earlier ones have appended
    slots.py            lists whose items are assigned by a run-time index
    warm_up.py          windows that grow for a few iterations before they start to slide
    positions.py        arithmetic on indices

control/growth finds the lists that a loop adds to, and values/lists.py holds their items.
"""
