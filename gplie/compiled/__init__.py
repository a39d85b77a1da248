"""Runs one formula two ways: on torch tensors, or as machine code.

A formula is ordinary Python. Called on tensors it is differentiable and runs on any device. Called on a
`Scalar` or `Matrix` it records instructions instead, which numba compiles with all sizes fixed and keeps
on disk.
"""
