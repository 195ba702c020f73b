"""A client's training in plain PyTorch: the objective, optimisers, schedules, the step and its lanes."""

from fedalign.training.objectives import Objective, SquaredError, objective_of

__all__ = ["Objective", "SquaredError", "objective_of"]
