import sys

from tensorspan.jobs._cli import main

sys.exit(main())
