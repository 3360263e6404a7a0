"""An ordinary training loop, on Moorage after one added line.

    python examples/torch_training.py [--without-moorage] [--device cuda]

It prints the same losses either way.
"""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import moorage


def train(device: str) -> None:
    torch.manual_seed(0)
    torch.backends.cudnn.deterministic = True
    images, labels = torch.randn(128, 3, 224, 224), torch.randint(10, (128,))
    is_on_gpu = device != "cpu"
    loader = DataLoader(TensorDataset(images, labels), 32, num_workers=2, pin_memory=is_on_gpu)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 8, stride=8),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(8 * 28 * 28, 10),
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for epoch in range(3):
        for batch, expected in loader:
            predicted = model(batch.to(device, non_blocking=True))
            loss = nn.functional.cross_entropy(predicted, expected.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print(f"epoch {epoch}: loss {loss.item()!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--without-moorage", action="store_true")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if arguments.without_moorage:
        train(arguments.device)
        return

    moorage.torch.install()  # The added line.
    train(arguments.device)
    stats = moorage.torch.default_pool(arguments.device).stats()
    print(f"{stats.allocations} tensors took {stats.driver_calls} calls to the driver")


if __name__ == "__main__":
    main()
