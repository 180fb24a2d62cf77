"""Tables as instruments, spreadsheets and people write them.

A table is read right or refused: where a file can be understood in two ways, the error names the
line and the remedy. Nothing here is collective. Each rank reads the file for itself, and so meets
the same errors.
"""

from .dates import Dates
from .headers import Column
from .readings import read_readings
from .table import Table, read_table

__all__ = ["Column", "Dates", "Table", "read_readings", "read_table"]
