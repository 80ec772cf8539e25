"""Evaluation, top examples, steering and the HTML report."""
