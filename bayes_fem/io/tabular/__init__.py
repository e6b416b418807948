"""Parsing text tables: delimiters, headings, numbers, missing values and the roles of columns."""
