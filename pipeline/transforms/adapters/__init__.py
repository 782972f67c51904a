"""Adapters for MONAI's transforms and users' callables. Their modules import torch."""
