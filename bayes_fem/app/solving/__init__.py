"""The steps from a problem file to its posterior: mesh, model, hyperparameters, conditioning."""
