"""Job and site settings, each declared once with its default and description."""

from halograph.storage.settings.job import ModelSettings

__all__ = ["ModelSettings"]  # users' model classes import it from here, and are stored with their models
