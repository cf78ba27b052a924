"""Trains a teacher, and then a small student on its answers: python examples/distillation.py [MNIST FOLDER]"""

import sys

from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, kl_div

import hvdtrain


def network(num_classes: int, width: int = 16) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, width), nn.GELU(), nn.Linear(width, num_classes))


class Distillation(nn.Module):
    """As a module, it moves to the device, and the probe counts its memory. Only the student is published."""

    def __init__(self, num_classes: int, teacher: str, temperature: float = 4) -> None:
        super().__init__()
        self.teacher = network(num_classes, width=512)
        self.temperature = temperature
        self.teacher.load_state_dict(load_file(teacher))

    def forward(self, scores: Tensor, labels: Tensor, images: Tensor) -> dict[str, Tensor]:
        student, teacher = ((each / self.temperature).log_softmax(1) for each in (scores, self.teacher(images)))
        soft = kl_div(student, teacher, reduction="none", log_target=True).sum(1) * self.temperature**2
        return {"hard": cross_entropy(scores, labels, reduction="none") / 2, "soft": soft / 2}


if __name__ == "__main__":  # so that evaluate and predict can import the model
    shared = {"data_dir": sys.argv[1] if len(sys.argv) > 1 else None, "global_batch_size": 32, "label_smoothing": 0}
    config = hvdtrain.load_config("mnist.yaml", run_dir="runs/teacher", model_options={"width": 512}, **shared)
    taught = hvdtrain.train(config, model=network)
    if taught.status == "finished":
        options = {"teacher": taught.run_dir / "model.safetensors"}
        config = hvdtrain.load_config("mnist.yaml", run_dir="runs/student", loss_options=options, **shared)
        hvdtrain.train(config, model=network, loss=Distillation)
