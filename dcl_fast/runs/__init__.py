"""Log records, and the files, plots and tables that are made from plain values."""
