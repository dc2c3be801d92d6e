"""What the user has said about a column that may hold dates."""

from dataclasses import dataclass

PERIODS = ("day", "week", "month", "quarter", "year")
AS_WRITTEN = "none"
"""The period that turns the reading of dates off, as versions need."""
DATE_ORDERS = ("dmy", "mdy", "ymd")


@dataclass(frozen=True)
class DateOptions:
    """The options that decide how dates are read, and the words in which a message asks for them."""

    name: str
    """What messages call the column."""
    period: str | None = None
    order: str | None = None
    is_command: bool = True
    """Whether the options are flags, and not the arguments of a Python call."""

    def __post_init__(self) -> None:
        if self.period not in (None, *PERIODS, AS_WRITTEN):
            raise ValueError(f"The period is one of {', '.join(PERIODS)} or {AS_WRITTEN}, not {self.period!r}.")
        if self.order not in (None, *DATE_ORDERS):
            raise ValueError(f"The date order is one of {', '.join(DATE_ORDERS)}, not {self.order!r}.")

    @property
    def expects_dates(self) -> bool:
        """Whether the user has said that the values are dates, by naming a period or an order."""
        return self.period != AS_WRITTEN and bool(self.period or self.order)

    def spell(self, option: str, value: str) -> str:
        """Write an option as this user would type it."""
        if self.is_command:
            return f"--{option.replace('_', '-')} {value}"
        return f'{option}="{value}"'

    @property
    def how_to_keep_values(self) -> str:
        """The sentence with which a message offers to leave the values alone."""
        return f"To keep each value as a group, pass {self.spell('period', AS_WRITTEN)}."
