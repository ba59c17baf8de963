"""Tables, plots and the histories of runs, for the trainer and the evals."""
