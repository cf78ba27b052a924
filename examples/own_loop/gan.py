"""A DCGAN, with an optimizer for each of its two networks."""

import argparse

import torch
from networks import NOISE, make_discriminator, make_generator
from shapes import Pictures
from torch.nn.functional import softplus

import hvdtrain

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
    loader = run.loader(Pictures(args.images, seed=0), args.batch_size)
    run.restore(generator=generator, discriminator=discriminator, g_optimizer=g_optimizer, d_optimizer=d_optimizer)

    def discriminator_loss(real: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            fake = generator(noise)
        return softplus(-discriminator(real.to(device))).mean() + softplus(discriminator(fake)).mean()

    def generator_loss(noise: torch.Tensor) -> torch.Tensor:
        return softplus(-discriminator(generator(noise))).mean()

    for _epoch in run.epochs(args.epochs):
        for real in loader:
            d_loss = run.backward(discriminator, discriminator_loss, real, torch.randn(len(real), NOISE, device=device))
            d_optimizer.step()

            g_loss = run.backward(generator, generator_loss, torch.randn(len(real), NOISE, device=device))
            g_optimizer.step()
            run.log(d_loss=d_loss, g_loss=g_loss)


with hvdtrain.open_run("runs/gan", micro_batch_size=32) as run:
    main(run.device)
