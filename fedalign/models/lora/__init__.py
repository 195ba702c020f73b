"""LoRA adapters, through peft: adding them to a model, and folding them in."""
