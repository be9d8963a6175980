"""The MoE layer: router, dispatcher and experts."""
