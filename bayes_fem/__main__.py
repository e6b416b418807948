import sys

from bayes_fem.cli import program

sys.exit(program())
