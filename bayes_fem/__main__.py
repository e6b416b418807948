import sys

from bayes_fem.app.cli import program

sys.exit(program())
