"""A U-Net that tells discs from squares. Its validation after each epoch sets the learning rate."""

import argparse

import torch
from networks import UNet
from shapes import Shapes
from torch.nn.functional import cross_entropy, one_hot
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=6)
parser.add_argument("--images", type=int, default=1024)
parser.add_argument("--batch-size", type=int, default=32)
args = parser.parse_args()


def main(device: torch.device) -> None:
    torch.manual_seed(0)
    model = UNet(classes=3).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
    loader = DataLoader(Shapes(args.images, seed=0), args.batch_size, shuffle=True, drop_last=True)
    val_data = Shapes(args.images // 5, seed=1)

    def loss_of(images: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
        return cross_entropy(model(images.to(device)), masks.to(device))

    def overlaps(images: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
        """For each image and class, the pixels of the intersection and of the union."""
        predicted = one_hot(model(images.to(device)).argmax(1), 3)
        true = one_hot(masks.to(device), 3)
        return torch.stack([(predicted & true).sum((1, 2)), (predicted | true).sum((1, 2))], 1)

    for _epoch in range(args.epochs):
        model.train()
        for batch in loader:
            optimizer.zero_grad()
            loss = loss_of(*batch)
            loss.backward()
            optimizer.step()
            print(f"loss {loss.item():.6f}")
        model.eval()
        with torch.no_grad():
            intersection, union = torch.cat([overlaps(*batch) for batch in DataLoader(val_data, 32)]).sum(0)
        iou = (intersection / union).mean().item()
        scheduler.step(iou)
        print(f"val_iou {iou:.6f}")


main(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
