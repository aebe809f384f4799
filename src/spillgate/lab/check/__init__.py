"""`spillgate check`.

`survey` finds a service's capacity, `trial` overloads it, and `verdicts` judges how it coped.
"""
