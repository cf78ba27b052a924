"""Ranks and the machines that they run on. Only this package imports Horovod or mpi4py, and never at import time."""
