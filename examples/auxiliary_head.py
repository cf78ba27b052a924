"""A second head on an early layer, with its own term in the loss: python examples/auxiliary_head.py [MNIST FOLDER]"""

import sys

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import hvdtrain


class TwoHeads(nn.Module):
    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.early = nn.Sequential(nn.Conv2d(1, 16, 5), nn.GELU(), nn.AvgPool2d(2))
        self.auxiliary = nn.Sequential(nn.Flatten(), nn.Linear(16 * 12 * 12, num_classes))
        self.late = nn.Sequential(nn.Conv2d(16, 32, 5), nn.GELU(), nn.AvgPool2d(2), nn.Flatten())
        self.head = nn.Linear(32 * 4 * 4, num_classes)  # the last layer declared is the head for fine-tuning

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = self.early(images)
        return {"logits": self.head(self.late(features)), "auxiliary": self.auxiliary(features)}


def both_heads(outputs: dict[str, Tensor], labels: Tensor, images: Tensor) -> dict[str, Tensor]:
    """The terms are added up, and each is logged. Accuracy is that of the logits."""
    return {
        "main": cross_entropy(outputs["logits"], labels, reduction="none"),
        "auxiliary": 0.3 * cross_entropy(outputs["auxiliary"], labels, reduction="none"),
    }


if __name__ == "__main__":  # so that evaluate and predict can import the model
    folder = sys.argv[1] if len(sys.argv) > 1 else None
    settings = {"data_dir": folder, "global_batch_size": 32, "label_smoothing": 0}
    config = hvdtrain.load_config("mnist.yaml", run_dir="runs/two-heads", **settings)
    hvdtrain.train(config, model=TwoHeads, loss=both_heads)
