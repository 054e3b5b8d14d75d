"""Distributed training and evaluation, written to be copied.

These modules need only torch and each other, and serve CUDA and the CPU alike.
`train` is a whole program made of the others, which the `fsdp` and `eval` checks also run.
"""
