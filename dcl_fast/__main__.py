import sys

from dcl_fast.cli.main import main

sys.exit(main())
