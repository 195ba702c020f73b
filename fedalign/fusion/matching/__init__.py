"""Ways to find the order of one model's units that best fits another's."""
