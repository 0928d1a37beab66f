"""Speed and memory beside xarray, xclim, CDO and the decode floor."""
