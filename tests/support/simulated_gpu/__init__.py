"""A GPU for machines that have none: tensors say `cuda`, and compute on the CPU.

    python -m tests.support.simulated_gpu train.py --config mnist.yaml

The node has eight, or as many as CUDA_VISIBLE_DEVICES names. docs/architecture.md says what they cannot show.
"""
