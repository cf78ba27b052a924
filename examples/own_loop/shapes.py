"""Made-up pictures of discs and squares, with their masks, so that the examples need no download."""

import torch
from torch.utils.data import Dataset

SIDE = 32


class Shapes(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """A mask has 0 for the background, 1 for a disc and 2 for a square."""

    def __init__(self, count: int, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        rows, columns = torch.meshgrid(torch.arange(SIDE), torch.arange(SIDE), indexing="ij")
        centres = torch.randint(8, SIDE - 8, (2, count, 1, 1), generator=generator)
        radii = torch.randint(4, 8, (count, 1, 1), generator=generator)
        kinds = torch.randint(1, 3, (count, 1, 1), generator=generator)
        down = (rows - centres[0]).abs()
        across = (columns - centres[1]).abs()
        is_inside = torch.where(kinds == 1, down**2 + across**2 <= radii**2, torch.maximum(down, across) <= radii)
        noise = 0.1 * torch.randn(count, SIDE, SIDE, generator=generator)
        self.images = (1.6 * is_inside - 0.8 + noise).clamp(-1, 1).unsqueeze(1)
        self.masks = kinds * is_inside

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.images[index], self.masks[index]


class Pictures(Dataset[torch.Tensor]):
    """The same without their masks."""

    def __init__(self, count: int, seed: int) -> None:
        self.images = Shapes(count, seed).images

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.images[index]
