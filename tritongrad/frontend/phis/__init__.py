"""What Python can see of a tensor that differs from path to path.

Where paths meet, at the start of a loop's iteration or after a loop or branch, one fake tensor
stands for whichever tensor arrives. SSA calls that a *phi*. Its sources share a shape and a dtype,
but may differ in everything else:

    h = start = torch.zeros(3)
    for x in xs:
        if h is start: ...       # true on the first iteration alone
        h = torch.tanh(h + x)

Nothing is done about that until the program asks. Then, in this order:

1. If every source gives the same answer, that is the answer. While a body is being traced, a
   carry's only source is its start, so the question is asked again at the end of capture.
2. For `is`, `requires_grad`, and being a number after a branch, capture starts over, and each phi
   carries its answer at run time.
3. For the others, capture starts over, and runs the loop's first iterations before it (peeling).
4. The loops concerned are unrolled, or else the line is refused.

`record.py` holds the phis, `building.py` makes them, and `questions.py` has the steps above. Each
other module answers one kind of question.
"""
