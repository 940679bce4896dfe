"""Fitting tensors of any rank to an operator's symbolic graph.

Axes with the same role are sorted by stride, merged where memory allows, and padded with axes of
size 1 to a fixed count. Only tensors whose axes do not merge to that count need another graph.

`roles` has the table. `interpreter` applies it in Python, and `export.arrange` in native code.
"""
