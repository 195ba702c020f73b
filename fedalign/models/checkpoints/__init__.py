"""Read a model's weights from files, whoever saved them."""
