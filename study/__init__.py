"""This package reruns the CIFAR-10 study that docs/training.md reports: `python -m study CIFAR10`."""
