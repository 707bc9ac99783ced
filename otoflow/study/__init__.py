"""Comparisons on a researcher's own data.

A study is a grid of trials, each of which trains and tests one model. Reports and stored formats call a
trial a "cell".
"""
