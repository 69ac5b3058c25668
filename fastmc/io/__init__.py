"""Table input and output (CSV, JSON, Parquet, Excel, DataFrames), and the sweep store.

`sources.open_table` is the entry point for reading. It loads a source through `files`, matches its
columns to roles with a `column_roles.ColumnSchema`, and returns a `columns.RoleTable`, which parses
cells into labels, numbers and flags.
"""
