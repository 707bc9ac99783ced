"""Evaluation of a model on labelled images, paired comparisons, and the report."""
