"""Finds or downloads MNIST and CIFAR-10."""
