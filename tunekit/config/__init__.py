"""YAML configs, their overrides, and the registry that builds `_component_` nodes."""

from tunekit.config.node import Config
from tunekit.config.registry import instantiate

__all__ = ["Config", "instantiate"]
