"""YAML configs, their overrides, and the registry that builds `_component_` nodes."""

from tunekit.config.node import Config as Config
from tunekit.config.registry import instantiate as instantiate
