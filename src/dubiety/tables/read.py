"""Reading a delimited text file."""

import glob
from pathlib import Path

import duckdb
import pandas as pd

from dubiety.errors import InputError
from dubiety.files import refusing


def read_table(path: Path) -> pd.DataFrame:
    """Every cell as the text that the file holds. DuckDB finds the dialect."""
    with refusing("read", path):
        path.open("rb").close()
    try:
        with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
            frame = connection.read_csv(
                glob.escape(str(path.resolve())), all_varchar=True, hive_partitioning=False
            ).df()
    except duckdb.Error as error:
        raise InputError(f"Cannot read {path} as a table: {str(error).splitlines()[0]}") from error
    if frame.empty:
        raise InputError(f"{path} has no rows.")
    return frame
