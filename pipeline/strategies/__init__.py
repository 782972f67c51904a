"""Training strategies. A strategy is a function from a `Study` to a list of `Member` objects."""

from pipeline.strategies.member import Member, Study

__all__ = ["Member", "Study"]
