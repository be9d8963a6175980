"""The released home of `nonuniform.partition.hardware`."""

from nonuniform.partition.hardware import PRESETS, Hardware

__all__ = ["PRESETS", "Hardware"]
