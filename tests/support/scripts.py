"""Plain Horovod and DDP scripts. Their argument is a fault for rank 1."""

from pathlib import Path

HOROVOD = """
import horovod.torch as hvd
hvd.init()
rank = hvd.rank()
total = lambda tensor: hvd.allreduce(tensor, op=hvd.Sum)
finish = lambda: None
"""
DDP = """
import torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
total = lambda tensor: dist.all_reduce(tensor) or tensor
finish = dist.destroy_process_group  # without it, torch's Gloo threads sometimes abort the exit
"""
BODY = """
import os, signal, sys, threading, time, torch
fault = sys.argv[1] if sys.argv[1:] else ""
is_first = not os.path.exists("starts")
total(torch.ones(1))
with open("starts", "a") as starts:
    starts.write(str(rank))
total(torch.ones(1))
if fault == "long":
    print("training", flush=True)
    while is_first:
        time.sleep(0.1)
        total(torch.ones(1))
if rank == 1:
    if fault == "hang":
        threading.Thread(target=time.sleep, args=(500,)).start()
    if fault in ("raise", "hang") or (fault == "once" and is_first):
        raise ValueError("the data is unwell")
    if fault.startswith("SIG"):
        os.kill(os.getpid(), getattr(signal, fault))
    if fault == "guard":
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(5)
    if fault == "exit":
        sys.exit(3)
print("sum " + str(total(torch.tensor([rank + 1.0])).item()), flush=True)  # one write, or the ranks' words mix
finish()
"""


def write_script(kind):
    Path("script.py").write_text(kind + BODY)
    return "script.py"
