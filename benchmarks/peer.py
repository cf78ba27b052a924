"""What a user would run instead of hvdtrain. Rank 0 prints the number of steps done.

horovod and ddp are written as their tutorials teach. tuned-ddp adds channels_last, a fused optimizer, bucket views
and copies that do not block. limit is tuned too, but computes on a ready tensor and does not communicate.
"""

import argparse
import itertools
import os
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
import torchvision
from torch.nn.functional import cross_entropy
from torchvision import transforms
from torchvision.models.resnet import Bottleneck, ResNet

TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def thin(num_classes: int) -> torch.nn.Module:
    """ResNet-50's 161 tensors, at a thirty-second of its width."""

    class Narrowed(ResNet):
        def _make_layer(self, block: Any, planes: int, *arguments: Any, **options: Any) -> Any:
            return super()._make_layer(block, planes // 32, *arguments, **options)

    model = Narrowed(Bottleneck, [3, 4, 6, 3], num_classes=1)
    model.fc = torch.nn.Linear(model.inplanes, num_classes)
    return model


def image_folder(folder: str, side: int) -> Any:
    crop = [transforms.RandomResizedCrop(side), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    normalise = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    return torchvision.datasets.ImageFolder(folder, transforms.Compose([*crop, normalise]))


def batches(options: argparse.Namespace, rank: int, size: int, device: torch.device) -> Iterator[Any]:
    if options.kind == "limit" or not options.data:
        images = torch.randn(options.batch, 3, options.side, options.side, device=device)
        labels = torch.randint(options.classes, [options.batch], device=device)
        yield from itertools.repeat((images.contiguous(memory_format=torch.channels_last), labels))
    data = image_folder(options.data, options.side)
    sampler: Any = torch.utils.data.DistributedSampler(data, size, rank)
    on_gpu = device.type == "cuda"
    yield from torch.utils.data.DataLoader(
        data,
        options.batch,
        sampler=sampler,
        drop_last=True,
        num_workers=max(1, options.cores - 1) if on_gpu else 1,
        pin_memory=on_gpu,
        prefetch_factor=1 if on_gpu else 2,  # so that the warm-up uses up what was made ahead
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["horovod", "ddp", "tuned-ddp", "limit"])
    parser.add_argument("--data", help="class folders; without them, ready tensors")
    parser.add_argument("--model", required=True)
    for name in ("side", "batch", "classes", "steps", "log-steps", "cores"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--micro-batches", type=int, default=1, help="of --batch images each, in a step")
    parser.add_argument("--precision", choices=TYPES, required=True)
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["RANK"])
    size = int(os.environ.get("OMPI_COMM_WORLD_SIZE") or os.environ["WORLD_SIZE"])
    device = torch.device("cuda", rank) if torch.cuda.is_available() else torch.device("cpu")
    on_gpu = device.type == "cuda"
    tuned = options.kind in ("tuned-ddp", "limit")
    if on_gpu:
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    torch.set_num_threads(options.cores)
    layout = torch.channels_last if tuned else torch.contiguous_format
    factory: Any = torchvision.models.resnet50 if options.model == "resnet50" else thin
    model = factory(num_classes=options.classes).to(device, memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-9, momentum=0.875, weight_decay=3e-5, fused=tuned or None)
    if options.kind == "horovod":
        import horovod.torch as hvd

        hvd.init()
        assert hvd.size() == size, "this peer needs Open MPI"
        optimizer = hvd.DistributedOptimizer(
            optimizer, model.named_parameters(), backward_passes_per_step=options.micro_batches
        )
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    elif options.kind != "limit":
        torch.distributed.init_process_group("nccl" if on_gpu else "gloo", rank=rank, world_size=size)
        model = torch.nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=tuned, broadcast_buffers=not tuned
        )
    if tuned and options.compile:
        model = torch.compile(model, dynamic=False)
    scaler = torch.amp.GradScaler(device.type, enabled=options.precision == "fp16")
    no_sync = getattr(model, "no_sync", nullcontext)
    loaded = batches(options, rank, size, device)
    for step in range(1, options.steps + 1):
        optimizer.zero_grad()
        for number, (images, labels) in enumerate(itertools.islice(loaded, options.micro_batches), 1):
            with nullcontext() if number == options.micro_batches else no_sync():
                with torch.autocast(device.type, TYPES[options.precision], enabled=options.precision != "fp32"):
                    logits = model(images.to(device, non_blocking=tuned, memory_format=layout))
                    loss = cross_entropy(logits, labels.to(device, non_blocking=tuned), label_smoothing=0.1)
                scaler.scale(loss / options.micro_batches).backward()
        scaler.step(optimizer)
        scaler.update()
        if step % options.log_steps == 0:
            loss.item()  # waits for the device
            if rank == 0:
                print(f"step {step}/{options.steps}", flush=True)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
