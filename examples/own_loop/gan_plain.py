"""A DCGAN, with an optimizer for each of its two networks."""

import argparse

import torch
from networks import NOISE, make_discriminator, make_generator
from shapes import Pictures
from torch.nn.functional import softplus
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--images", type=int, default=2048)
parser.add_argument("--batch-size", type=int, default=64)
args = parser.parse_args()


def main(device: torch.device) -> None:
    torch.manual_seed(0)
    generator = make_generator().to(device)
    discriminator = make_discriminator().to(device)
    g_optimizer = torch.optim.Adam(generator.parameters(), lr=2e-4, betas=(0.5, 0.999))
    d_optimizer = torch.optim.Adam(discriminator.parameters(), lr=2e-4, betas=(0.5, 0.999))
    loader = DataLoader(Pictures(args.images, seed=0), args.batch_size, shuffle=True, drop_last=True)

    def discriminator_loss(real: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            fake = generator(noise)
        return softplus(-discriminator(real.to(device))).mean() + softplus(discriminator(fake)).mean()

    def generator_loss(noise: torch.Tensor) -> torch.Tensor:
        return softplus(-discriminator(generator(noise))).mean()

    for _epoch in range(args.epochs):
        for real in loader:
            d_optimizer.zero_grad()
            d_loss = discriminator_loss(real, torch.randn(len(real), NOISE, device=device))
            d_loss.backward()
            d_optimizer.step()

            g_optimizer.zero_grad()
            g_loss = generator_loss(torch.randn(len(real), NOISE, device=device))
            g_loss.backward()
            g_optimizer.step()
            print(f"d_loss {d_loss.item():.6f} g_loss {g_loss.item():.6f}")


main(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
