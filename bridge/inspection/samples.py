"""The samples with which contracts are checked."""

from bridge.serializer.samples import has_unmet_pattern, samples_of

__all__ = ["has_unmet_pattern", "samples_of"]
