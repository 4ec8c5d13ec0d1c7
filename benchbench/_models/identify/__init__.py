"""Architectures of timm and torchvision, and telling from weights which one they belong to."""
