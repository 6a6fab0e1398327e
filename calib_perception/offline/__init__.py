"""The offline runner, its inputs and labels, and jobs on local processes or a Dask cluster."""
