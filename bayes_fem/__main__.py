import gc
import sys

from bayes_fem.cli import main

# Searching the imported libraries for garbage would take a tenth of a small run.
gc.freeze()
sys.exit(main())
