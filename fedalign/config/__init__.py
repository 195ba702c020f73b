"""The experiment's settings. Nothing here imports PyTorch, so a bad config is refused at once."""

from fedalign.config.loading import ConfigSource, Overrides, dump_config, load_config, ready_configs
from fedalign.config.schema import Config

__all__ = ["Config", "ConfigSource", "Overrides", "dump_config", "load_config", "ready_configs"]
