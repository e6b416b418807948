import sys

from bayes_fem.cli import main

sys.exit(main())
