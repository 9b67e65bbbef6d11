"""Training and evaluation completions as Parquet files, for people to read."""
