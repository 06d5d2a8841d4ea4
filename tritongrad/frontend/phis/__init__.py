"""Answers the program's questions about a tensor that differs from path to path.

Where control flow joins, at the start of an iteration or after a loop or branch, one fake tensor
stands for whichever tensor arrives. SSA calls that a *phi*. Its sources have the same shape and
dtype, but Python can see more than that: identity, strides, `requires_grad` and attributes.

    h = start = torch.zeros(3)
    for x in xs:
        if h is start: ...       # true only on the first iteration
        h = torch.tanh(h + x)

Nothing is done until the program asks such a question. Then the first of these that applies is
used:

1. If every source gives the same answer, that is the answer. While a body is being traced, only
   a carry's initial value is known, so the question is asked again at the end of capture.
2. For `is`, `requires_grad`, and whether a branch's result is a number, capture starts over, and
   each phi then carries its answer as a run-time value.
3. For other questions, capture starts over and peels the loop: its first iterations are traced
   before it, after which the sources often agree.
4. The loops concerned are unrolled or, failing that, the line is refused.

`trace/phi_record.py` holds the phis, `building.py` makes them, and `questions.py` implements the
steps above. Each other module answers one kind of question.
"""
