"""Takes apart a function that cannot be captured whole, so that its loops can be, one by one.

    break_syntax.py   rewrites the function to run in Python, but to offer each loop to a hook first
    outlining.py      makes such a loop a function of its own, for capture
    liveness.py       says which variables that function takes and returns
    list_uses.py      finds the lists that no other name can hold
    second_names.py   finds where a program could tell a compiled loop's results from eager's
    headers.py        looks at what a loop runs over
    progress.py       ends the capture of a loop that would not stay a loop

driver/partial/ has the hooks.
"""
