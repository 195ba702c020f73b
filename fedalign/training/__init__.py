"""A client's training in plain PyTorch: the objective, optimisers, schedules, the step and its lanes."""

from fedalign.training.objectives import MultiLabel, Objective, OneLogit, Segmentation, SquaredError, objective_of

__all__ = ["MultiLabel", "Objective", "OneLogit", "Segmentation", "SquaredError", "objective_of"]
