"""Graph passes. Each is a function of one node of its pattern, which returns what it made of the pattern.

It returns `None` if the rest is not there, and raises `Declined` if that is there but has to stay as it is.
"""
