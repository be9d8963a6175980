"""What a step costs and what failures cost, for clusters that are not at hand. See docs/simulate.md."""
