"""The four parts of a problem: prior, forward model, observation and likelihood."""
