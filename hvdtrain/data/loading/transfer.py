"""Brings batches to the device, in the memory format that the model wants."""

from collections.abc import Generator, Iterator

import torch

from hvdtrain.data.loading.loader import Batch

ImageFormat = tuple[tuple[int, ...], str]  # the shape and the type of one image, as the loader makes it


def in_memory_format(images: torch.Tensor, channels_last: bool) -> torch.Tensor:
    if channels_last:
        return images.contiguous(memory_format=torch.channels_last)
    return images.reshape(-1).view(images.shape)  # contiguous() would leave grey images with channels-last strides


def copied_ahead(batches: Iterator[Batch], device: torch.device) -> Generator[Batch, None, None]:
    """On a GPU, copies each batch on a side stream while the one before it is in use."""
    if device.type != "cuda":
        yield from batches
        return
    side = torch.cuda.Stream(device)
    copies = (_begin_copy(batch, device, side) for batch in batches)
    current = next(copies, None)
    while current:
        batch, copied = current
        current = next(copies, None)
        main = torch.cuda.current_stream(device)
        main.wait_event(copied)
        for tensor in (batch.images, batch.records):
            if tensor.is_cuda:
                tensor.record_stream(main)  # or the side stream could reuse its memory while the step still reads it
        yield batch


def _begin_copy(batch: Batch, device: torch.device, side: torch.cuda.Stream) -> tuple[Batch, torch.cuda.Event]:
    with torch.cuda.stream(side):
        try:
            images, records = (tensor.to(device, non_blocking=True) for tensor in (batch.images, batch.records))
        except torch.OutOfMemoryError:  # each micro-batch then copies its own part, where running out can be survived
            images = batch.images
            records = batch.records
    return Batch(images, records, batch.skipped), side.record_event()
