"""Experts on top of the shared core. See docs/step-api.md."""

from typing import TYPE_CHECKING

from nonuniform.lazy import lazy_exports

if TYPE_CHECKING:
    from moe.architecture import Architecture, Routing
    from moe.models.decoder import LanguageModel
    from moe.placement import ExpertPolicy
    from moe.placement.describe import describe_experts

__all__ = ["Architecture", "ExpertPolicy", "LanguageModel", "Routing", "describe_experts"]

__getattr__ = lazy_exports(__name__, __all__, ("architecture", "placement", "placement.describe", "models.decoder"))
