"""The groups of rows that a summary compares: periods of the calendar, or the values of any column."""
