"""Runs a request in a process of its own, which outlives the terminal that asked for it.

The request is the first line of the worker's standard input, and the events go to its standard
output. A `CANCEL` line cancels a wait. Closing the input does not, since a lost terminal does that
too.

After a freeze with a wake rule, the worker stays on for the thaw. A lender gets that thaw's events
as a second series. It closes the input when the loan is over, or sends `DISMISS` if it has thawed
the processes itself.
"""

CANCEL, DISMISS = b"cancel\n", b"dismiss\n"
