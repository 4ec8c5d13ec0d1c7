"""The CIFAR-10 study that docs/training.md reports: `python -m study CIFAR10`."""
