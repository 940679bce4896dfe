"""Memory formats: how a tensor's logical axes lie in memory."""

from __future__ import annotations

from enum import StrEnum

from opweld.dsl.layout import Layout


class Format(StrEnum):
    """Formats with the same axis order match, so NHWC also stands for NWC and NDHWC."""

    ND = "ND"  # dense and row-major
    NCW = "NCW"
    NCHW = "NCHW"
    NCDHW = "NCDHW"
    NWC = "NWC"
    NHWC = "NHWC"
    NDHWC = "NDHWC"
    PANELS = "PANELS"  # a matrix in blocks of columns, the last of them padded
    STRIDED = "STRIDED"  # none of the others

    def order(self, rank: int) -> tuple[int, ...]:
        """The axes, outermost first."""
        channels_last = self.endswith("C") and rank > 2
        return (0, *range(2, rank), 1) if channels_last else tuple(range(rank))

    def fits(self, declared: Format, rank: int) -> bool:
        return self is not Format.STRIDED and self.order(rank) == declared.order(rank)

    @staticmethod
    def of(layout: Layout) -> Format:
        """Channels-last with gaps counts as channels-last, which it is cheapest to copy to."""
        rank = len(layout.shape)
        if layout.is_dense():
            return Format.ND
        order = Format.NHWC.order(rank)
        innermost = [axis for axis in layout.order if axis in layout.moving_axes][-1:]
        if layout.is_dense(order) or (rank > 2 and innermost == [1]):
            return {3: Format.NWC, 5: Format.NDHWC}.get(rank, Format.NHWC)
        return Format.STRIDED

    @staticmethod
    def ignoring_gaps(layout: Layout) -> Format:
        exact, rank = Format.of(layout), len(layout.shape)
        is_slice = exact is Format.STRIDED and rank > 2
        return Format.NHWC if is_slice and layout.is_pitched(Format.NHWC.order(rank)) else exact
